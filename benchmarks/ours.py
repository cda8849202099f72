"""jaxmask as a contender. The mask is built and planned inside the timed call."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike

import jaxmask as jm
from benchmarks.cases import Case
from benchmarks.contender import Contender

NAME = "jaxmask"

ToMask = Callable[[Any], jm.Mask | None]


def contender(case: Case) -> Contender:
    def attend(query: Array, key: Array, value: Array, inputs: Any, *learned: Array) -> Array:
        return jm.attention(query, key, value, **_arguments(case, inputs, *learned))

    return Contender(attend, functools.partial(_mask_inputs, case), defines_padding=True)


def implementation(case: Case) -> str:
    return _backend(case, _mask_inputs(case), functools.partial(_arguments, case))


def _arguments(case: Case, inputs: dict[str, Array], *learned: Array) -> dict[str, Any]:
    arguments = {"softcap": case.softcap, "implementation": case.implementation}
    if case.dropout:
        arguments |= {"dropout_rate": case.dropout, "dropout_rng": inputs["rng"]}
    if case.bias:
        arguments["bias"] = learned[0][None]
    if case.table:
        arguments["score_fn"] = lambda s, b, h, i, j: s + case.added(*learned, h, i, j)
    return arguments | {"mask": mask(case, inputs)}


def with_mask(mask_inputs: Callable[[], Any], to_mask: ToMask, **options: Any) -> Contender:
    def attend(query: Array, key: Array, value: Array, inputs: Any) -> Array:
        return jm.attention(query, key, value, to_mask(inputs), **options)

    return Contender(attend, mask_inputs, defines_padding=True)


def backend(case: Case, inputs: Any, to_mask: ToMask, **options: Any) -> str:
    return _backend(case, inputs, lambda inputs: options | {"mask": to_mask(inputs)})


def _backend(case: Case, inputs: Any, to_arguments: Callable[..., dict[str, Any]]) -> str:
    """The one that `jaxmask.explain` names for the call."""
    names = []

    def ask(operands: tuple[Array, ...], inputs: Any) -> None:
        report = jm.explain(*operands[:3], **to_arguments(inputs, *operands[4:]))
        names.append(report.implementation)

    # Under a trace, as in the timed call. That also spares `explain` a count of the tiles.
    jax.eval_shape(ask, case.operands(), inputs)
    return names[0]


def _mask_inputs(case: Case) -> dict[str, ArrayLike]:
    inputs = {}
    if case.prefix:
        inputs["prefix"] = np.full(case.batch, case.prefix, np.int32)
    if case.docs:
        inputs["ids"] = np.tile(case.document_ids(), (case.batch, 1))
    if case.lengths:
        inputs["lengths"] = case.row_lengths()
    if case.blocks:
        inputs["indices"] = np.tile(case.block_indices(), (case.batch, 1, 1, 1))
    if case.dropout:
        inputs["rng"] = np.zeros(2, np.uint32)
    return inputs


def mask(case: Case, inputs: dict[str, Array]) -> jm.Mask | None:
    parts = []
    if case.first:
        parts.append(jm.sliding_window(case.window) | (jm.causal() & jm.prefix(case.first)))
    elif case.window:
        parts.append(jm.sliding_window(case.window))
    elif case.prefix:
        parts.append(jm.causal() | jm.prefix(inputs["prefix"]))
    elif case.causal:
        parts.append(jm.causal())
    if dilation := case.dilation:
        parts.append(jm.from_fn(lambda b, h, p, r: (p - r) % dilation == 0))
    if case.blocks:
        parts.append(jm.blocks(inputs["indices"], case.blocks[1]))
    if case.docs:
        parts.append(jm.segments(inputs["ids"]))
    if case.decode:
        parts.append(jm.padding(kv_lengths=inputs["lengths"]))
    elif case.lengths:
        parts.append(jm.padding(q_lengths=inputs["lengths"], kv_lengths=inputs["lengths"]))
    return functools.reduce(operator.and_, parts) if parts else None

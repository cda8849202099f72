"""jaxmask as a contender. The mask is built and planned inside the timed call."""

import functools
import operator

import jax
import numpy as np
from jaxtyping import Array, ArrayLike

import jaxmask as jm
from benchmarks.cases import Case
from benchmarks.contender import Contender

NAME = "jaxmask"


def contender(case: Case) -> Contender:
    def attend(query: Array, key: Array, value: Array, inputs: dict[str, Array]) -> Array:
        return jm.attention(query, key, value, _mask(case, inputs), softcap=case.softcap)

    return Contender(attend, functools.partial(_mask_inputs, case), defines_padding=True)


def implementation(case: Case) -> str:
    """The backend that `jaxmask.explain` names for the case."""
    names = []

    def ask(inputs: dict[str, Array]) -> None:
        report = jm.explain(*case.operands()[:3], _mask(case, inputs), softcap=case.softcap)
        names.append(report.implementation)

    # Under a trace, as in the timed call. That also spares `explain` a count of the tiles.
    jax.eval_shape(ask, _mask_inputs(case))
    return names[0]


def _mask_inputs(case: Case) -> dict[str, ArrayLike]:
    inputs = {}
    if case.prefix:
        inputs["prefix"] = np.full(case.batch, case.prefix, np.int32)
    if case.docs:
        inputs["ids"] = np.tile(case.document_ids(), (case.batch, 1))
    if case.lengths:
        inputs["lengths"] = case.row_lengths()
    return inputs


def _mask(case: Case, inputs: dict[str, Array]) -> jm.Mask | None:
    parts = []
    if case.first:
        parts.append(jm.sliding_window(case.window) | (jm.causal() & jm.prefix(case.first)))
    elif case.window:
        parts.append(jm.sliding_window(case.window))
    elif case.prefix:
        parts.append(jm.causal() | jm.prefix(inputs["prefix"]))
    elif case.causal:
        parts.append(jm.causal())
    if case.docs:
        parts.append(jm.segments(inputs["ids"]))
    if case.decode:
        parts.append(jm.padding(kv_lengths=inputs["lengths"]))
    elif case.lengths:
        parts.append(jm.padding(q_lengths=inputs["lengths"], kv_lengths=inputs["lengths"]))
    return functools.reduce(operator.and_, parts) if parts else None

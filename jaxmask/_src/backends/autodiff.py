"""Turns a backend's hand-written passes into functions that JAX can transform.

Attention's derivative is a linear map. Its transpose, which is all that a gradient needs, is the
backward pass. Along queries, keys and values, the map itself is the tangent pass. All else, and the
derivatives of both, are those of `any_order`.
"""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from jaxmask._src.backends import reference
from jaxmask._src.backends.batching import vmap_as_batch
from jaxmask._src.backends.blockwise import any_order
from jaxmask._src.backends.correction import has_known_sums
from jaxmask._src.backends.protocol import (
    RESIDUALS,
    Attended,
    BackwardArgs,
    Inputs,
    Normaliser,
    Output,
    Passes,
    PerQuery,
    Scores,
    TangentArgs,
    Tangents,
)
from jaxmask._src.core.arrays import default_promotion
from jaxmask._src.core.derivatives import linear, push, varied, with_derivatives_of
from jaxmask._src.core.device import default_device
from jaxmask._src.core.mesh import auto_again, varying
from jaxmask._src.core.opaque import ZERO, moved, opaque
from jaxmask._src.scores.scoring import Scoring


class _Results(NamedTuple):
    out: Output
    lse: PerQuery
    greatest: PerQuery
    attended: Attended | None = None  # For the derivative.


def attend(passes: Passes, inputs: Inputs) -> tuple[Array, Array, Array]:
    return _attend(passes, False, varying(inputs))[:3]


def forward_only(passes: Any, inputs: Inputs) -> tuple[Array, Array, Array]:
    attended = varying(vmap_as_batch(passes).forward(inputs), inputs)
    return _results(passes, attended, inputs.scoring)[:3]


def _in_scores(passes: Passes, normaliser: Normaliser, scoring: Scoring) -> Normaliser:
    return normaliser._replace(row_max=normaliser.row_max * passes.unit(scoring))


def _results(passes: Passes, attended: Attended, scoring: Scoring) -> _Results:
    out, normaliser, _ = attended
    row_max, log_sum = _in_scores(passes, normaliser, scoring)
    lse = row_max + log_sum
    if scoring.sinks is not None:  # An extreme sink does not survive the change of unit.
        lse = jnp.maximum(lse, scoring.sinks[:, None])
    return _Results(out, lse, jnp.where(log_sum == -jnp.inf, -jnp.inf, row_max))


def _attend(passes: Passes, for_derivative: bool, inputs: Inputs) -> _Results:
    forward, jvp = (functools.partial(f, passes, for_derivative) for f in (_forward, _attend_jvp))
    return opaque(forward, jvp, inputs)


@default_promotion()
def _forward(passes: Passes, for_derivative: bool, inputs: Inputs) -> _Results:
    corrects = for_derivative and inputs.query.dtype.itemsize <= 2
    scoring = replace(inputs.scoring, wants_correction=corrects)
    attended = varying(passes.forward(inputs._replace(scoring=scoring)), inputs.query)
    return _results(passes, attended, scoring)._replace(
        attended=attended if for_derivative else None
    )


@default_promotion()
def _attend_jvp(passes: Passes, for_derivative: bool, primals: Any, tangents: Any) -> Any:
    (inputs,), (d,) = primals, tangents
    results = _attend(passes, True, inputs)
    assert results.attended is not None
    # Of the two copies of the output, only `out` has a derivative of its own.
    attended, lse = checkpoint_name(((results.out, *results.attended[1:]), results.lse), RESIDUALS)
    results = _Results(attended[0], lse, results.greatest, attended if for_derivative else None)
    zeros = jax.tree.map(lambda _: ZERO, results)
    along = moved(_learned(d))
    is_moved = [None if x is None else True for x in along]
    if not any(is_moved):
        return results, zeros

    def any_order_at(inputs: Inputs, attended: Attended) -> tuple[Any, Any]:
        """A function, and its arguments."""
        known = _in_scores(passes, attended[1], inputs.scoring)

        def function(*learned: Array) -> tuple[Array, Array]:
            return any_order.attend(default_device().platform, _with(inputs, *learned), known)

        return function, _learned(inputs)

    def pushed(saved: Any, along: list[Any]) -> tuple[Array, Array]:
        return push(*any_order_at(*saved), along)[1]

    def apply(saved: Any, along: list[Any]) -> tuple[Array, Array]:
        if any(is_moved[3:]):
            return pushed(saved, along)
        return with_derivatives_of(pushed, functools.partial(_tangent, passes))(saved, along)

    def slowly(saved: Any, cotangents: tuple[Any, Any]) -> list[Any]:
        results, pull_back = jax.vjp(*varied(*any_order_at(*saved), is_moved))
        whole = (
            jnp.zeros_like(x) if d is None else d for x, d in zip(results, cotangents, strict=True)
        )
        return pull_back(tuple(whole))[0]

    def transpose(saved: Any, cotangents: tuple[Any, Any]) -> list[Any]:
        backward = functools.partial(_backward, passes, is_moved)
        return with_derivatives_of(slowly, backward)(auto_again(saved), cotangents)

    d_out, d_lse = linear(apply, transpose, (inputs, attended), along, like=results[:2])
    return results, zeros._replace(out=d_out, lse=d_lse)


def _learned(inputs: Inputs) -> list[Any]:
    """What may have a derivative. A traced scale's goes through the query."""
    mod, sinks = inputs.scoring.score_mod, inputs.scoring.sinks
    return [*inputs[:3], *(mod.arrays if mod else ()), *([] if sinks is None else [sinks])]


def _with(inputs: Inputs, query: Array, key: Array, value: Array, *rest: Array) -> Inputs:
    scoring = inputs.scoring
    arrays, sinks = (rest, None) if scoring.sinks is None else (rest[:-1], rest[-1])
    mod = scoring.score_mod and scoring.score_mod.with_arrays(arrays)
    return Inputs(
        query, key, value, inputs.visibility, replace(scoring, score_mod=mod, sinks=sinks)
    )


@default_promotion()
def _tangent(passes: Passes, residuals: Any, along: list[Any]) -> Tangents:
    inputs, attended = residuals
    moves = zip(inputs[:3], along, strict=False)
    dq, dk, dv = (jnp.zeros_like(x) if d is None else d for x, d in moves)
    return varying(passes.tangent(inputs, TangentArgs(dq, dk, dv, attended)), attended[0])


@default_promotion()
def _backward(
    passes: Passes, is_moved: list[Any], residuals: Any, cotangents: tuple[Any, Any]
) -> list[Array | None]:
    (inputs, (out, normaliser, correction)), (d_out, d_lse) = residuals, cotangents
    scoring, wide = inputs.scoring, normaliser.log_sum.dtype
    arrays = zip(scoring.score_mod.arrays if scoring.score_mod else (), is_moved[3:], strict=False)
    zeros = tuple(is_wanted and jnp.zeros_like(x, wide) for x, is_wanted in arrays)
    d_out = jnp.zeros_like(out) if d_out is None else d_out
    saved = BackwardArgs(out, d_out, normaliser, correction, d_lse, zeros)
    # A row's scores, its sink among them, have gradients that sum to that of its lse.
    sums = None if d_lse is None else jnp.where(normaliser.log_sum == -jnp.inf, 0, d_lse)
    d_sinks, uses_sums = [], correction is not None and has_known_sums(scoring)
    if scoring.sinks is not None:  # A sink is a score whose `d_weight` is zero.
        weights = jnp.exp(_in_scores(passes, normaliser, scoring).log_weight(scoring.sinks))
        of_sinks = -weights * saved.delta()
        sums, d_sinks = (0 if sums is None else sums) - of_sinks, [of_sinks.sum((0, 1))[None]]
        if correction and uses_sums:
            # Under a heavy sink that sum is lost in rounding, and no offset cancels anyway.
            anchors = jnp.where(weights > 0.5, -1, correction.anchors)
            saved = saved._replace(correction=correction._replace(anchors=anchors))
    if uses_sums:
        saved = saved._replace(true_sums=sums)
    *d_operands, d_arrays = varying(passes.backward(inputs, saved), out)
    gradients = zip([*d_operands, *d_arrays, *d_sinks], _learned(inputs), is_moved, strict=True)
    return [
        d.astype(x.dtype) if is_wanted and d is not None else None for d, x, is_wanted in gradients
    ]


def score(passes: Passes, fill: float, inputs: Inputs) -> Scores:
    def forward(inputs: Inputs) -> Scores:
        return varying(passes.score(fill, inputs), inputs.query)

    return opaque(forward, functools.partial(_score_jvp, passes, fill), varying(inputs))


@default_promotion()
def _score_jvp(passes: Passes, fill: float, primals: Any, tangents: Any) -> tuple[Scores, Scores]:
    """The scores' gradient is as dense as they are, so the dense formula serves."""
    (inputs,), (d,) = primals, tangents

    def dense(query: Array, key: Array) -> Scores:
        return reference.score(fill, inputs._replace(query=query, key=key))

    scores, (_, d_scores) = score(passes, fill, inputs), push(dense, inputs[:2], moved(d[:2]))
    return scores, d_scores.astype(scores.dtype)

"""Turns a backend's hand-written passes into functions that JAX can transform."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array

from jaxmask._src.backends import reference
from jaxmask._src.backends.correction import has_known_sums
from jaxmask._src.backends.derivatives import guarded, reverse_mode_only
from jaxmask._src.backends.protocol import BackwardArgs, Inputs, Normaliser, Passes, Scores
from jaxmask._src.core.arrays import default_promotion
from jaxmask._src.core.mesh import auto_again, varying
from jaxmask._src.scores.scoring import Scoring


def attend(passes: Passes, inputs: Inputs) -> tuple[Array, Array, Array]:
    return _attend(passes, reverse_mode_only(varying(inputs)))


def forward_only(passes: Any, inputs: Inputs) -> tuple[Array, Array, Array]:
    return _results(passes, *passes.forward(inputs)[:2], inputs.scoring)


def _lse(passes: Passes, normaliser: Normaliser, scoring: Scoring) -> Array:
    lse = normaliser.row_max * passes.unit(scoring) + normaliser.log_sum
    # An extreme sink does not survive the change of unit.
    return lse if scoring.sinks is None else jnp.maximum(lse, scoring.sinks[:, None])


def _results(passes: Passes, out: Array, normaliser: Normaliser, scoring: Scoring) -> Any:
    greatest = normaliser.row_max * passes.unit(scoring)
    greatest = jnp.where(normaliser.log_sum == -jnp.inf, -jnp.inf, greatest)
    return out, _lse(passes, normaliser, scoring), greatest


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
@default_promotion()
def _attend(passes: Passes, inputs: Inputs) -> tuple[Array, Array]:
    out, normaliser, _ = varying(passes.forward(inputs), inputs.query)
    return _results(passes, out, normaliser, inputs.scoring)


@default_promotion()
def _attend_forward(passes: Passes, primals: Any) -> tuple[tuple[Array, Array], Any]:
    arrays = primals.scoring.score_mod.arrays if primals.scoring.score_mod else ()
    wanted = tuple(x.value if x.perturbed else None for x in arrays)
    inputs = custom_vjp_primal_tree_values(primals)
    scoring = replace(inputs.scoring, wants_correction=inputs.query.dtype.itemsize <= 2)
    attended = guarded(passes.forward, passes.has_forward_mode)(inputs._replace(scoring=scoring))
    out, normaliser, _ = attended = varying(attended, inputs.query)
    return _results(passes, out, normaliser, scoring), (inputs, attended, wanted)


@default_promotion()
def _attend_backward(passes: Passes, residuals: Any, cotangents: tuple[Any, Any]) -> tuple[Inputs]:
    inputs, (out, normaliser, correction), wanted = auto_again(residuals)
    d_out, d_lse = (None if isinstance(given, SymbolicZero) else given for given in cotangents[:2])
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, normaliser.log_sum.dtype), wanted)
    d_out = jnp.zeros_like(out) if d_out is None else d_out
    saved, scoring = BackwardArgs(out, d_out, normaliser, correction, d_lse, zeros), inputs.scoring
    # A row's scores, its sink among them, have gradients that sum to that of its lse.
    sums = None if d_lse is None else jnp.where(normaliser.log_sum == -jnp.inf, 0, d_lse)
    d_sinks, uses_sums = None, correction is not None and has_known_sums(scoring)
    if scoring.sinks is not None:  # A sink is a score whose `d_weight` is zero.
        lse = _lse(passes, normaliser, scoring)
        weights = jnp.exp(scoring.sinks[:, None] - jnp.where(lse == -jnp.inf, 0, lse))
        of_sinks = -weights * saved.delta()
        sums, d_sinks = (0 if sums is None else sums) - of_sinks, of_sinks.sum((0, 1))[None]
        if correction and uses_sums:
            # Under a heavy sink that sum is lost in rounding, and no offset cancels anyway.
            anchors = jnp.where(weights > 0.5, -1, correction.anchors)
            saved = saved._replace(correction=correction._replace(anchors=anchors))
    if uses_sums:
        saved = saved._replace(true_sums=sums)
    backward = guarded(passes.backward, passes.has_forward_mode)
    dq, dk, dv, d_arrays = varying(backward(inputs, saved), out)

    d_arrays = jax.tree.map(lambda d, x: d.astype(x.dtype), d_arrays, wanted)
    d_mod = scoring.score_mod and scoring.score_mod.with_arrays(d_arrays)
    d_scoring = replace(scoring, traced_scale=None, score_mod=d_mod, sinks=d_sinks, dropout=None)
    return (Inputs._make([dq, dk, dv, None, d_scoring]),)


_attend.defvjp(_attend_forward, _attend_backward, symbolic_zeros=True)


def score(passes: Passes, fill: float, inputs: Inputs) -> Scores:
    return _score(passes, fill, varying(inputs))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _score(passes: Passes, fill: float, inputs: Inputs) -> Scores:
    return varying(passes.score(fill, inputs), inputs.query)


@_score.defjvp
@default_promotion()
def _score_jvp(passes: Passes, fill: float, primals: Any, tangents: Any) -> tuple[Scores, Scores]:
    """The scores' gradient is as dense as they are, so the dense formula serves."""
    (inputs,), (d,) = primals, tangents

    def dense(query: Array, key: Array) -> Scores:
        return reference.score(fill, inputs._replace(query=query, key=key))

    scores = _score(passes, fill, inputs)
    _, d_scores = jax.jvp(dense, (inputs.query, inputs.key), (d.query, d.key))
    return scores, d_scores.astype(scores.dtype)

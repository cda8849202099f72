"""Turns a backend's hand-written passes into functions that JAX can transform."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array

from jaxmask._backends import reference
from jaxmask._backends.interface import (
    Key,
    Output,
    PerQuery,
    Query,
    Score,
    Scores,
    Value,
)
from jaxmask._planning.plan import Visibility
from jaxmask._scores.scoring import Scoring

# One for each of `Change.arrays`, or None where no gradient is wanted.
ArrayGradients: TypeAlias = tuple[Array | None, ...]
Gradients: TypeAlias = tuple[Query, Key, Value, ArrayGradients]


class Upstream(NamedTuple):
    """What the backward pass needs of the output. `d_scores = weights * (d_weights - delta)`."""

    out: Output
    d_out: Output
    lse: PerQuery  # Zero for a query that sees nothing.
    d_lse: PerQuery  # Likewise.
    delta: PerQuery  # `out . d_out - d_lse`.
    wanted: ArrayGradients  # Zeros, in the shapes of the gradients to give.


class Passes(NamedTuple):
    # Gives the output, and the lse in two parts: each query's greatest score, and the rest.
    forward: Callable[[Query, Key, Value, Visibility, Scoring], tuple[Output, PerQuery, PerQuery]]
    backward: Callable[[Query, Key, Value, Visibility, Scoring, Upstream], Gradients]
    score: Score


def on_cuda_else(cuda: Passes, default: Passes) -> Passes:
    """Leaves the choice to lowering: tracing cannot tell that a `jit` is bound for the CPU."""

    def choose(first: Callable[..., Any], second: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: lax.platform_dependent(
            cuda=lambda: first(*args), default=lambda: second(*args)
        )

    return Passes(*map(choose, cuda, default))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(
    passes: Passes, query: Query, key: Key, value: Value, visibility: Visibility, scoring: Scoring
) -> tuple[Output, PerQuery]:
    out, peak, rest = _vmap_as_batch(passes.forward)(query, key, value, visibility, scoring)
    return out, peak + rest


def _attend_forward(passes: Passes, *primals: Any) -> tuple[tuple[Output, PerQuery], Any]:
    change = primals[-1].change
    wanted = tuple(x.value if x.perturbed else None for x in (change.arrays if change else ()))
    args = custom_vjp_primal_tree_values(primals)
    out, peak, rest = _vmap_as_batch(passes.forward)(*args)
    lse = peak + rest
    # Beside a bias such as -1e9 the rest is rounded away, and weights rebuilt from the lse would
    # not sum to one. This factor mends them.
    correction = change and jnp.where(lse == -jnp.inf, 1, jnp.exp((lse - peak) - rest))
    return (out, lse), (*args, out, lse, correction, wanted)


def _attend_backward(passes: Passes, residuals: Any, cotangents: tuple[Any, Any]) -> Any:
    query, key, value, visibility, scoring, out, lse, correction, wanted = residuals
    d_out, d_lse = (
        jnp.zeros_like(result) if isinstance(given, SymbolicZero) else given
        for result, given in zip((out, lse), cotangents, strict=True)
    )
    if correction is not None:  # Every gradient is linear in these, so they can carry it.
        d_out, d_lse = (d_out * correction[..., None]).astype(out.dtype), d_lse * correction
    delta = (out.astype(lse.dtype) * d_out.astype(lse.dtype)).sum(-1) - d_lse
    lse, d_lse, delta = (jnp.where(lse == -jnp.inf, 0, x) for x in (lse, d_lse, delta))
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, lse.dtype), wanted)
    dq, dk, dv, d_arrays = _vmap_as_batch(passes.backward)(
        query, key, value, visibility, scoring, Upstream(out, d_out, lse, d_lse, delta, zeros)
    )

    d_arrays = jax.tree.map(lambda d, x: d.astype(x.dtype), d_arrays, wanted)
    d_change, d_sinks = scoring.change and scoring.change.with_arrays(d_arrays), None
    if scoring.sinks is not None:  # A sink is a score whose `d_weight` is zero.
        d_sinks = -(jnp.exp(scoring.sinks[:, None] - lse) * delta).sum((0, 1))[None]
    d_scoring = replace(scoring, traced_scale=None, change=d_change, sinks=d_sinks, dropout=None)
    return dq, dk, dv, None, d_scoring


attend.defvjp(_attend_forward, _attend_backward, symbolic_zeros=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def score(
    passes: Passes, fill: float, query: Query, key: Key, visibility: Visibility, scoring: Scoring
) -> Scores:
    return _vmap_as_batch(functools.partial(passes.score, fill))(query, key, visibility, scoring)


@score.defjvp
def _score_jvp(passes: Passes, fill: float, primals: Any, tangents: Any) -> tuple[Scores, Scores]:
    """The scores' gradient is as dense as they are, so the dense formula serves."""
    query, key, visibility, scoring = primals

    def dense(query: Query, key: Key) -> Scores:
        return reference.score(fill, query, key, visibility, scoring)

    scores = score(passes, fill, *primals)
    return scores, jax.jvp(dense, (query, key), tangents[:2])[1].astype(scores.dtype)


def _vmap_as_batch(run_pass: Callable[..., Any]) -> Callable[..., Any]:
    """Under `vmap`, folds the mapped axis into the batch.

    JAX's own rule would run every sequence for as many steps as the longest, and cannot map a
    kernel that adds into a buffer.
    """
    folded = jax.custom_batching.custom_vmap(run_pass)

    @folded.def_vmap
    def _(size: int, is_mapped: list[Any], *args: Any) -> tuple[Any, Any]:
        batch = args[0].shape[1 if is_mapped[0] else 0]

        def fold(x: Array, mapped: bool, *, may_share: bool) -> Array:
            if not mapped and may_share and len(x) == 1:
                return x
            rest = x.shape[2 if mapped else 1 :]
            return jnp.broadcast_to(x, (size, batch, *rest)).reshape(size * batch, *rest)

        def fold_argument(argument: Any, mapped: Any) -> Any:
            may_share = isinstance(argument, Visibility | Scoring)
            return jax.tree.map(functools.partial(fold, may_share=may_share), argument, mapped)

        def share_again(gradient: Array, like: Array, mapped: bool) -> Array:
            return gradient.sum(1, keepdims=True) if like.shape[int(mapped)] == 1 else gradient

        results = folded(*map(fold_argument, args, is_mapped))
        results = jax.tree.map(lambda x: x.reshape(size, batch, *x.shape[1:]), results)
        if isinstance(args[-1], Upstream):
            shared = jax.tree.map(share_again, results[3], args[-1].wanted, is_mapped[-1].wanted)
            results = *results[:3], shared
        return results, jax.tree.map(lambda _: True, results)

    return folded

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
from jaxmask._backends.correction import Correction, has_known_sums, refined
from jaxmask._backends.derivatives import guarded, reverse_mode_only
from jaxmask._backends.interface import (
    Key,
    Output,
    PerQuery,
    Query,
    Score,
    Scores,
    Value,
)
from jaxmask._mesh import auto_again, unvarying, varying
from jaxmask._planning.plan import Visibility
from jaxmask._promotion import default_promotion
from jaxmask._scores.scoring import Scoring

# One for each of `Change.arrays`, or None where no gradient is wanted.
ArrayGradients: TypeAlias = tuple[Array | None, ...]
Gradients: TypeAlias = tuple[Query, Key, Value, ArrayGradients]


class Normaliser(NamedTuple):
    """A weight is `exp(score - peak * unit - rest)`. One lse would round the rest away."""

    peak: PerQuery  # Near the greatest score.
    rest: PerQuery  # -inf for a query that sees nothing.


Attended: TypeAlias = tuple[Output, Normaliser, Correction | None]


class Upstream(NamedTuple):
    """What the backward pass needs of the output. `d_scores = weights * (d_weights - delta)`."""

    out: Output
    d_out: Output
    normaliser: Normaliser
    correction: Correction | None
    d_lse: PerQuery | None
    wanted: ArrayGradients  # Zeros, in the shapes of the gradients to give.
    true_sums: PerQuery | None = None  # Of the rows of dS, where they are known and not zero.
    anchor_keys: Query | None = None  # What the anchors index, if not the call's own keys.

    def delta(self) -> PerQuery:
        """`out . d_out - d_lse`. The gradients that arrive for an empty row may hold anything."""
        rest = self.normaliser.rest
        d_out = jnp.where((self.out == 0) & ~jnp.isfinite(self.d_out), 0, self.d_out)
        out = self.out.astype(rest.dtype)
        if self.correction is not None:  # Bits have no tangent, and a `jvp` needs the output's.
            out += lax.stop_gradient(refined(self.out, self.correction.remainder) - out)
        total = (out * d_out.astype(rest.dtype)).sum(-1)
        return total if self.d_lse is None else total - jnp.where(rest == -jnp.inf, 0, self.d_lse)


class Passes(NamedTuple):
    forward: Callable[[Query, Key, Value, Visibility, Scoring], Attended]
    backward: Callable[[Query, Key, Value, Visibility, Scoring, Upstream], Gradients]
    score: Score
    unit: Callable[[Scoring], Array]  # Of the peaks. It broadcasts to them.
    has_forward_mode: bool = False  # Whether `jvp` can go through the first two.


def on_cuda_else(cuda: Passes, default: Passes) -> Passes:
    """Leaves the choice to lowering: tracing cannot tell that a `jit` is bound for the CPU."""

    def choose(first: Callable[..., Any], second: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: lax.platform_dependent(
            cuda=lambda: first(*args), default=lambda: second(*args)
        )

    return Passes._make([*map(choose, cuda[:4], default[:4]), False])


def attend(passes: Passes, *args: Any) -> tuple[Output, PerQuery]:
    return _attend(passes, *reverse_mode_only(varying(args)))


def _lse(passes: Passes, normaliser: Normaliser, scoring: Scoring) -> PerQuery:
    lse = normaliser.peak * passes.unit(scoring) + normaliser.rest
    # An extreme sink does not survive the change of unit.
    return lse if scoring.sinks is None else jnp.maximum(lse, scoring.sinks[:, None])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
@default_promotion()
def _attend(
    passes: Passes, query: Query, key: Key, value: Value, visibility: Visibility, scoring: Scoring
) -> tuple[Output, PerQuery]:
    out, normaliser, _ = varying(passes.forward(query, key, value, visibility, scoring), query)
    return out, _lse(passes, normaliser, scoring)


@default_promotion()
def _attend_forward(passes: Passes, *primals: Any) -> tuple[tuple[Output, PerQuery], Any]:
    change = primals[-1].change
    wanted = tuple(x.value if x.perturbed else None for x in (change.arrays if change else ()))
    query, key, value, visibility, scoring = args = custom_vjp_primal_tree_values(primals)
    scoring = replace(scoring, wants_correction=query.dtype.itemsize <= 2)
    forward = guarded(passes.forward, passes.has_forward_mode)
    out, normaliser, _ = attended = varying(forward(query, key, value, visibility, scoring), query)
    return (out, _lse(passes, normaliser, scoring)), (args, attended, wanted)


@default_promotion()
def _attend_backward(passes: Passes, residuals: Any, cotangents: tuple[Any, Any]) -> Any:
    args, (out, normaliser, correction), wanted = auto_again(residuals)
    d_out, d_lse = (None if isinstance(given, SymbolicZero) else given for given in cotangents)
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, normaliser.rest.dtype), wanted)
    d_out = jnp.zeros_like(out) if d_out is None else d_out
    upstream, scoring = Upstream(out, d_out, normaliser, correction, d_lse, zeros), args[-1]
    # A row's scores, its sink among them, have gradients that sum to that of its lse.
    sums = None if d_lse is None else jnp.where(normaliser.rest == -jnp.inf, 0, d_lse)
    d_sinks = None
    if scoring.sinks is not None:  # A sink is a score whose `d_weight` is zero.
        lse = _lse(passes, normaliser, scoring)
        weights = jnp.exp(scoring.sinks[:, None] - jnp.where(lse == -jnp.inf, 0, lse))
        of_sinks = -weights * upstream.delta()
        sums, d_sinks = (0 if sums is None else sums) - of_sinks, of_sinks.sum((0, 1))[None]
    if correction is not None and has_known_sums(scoring):
        upstream = upstream._replace(true_sums=sums)
    backward = guarded(passes.backward, passes.has_forward_mode)
    dq, dk, dv, d_arrays = varying(backward(*args, upstream), out)

    d_arrays = jax.tree.map(lambda d, x: d.astype(x.dtype), d_arrays, wanted)
    d_change = scoring.change and scoring.change.with_arrays(d_arrays)
    d_scoring = replace(scoring, traced_scale=None, change=d_change, sinks=d_sinks, dropout=None)
    return dq, dk, dv, None, d_scoring


_attend.defvjp(_attend_forward, _attend_backward, symbolic_zeros=True)


def score(passes: Passes, fill: float, *args: Any) -> Scores:
    return _score(passes, fill, *varying(args))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _score(
    passes: Passes, fill: float, query: Query, key: Key, visibility: Visibility, scoring: Scoring
) -> Scores:
    return varying(passes.score(fill, query, key, visibility, scoring), query)


@_score.defjvp
@default_promotion()
def _score_jvp(passes: Passes, fill: float, primals: Any, tangents: Any) -> tuple[Scores, Scores]:
    """The scores' gradient is as dense as they are, so the dense formula serves."""
    query, key, visibility, scoring = primals

    def dense(query: Query, key: Key) -> Scores:
        return reference.score(fill, query, key, visibility, scoring)

    scores = _score(passes, fill, *primals)
    return scores, jax.jvp(dense, (query, key), tangents[:2])[1].astype(scores.dtype)


def vmap_as_batch(passes: Passes, folded: Passes | None = None) -> Passes:
    """Under `vmap`, folds the mapped axis into the batch, and runs `folded` or the same passes.

    JAX's own rule would run every sequence for as many steps as the longest, and cannot map a
    kernel that adds into a buffer.
    """
    both = passes, folded or passes

    def score(fill: float, *args: Any) -> Scores:
        return _folding(*(functools.partial(x.score, fill) for x in both))(*args)

    forward, backward = _folding(*(x.forward for x in both)), _folding(*(x.backward for x in both))
    return passes._replace(forward=forward, backward=backward, score=score)


def _folding(run_pass: Callable[..., Any], run_folded: Callable[..., Any]) -> Callable[..., Any]:
    @jax.custom_batching.custom_vmap
    @jax.jit  # It keeps the pass's constants, which a mapped `cond` would otherwise map too.
    @default_promotion()
    def mappable(*args: Any) -> Any:
        return run_pass(*unvarying(args))

    @mappable.def_vmap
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

        results = _folding(run_folded, run_folded)(*map(fold_argument, args, is_mapped))
        results = jax.tree.map(lambda x: x.reshape(size, batch, *x.shape[1:]), results)
        if isinstance(args[-1], Upstream):
            shared = jax.tree.map(share_again, results[3], args[-1].wanted, is_mapped[-1].wanted)
            results = *results[:3], shared
        return results, jax.tree.map(lambda _: True, results)

    return mappable

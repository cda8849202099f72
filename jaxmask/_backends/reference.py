"""Dense attention, written to be obviously right. Quadratic; differentiable to any order."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmask._arrays import accumulator_dtype
from jaxmask._backends.interface import (
    Key,
    Output,
    PerQuery,
    Query,
    Scores,
    Value,
    without_padding,
)
from jaxmask._masks.terms import dense
from jaxmask._planning.plan import Visibility
from jaxmask._scores.scoring import Scoring


def attend(
    query: Query, key: Key, value: Value, visibility: Visibility, scoring: Scoring
) -> tuple[Output, PerQuery]:
    weights, lse = softmax(score(-jnp.inf, query, key, visibility, scoring), scoring)
    v = _for_each_head(value.astype(weights.dtype), query, visibility)
    out = jnp.einsum("bhts,bshd->bthd", weights, v, precision="highest")
    return without_padding(out.astype(query.dtype), visibility.by_query), lse.swapaxes(1, 2)


def score(fill: float, query: Query, key: Key, visibility: Visibility, scoring: Scoring) -> Scores:
    dtype = accumulator_dtype(query.dtype)
    q = without_padding(query.astype(dtype), visibility.by_query)
    k = _for_each_head(key.astype(dtype), query, visibility)
    scaled = scoring.scaled(lambda q: jnp.einsum("bthd,bshd->bhts", q, k, precision="highest"), q)
    return finish(scaled, visibility, scoring, fill)


def finish(scaled: Scores, visibility: Visibility, scoring: Scoring, fill: float) -> Scores:
    lengths = visibility.q_len, visibility.kv_len
    # Widened before they are shared, so that their gradients are summed at that precision too.
    scoring = scoring.map_pairs(
        lambda x: x.astype(scaled.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x
    )
    i, j = (jnp.arange(length, dtype=jnp.int32) for length in lengths)
    return scoring.scores(scaled, dense(visibility.by_query, *lengths), i, j, fill)


def softmax(scores: Scores, scoring: Scoring) -> tuple[Scores, Float[Array, "batch heads T"]]:
    """The weights after dropout, and the lse."""
    sinks = -jnp.inf if scoring.sinks is None else scoring.sinks[:, :, None, None]
    peak = lax.stop_gradient(jnp.maximum(scores.max(-1, keepdims=True, initial=-jnp.inf), sinks))
    sees_nothing = peak == -jnp.inf
    peak = jnp.where(sees_nothing, 0, peak)
    exponentials = jnp.exp(scores - peak)
    total = exponentials.sum(-1, keepdims=True) + jnp.exp(sinks - peak)
    total = jnp.where(sees_nothing, 1, total)
    lse = jnp.where(sees_nothing, -jnp.inf, peak + jnp.log(total))
    # The choice keeps a hidden weight's gradient, which may have overflowed, out of the sums.
    return scoring.drop(jnp.where(scores == -jnp.inf, 0, exponentials / total)), lse[..., 0]


def _for_each_head(x: Key | Value, query: Query, visibility: Visibility) -> Array:
    return without_padding(x, visibility.by_key).repeat(query.shape[2] // x.shape[2], axis=2)

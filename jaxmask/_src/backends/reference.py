"""Dense attention in jnp, quadratic and differentiable to any order. It also runs small calls."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jaxmask._src.backends.padding import without_padding
from jaxmask._src.backends.protocol import (
    RESIDUALS,
    Backend,
    Functions,
    Inputs,
    Output,
    PerQuery,
    Scores,
    headroom,
)
from jaxmask._src.core.arrays import accumulator_dtype, by_group
from jaxmask._src.planning.block_list import TileShape
from jaxmask._src.planning.visibility import Visibility
from jaxmask._src.scores.scoring import Scoring
from jaxmask._src.terms.terms import dense


class Reference(Backend):
    name, is_dense = "reference", True

    def forward_tile(self, platform: str, inputs: Inputs) -> TileShape:
        return TileShape(inputs.visibility.q_len, inputs.visibility.kv_len)

    def passes(self, platform: str, reproducible: bool) -> Functions:
        return Functions(attend, score)


def attend(inputs: Inputs) -> tuple[Output, PerQuery, PerQuery]:
    query, _, value, visibility, scoring = inputs
    weights, total, lse = unnormalised(scores := score(-jnp.inf, inputs), scoring)
    v = _by_head(without_padding(value, visibility.by_key), scores.dtype)
    out = _by_token(_mean(weights, total, v)).astype(query.dtype)
    greatest = lax.stop_gradient(scores).max(-1, initial=-jnp.inf)
    return without_padding(out, visibility.by_query), lse.mT, greatest.mT


def score(fill: float, inputs: Inputs) -> Scores:
    query, key, _, visibility, scoring = inputs
    dtype = accumulator_dtype(query.dtype)
    q = _by_head(without_padding(query, visibility.by_query), dtype)
    k = _by_head(without_padding(key, visibility.by_key), dtype)
    scaled = scoring.scaled(lambda q: _products(q, k), q)
    return finish(scaled, visibility, scoring, fill)


def finish(scaled: Scores, visibility: Visibility, scoring: Scoring, fill: float) -> Scores:
    lengths = visibility.q_len, visibility.kv_len
    # Widened before they are shared, so that their gradients are summed at that precision too.
    scoring = scoring.map_pairs(
        lambda x: x.astype(scaled.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x
    )
    i, j = (jnp.arange(length, dtype=jnp.int32) for length in lengths)
    visible = dense(visibility.by_query, *lengths) | visibility.hides_nothing
    return scoring.scores(scaled, visible, i, j, fill)


def unnormalised(
    scores: Scores, scoring: Scoring
) -> tuple[Scores, Float[Array, "batch heads T 1"], Float[Array, "batch heads T"]]:
    """The weights after dropout, the total that they are to be divided by, and the lse."""
    sinks = -jnp.inf if scoring.sinks is None else scoring.sinks[:, :, None, None]
    row_max = lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf)
    row_max = checkpoint_name(lax.stop_gradient(jnp.maximum(row_max, sinks)), RESIDUALS)
    # An empty row gets a total of 1 by arithmetic: on a CPU, a `where` would split the fusion.
    shift = jnp.maximum(row_max, jnp.finfo(scores.dtype).min)
    weights, is_empty = _exp(scores, shift), 1 - jnp.exp(row_max - shift)
    total = weights.sum(-1, keepdims=True) + jnp.exp(sinks - shift) + is_empty
    total = checkpoint_name(total, RESIDUALS)
    return scoring.drop(weights), total, (row_max + jnp.log(total))[..., 0]


# In a `scan`, older JAX loses these two rules, so each body must have the right derivative too.
@jax.custom_jvp
def _exp(scores: Scores, shift: Array) -> Scores:
    """Without the minimum, XLA would subtract from an unrounded product, which may be far off."""
    return jnp.exp(jnp.minimum(scores, jnp.finfo(scores.dtype).max) - shift)


# A hidden weight's gradient may have overflowed, and zero times that would be NaN.
_exp.defjvps(lambda tangent, weight, *_: jnp.where(weight == 0, 0, weight * tangent), None)


@jax.custom_jvp
def _mean(weights: Scores, total: Array, v: Array) -> Float[Array, "batch heads T dim"]:
    """Dividing last saves a pass over all pairs."""
    shrink = headroom(v.shape[2], v.dtype)
    return _mix(weights * shrink, v) / (total * shrink)


@_mean.defjvp
def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """Without the headroom, which would make a large gradient overflow."""
    (weights, total, v), (d_weights, d_total, dv) = primals, tangents
    out = checkpoint_name(_mean(*primals), RESIDUALS)
    return out, (_mix(d_weights, v) + _mix(weights, dv) - d_total * out) / total


# With a dim of 1 in the transpose, XLA on a CPU copies a gradient once, not twice.
def _by_head(x: Float[Array, "batch n heads dim"], dtype: Any) -> Float[Array, "batch heads n dim"]:
    return x.astype(dtype)[:, :, :, None].transpose(0, 2, 3, 1, 4)[:, :, 0]


def _by_token(x: Float[Array, "batch heads n dim"]) -> Float[Array, "batch n heads dim"]:
    return x[:, :, None].transpose(0, 3, 1, 2, 4)[:, :, :, 0]


def _products(
    q: Float[Array, "batch heads T dim"], k: Float[Array, "batch kv_heads S dim"]
) -> Scores:
    """With the group as a dim of its own, older XLA keeps the gradient on a CPU's fast routines."""
    groups = by_group(q, q.shape[1] // max(k.shape[1], 1))
    products = jnp.einsum("bhgtd,bhsd->bhgts", groups, k, precision="highest")
    return products.reshape(*q.shape[:3], k.shape[2])


def _mix(
    weights: Scores, v: Float[Array, "batch kv_heads S dim"]
) -> Float[Array, "batch heads T dim"]:
    """The heads that share a key head are stacked, so that its values need no copy."""
    (batch, heads, q_len, kv_len), kv_heads = weights.shape, v.shape[1]
    stacked = weights.reshape(batch, kv_heads, heads * q_len // max(kv_heads, 1), kv_len)
    return jnp.matmul(stacked, v, precision="highest").reshape(batch, heads, q_len, v.shape[3])

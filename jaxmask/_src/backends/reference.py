"""Dense attention, written to be obviously right. Quadratic; differentiable to any order."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmask._src.backends.padding import without_padding
from jaxmask._src.backends.protocol import Backend, Functions, Inputs, Output, PerQuery, Scores
from jaxmask._src.core.arrays import accumulator_dtype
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
    weights, lse = softmax(scores := score(-jnp.inf, inputs), scoring)
    v = _by_head(without_padding(value, visibility.by_key), weights.dtype)
    out = _product("bhts,bhsd->bhtd", weights, v).swapaxes(1, 2).astype(query.dtype)
    greatest = lax.stop_gradient(scores).max(-1, initial=-jnp.inf)
    return without_padding(out, visibility.by_query), lse.mT, greatest.mT


def score(fill: float, inputs: Inputs) -> Scores:
    query, key, _, visibility, scoring = inputs
    dtype = accumulator_dtype(query.dtype)
    q = _by_head(without_padding(query, visibility.by_query), dtype)
    k = _by_head(without_padding(key, visibility.by_key), dtype)
    scaled = scoring.scaled(lambda q: _product("bhtd,bhsd->bhts", q, k), q)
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
    row_max = lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf)
    row_max = lax.stop_gradient(jnp.maximum(row_max, sinks))
    sees_nothing = row_max == -jnp.inf
    row_max = jnp.where(sees_nothing, 0, row_max)
    exponentials = jnp.exp(scores - row_max)
    total = exponentials.sum(-1, keepdims=True) + jnp.exp(sinks - row_max)
    total = jnp.where(sees_nothing, 1, total)
    lse = jnp.where(sees_nothing, -jnp.inf, row_max + jnp.log(total))
    # The choice keeps a hidden weight's gradient, which may have overflowed, out of the sums.
    return scoring.drop(jnp.where(scores == -jnp.inf, 0, exponentials / total)), lse[..., 0]


def _by_head(x: Float[Array, "batch n heads dim"], dtype: Any) -> Float[Array, "batch heads n dim"]:
    return x.astype(dtype).swapaxes(1, 2)


def _product(
    spec: str, left: Float[Array, "batch heads T n"], right: Float[Array, "batch kv_heads S dim"]
) -> Float[Array, "batch heads T m"]:
    """The heads that share a key head are stacked, so that its keys and values need no copy."""
    (batch, heads, q_len, n), kv_heads = left.shape, right.shape[1]
    stacked = left.reshape(batch, kv_heads, heads * q_len // max(kv_heads, 1), n)
    product = jnp.einsum(spec, stacked, right, precision="highest")
    return product.reshape(batch, heads, q_len, product.shape[3])

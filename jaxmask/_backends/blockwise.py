"""Attention in jnp, tile by tile with an online softmax. Any platform, linear memory.

Inside, tokens are split into tiles that lead each array, and a GQA group's heads are stacked
along a tile's rows, so that each step is a few plain batched matrix products.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxmask._arrays import pad_axis, round_up
from jaxmask._backends.interface import (
    Key,
    Output,
    PerQuery,
    Query,
    Scoring,
    Value,
    accumulator_dtype,
)
from jaxmask._backends.passes import Passes, Upstream
from jaxmask._masks.terms import AllOf
from jaxmask._planning.plan import Visibility
from jaxmask._planning.tile_shapes import blockwise_tile
from jaxmask._planning.walk import Cursor, Walk, column_tile, must_check, of_sequence

_State = TypeVar("_State")
Tiled = Float[Array, "batch tiles kv_heads rows dim"]


@functools.cache
def passes(platform: str) -> Passes:
    return Passes(functools.partial(_forward, platform), functools.partial(_backward, platform))


def _forward(
    platform: str, query: Query, key: Key, value: Value, visibility: Visibility, scoring: Scoring
) -> tuple[Output, PerQuery]:
    walk = visibility.walk(blockwise_tile(platform, visibility.q_len, visibility.kv_len))
    (rows, columns, _), kv_heads = walk.shape, key.shape[2]
    operand = _operand_dtype(platform, query.dtype)
    q = _to_tiles(query.astype(operand), rows, kv_heads)
    k, v = (_to_tiles(x.astype(operand), columns, kv_heads) for x in (key, value))
    out, lse = _by_sequence(_forward_tiles, walk, scoring, q, k, v)
    out = _from_tiles(out, rows, visibility.q_len).astype(query.dtype)
    return out, _from_tiles(lse, rows, visibility.q_len)[..., 0]


def _forward_tiles(walk: Walk, scoring: Scoring, q: Tiled, k: Tiled, v: Tiled) -> tuple[Tiled, ...]:
    dtype = accumulator_dtype(q.dtype)

    def row_tile(row: Array) -> tuple[Array, Array]:
        queries = _tile(q, row)

        def step(ticket: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            out, peak, total = state
            keys, values = (_tile(x, column_tile(ticket)) for x in (k, v))
            scores = _hide(_scores(queries, keys, scoring), _visible(walk, row, ticket), -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            out = out * fade + _product("bhqk,bhkd->bhqd", weights, values)
            return out, new_peak, total * fade + weights.sum(-1, keepdims=True)

        out = jnp.zeros_like(queries, dtype, shape=(*queries.shape[:-1], v.shape[-1]))
        total = jnp.zeros_like(out[..., :1])
        out, peak, total = _visit(walk, row, step, (out, total + jnp.finfo(dtype).min, total))
        return out / jnp.where(total == 0, 1, total), peak + jnp.log(total)

    results = lax.map(row_tile, jnp.arange(walk.row_tiles, dtype=jnp.int32))
    return tuple(x.swapaxes(0, 1) for x in results)


def _backward(
    platform: str,
    query: Query,
    key: Key,
    value: Value,
    visibility: Visibility,
    scoring: Scoring,
    upstream: Upstream,
) -> tuple[Query, Key, Value]:
    walk = visibility.walk(blockwise_tile(platform, visibility.q_len, visibility.kv_len))
    (rows, columns, _), kv_heads = walk.shape, key.shape[2]
    operand = _operand_dtype(platform, query.dtype)
    q, d_out = (_to_tiles(x.astype(operand), rows, kv_heads) for x in (query, upstream.d_out))
    k, v = (_to_tiles(x.astype(operand), columns, kv_heads) for x in (key, value))
    lse, delta = (_to_tiles(x[..., None], rows, kv_heads) for x in (upstream.lse, upstream.delta))
    dq, dk, dv = _by_sequence(_backward_tiles, walk, scoring, q, k, v, d_out, lse, delta)
    return (
        _from_tiles(dq * scoring.scale(5), rows, visibility.q_len).astype(query.dtype),
        _from_tiles(dk * scoring.scale(5), columns, visibility.kv_len).astype(key.dtype),
        _from_tiles(dv, columns, visibility.kv_len).astype(value.dtype),
    )


def _backward_tiles(
    walk: Walk, scoring: Scoring, q: Tiled, k: Tiled, v: Tiled, *upstream: Tiled
) -> tuple[Tiled, ...]:
    """The gradients, those of `q` and `k` still without the scale."""
    dtype = accumulator_dtype(q.dtype)

    def row_tile(dk_dv: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], Array]:
        queries, d_out, lse, delta = (_tile(x, row) for x in (q, *upstream))

        def step(ticket: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            dq, dk, dv = state
            column, visible = column_tile(ticket), _visible(walk, row, ticket)
            keys, values = _tile(k, column), _tile(v, column)
            scores = _scores(queries, keys, scoring)
            weights = _hide(jnp.exp(scores - lse), visible, 0)
            d_scores = weights * (_product("bhqd,bhkd->bhqk", d_out, values) - delta)
            if scoring.softcap is not None:
                d_scores *= 1 - jnp.square(scores / scoring.softcap)
            d_scores = _hide(d_scores, visible, 0)
            return (
                dq + _product("bhqk,bhkd->bhqd", d_scores, keys),
                _add_to_tile(dk, column, _product("bhqk,bhqd->bhkd", d_scores, queries)),
                _add_to_tile(dv, column, _product("bhqk,bhqd->bhkd", weights, d_out)),
            )

        dq, dk, dv = _visit(walk, row, step, (jnp.zeros_like(queries, dtype), *dk_dv))
        return (dk, dv), dq

    zeros = jnp.zeros_like(k, dtype), jnp.zeros_like(v, dtype)
    (dk, dv), dq = lax.scan(row_tile, zeros, jnp.arange(walk.row_tiles, dtype=jnp.int32))
    return dq.swapaxes(0, 1), dk, dv


def _by_sequence(
    run: Callable[..., tuple[Tiled, ...]], walk: Walk, scoring: Scoring, *tiled: Tiled
) -> tuple[Tiled, ...]:
    """Runs the batch at once if it shares its walk, and otherwise each sequence on its own."""
    if all(len(x) == 1 for x in jax.tree.leaves(walk)):
        return run(walk, scoring, *tiled)

    def one(sequence: Array) -> tuple[Array, ...]:
        args = jax.tree.map(lambda x: x[of_sequence(x, sequence)][None], (walk, scoring, *tiled))
        return tuple(result[0] for result in run(*args))

    return lax.map(one, jnp.arange(len(tiled[0]), dtype=jnp.int32))


def _visit(
    walk: Walk, row: Array, step: Callable[[Array, _State], _State], state: _State
) -> _State:
    """Folds `step` over the tickets of one row tile."""

    def body(_: Array, carry: tuple[Cursor, _State]) -> tuple[Cursor, _State]:
        cursor, state = carry
        return walk.advance(0, row, cursor), step(cursor.ticket, state)

    return lax.fori_loop(0, walk.steps(0, row), body, (walk.start(0, row), state))[1]


def _visible(walk: Walk, row: Array, ticket: Int32[Array, ""]) -> Bool[Array, "rows columns"]:
    rows, columns, _ = walk.shape
    origin = column_tile(ticket) * columns

    def evaluate() -> Array:
        term = AllOf(walk.clauses).map(
            rows=lambda x: lax.dynamic_slice_in_dim(x[0], row * rows, rows)[:, None],
            columns=lambda x: lax.dynamic_slice_in_dim(x[0], origin, columns),
        )
        return term.visible(origin, jnp.arange(columns, dtype=jnp.int32))

    return lax.cond(must_check(ticket), evaluate, lambda: jnp.ones((rows, columns), bool))


def _hide(tile: Array, visible: Bool[Array, "rows columns"], fill: float) -> Array:
    by_head = tile.reshape(*tile.shape[:2], -1, *visible.shape)
    return jnp.where(visible, by_head, fill).reshape(tile.shape)


def _scores(queries: Array, keys: Array, scoring: Scoring) -> Float[Array, "b h rows columns"]:
    scores = _product("bhqd,bhkd->bhqk", queries, keys) * scoring.scale(4)
    if scoring.softcap is None:
        return scores
    return scoring.softcap * jnp.tanh(scores / scoring.softcap)


def _product(spec: str, left: Array, right: Array) -> Array:
    # "highest" keeps a GPU from rounding float32 operands to TF32.
    accumulator = accumulator_dtype(right.dtype)
    left = left.astype(right.dtype)
    return jnp.einsum(spec, left, right, precision="highest", preferred_element_type=accumulator)


def _operand_dtype(platform: str, dtype: Any) -> jnp.dtype:
    """Accelerators multiply 16-bit floats natively; everything else is widened once, up front."""
    is_native = platform != "cpu" and dtype in (jnp.bfloat16, jnp.float16)
    return dtype if is_native else accumulator_dtype(dtype)


def _tile(x: Tiled, index: Array) -> Float[Array, "batch kv_heads rows dim"]:
    return lax.dynamic_index_in_dim(x, index, 1, keepdims=False, allow_negative_indices=False)


def _add_to_tile(x: Tiled, index: Array, update: Array) -> Tiled:
    total = _tile(x, index) + update
    return lax.dynamic_update_index_in_dim(x, total, index, 1, allow_negative_indices=False)


def _to_tiles(x: Float[Array, "batch tokens heads dim"], tile: int, kv_heads: int) -> Tiled:
    batch, tokens, heads, dim = x.shape
    x = pad_axis(x, 1, round_up(tokens, tile)).reshape(batch, -1, tile, heads, dim)
    return x.swapaxes(2, 3).reshape(batch, -1, kv_heads, heads // kv_heads * tile, dim)


def _from_tiles(x: Tiled, tile: int, tokens: int) -> Float[Array, "batch tokens heads dim"]:
    batch, tiles, _, _, dim = x.shape
    x = x.reshape(batch, tiles, -1, tile, dim).swapaxes(2, 3)
    return x.reshape(batch, tiles * tile, -1, dim)[:, :tokens]

"""The passes. Each cuts its operands into tiles, loops over them, and joins the results."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxmask._arrays import accumulator_dtype
from jaxmask._backends.blockwise.tiles import (
    Lazy,
    Tile,
    Tiled,
    Tiling,
    add_at,
    by_sequence,
    join,
    take,
    visit,
)
from jaxmask._backends.correction import (
    Correction,
    has_known_sums,
    keys_at,
    remainder_of,
    rounded,
)
from jaxmask._backends.interface import (
    Key,
    Query,
    Scores,
    Value,
    headroom,
    real_tokens,
    without_padding,
    without_padding_tokens,
)
from jaxmask._backends.passes import ArrayGradients, Attended, Gradients, Normaliser, Upstream
from jaxmask._planning.plan import Visibility
from jaxmask._planning.tile_shapes import MOST_DECODED_QUERIES
from jaxmask._planning.walk import Walk
from jaxmask._scores.scoring import Scoring


def forward(
    platform: str, query: Query, key: Key, value: Value, visibility: Visibility, scoring: Scoring
) -> Attended:
    tiling = Tiling.of(platform, key, visibility)
    # Padding in queries and keys only reaches scores here, and the mask replaces those.
    if visibility.q_len <= MOST_DECODED_QUERIES:  # Cutting up a whole cache would cost far more.
        real = real_tokens(visibility.by_key, tiling.kv_heads)
        columns = tiling.lazy_columns(key, None), tiling.lazy_columns(value, real)
    else:
        columns = tiling.columns(key), tiling.columns(without_padding(value, visibility.by_key))
    scoring = scoring.map_pairs(tiling.pairs)
    run = functools.partial(_forward, headroom(visibility.kv_len, tiling.operand_dtype))
    _, results = by_sequence(run, tiling.walk, scoring, (), tiling.rows(query), *columns)
    out, peak, rest, *more = (join(x, tiling.walk.shape.rows, visibility.q_len) for x in results)
    correction = None
    if scoring.wants_correction:
        precise, anchors = more
        correction = Correction(remainder_of(precise, query.dtype), anchors[..., 0])
    return out.astype(query.dtype), Normaliser(peak[..., 0], rest[..., 0]), correction


class _Row(NamedTuple):
    """What a tile of queries has gathered so far. The last two are for a `Correction`."""

    out: Float[Array, "batch heads rows value_dim"]
    peak: Float[Array, "batch heads rows 1"]  # Of the keys alone.
    total: Float[Array, "batch heads rows 1"]
    excess: Float[Array, "batch heads rows 1"] | None = None  # What rounding adds to the total.
    anchors: Int32[Array, "batch heads rows 1"] | None = None


def _forward(
    shrink: float, walk: Walk, scoring: Scoring, _: Any, q: Tiled, k: Tiled | Lazy, v: Tiled | Lazy
) -> Any:
    dtype, rows = accumulator_dtype(q.dtype), walk.shape.rows

    def row_tile(row: Array) -> tuple[Array, ...]:
        queries = take(q, row)

        def step(tile: Tile, so_far: _Row) -> _Row:
            local, values = scoring.map_pairs(tile.of_pairs), take(v, tile.column)
            scaled = _scaled(queries, take(k, tile.column), rows, local)
            scores = local.scores(scaled, tile.visible(), *tile.indices())
            peak = jnp.maximum(so_far.peak, scores.max(-1, keepdims=True))
            weights, fade = jnp.exp(scores - peak), jnp.exp(so_far.peak - peak)
            kept = local.drop(weights) * shrink
            out = so_far.out * fade + _by_head(_mix(kept, values), rows)
            total = so_far.total * fade + weights.sum(-1, keepdims=True)
            if so_far.excess is None or so_far.anchors is None:
                return _Row(out, peak, total)
            excess = (rounded(kept, values.dtype) - kept).sum(-1, keepdims=True)
            excess = so_far.excess * fade + excess / (shrink * scoring.gain)
            at_peak = tile.indices()[1][0] + lax.argmax(scores, 3, jnp.int32)[..., None]
            anchors = jnp.where(peak > so_far.peak, at_peak, so_far.anchors)
            return _Row(out, peak, total, excess, anchors)

        zeros = jnp.zeros_like(_by_head(queries, rows)[..., :1], dtype)
        # A finite peak keeps a row that has seen nothing yet from computing inf - inf.
        start = _Row(zeros.repeat(v.shape[-1], -1), zeros + jnp.finfo(dtype).min, zeros)
        if scoring.wants_correction:
            start = start._replace(excess=zeros, anchors=jnp.full_like(zeros, -1, jnp.int32))
        return _normalised(visit(walk, row, step, start), scoring, shrink)

    results = lax.map(row_tile, jnp.arange(walk.row_tiles, dtype=jnp.int32))
    return (), tuple(x.swapaxes(0, 1) for x in results)


def _normalised(row: _Row, scoring: Scoring, shrink: float) -> tuple[Array, ...]:
    """The output, the peak and the rest; and for a `Correction` a finer output and the anchors."""
    (out, peak, total, excess, anchors), fade = row, 1.0
    if scoring.sinks is not None:
        sinks = scoring.sinks[:, :, None, None]
        peak = jnp.maximum(peak, sinks)
        fade = jnp.exp(row.peak - peak)
        out, total = out * fade, total * fade + jnp.exp(sinks - peak)

    def over(total: Array) -> Array:
        return out / jnp.where(total == 0, 1, total * shrink)

    results = over(total), peak, jnp.log(total)
    if excess is None or anchors is None:
        return results
    return *results, over(total + excess * fade), anchors


def backward(
    platform: str,
    query: Query,
    key: Key,
    value: Value,
    visibility: Visibility,
    scoring: Scoring,
    upstream: Upstream,
) -> Gradients:
    tiling = Tiling.of(platform, key, visibility)
    rows, columns = tiling.walk.shape[:2]
    query, key, value = without_padding_tokens(query, key, value, visibility)
    tiled = tiling.rows(query), tiling.columns(key), tiling.columns(value)
    d_out = tiling.rows(without_padding(upstream.d_out, visibility.by_query))
    peak, rest = upstream.normaliser
    per_query = peak, jnp.where(rest == -jnp.inf, 0, rest), upstream.delta()
    tiled += d_out, *(tiling.rows(x[..., None], x.dtype) for x in per_query)
    count = len(scoring.change.operands) if scoring.change else 0
    totals = jax.tree.map(tiling.pairs, upstream.wanted[:count]) + upstream.wanted[count:]
    totals, (dq, sums, dk, dv) = by_sequence(
        _backward, tiling.walk, scoring.map_pairs(tiling.pairs), totals, *tiled
    )
    dq, sums = (join(x, rows, visibility.q_len) for x in (dq, sums))
    if upstream.correction is not None:
        drift = sums if upstream.true_sums is None else sums - upstream.true_sums[..., None]
        keys = key if upstream.anchor_keys is None else upstream.anchor_keys
        dq -= drift * keys_at(keys, upstream.correction.anchors)
    return (
        (dq * scoring.scale(4)).astype(query.dtype),
        join(dk * scoring.scale(5), columns, visibility.kv_len).astype(key.dtype),
        join(dv, columns, visibility.kv_len).astype(value.dtype),
        jax.tree.map(lambda x, like: x[*map(slice, like.shape)], totals, upstream.wanted),
    )


def _backward(
    walk: Walk, scoring: Scoring, totals: ArrayGradients, q: Tiled, k: Tiled, v: Tiled, *more: Tiled
) -> Any:
    """dQ, the sums that show its drift, dK and dV. dQ and dK still lack the scale."""
    dtype, rows = accumulator_dtype(q.dtype), walk.shape.rows

    def row_tile(sums: tuple[Any, ...], row: Array) -> tuple[Any, Any]:
        queries, d_out, *per_query = (take(x, row) for x in (q, *more))
        peak, rest, delta = (_by_head(x, rows) for x in per_query)

        def step(tile: Tile, state: tuple[Any, ...]) -> tuple[Any, ...]:
            dq, row_sums, dk, dv, totals = state
            local, keys = scoring.map_pairs(tile.of_pairs), take(k, tile.column)
            scaled = _scaled(queries, keys, rows, local)
            scores, pull_back = _scores_and_pull_back(tile, local, scaled, totals)
            # Computed again, a large score may round to just above its peak.
            weights = jnp.exp(jnp.where(scores > peak, 0, scores - peak) - rest)
            d_weights = local.drop(_pairwise(d_out, take(v, tile.column), rows))
            d_scaled, totals = pull_back(weights * (d_weights - delta))
            counted = rounded(d_scaled, keys.dtype) - (0 if has_known_sums(scoring) else d_scaled)
            return (
                dq + _mix(d_scaled, keys),
                row_sums + counted.sum(-1).reshape(row_sums.shape),
                add_at(dk, (0, tile.column), _mix_transposed(d_scaled, queries)[:, None]),
                add_at(dv, (0, tile.column), _mix_transposed(local.drop(weights), d_out)[:, None]),
                totals,
            )

        dq = jnp.zeros_like(queries, dtype)
        dq, row_sums, *sums_so_far = visit(walk, row, step, (dq, dq[..., :1], *sums))
        return tuple(sums_so_far), (dq, row_sums)

    zeros = jnp.zeros_like(k, dtype), jnp.zeros_like(v, dtype), totals
    (dk, dv, totals), own = lax.scan(row_tile, zeros, jnp.arange(walk.row_tiles, dtype=jnp.int32))
    return totals, (*(x.swapaxes(0, 1) for x in own), dk, dv)


def _scores_and_pull_back(
    tile: Tile, local: Scoring, scaled: Array, totals: ArrayGradients
) -> tuple[Array, Any]:
    """The pull-back gives the gradient of `scaled`, and `totals` with this tile's share added."""
    change = local.change
    arrays = change.arrays if change else ()
    # Widened like their totals, which under `vmap` also tell apart sequences that share an array.
    wanted = {
        n: jnp.broadcast_to(arrays[n].astype(x.dtype), (len(x), *arrays[n].shape[1:]))
        for n, x in enumerate(totals)
        if x is not None
    }

    def compute(scaled: Array, wanted: dict[int, Array]) -> Array:
        merged = [wanted.get(n, x) for n, x in enumerate(arrays)]
        scoring = replace(local, change=change and change.with_arrays(merged))
        return scoring.scores(scaled, tile.visible(), *tile.indices())

    scores, vjp = jax.vjp(compute, scaled, wanted)

    def pull_back(d_scores: Array) -> tuple[Array, ArrayGradients]:
        d_scaled, shares = vjp(d_scores)
        added = list(totals)
        for n, share in shares.items():
            is_operand = change is not None and n < len(change.operands)
            total: Any = totals[n]
            added[n] = add_at(total, tile.corner(total), share) if is_operand else total + share
        return d_scaled, tuple(added)

    return scores, pull_back


def score(
    platform: str, fill: float, query: Query, key: Key, visibility: Visibility, scoring: Scoring
) -> Scores:
    tiling = Tiling.of(platform, key, visibility)
    tiled = tiling.rows(query), tiling.columns(key)
    _, scores = by_sequence(functools.partial(_score, fill), tiling.walk, scoring, (), *tiled)
    return scores[:, :, : visibility.q_len, : visibility.kv_len]


def _score(fill: float, walk: Walk, scoring: Scoring, _: Any, q: Tiled, k: Tiled) -> Any:
    rows, columns = walk.shape[:2]

    def step(tile: Tile, everything: Array) -> Array:
        scaled = _scaled(take(q, tile.row), take(k, tile.column), rows, scoring)
        scores = scoring.scores(scaled, tile.visible(), *tile.indices(), fill=fill)
        return lax.dynamic_update_slice(everything, scores, tile.corner(everything))

    batch, row_tiles, kv_heads, stacked, _ = q.shape
    shape = batch, kv_heads * stacked // rows, row_tiles * rows, k.shape[1] * columns
    filled = jnp.full(shape, fill, accumulator_dtype(q.dtype))
    first, end = jnp.int32(0), jnp.int32(row_tiles)
    return (), lax.fori_loop(first, end, lambda row, x: visit(walk, row, step, x), filled)


def _by_head(stacked: Array, rows: int) -> Float[Array, "batch heads rows n"]:
    return stacked.reshape(len(stacked), -1, rows, stacked.shape[-1])


def _pairwise(per_row: Array, per_column: Array, rows: int) -> Float[Array, "b heads rows columns"]:
    return _by_head(_product("bhqd,bhkd->bhqk", per_row, per_column), rows)


def _scaled(queries: Array, keys: Array, rows: int, scoring: Scoring) -> Array:
    return scoring.scaled(lambda queries: _pairwise(queries, keys, rows), queries)


def _mix(weights: Array, per_column: Array) -> Float[Array, "batch kv_heads rows dim"]:
    return _product("bhqk,bhkd->bhqd", _stacked(weights, per_column), per_column)


def _mix_transposed(weights: Array, per_row: Array) -> Float[Array, "batch kv_heads columns dim"]:
    return _product("bhqk,bhqd->bhkd", _stacked(weights, per_row), per_row)


def _stacked(by_head: Array, like: Array) -> Array:
    return by_head.reshape(*like.shape[:2], -1, by_head.shape[-1]).astype(like.dtype)


def _product(spec: str, left: Array, right: Array) -> Array:
    # "highest" keeps a GPU from rounding float32 operands to TF32.
    accumulator = accumulator_dtype(right.dtype)
    return jnp.einsum(spec, left, right, precision="highest", preferred_element_type=accumulator)

"""The passes. Each cuts its operands into tiles, loops over them, and joins the results."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxmask._src.backends import correction, protocol
from jaxmask._src.backends.blockwise import tiles
from jaxmask._src.backends.blockwise.tiles import Lazy, Tile, Tiled, Tiling, add_at, take, visit
from jaxmask._src.backends.padding import without_padding, without_padding_tokens
from jaxmask._src.backends.protocol import ArrayGradients, Inputs, Normaliser, with_sink
from jaxmask._src.backends.stored import FEW_QUERIES
from jaxmask._src.core.arrays import accumulator_dtype, by_group, cut_axis
from jaxmask._src.core.symbolic import at_most
from jaxmask._src.planning.block_list import BlockList
from jaxmask._src.scores.scoring import Scoring


def forward(platform: str, inputs: Inputs) -> protocol.Attended:
    query, key, value, visibility, scoring = inputs
    tiling = Tiling.of(platform, key, visibility)
    # Padding in queries and keys only reaches scores here, and the mask replaces those.
    if visibility.is_of_cache or at_most(
        visibility.q_len, FEW_QUERIES
    ):  # Few tiles are read twice.
        columns = tiling.lazy_columns(key), tiling.lazy_columns(value)
    else:
        columns = tiling.columns(key), tiling.columns(without_padding(value, visibility.by_key))
    scoring = scoring.map_pairs(tiling.pairs)
    run = functools.partial(_forward, protocol.headroom(visibility.kv_len, tiling.operand_dtype))
    tiled, rows = (tiling.rows(query), *columns), tiling.shape.rows
    _, results = tiles.by_sequence(run, tiling.block_list, scoring, (), *tiled)
    out, row_max, log_sum, *more = (tiles.join(x, rows, visibility.q_len) for x in results)
    corrected = None
    if scoring.wants_correction:
        precise, anchors = more
        remainder = correction.remainder_of(precise, query.dtype)
        corrected = correction.Correction(remainder, anchors[..., 0])
    return out.astype(query.dtype), Normaliser(row_max[..., 0], log_sum[..., 0]), corrected


class _Row(NamedTuple):
    """What a tile of queries has gathered so far. The last two are for a `Correction`."""

    out: Float[Array, "batch heads rows value_dim"]
    row_max: Float[Array, "batch heads rows 1"]  # Of the keys alone.
    total: Float[Array, "batch heads rows 1"]
    excess: Float[Array, "batch heads rows 1"] | None = None  # What rounding adds to the total.
    anchors: Int32[Array, "batch heads rows 1"] | None = None


def _forward(
    shrink: float,
    block_list: BlockList,
    scoring: Scoring,
    _: Any,
    q: Tiled,
    k: Tiled | Lazy,
    v: Tiled | Lazy,
) -> Any:
    dtype, rows = accumulator_dtype(q.dtype), block_list.shape.rows

    def row_tile(row: Array) -> tuple[Array, ...]:
        queries = take(q, row)

        def step(tile: Tile, so_far: _Row) -> _Row:
            local, values = scoring.map_pairs(tile.of_pairs), take(v, tile.column)
            scaled = scaled_products(queries, take(k, tile.column), rows, local)
            scores = local.scores(scaled, visible := tile.visible(), *tile.indices())
            if isinstance(v, Lazy):  # A weight of zero would not silence a NaN.
                seen = by_group(visible, visible.shape[1] // values.shape[1]).any((2, 3))
                values = jnp.where(seen[..., None], values, 0)
            row_max = jnp.maximum(so_far.row_max, scores.max(-1, keepdims=True))
            weights, rescale = jnp.exp(scores - row_max), jnp.exp(so_far.row_max - row_max)
            kept = local.drop(weights) * shrink
            out = so_far.out * rescale + by_head(mix(kept, values), rows)
            total = so_far.total * rescale + weights.sum(-1, keepdims=True)
            if so_far.excess is None or so_far.anchors is None:
                return _Row(out, row_max, total)
            excess = (correction.rounded(kept, values.dtype) - kept).sum(-1, keepdims=True)
            excess = so_far.excess * rescale + excess / (shrink * scoring.gain)
            at_max = tile.indices()[1][0] + lax.argmax(scores, 3, jnp.int32)[..., None]
            anchors = jnp.where(row_max > so_far.row_max, at_max, so_far.anchors)
            return _Row(out, row_max, total, excess, anchors)

        zeros = jnp.zeros_like(by_head(queries, rows)[..., :1], dtype)
        # A finite max keeps a row that has seen nothing yet from computing inf - inf.
        start = _Row(zeros.repeat(v.shape[-1], -1), zeros + jnp.finfo(dtype).min, zeros)
        if scoring.wants_correction:
            start = start._replace(excess=zeros, anchors=jnp.full_like(zeros, -1, jnp.int32))
        return _normalised(visit(block_list, row, step, start), scoring, shrink)

    results = lax.map(row_tile, jnp.arange(block_list.row_tiles, dtype=jnp.int32))
    return (), tuple(x.swapaxes(0, 1) for x in results)


def _normalised(row: _Row, scoring: Scoring, shrink: float) -> tuple[Array, ...]:
    """The output and its `Normaliser`; and for a `Correction` a finer output and the anchors."""
    (out, row_max, total, excess, anchors), rescale = row, 1.0
    if scoring.sinks is not None:
        row_max, total, rescale = with_sink(row_max, total, scoring.sinks[..., None, None], jnp.exp)
        out *= rescale

    def over(total: Array) -> Array:
        return out / jnp.where(total == 0, 1, total * shrink)

    results = over(total), row_max, jnp.log(total)
    if excess is None or anchors is None:
        return results
    return *results, over(total + excess * rescale), anchors


def backward(platform: str, inputs: Inputs, saved: protocol.BackwardArgs) -> protocol.Gradients:
    query, key, value, visibility, scoring = inputs
    tiling = Tiling.of(platform, key, visibility)
    rows, columns = tiling.shape[:2]
    query, key, value = without_padding_tokens(query, key, value, visibility)
    tiled = tiling.rows(query), tiling.columns(key), tiling.columns(value)
    d_out = tiling.rows(without_padding(saved.d_out, visibility.by_query))
    row_max, log_sum = saved.normaliser
    per_query = row_max, jnp.where(log_sum == -jnp.inf, 0, log_sum), saved.delta()
    tiled += d_out, *(tiling.rows(x[..., None], x.dtype) for x in per_query)
    count = len(scoring.score_mod.operands) if scoring.score_mod else 0
    totals = jax.tree.map(tiling.pairs, saved.wanted[:count]) + saved.wanted[count:]
    totals, (dq, sums, dk, dv) = tiles.by_sequence(
        _backward, tiling.block_list, scoring.map_pairs(tiling.pairs), totals, *tiled
    )
    dq, sums = (tiles.join(x, rows, visibility.q_len) for x in (dq, sums))
    dq = saved.without_drift(dq, sums[..., 0], key)
    return (
        (dq * scoring.scale(4)).astype(saved.dq_dtype(query)),
        tiles.join(dk * scoring.scale(5), columns, visibility.kv_len).astype(key.dtype),
        tiles.join(dv, columns, visibility.kv_len).astype(value.dtype),
        jax.tree.map(_cut_like, totals, saved.wanted),
    )


def _cut_like(x: Array, like: Array) -> Array:
    return functools.reduce(lambda x, n: cut_axis(x, n, like.shape[n]), range(1, x.ndim), x)


def _backward(
    block_list: BlockList,
    scoring: Scoring,
    totals: ArrayGradients,
    q: Tiled,
    k: Tiled,
    v: Tiled,
    *more: Tiled,
) -> Any:
    """dQ, the sums that show its drift, dK and dV. dQ and dK still lack the scale."""
    dtype, rows = accumulator_dtype(q.dtype), block_list.shape.rows

    def row_tile(sums: tuple[Any, ...], row: Array) -> tuple[Any, Any]:
        queries, d_out, *per_query = (take(x, row) for x in (q, *more))
        row_max, log_sum, delta = (by_head(x, rows) for x in per_query)

        def step(tile: Tile, state: tuple[Any, ...]) -> tuple[Any, ...]:
            dq, row_sums, dk, dv, totals = state
            local, keys = scoring.map_pairs(tile.of_pairs), take(k, tile.column)
            scaled = scaled_products(queries, keys, rows, local)
            scores, pull_back = _scores_and_pull_back(tile, local, scaled, totals)
            # Computed again, a large score may round to just above its row's max.
            weights = jnp.exp(jnp.where(scores > row_max, 0, scores - row_max) - log_sum)
            d_weights = local.drop(_pairwise(d_out, take(v, tile.column), rows))
            d_scaled, totals = pull_back(weights * (d_weights - delta))
            unknown = 0 if correction.has_known_sums(scoring) else d_scaled
            counted = correction.rounded(d_scaled, keys.dtype) - unknown
            return (
                dq + mix(d_scaled, keys),
                row_sums + counted.sum(-1).reshape(row_sums.shape),
                add_at(dk, (0, tile.column), _mix_transposed(d_scaled, queries)[:, None]),
                add_at(dv, (0, tile.column), _mix_transposed(local.drop(weights), d_out)[:, None]),
                totals,
            )

        dq = jnp.zeros_like(queries, dtype)
        dq, row_sums, *sums_so_far = visit(block_list, row, step, (dq, dq[..., :1], *sums))
        return tuple(sums_so_far), (dq, row_sums)

    zeros = jnp.zeros_like(k, dtype), jnp.zeros_like(v, dtype), totals
    row_tiles = jnp.arange(block_list.row_tiles, dtype=jnp.int32)
    (dk, dv, totals), own = lax.scan(row_tile, zeros, row_tiles)
    return totals, (*(x.swapaxes(0, 1) for x in own), dk, dv)


def _scores_and_pull_back(
    tile: Tile, local: Scoring, scaled: Array, totals: ArrayGradients
) -> tuple[Array, Any]:
    """The pull-back gives the gradient of `scaled`, and `totals` with this tile's share added."""
    score_mod = local.score_mod
    arrays = score_mod.arrays if score_mod else ()
    # Widened like their totals, which under `vmap` also tell apart sequences that share an array.
    wanted = {
        n: jnp.broadcast_to(arrays[n].astype(x.dtype), (x.shape[0], *arrays[n].shape[1:]))
        for n, x in enumerate(totals)
        if x is not None
    }

    def compute(scaled: Array, wanted: dict[int, Array]) -> Array:
        merged = [wanted.get(n, x) for n, x in enumerate(arrays)]
        scoring = replace(local, score_mod=score_mod and score_mod.with_arrays(merged))
        return scoring.scores(scaled, tile.visible(), *tile.indices())

    scores, vjp = jax.vjp(compute, scaled, wanted)

    def pull_back(d_scores: Array) -> tuple[Array, ArrayGradients]:
        d_scaled, shares = vjp(d_scores)
        added = list(totals)
        for n, share in shares.items():
            is_operand = score_mod is not None and n < len(score_mod.operands)
            total: Any = totals[n]
            added[n] = add_at(total, tile.corner(total), share) if is_operand else total + share
        return d_scaled, tuple(added)

    return scores, pull_back


def score(platform: str, fill: float, inputs: Inputs) -> protocol.Scores:
    query, key, _, visibility, scoring = inputs
    tiling = Tiling.of(platform, key, visibility)
    tiled = tiling.rows(query), tiling.columns(key)
    run = functools.partial(_score, fill)
    _, scores = tiles.by_sequence(run, tiling.block_list, scoring, (), *tiled)
    return cut_axis(cut_axis(scores, 2, visibility.q_len), 3, visibility.kv_len)


def _score(fill: float, block_list: BlockList, scoring: Scoring, _: Any, q: Tiled, k: Tiled) -> Any:
    rows, columns = block_list.shape[:2]

    def step(tile: Tile, everything: Array) -> Array:
        scaled = scaled_products(take(q, tile.row), take(k, tile.column), rows, scoring)
        scores = scoring.scores(scaled, tile.visible(), *tile.indices(), fill=fill)
        return lax.dynamic_update_slice(everything, scores, tile.corner(everything))

    batch, row_tiles, kv_heads, stacked, _ = q.shape
    shape = batch, kv_heads * stacked // rows, row_tiles * rows, k.shape[1] * columns
    filled = jnp.full(shape, fill, accumulator_dtype(q.dtype))
    first, end = jnp.int32(0), jnp.int32(row_tiles)
    return (), lax.fori_loop(first, end, lambda row, x: visit(block_list, row, step, x), filled)


def by_head(stacked: Array, rows: int) -> Float[Array, "batch heads rows n"]:
    return stacked.reshape(stacked.shape[0], -1, rows, stacked.shape[-1])


def _pairwise(per_row: Array, per_column: Array, rows: int) -> Float[Array, "b heads rows columns"]:
    return by_head(_product("bhqd,bhkd->bhqk", per_row, per_column), rows)


def scaled_products(queries: Array, keys: Array, rows: int, scoring: Scoring) -> Array:
    return scoring.scaled(lambda queries: _pairwise(queries, keys, rows), queries)


def mix(weights: Array, per_column: Array) -> Float[Array, "batch kv_heads rows dim"]:
    return _product("bhqk,bhkd->bhqd", _stacked(weights, per_column), per_column)


def _mix_transposed(weights: Array, per_row: Array) -> Float[Array, "batch kv_heads columns dim"]:
    return _product("bhqk,bhqd->bhkd", _stacked(weights, per_row), per_row)


def _stacked(weights: Array, like: Array) -> Array:
    return weights.reshape(*like.shape[:2], -1, weights.shape[-1]).astype(like.dtype)


def _product(spec: str, left: Array, right: Array) -> Array:
    # "highest" keeps a GPU from rounding float32 operands to TF32.
    accumulator = accumulator_dtype(right.dtype)
    return jnp.einsum(spec, left, right, precision="highest", preferred_element_type=accumulator)

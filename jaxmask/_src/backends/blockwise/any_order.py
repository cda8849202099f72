"""Attention as one sum over tiles, for every derivative but the plain gradient."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxmask._src.backends.blockwise.algorithms import by_head, mix, scaled_products
from jaxmask._src.backends.blockwise.tile_sum import Kind, TileSum
from jaxmask._src.backends.blockwise.tiles import Tile, Tiling, blockwise_tile, join
from jaxmask._src.backends.padding import without_padding_tokens
from jaxmask._src.backends.protocol import (
    Inputs,
    Normaliser,
    Output,
    PerQuery,
    TangentArgs,
    Tangents,
)
from jaxmask._src.core.arrays import accumulator_dtype, default_promotion
from jaxmask._src.core.mesh import unvarying
from jaxmask._src.core.modes import sealed
from jaxmask._src.scores.scoring import Scoring

# Computed again, a huge score may round to far above its row's max.
_MOST_EXCESS = 20


@default_promotion()
def attend(platform: str, inputs: Inputs, known: Normaliser) -> tuple[Output, PerQuery]:
    """`known` has its row maxes as scores. It only keeps the weights in range, and cancels out."""
    query, key, value, visibility, scoring = inputs
    wide, dtype = accumulator_dtype(query.dtype), query.dtype
    query, key, value = (
        x.astype(wide) for x in without_padding_tokens(query, key, value, visibility)
    )
    shape = blockwise_tile(platform, visibility)
    block_list = sealed(lambda x: x.block_list(shape))(unvarying(visibility))
    tiling = Tiling(block_list, shape, key.shape[2], wide)
    row_max, log_sum = lax.stop_gradient(known)
    is_empty = log_sum == -jnp.inf
    row_max, log_sum = (jnp.where(is_empty, 0, x) for x in (row_max, log_sum))

    mod = scoring.map_pairs(tiling.pairs).score_mod
    operands, tables = (mod.operands, mod.tables) if mod else ((), ())
    learned = (
        x.astype(wide) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in (*operands, *tables)
    )
    per_query = (tiling.rows(x[..., None]) for x in (row_max, log_sum))
    arrays = [tiling.rows(query), tiling.columns(key), tiling.columns(value), *per_query, *learned]
    kinds = [Kind.ROWS, Kind.COLUMNS, Kind.COLUMNS, Kind.ROWS, Kind.ROWS]
    kinds += [Kind.PAIRS] * len(operands) + [Kind.WHOLE] * len(tables)
    results = (Kind.ROWS, lambda x: x[3].repeat(x[2].shape[-1], -1)), (Kind.ROWS, lambda x: x[3])
    fixed = tiling.block_list, jax.tree.map(lax.stop_gradient, scoring).map_pairs(tiling.pairs)
    sums = TileSum(_weighted, kinds, results)(fixed, arrays)
    out, total = (join(x, tiling.shape.rows, visibility.q_len) for x in sums)

    total, lse = total[..., 0], row_max + log_sum
    if scoring.sinks is not None:
        total += jnp.exp(lax.stop_gradient(known).log_weight(scoring.sinks))
    total = jnp.where(total == 0, 1, total)
    out = jnp.where(is_empty[..., None], 0, out / total[..., None])
    return out.astype(dtype), jnp.where(is_empty, -jnp.inf, lse + jnp.log(total))


def tangent(platform: str, inputs: Inputs, given: TangentArgs) -> Tangents:
    def of_operands(*operands: Array) -> tuple[Output, PerQuery]:
        return attend(platform, Inputs._make([*operands, *inputs[3:]]), given.attended[1])

    return jax.jvp(of_operands, inputs[:3], given[:3])[1]


def _weighted(tile: Tile, scoring: Scoring, parts: list[Array]) -> list[Array]:
    """A tile's share of the weighted values, and of the weights."""
    (queries, keys, values, row_max, log_sum, *learned), rows = parts, tile.shape.rows
    local = scoring.map_pairs(tile.of_pairs)
    local = replace(local, score_mod=local.score_mod and local.score_mod.with_arrays(learned))
    scaled = scaled_products(queries, keys, rows, local)
    above = local.scores(scaled, tile.visible(), *tile.indices()) - by_head(row_max, rows)
    above -= lax.stop_gradient(jnp.maximum(above - _MOST_EXCESS, 0))
    weights = jnp.exp(above - by_head(log_sum, rows))
    return [mix(local.drop(weights), values), weights.sum(-1).reshape(row_max.shape)]

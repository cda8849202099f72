"""What the kernels for `jvp` share: the tangent of a tile's weights, and of 64 queries' results.

With `moved = weights * (d_scores - centre)`, for any centre of each query's,

    d_out = moved @ v + weights @ dv - sum(moved) * out

An offset of the keys shifts a whole row of `d_scores`, so in 16 bits the centre is the anchor's.
One of the values cancels, as `moved` is summed after rounding and `out` has its remainder.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmask._src.backends.correction import has_known_sums, refined
from jaxmask._src.backends.gpu.common import intrinsics, layout, query_stats
from jaxmask._src.backends.gpu.common.fragments import (
    LANES,
    MATRIX,
    Ref,
    by_row,
    lane_sums,
    load_per_row,
    matrix_of,
    per_row_of,
)
from jaxmask._src.backends.gpu.common.query_stats import LEVEL
from jaxmask._src.backends.gpu.common.scorer import Scorer
from jaxmask._src.backends.gpu.common.softmax import Pairs, PerRow, Sums
from jaxmask._src.backends.gpu.common.tile import Tile, load_rows
from jaxmask._src.backends.gpu.common.tile_gradient import OperandGradients, TileGradient
from jaxmask._src.backends.gpu.common.tile_mask import TileMask
from jaxmask._src.backends.protocol import Attended
from jaxmask._src.planning.block_list import TileShape
from jaxmask._src.scores.scoring import Scoring

# A long row's weights are grown by up to this, or in float16 small tangents would underflow.
_MOST_GROWTH = 64
_SHRINK = 0  # The statistic that undoes that.


class RowTotals(NamedTuple):
    moved: Float[Array, "rows lanes"]
    weights: Float[Array, "rows lanes"] | None  # Only a sink keeps them from summing to 1.


class TileTangent(NamedTuple):
    gradient: TileGradient  # It knows of no dropout.
    dropping: Scorer
    level: Array
    is_shifted: Array | None
    centre: PerRow

    def at(self, tile: Tile) -> "TileTangent":
        """Make it before waiting for the products."""
        return self._replace(gradient=self.gradient.at(tile))

    def weigh(self, products: Pairs, mask: TileMask) -> tuple[Pairs, Pairs]:
        """The weights, and their slopes by the scaled products."""
        weights, (slopes,) = self.gradient.weigh(products, mask, self.level, self.is_shifted)
        return weights, slopes

    def factor(self, x: Pairs, dtype: DTypeLike) -> Pairs:
        """For an MMA with the values or their tangent."""
        return self.dropping.drop(x, self.gradient.tile).astype(dtype)

    def move(
        self,
        weighed: tuple[Pairs, Pairs],
        d_products: Pairs,
        mask: TileMask,
        totals: RowTotals,
        dtype: DTypeLike,
    ) -> tuple[Pairs, RowTotals]:
        """Gives `moved` as a `factor`."""
        (weights, slopes), scorer = weighed, self.gradient.scorer
        d_scaled = mask.apply(d_products, 0) * scorer.scale  # Padding may hold NaN.
        centre = by_row(self.centre, weights)
        if scorer.has_known_sums:
            moved = weights * (d_scaled - centre)
        else:
            moved = slopes * d_scaled - weights * centre
        counted = moved if dtype == jnp.float32 else intrinsics.widened(moved.astype(dtype))
        of_weights = None if totals.weights is None else totals.weights + lane_sums(weights)
        return self.factor(moved, dtype), RowTotals(totals.moved + lane_sums(counted), of_weights)


class TangentRefs(NamedTuple):
    """The arrays are in whole tiles."""

    scoring: Scoring
    out: tuple[Ref, ...]  # In 16 bits, with its remainder.
    stats: Ref
    anchors: Ref | None  # This and the next are `(batch, heads, T)`.
    d_lse: Ref  # An output.

    @classmethod
    def of(cls, attended: Attended, scoring: Scoring, shape: TileShape, dim: int) -> "TangentRefs":
        out, normaliser, correction = attended
        own = (out,) if correction is None else (out, correction.remainder)
        log_growth = normaliser.log_sum.clip(0, math.log(_MOST_GROWTH) * (out.dtype == jnp.float16))
        grown = normaliser._replace(log_sum=normaliser.log_sum - log_growth)
        level, shift = query_stats.levels_in_tiles(
            grown, replace(scoring, dropout=None), shape.rows
        )
        shrink = layout.by_head(jnp.exp(-log_growth), shape.rows)
        # Of any other function, the slope at the anchor is not known.
        is_centred = has_known_sums(replace(scoring, softcap=None))
        return cls(
            layout.laid_out(scoring, shape),
            tuple(layout.in_whole_tiles(x, shape.rows, dim) for x in own),
            jnp.stack([shrink, level, shift], axis=2),
            layout.by_head(correction.anchors, shape.rows) if correction and is_centred else None,
            layout.output_like(level),
        )

    def start(
        self, tile: Tile, shape: TileShape, queries: Sequence[Ref], keys: Sequence[Ref]
    ) -> tuple[TileTangent, RowTotals]:
        """`queries` are the tile's, and `keys` the whole array. Each comes with its tangent."""
        (sequence, head), zeros = map(jnp.int32, tile.where), matrix_of(0, LANES)
        scorer = Scorer(replace(self.scoring, dropout=None), sequence)
        stats = self.stats.at[sequence, head, :, tile.rows]
        gradient = TileGradient(scorer, OperandGradients({}, {}, shape), 0, tile, stats)
        levels = gradient.stat(LEVEL), gradient.is_shifted()
        centre = (
            per_row_of(0) if self.anchors is None else self._centre(tile, scorer, queries, keys)
        )
        first = TileTangent(gradient, Scorer(self.scoring, sequence), *levels, centre)
        return first, RowTotals(zeros, None if self.scoring.sinks is None else zeros)

    def finish(self, first: TileTangent, sums: Sums, totals: RowTotals) -> Sums:
        """Writes `d_lse`, and gives `d_out`."""
        tile, width = first.gradient.tile, math.gcd(sums.shape[1], 64)
        shrink = load_per_row(first.gradient.stats.at[_SHRINK])
        moved = totals.moved.sum(axis=1) * shrink
        weight = 1 if totals.weights is None else totals.weights.sum(axis=1) * shrink
        self.d_lse[*tile.where, tile.rows] = moved + first.centre * weight
        moved -= first.centre * (1 - weight)  # A sink's `d_score` is zero.
        sums *= by_row(shrink * self.scoring.gain, sums)

        def chunk(start: int) -> Sums:
            own = tile.where[0], tile.rows, tile.where[1], pl.ds(start, width)
            out, *rest = (_load(x.at[own]) for x in self.out)
            precise = refined(out, *rest) if rest else out
            return sums[:, start : start + width] - by_row(moved, out) * precise

        return jnp.concatenate([*map(chunk, range(0, sums.shape[1], width))], axis=1)

    def _centre(
        self, tile: Tile, scorer: Scorer, queries: Sequence[Ref], keys: Sequence[Ref]
    ) -> PerRow:
        (sequence, head), (_, _, kv_heads, dim) = map(jnp.int32, tile.where), keys[0].shape
        kv_head = lax.div(head, jnp.int32(self.stats.shape[1] // kv_heads))
        anchors, width = load_rows(self.anchors, tile.where, tile.first_row), math.gcd(dim, 64)
        product = d_product = matrix_of(0, LANES)
        for dims in (pl.ds(n, width) for n in range(0, dim, width)):
            found = [
                intrinsics.gather_rows(x.at[sequence, :, kv_head, dims], anchors, width)
                for x in keys
            ]
            own = [_load(x.at[:, dims]) for x in queries]
            q, dq, k, dk = (x.astype(jnp.float32) for x in (*own, *found))
            product, d_product = product + lane_sums(q * k), d_product + lane_sums(dq * k + q * dk)
        centre = d_product.sum(axis=1) * scorer.scale
        if (cap := self.scoring.softcap) is not None:
            capped = jnp.tanh(product.sum(axis=1) * scorer.scale * (1 / cap))
            centre *= 1 - capped * capped
        return jnp.where(anchors < 0, 0, centre)


def _load(matrix: Ref) -> Array:
    return plgpu.load(matrix, layout=MATRIX, optimized=matrix.memory_space == plgpu.SMEM)

"""What the kernels for `jvp` share: a tile's tangent weights, and the finish of 64 queries.

With `moved = weights * (d_scores - centre)`, for any centre of each query's,

    d_out = moved @ v + weights @ dv - sum(moved) * out

An offset of the keys shifts a whole row of `d_scores`, so the centre is their mean in its first
tile. One of the values cancels, as `moved` is summed after rounding and `out` has its remainder.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmask._src.backends.correction import refined
from jaxmask._src.backends.gpu.common import intrinsics, layout, query_stats
from jaxmask._src.backends.gpu.common.fragments import (
    LANES,
    MATRIX,
    Ref,
    by_row,
    lane_sums,
    matrix_of,
    per_row_of,
)
from jaxmask._src.backends.gpu.common.query_stats import LEVEL
from jaxmask._src.backends.gpu.common.scorer import Scorer
from jaxmask._src.backends.gpu.common.softmax import Pairs, PerRow, Sums
from jaxmask._src.backends.gpu.common.tile import Tile
from jaxmask._src.backends.gpu.common.tile_gradient import OperandGradients, TileGradient
from jaxmask._src.backends.gpu.common.tile_mask import TileMask
from jaxmask._src.backends.protocol import Attended
from jaxmask._src.planning.block_list import TileShape
from jaxmask._src.scores.scoring import Scoring

_UNSET = jnp.inf
_LEAST_WEIGHT = 2.0**-100


class RowTotals(NamedTuple):
    centre: PerRow
    moved: Float[Array, "rows lanes"]
    weights: Float[Array, "rows lanes"] | None  # Without a sink they sum to 1.


class TileTangent(NamedTuple):
    gradient: TileGradient  # It knows of no dropout.
    dropping: Scorer
    level: Array
    is_shifted: Array | None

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
        d_products = mask.apply(d_products, 0)  # Padding may hold NaN.

        def with_means(centre: PerRow) -> PerRow:
            total = weights.sum(axis=1)
            mean = (slopes * d_products).sum(axis=1) / total * scorer.scale
            return jnp.where((centre == _UNSET) & (total > _LEAST_WEIGHT), mean, centre)

        is_needed = intrinsics.any_in_warp(totals.centre == _UNSET)
        centre = lax.cond(is_needed, with_means, lambda same: same, totals.centre)
        d_scaled, shift = d_products * scorer.scale, by_row(_or_zero(centre), weights)
        if scorer.has_known_sums:
            moved = weights * (d_scaled - shift)
        else:
            moved = slopes * d_scaled - weights * shift
        counted = moved if dtype == jnp.float32 else intrinsics.widened(moved.astype(dtype))
        of_weights = None if totals.weights is None else totals.weights + lane_sums(weights)
        totals = RowTotals(centre, totals.moved + lane_sums(counted), of_weights)
        return self.factor(moved, dtype), totals


def _or_zero(centre: PerRow) -> PerRow:
    return jnp.where(centre == _UNSET, 0, centre)


class TangentRefs(NamedTuple):
    """The arrays are in whole tiles."""

    scoring: Scoring
    out: tuple[Ref, ...]  # In 16 bits, with its remainder.
    stats: Ref
    d_lse: Ref  # `(batch, heads, T)`: an output.

    @classmethod
    def of(cls, attended: Attended, scoring: Scoring, shape: TileShape, dim: int) -> "TangentRefs":
        out, normaliser, correction = attended
        own = (out,) if correction is None else (out, correction.remainder)
        undropped = replace(scoring, dropout=None)
        level, shift = query_stats.levels_in_tiles(normaliser, undropped, shape.rows)
        return cls(
            layout.laid_out(scoring, shape),
            tuple(layout.in_whole_tiles(x, shape.rows, dim) for x in own),
            jnp.stack([jnp.zeros_like(level), level, shift], axis=2),
            layout.output_like(level),
        )

    def start(self, tile: Tile, shape: TileShape) -> tuple[TileTangent, RowTotals]:
        (sequence, head), zeros = map(jnp.int32, tile.where), matrix_of(0, LANES)
        scorer = Scorer(replace(self.scoring, dropout=None), sequence)
        stats, no_operands = (
            self.stats.at[sequence, head, :, tile.rows],
            OperandGradients({}, {}, shape),
        )
        gradient = TileGradient(scorer, no_operands, 0, tile, stats)
        dropping = Scorer(self.scoring, sequence)
        first = TileTangent(gradient, dropping, gradient.stat(LEVEL), gradient.is_shifted())
        return first, RowTotals(
            per_row_of(_UNSET), zeros, None if self.scoring.sinks is None else zeros
        )

    def finish(self, tile: Tile, sums: Sums, totals: RowTotals) -> Sums:
        """Writes `d_lse`, and gives `d_out`."""
        centre, moved = _or_zero(totals.centre), totals.moved.sum(axis=1)
        if totals.weights is not None:  # A sink's `d_score` is zero.
            moved -= centre * (1 - totals.weights.sum(axis=1))
        self.d_lse[*tile.where, tile.rows] = centre + moved
        width = math.gcd(sums.shape[1], 64)

        def chunk(start: int) -> Sums:
            own = tile.where[0], tile.rows, tile.where[1], pl.ds(start, width)
            out, *rest = (plgpu.load(x.at[own], layout=MATRIX, optimized=False) for x in self.out)
            precise = refined(out, *rest) if rest else out
            return sums[:, start : start + width] * self.scoring.gain - by_row(moved, out) * precise

        return jnp.concatenate([*map(chunk, range(0, sums.shape[1], width))], axis=1)

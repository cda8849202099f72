"""The statistics that the backward kernels read for each query, and how they are made."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxmask._src.backends.correction import refined
from jaxmask._src.backends.gpu.common import fragments, layout
from jaxmask._src.backends.gpu.common.fragments import LANES, MATRIX, ROWS, Ref, load_per_column
from jaxmask._src.backends.gpu.common.scorer import FAR, LOG2_E, LOWEST, Scorer
from jaxmask._src.backends.gpu.common.tile import Tile
from jaxmask._src.backends.protocol import BackwardArgs, Normaliser
from jaxmask._src.core.arrays import Where
from jaxmask._src.scores.scoring import Scoring

# A weight is `exp2((score - shift) * to_level - level)`. The shift is a row max that is `FAR`, and
# 0 for any other. If a tile has none that is, its shifts are left out, and stored as infinite.
# Under dropout the level makes the weights larger by its gain, and `delta` is smaller by as much.
MINUS_DELTA, LEVEL, SHIFT = STATS = range(3)


class StatSources(NamedTuple):
    """What the statistics are made from, besides the output's gradient."""

    out: Ref  # With its remainder.
    normaliser: tuple[Ref, Ref]  # These and the next are `(batch, heads, T)`, in whole tiles.
    d_lse: Ref | None

    @classmethod
    def of(cls, saved: BackwardArgs) -> "StatSources":
        assert saved.correction is not None
        out = saved.out, saved.correction.remainder
        return cls(out, *jax.tree.map(layout.by_head, (saved.normaliser, saved.d_lse)))

    @property
    def output(self) -> jax.ShapeDtypeStruct:
        batch, heads, tokens = self.normaliser[0].shape
        return jax.ShapeDtypeStruct((batch, heads, len(STATS), tokens), jnp.float32)

    def begin(
        self, stats: Ref, scorer: Scorer, where: Where, first_row: Array, tile: int
    ) -> Callable[[Array], None]:
        """Writes the level and shift of 64 queries. The result takes `delta`, and writes the rest.

        The kernels will read them in tiles of at most `tile` queries.
        """

        def load(x: Ref) -> Array:
            return fragments.load_per_row(x.at[*where, pl.ds(first_row, ROWS)])

        def greatest() -> Array:
            whole = Tile(where, first_row, first_row & -tile, tile)
            columns = (load_per_column(x.at[*where, whole.columns]) for x in self.normaliser)
            return whole.spread(sizes_of_maxes(*columns), 1).max(axis=1)

        row_max, log_sum = map(load, self.normaliser)
        level, shift = levels(row_max, log_sum, greatest, scorer)
        stats[LEVEL], stats[SHIFT] = level, plgpu.layout_cast(shift, fragments.PER_ROW)
        d_lse = 0 if self.d_lse is None else jnp.where(log_sum == -jnp.inf, 0, load(self.d_lse))

        def finish(delta: Array) -> None:
            minus_delta = d_lse - delta
            stats[MINUS_DELTA] = minus_delta * (1 / scorer.gain) if scorer.drops else minus_delta

        return finish


def sizes_of_maxes(row_max: Array, log_sum: Array) -> Array:
    return jnp.where(log_sum == -jnp.inf, 0, jnp.abs(row_max))


def levels(
    row_max: Array, log_sum: Array, greatest: Callable[[], Array], scorer: Scorer
) -> tuple[Array, Array]:
    """`LEVEL` and `SHIFT`, given the greatest of the `sizes_of_maxes` in each query's tile."""
    is_empty = log_sum == -jnp.inf
    row_max, log_sum = (jnp.where(is_empty, 0, x) for x in (row_max, log_sum))
    level, shift = jnp.maximum(row_max * scorer.to_level, LOWEST), jnp.full_like(row_max, jnp.inf)
    if scorer.may_be_far:
        is_far, any_is = (x * scorer.to_level > FAR for x in (jnp.abs(row_max), greatest()))
        level = jnp.where(is_far, 0, level)
        shift = jnp.where(any_is, jnp.where(is_far, row_max, 0), shift)
    log_sum = log_sum - math.log(scorer.gain) if scorer.drops else log_sum
    return level + log_sum * LOG2_E, shift


def levels_in_tiles(normaliser: Normaliser, scoring: Scoring, tile: int) -> tuple[Array, Array]:
    """`levels` outside a kernel, as `(batch, heads, T)`."""
    row_max, log_sum = (layout.by_head(x, tile) for x in normaliser)
    scorer = Scorer(scoring, jnp.arange(len(row_max), dtype=jnp.int32)[:, None, None])
    sizes = sizes_of_maxes(row_max, log_sum).reshape(*row_max.shape[:2], -1, tile)
    return levels(row_max, log_sum, lambda: sizes.max(3).repeat(tile, 2), scorer)


def delta(d_out: Ref, out: Ref, remainder: Ref) -> Float[Array, "rows"]:
    """`BackwardArgs.delta`, in chunks, or it would take so many registers that few blocks run."""
    dim = d_out.shape[1]
    width = math.gcd(dim, 64)

    def add(chunk: Array, total: Array) -> Array:
        columns = pl.ds(chunk * width, width)
        d, *parts = (plgpu.load(x.at[:, columns], layout=MATRIX) for x in (d_out, out, remainder))
        return total + fragments.lane_sums(refined(*parts, factor=d.astype(jnp.float32)))

    return lax.fori_loop(0, dim // width, add, fragments.matrix_of(0, LANES)).sum(axis=1)

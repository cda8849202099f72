"""What the backward kernels read for each query, and the kernel that makes it.

XLA would take several kernels, and longer.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxmask._arrays import Where
from jaxmask._backends.correction import refined
from jaxmask._backends.hopper.buffers import matrices
from jaxmask._backends.hopper.fragments import (
    LANES,
    MATRIX,
    ROWS,
    Ref,
    lane_sums,
    load_per_column,
    load_per_row,
    matrix_of,
    per_row_of,
)
from jaxmask._backends.hopper.launch import by_head, launch_plain, padded_dim, tileable
from jaxmask._backends.hopper.scorer import FAR, LOG2_E, LOWEST, Scorer
from jaxmask._backends.hopper.tile import Tile
from jaxmask._backends.passes import Upstream
from jaxmask._planning.tile_shapes import LONGEST_TILE
from jaxmask._scores.scoring import Scoring

# A weight is `exp2((score - shift) * to_level - level)`. The shift is a peak that is `FAR`, and 0
# for any other. If a tile has none that is, its shifts are left out, and stored as infinite.
LEVEL, MINUS_DELTA, SHIFT = FIELDS = range(3)


class FieldSources(NamedTuple):
    """What the fields are made from, besides the output's gradient."""

    out: tuple[Ref, Ref]  # With its remainder.
    normaliser: tuple[Ref, Ref]  # These and the next are `(batch, heads, T)`, in whole tiles.
    d_lse: Ref | None

    @classmethod
    def of(cls, upstream: Upstream) -> "FieldSources":
        assert upstream.correction is not None
        out = upstream.out, upstream.correction.remainder
        out = jax.tree.map(lambda x: tileable(x, LONGEST_TILE, padded_dim(x)), out)
        return cls(out, *jax.tree.map(by_head, (upstream.normaliser, upstream.d_lse)))

    @property
    def fields(self) -> jax.ShapeDtypeStruct:
        batch, heads, tokens = self.normaliser[0].shape
        return jax.ShapeDtypeStruct((batch, heads, len(FIELDS), tokens), jnp.float32)

    def begin(
        self, fields: Ref, scorer: Scorer, where: Where, first_row: Array, tile: int
    ) -> Array | int:
        """Writes the level and shift of 64 queries. Their last field is the result less `delta`.

        The kernels will read them in tiles of at most `tile` queries.
        """

        def load(x: Ref) -> Array:
            return load_per_row(x.at[*where, pl.ds(first_row, ROWS)])

        peak, rest = map(load, self.normaliser)
        is_empty = rest == -jnp.inf
        peak, rest = (jnp.where(is_empty, 0, x) for x in (peak, rest))
        level, shift = jnp.maximum(peak * scorer.to_level, LOWEST), per_row_of(jnp.inf)
        if scorer.may_be_far:
            whole = Tile(where, first_row, first_row & -tile, tile)
            peaks, rests = (load_per_column(x.at[*where, whole.columns]) for x in self.normaliser)
            sizes = whole.spread(jnp.where(rests == -jnp.inf, 0, jnp.abs(peaks)), 1)
            is_far, any_is = (x * scorer.to_level > FAR for x in (jnp.abs(peak), sizes.max(axis=1)))
            level = jnp.where(is_far, 0, level)
            shift = jnp.where(any_is, jnp.where(is_far, peak, 0), shift)
        fields[LEVEL], fields[SHIFT] = level + rest * LOG2_E, shift
        return 0 if self.d_lse is None else jnp.where(is_empty, 0, load(self.d_lse))


def delta(*tiles: Ref) -> Float[Array, "rows"]:
    """As in `Upstream.delta`. In pieces, or it would take so many registers that few blocks run."""
    dim = tiles[0].shape[1]
    width = math.gcd(dim, 64)

    def add(piece: Array, total: Array) -> Array:
        columns = pl.ds(piece * width, width)
        d_out, *parts = (plgpu.load(x.at[:, columns], layout=MATRIX) for x in tiles)
        out = refined(*parts)
        return total + lane_sums(jnp.where(out == 0, 0, out * d_out.astype(jnp.float32)))

    return lax.fori_loop(0, dim // width, add, matrix_of(0, LANES)).sum(axis=1)


def per_query(
    sources: FieldSources, d_out: Array, scoring: Scoring
) -> Float[Array, "batch heads fields T"]:
    def body(place: Any, sources: FieldSources, d_out: Ref, scoring: Scoring, *rest: Any) -> None:
        (sequence, tile, head), (fields, (*buffers, arrived)) = place, rest
        rows = pl.ds(tile * ROWS, ROWS)
        for source, buffer in zip((d_out, *sources.out), buffers, strict=True):
            plgpu.copy_gmem_to_smem(source.at[sequence, rows, head], buffer, arrived)
        own = fields.at[sequence, head, :, rows]
        scorer = Scorer(scoring, sequence)
        d_lse = sources.begin(own, scorer, (sequence, head), tile * ROWS, LONGEST_TILE)
        plgpu.barrier_wait(arrived)
        own[MINUS_DELTA] = d_lse - delta(*buffers)

    batch, heads, _, tokens = sources.fields.shape
    tiles = (matrices((ROWS, x.shape[3]), x.dtype) for x in (d_out, *sources.out))
    scratch = *tiles, plgpu.Barrier(num_arrivals=3)
    sizes = batch, tokens // ROWS, heads
    run = launch_plain(body, "jaxmask_per_query", sizes, sources.fields, scratch)
    return run(sources, d_out, scoring.without_pairs())

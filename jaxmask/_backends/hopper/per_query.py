"""What the backward kernels read for each query, and the kernel that makes it.

XLA would take several kernels, and longer.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxmask._arrays import pad_axis, round_up
from jaxmask._backends.hopper.buffers import matrices
from jaxmask._backends.hopper.fragments import (
    MATRIX,
    ROWS,
    Ref,
    load_per_column,
    load_per_row,
    per_row_of,
)
from jaxmask._backends.hopper.launch import launch_plain
from jaxmask._backends.hopper.scorer import FAR, LOG2_E, LOWEST, Scorer
from jaxmask._backends.hopper.tile import Tile
from jaxmask._backends.passes import Upstream
from jaxmask._planning.tile_shapes import LONGEST_TILE
from jaxmask._scores.scoring import Scoring

# A weight is `exp2((score - shift) * to_level - level)`. The shift is the peak if a tile has one
# that is `FAR`. Otherwise it is left out, and stored as infinite.
LEVEL, MINUS_DELTA, SHIFT = FIELDS = range(3)


def per_query(upstream: Upstream, scoring: Scoring) -> Float[Array, "batch heads fields T"]:
    """`T` is padded to whole tiles. The output and its gradient must be `tileable`."""
    (batch, q_len, heads), out = upstream.normaliser.peak.shape, upstream.out
    tokens = round_up(q_len, LONGEST_TILE)

    def body(place: Any, operands: Any, by_head: Any, scoring: Scoring, *results: Any) -> None:
        (sequence, tile, head), (fields, (*buffers, arrived)) = place, results
        rows, scorer = pl.ds(tile * ROWS, ROWS), Scorer(scoring, sequence)
        for source, buffer in zip(operands, buffers, strict=True):
            plgpu.copy_gmem_to_smem(source.at[sequence, rows, head], buffer, arrived)

        def load(x: Ref) -> Array:
            return load_per_row(x.at[sequence, head, rows])

        normaliser, d_lse = by_head
        peak, rest = map(load, normaliser)
        is_empty = rest == -jnp.inf
        peak, rest = (jnp.where(is_empty, 0, x) for x in (peak, rest))
        level, shift = jnp.maximum(peak * scorer.to_level, LOWEST), per_row_of(jnp.inf)
        if scorer.may_be_far:
            whole = Tile((sequence, head), tile * ROWS, (tile * ROWS) & -LONGEST_TILE, LONGEST_TILE)
            own = (x.at[sequence, head, whole.columns] for x in normaliser)
            peaks, rests = map(load_per_column, own)
            sizes = whole.spread(jnp.where(rests == -jnp.inf, 0, jnp.abs(peaks)), 1)
            is_far = sizes.max(axis=1) * scorer.to_level > FAR
            level, shift = jnp.where(is_far, 0, level), jnp.where(is_far, peak, shift)
        fields[sequence, head, LEVEL, rows] = level + rest * LOG2_E
        fields[sequence, head, SHIFT, rows] = shift

        d_lse = 0 if d_lse is None else jnp.where(is_empty, 0, load(d_lse))
        plgpu.barrier_wait(arrived)
        out, d_out = (plgpu.load(x, layout=MATRIX).astype(jnp.float32) for x in buffers)
        products = jnp.where(out == 0, 0, out * d_out)  # As in `Upstream.delta`.
        fields[sequence, head, MINUS_DELTA, rows] = d_lse - products.sum(axis=1)

    by_head = jax.tree.map(
        lambda x: pad_axis(x.swapaxes(1, 2), 2, tokens), (upstream.normaliser, upstream.d_lse)
    )
    output = jax.ShapeDtypeStruct((batch, heads, len(FIELDS), tokens), jnp.float32)
    scratch = *[matrices((ROWS, out.shape[3]), out.dtype)] * 2, plgpu.Barrier(num_arrivals=2)
    run = launch_plain(body, "jaxmask_per_query", (batch, tokens // ROWS, heads), output, scratch)
    return run((out, upstream.d_out), by_head, scoring.without_pairs())

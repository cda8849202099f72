"""The kernel that makes each query's statistics. XLA would take several kernels, and longer."""

import math
from typing import NamedTuple

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxmask._src.backends.gpu.common.fragments import ROWS, Ref, matrices
from jaxmask._src.backends.gpu.common.launch import launch, place_in
from jaxmask._src.backends.gpu.common.layout import LONGEST_TILE
from jaxmask._src.backends.gpu.common.query_stats import StatSources, delta
from jaxmask._src.backends.gpu.common.scorer import Scorer
from jaxmask._src.scores.scoring import Scoring


class _Refs(NamedTuple):
    sources: StatSources
    d_out: Ref
    scoring: Scoring
    stats: Ref
    buffers: list[Ref]  # For what `delta` takes.
    arrived: Ref


def backward_preprocess(
    sources: StatSources, d_out: Array, scoring: Scoring
) -> Float[Array, "batch heads stats T"]:
    batch, heads, _, tokens = sources.output.shape
    grid = batch, tokens // ROWS, heads

    def body(refs: _Refs) -> None:
        sequence, tile, head = place_in(grid)
        rows = pl.ds(tile * ROWS, ROWS)
        for source, buffer in zip((refs.d_out, *refs.sources.out), refs.buffers, strict=True):
            plgpu.copy_gmem_to_smem(source.at[sequence, rows, head], buffer, refs.arrived)
        own, scorer = refs.stats.at[sequence, head, :, rows], Scorer(refs.scoring, sequence)
        finish = refs.sources.begin(own, scorer, (sequence, head), tile * ROWS, LONGEST_TILE)
        plgpu.barrier_wait(refs.arrived)
        finish(delta(*refs.buffers))

    buffers = [matrices((ROWS, x.shape[3]), x.dtype) for x in (d_out, *sources.out)]
    arrived = plgpu.Barrier(num_arrivals=len(buffers))
    refs = _Refs(sources, d_out, scoring.without_pairs(), sources.output, buffers, arrived)
    return launch(body, refs, "jaxmask_backward_preprocess", math.prod(grid)).stats

"""The kernel that makes each query's statistics. XLA would take several kernels, and longer."""

import math
from typing import NamedTuple

from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jaxmask._src.backends.gpu.common.fragments import ROWS, Ref, matrices
from jaxmask._src.backends.gpu.common.launch import launch, place_in
from jaxmask._src.backends.gpu.common.layout import LONGEST_TILE
from jaxmask._src.backends.gpu.common.query_stats import StatSources, delta
from jaxmask._src.backends.gpu.common.scorer import Scorer
from jaxmask._src.backends.gpu.sm90.pipeline import Pipeline
from jaxmask._src.backends.gpu.sm90.tokens import Tokens
from jaxmask._src.core.arrays import round_up
from jaxmask._src.scores.scoring import Scoring


class _Refs(NamedTuple):
    sources: StatSources
    d_out: Ref
    scoring: Scoring
    stats: Ref
    pipeline: Pipeline  # One slot, for what `delta` takes.


def backward_preprocess(
    sources: StatSources, d_out: Array, scoring: Scoring
) -> Float[Array, "batch heads stats T"]:
    batch, heads, _, tokens = sources.output.shape
    grid = batch, tokens // ROWS, heads

    def body(refs: _Refs) -> None:
        sequence, tile, head = place_in(grid)
        rows = pl.ds(tile * ROWS, ROWS)
        arrays = refs.d_out, *refs.sources.out
        refs.pipeline.fill(0, *(Tokens(x, sequence, rows, head) for x in arrays))
        own, scorer = refs.stats.at[sequence, head, :, rows], Scorer(refs.scoring, sequence)
        finish = refs.sources.begin(own, scorer, (sequence, head), tile * ROWS, LONGEST_TILE)
        finish(delta(*refs.pipeline.wait(0)))

    arrays, dim = (d_out, *sources.out), round_up(d_out.shape[3], 32)
    buffers = (matrices((1, ROWS, dim), x.dtype) for x in arrays)
    pipeline = Pipeline.of(*buffers, readers=1)
    refs = _Refs(sources, d_out, scoring.without_pairs(), sources.output, pipeline)
    return launch(body, refs, "jaxmask_backward_preprocess", math.prod(grid)).stats

"""The kernel that makes each query's statistics. XLA would take several kernels, and longer."""

import functools
import math
from typing import NamedTuple

from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jaxmask._src.backends.gpu.common.fragments import ROWS, Ref, matrices, per_row_of
from jaxmask._src.backends.gpu.common.launch import launch, place_in
from jaxmask._src.backends.gpu.common.layout import LONGEST_TILE
from jaxmask._src.backends.gpu.common.padding import real_flags
from jaxmask._src.backends.gpu.common.query_stats import StatSources, delta
from jaxmask._src.backends.gpu.common.scorer import Scorer
from jaxmask._src.backends.gpu.sm90.pipeline import Pipeline
from jaxmask._src.backends.gpu.sm90.tokens import Tokens
from jaxmask._src.core.arrays import round_up, shared_index
from jaxmask._src.planning.visibility import Visibility
from jaxmask._src.scores.scoring import Scoring


class _Refs(NamedTuple):
    sources: StatSources
    d_out: Ref
    has_queries: Ref | None  # Zero for the tiles that are all padding.
    scoring: Scoring
    stats: Ref
    pipeline: Pipeline  # One slot, for what `delta` takes.


def backward_preprocess(
    sources: StatSources, d_out: Array, visibility: Visibility, scoring: Scoring
) -> Float[Array, "batch heads stats T"]:
    batch, heads, _, tokens = sources.output.shape
    grid = batch, tokens // ROWS, heads

    def body(refs: _Refs) -> None:
        sequence, tile, head = place_in(grid)
        rows = pl.ds(tile * ROWS, ROWS)
        arrays = refs.d_out, *refs.sources.out
        flags, where = refs.has_queries, (sequence, head)
        is_needed = flags is None or flags[*shared_index(flags, where), tile] != 0
        tokens = (Tokens(x, sequence, rows, head) for x in arrays)
        pl.when(is_needed)(lambda: refs.pipeline.fill(0, *tokens))
        own, scorer = refs.stats.at[sequence, head, :, rows], Scorer(refs.scoring, sequence)
        finish = refs.sources.begin(own, scorer, where, tile * ROWS, LONGEST_TILE)

        def load_delta() -> Array:
            return delta(*refs.pipeline.wait(0))

        no_delta = functools.partial(per_row_of, 0)
        finish(load_delta() if flags is None else lax.cond(is_needed, load_delta, no_delta))

    arrays, dim = (d_out, *sources.out), round_up(d_out.shape[3], 32)
    buffers = (matrices((1, ROWS, dim), x.dtype) for x in arrays)
    pipeline = Pipeline.of(*buffers, readers=1)
    real = real_flags(visibility.by_query, heads, LONGEST_TILE)
    flags = None if real is None else real.reshape(*real.shape[:2], -1, ROWS).max(3)
    refs = _Refs(sources, d_out, flags, scoring.without_pairs(), sources.output, pipeline)
    return launch(body, refs, "jaxmask_backward_preprocess", math.prod(grid)).stats

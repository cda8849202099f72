"""The kernel that makes each query's statistics, and prepares dQ for a `DqWriter`."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jaxmask._src.backends.correction import rounded
from jaxmask._src.backends.gpu.common import layout
from jaxmask._src.backends.gpu.common.fragments import (
    ROWS,
    Ref,
    load_per_row,
    matrix_of,
)
from jaxmask._src.backends.gpu.common.launch import launch, place_in
from jaxmask._src.backends.gpu.common.layout import LONGEST_TILE
from jaxmask._src.backends.gpu.common.query_stats import StatSources
from jaxmask._src.backends.gpu.common.scorer import Scorer
from jaxmask._src.backends.gpu.sm80 import stores
from jaxmask._src.backends.gpu.sm80.dq_writer import ANCHOR, TRUE_SUM
from jaxmask._src.backends.protocol import BackwardArgs, Query
from jaxmask._src.core.arrays import round_up, shared_index, tile_count
from jaxmask._src.planning.block_list import BlockList
from jaxmask._src.scores.scoring import Scoring


class _Refs(NamedTuple):
    sources: StatSources
    scoring: Scoring
    stats: Ref
    for_drift: dict[int, Ref]  # More statistics, by their place.
    skips: Ref | None  # `(#batch, #heads)`: whether the block list leaves out a tile of queries.
    dq: Ref | None


def preprocess(
    saved: BackwardArgs, scoring: Scoring, for_writer: tuple[Query, BlockList] | None
) -> tuple[Float[Array, "batch heads stats T"], Any]:
    """Gives the statistics, and for a writer its dQ. `delta` enters as the lse's gradient would."""
    if saved.d_out.dtype == jnp.float32:
        saved = saved._replace(d_out=_as_multiplied(saved.d_out))
    sources = StatSources(None, *jax.tree.map(layout.by_head, (saved.normaliser, -saved.delta())))
    refs = _Refs(sources, scoring.without_pairs(), sources.output, {}, None, None)
    batch, heads, count, tokens = sources.output.shape
    grid = batch, heads, tokens // ROWS
    if for_writer is not None:
        (query, block_list), for_drift = for_writer, _for_drift(saved)
        skips = block_list.step_counts[..., 0] < tile_count(
            query.shape[1], block_list.shape.columns
        )
        refs = refs._replace(
            stats=sources.output.update(shape=(batch, heads, count + len(for_drift), tokens)),
            for_drift=for_drift,
            skips=skips.astype(jnp.int32),
            dq=layout.output_like(query),
        )

    def body(refs: _Refs) -> None:
        sequence, head, tile = place_in(grid)
        where, rows = (sequence, head), pl.ds(tile * ROWS, ROWS)
        own, scorer = refs.stats.at[*where, :, rows], Scorer(refs.scoring, sequence)
        more = {n: load_per_row(x.at[*where, rows]) for n, x in refs.for_drift.items()}
        refs.sources.begin(own, scorer, where, tile * ROWS, LONGEST_TILE)(0)
        for place, values in more.items():
            own[place] = values
        if refs.skips is not None and (dq := refs.dq) is not None:
            zeros, matrix = matrix_of(0, round_up(dq.shape[3], 32)), dq.at[sequence, :, head]
            is_needed = refs.skips[shared_index(refs.skips, where)] != 0
            pl.when(is_needed)(lambda: stores.to_global(zeros, matrix, tile * ROWS))

    done = launch(body, refs, "jaxmask_mma_backward_preprocess", math.prod(grid))
    return done.stats, done.dq


def _for_drift(saved: BackwardArgs) -> dict[int, Array]:
    if saved.correction is None:
        return {}
    anchors = layout.by_head(saved.correction.anchors).astype(jnp.float32)
    true_sums = (
        jnp.zeros_like(anchors) if saved.true_sums is None else layout.by_head(saved.true_sums)
    )
    return {ANCHOR: anchors, TRUE_SUM: true_sums}


def _as_multiplied(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The sum of its two terms. An offset of the values cancels only if `delta` has the same dO."""
    leading = rounded(x, jnp.bfloat16)
    return jnp.where(jnp.isfinite(leading), leading + rounded(x - leading, jnp.bfloat16), x)

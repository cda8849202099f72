"""Backward dQ, the kernel over queries: a warpgroup owns a tile of dQ, and sums it in one order."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmask._src.backends.gpu.common import global_rows, layout
from jaxmask._src.backends.gpu.common.anchors import drift
from jaxmask._src.backends.gpu.common.fragments import LANES, Ref, lane_sums, matrix_of
from jaxmask._src.backends.gpu.common.layout import BackwardInputs
from jaxmask._src.backends.gpu.common.padding import real_flags
from jaxmask._src.backends.gpu.common.query_stats import LEVEL, MINUS_DELTA
from jaxmask._src.backends.gpu.common.scorer import Scorer, needs_exact_math
from jaxmask._src.backends.gpu.common.tile_gradient import OperandGradients, TileGradient
from jaxmask._src.backends.gpu.common.tile_mask import TileMask
from jaxmask._src.backends.gpu.common.tile_scheduler import TileScheduler
from jaxmask._src.backends.gpu.sm80 import mma
from jaxmask._src.backends.gpu.sm80.copies import buffer
from jaxmask._src.backends.gpu.sm80.key_stream import KeyStream, own_tiles
from jaxmask._src.backends.gpu.sm80.pipeline import Prefetch, Walk
from jaxmask._src.backends.gpu.sm80.teams import bands_of, launch_teams
from jaxmask._src.backends.gpu.sm80.tiles import Tiling
from jaxmask._src.backends.protocol import PerQuery
from jaxmask._src.planning.block_list import BlockList, column_tile
from jaxmask._src.planning.visibility import Visibility
from jaxmask._src.scores.scoring import Scoring


class _Refs(NamedTuple):
    own: tuple[Ref, Ref]  # The queries and dO.
    buffers: list[Ref]
    stats: Ref
    stream: KeyStream
    block_list: BlockList
    real_queries: Ref | None
    real_keys: Ref | None
    scoring: Scoring
    dq: Ref
    row_sums: Ref


def backward_dq(
    inputs: BackwardInputs,
    visibility: Visibility,
    tiling: Tiling,
    scoring: Scoring,
    operands: OperandGradients,
) -> tuple[Float[Array, "batch T heads dim"], PerQuery]:
    """dQ in float32 and without the scale, and the sums that show its drift."""
    (q, k, v, d_out, stats), block_list = inputs, visibility.block_list(tiling.shape())
    (batch, q_len, heads, _), order = q.shape, TileScheduler.of(q, k, block_list)
    refs = _Refs(
        own=(q, d_out),
        buffers=[buffer(tiling.rows, tiling.width(x), dtype=x.dtype) for x in (q, d_out)],
        stats=stats,
        stream=KeyStream.of(tiling, k, v),
        block_list=block_list,
        real_queries=real_flags(visibility.by_query, heads, tiling.rows),
        real_keys=real_flags(visibility.by_key, k.shape[2], tiling.columns),
        scoring=layout.laid_out(scoring, block_list.shape),
        dq=jax.ShapeDtypeStruct(q.shape, jnp.float32),
        row_sums=jax.ShapeDtypeStruct((batch, heads, stats.shape[3]), jnp.float32),
    )

    def body(refs: _Refs, index: Array) -> None:
        item = order.item(index)
        own = own_tiles(item, refs.real_queries, refs.own, refs.buffers)
        (mine, (band,)), scorer = bands_of(item, tiling), Scorer(refs.scoring, item.sequence)
        queries, d_outs = (copy.destination.at[mine] for copy in own)
        first = TileGradient(scorer, operands, 0, band, refs.stats.at[*item.where, :, band.rows])
        level, minus_delta = first.stat(LEVEL), first.stat(MINUS_DELTA)
        is_shifted = first.is_shifted()

        def step(
            walk: Walk, totals: tuple[Array, Array], prefetch: Prefetch, k: Ref, v: Ref
        ) -> tuple[Array, Array]:
            tile = band._replace(first_column=column_tile(walk.entry) * tiling.columns)
            mask = TileMask(refs.block_list, tile, walk.entry)
            gradient = first.at(tile)
            (products,) = mma.dots(queries, k)
            prefetch()
            _, slopes = gradient.weigh(products, mask, level, is_shifted)
            centred = mma.dots(d_outs, v, is_whole=True)[0] + minus_delta
            d_scores = gradient.of_products(slopes, centred, lambda: minus_delta)
            (dq, row_sums), rounded = totals, d_scores.astype(k.dtype)
            if k.dtype != jnp.float32:
                row_sums += lane_sums(drift(scorer, d_scores, rounded))
            return mma.accumulate([dq], [rounded], k)[0], row_sums

        pipeline = refs.stream.pipeline(refs.block_list, refs.real_keys, item, heads, own)
        dq, row_sums = pipeline.run(step, (matrix_of(0, tiling.width(q)), matrix_of(0, LANES)))
        global_rows.store(dq, refs.dq.at[item.sequence, :, item.head], band.first_row)
        refs.row_sums[*item.where, band.rows] = row_sums.sum(axis=1)

    exact = needs_exact_math(scoring, q.dtype)
    done = launch_teams(body, refs, "jaxmask_mma_backward_dq", order.size, tiling, exact)
    return done.dq, done.row_sums[..., :q_len].mT

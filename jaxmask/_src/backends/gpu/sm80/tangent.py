"""The kernel for `jvp`: five MMAs a tile give the output's tangent, once the output is known."""

from typing import NamedTuple

from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._src.backends.gpu.common import global_rows, layout
from jaxmask._src.backends.gpu.common.fragments import MATRIX, Ref, matrix_of
from jaxmask._src.backends.gpu.common.padding import real_flags
from jaxmask._src.backends.gpu.common.scorer import needs_exact_math
from jaxmask._src.backends.gpu.common.tile_mask import TileMask
from jaxmask._src.backends.gpu.common.tile_scheduler import TileScheduler
from jaxmask._src.backends.gpu.common.tile_tangent import RowTotals, TangentRefs
from jaxmask._src.backends.gpu.sm80 import mma
from jaxmask._src.backends.gpu.sm80.copies import buffer
from jaxmask._src.backends.gpu.sm80.key_stream import KeyStream, own_tiles
from jaxmask._src.backends.gpu.sm80.pipeline import Prefetch, Walk
from jaxmask._src.backends.gpu.sm80.teams import bands_of, launch_teams
from jaxmask._src.backends.gpu.sm80.tiles import Tiling
from jaxmask._src.backends.protocol import Inputs, TangentArgs, Tangents
from jaxmask._src.planning.block_list import BlockList, column_tile


class _Refs(NamedTuple):
    own: tuple[Ref, ...]  # The queries and their tangent, in whole tiles.
    queries: Ref  # In shared memory. Their tangent stays in registers, as small cards lack room.
    stream: KeyStream
    block_list: BlockList
    real: Ref | None  # Zero for the keys that are padding.
    known: TangentRefs
    d_out: Ref


def tangent(inputs: Inputs, given: TangentArgs, tiling: Tiling) -> Tangents:
    (q, k, v, visibility, scoring), (dq, dk, dv, attended) = inputs, given
    block_list = visibility.block_list(tiling.shape())
    order = TileScheduler.of(q, k, block_list)
    refs = _Refs(
        own=tuple(layout.in_whole_tiles(x, tiling.rows, tiling.width(q)) for x in (q, dq)),
        queries=buffer(tiling.rows, tiling.width(q), dtype=q.dtype),
        stream=KeyStream.of(tiling, k, dk, v, dv),
        block_list=block_list,
        real=real_flags(visibility.by_key, k.shape[2], tiling.columns),
        known=TangentRefs.of(attended, scoring, block_list.shape, tiling.width(v)),
        d_out=layout.output_like(q).update(shape=(*q.shape[:3], v.shape[3])),
    )

    def body(refs: _Refs, index: Array) -> None:
        item = order.item(index)
        (own,) = own_tiles(item, None, refs.own[:1], [refs.queries])
        mine, (band,) = bands_of(item, tiling)
        given = [x.at[item.sequence, band.rows, item.head] for x in refs.own]
        keys = [x.data for x in refs.stream.sources[:2]]
        first, start = refs.known.start(band, block_list.shape, given, keys)
        queries = own.destination.at[mine]
        dq = plgpu.load(given[1], layout=MATRIX, optimized=False)

        def step(
            walk: Walk, carry: tuple[Array, RowTotals], prefetch: Prefetch, *tiles: Ref
        ) -> tuple[Array, RowTotals]:
            (k, dk, v, dv), (sums, totals) = tiles, carry
            tile = band._replace(first_column=column_tile(walk.entry) * tiling.columns)
            mask, tangent = TileMask(refs.block_list, tile, walk.entry), first.at(tile)
            (products,) = mma.dots(queries, k)
            (d_products,) = mma.dots([dq], k, start=mma.dots(queries, dk))
            prefetch()
            weighed = tangent.weigh(products, mask)
            moved, totals = tangent.move(weighed, d_products, mask, totals, v.dtype)
            bands = mma.accumulate([sums], [tangent.factor(weighed[0], v.dtype)], dv)
            return mma.accumulate(bands, [moved], v)[0], totals

        pipeline = refs.stream.pipeline(refs.block_list, refs.real, item, q.shape[2], [own])
        sums, totals = pipeline.run(step, (matrix_of(0, tiling.width(v)), start))
        d_out = refs.known.finish(first, sums, totals)
        global_rows.store(d_out, refs.d_out.at[item.sequence, :, item.head], band.first_row)

    exact = needs_exact_math(scoring, q.dtype)
    done = launch_teams(body, refs, "jaxmask_mma_tangent", order.size, tiling, exact)
    return done.d_out, done.known.d_lse[..., : q.shape[1]].mT

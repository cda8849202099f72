"""The kernel for `jvp`: five MMAs a tile give the output's tangent, once the output is known."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._src.backends.gpu.common import layout, support
from jaxmask._src.backends.gpu.common.fragments import ROWS, Ref, transposed
from jaxmask._src.backends.gpu.common.launch import launch
from jaxmask._src.backends.gpu.common.scorer import needs_exact_math
from jaxmask._src.backends.gpu.common.tile import Tile
from jaxmask._src.backends.gpu.common.tile_mask import TileMask, load_span
from jaxmask._src.backends.gpu.common.tile_scheduler import TileScheduler
from jaxmask._src.backends.gpu.common.tile_tangent import RowTotals, TangentRefs
from jaxmask._src.backends.gpu.sm90.key_stream import KeyStream, Steps
from jaxmask._src.backends.gpu.sm90.persistent import ItemQueue, PersistentScheduler, Share
from jaxmask._src.backends.gpu.sm90.pipeline import Parcel, send, staging_for
from jaxmask._src.backends.gpu.sm90.tiles import Kind, Options, tangent_tile
from jaxmask._src.backends.gpu.sm90.warpgroups import CONSUMERS
from jaxmask._src.backends.gpu.sm90.wgmma import accumulator
from jaxmask._src.backends.padding import without_padding
from jaxmask._src.backends.protocol import Inputs, TangentArgs, Tangents
from jaxmask._src.planning.block_list import BlockList, column_tile


class _Refs(NamedTuple):
    own: tuple[Ref, Ref]  # The queries and their tangent.
    queue: ItemQueue
    stream: KeyStream
    block_list: BlockList
    known: TangentRefs
    d_out: Ref
    staging: Ref


def tangent(inputs: Inputs, given: TangentArgs) -> Tangents:
    query, key, value, visibility, scoring = inputs
    dim, value_dim = dims = support.width(key.shape[3]), support.width(value.shape[3])
    kind = Kind.of(visibility, query.shape[2] // key.shape[2], Options.of(scoring))
    shape, together = tangent_tile(max(dim, value_dim), kind)
    q, dq = (layout.tileable(x, ROWS, dim) for x in (query, given.dq))
    values = (without_padding(x, visibility.by_key) for x in (value, given.dv))
    k, dk = (layout.tileable(x, shape.columns, dim) for x in (key, given.dk))
    v, dv = (layout.tileable(x, shape.columns, value_dim) for x in values)
    block_list = visibility.block_list(shape)
    order = TileScheduler.of(q, k, block_list, together)
    d_out = layout.output_like(q).update(shape=(*q.shape[:3], value_dim))
    stages = 2 if dim > 64 else 4
    stream = KeyStream.of(k, v, shape.columns, dims, CONSUMERS, stages, tangents=(dk, dv))
    refs = _Refs(
        own=(q, dq),
        queue=ItemQueue.of([q, dq], stream, CONSUMERS, of_keys=2),
        stream=stream,
        block_list=block_list,
        known=TangentRefs.of(given.attended, scoring, shape, value_dim),
        d_out=d_out,
        staging=staging_for(d_out, value_dim, CONSUMERS, most=128),
    )

    def body(refs: _Refs) -> None:
        by_head = () if refs.known.anchors is None else (refs.known.anchors,)
        scheduler = PersistentScheduler(
            order, refs.queue, refs.own, refs.stream, refs.block_list, by_head
        )
        scheduler.run(functools.partial(_compute, refs, scheduler))

    exact = needs_exact_math(scoring, q.dtype)
    done = launch(
        body, refs, "jaxmask_tangent", order.persistent_blocks, CONSUMERS + 1, exact_math=exact
    )
    q_len = query.shape[1]
    return done.d_out[:, :q_len, :, : value.shape[3]], done.known.d_lse[..., :q_len].mT


def _compute(
    refs: _Refs, scheduler: PersistentScheduler, consumer: Array, share: Share, steps: Steps
) -> None:
    keys, values, own = refs.stream.keys, refs.stream.values, refs.queue.own
    width, dtype = refs.block_list.shape.columns, refs.d_out.dtype
    band = Tile(share.where, share.first_row, jnp.int32(0), width)
    span = load_span(refs.block_list.clauses[0], share.where, share.first_row)
    given = scheduler.own(consumer, share, 0), (refs.stream.k, refs.stream.tangents[0])
    first, start = refs.known.start(band, refs.block_list.shape, *given)
    plgpu.commit_smem()  # Keeps TMA behind its reads of the queries.
    for x in refs.known.out:
        plgpu.async_prefetch(x.at[share.tokens])

    def add(
        sums: Ref, step: Array, tile: Tile, totals: RowTotals, products: Ref, d_products: Ref
    ) -> RowTotals:
        q, dq = scheduler.own(consumer, share, step)
        k, dk = map(transposed, keys.contents(step))
        plgpu.wgmma(products, q, k)
        plgpu.wgmma(d_products, q, dk)
        plgpu.wgmma(d_products, dq, k)
        mask = TileMask(refs.block_list, tile, refs.stream.entry(step), span)
        tangent = first.at(tile)
        weighed = tangent.weigh(plgpu.wgmma_accumulator_load(products, wait_n=2), mask)
        v, dv = values.wait(step)
        plgpu.wgmma(sums, tangent.factor(weighed[0], dtype), dv)
        finished = plgpu.wgmma_accumulator_load(d_products, wait_n=1)
        keys.release(step)
        own.release(share.slot, when=step == steps.end - 1)
        moved, totals = tangent.move(weighed, finished, mask, totals, dtype)
        plgpu.wgmma(sums, moved, v)
        plgpu.wgmma_wait(0)
        values.release(step)
        return totals

    def skip(step: Array, totals: RowTotals) -> RowTotals:
        values.wait(step)
        keys.release(step)
        values.release(step)
        own.release(share.slot, when=step == steps.end - 1)
        return totals

    def accumulate(sums: Ref) -> tuple[RowTotals, Array]:
        def advance(step: Array, totals: RowTotals) -> RowTotals:
            keys.wait(step)
            tile = band._replace(first_column=column_tile(refs.stream.entry(step)) * width)
            compute = functools.partial(add, sums, step, tile, totals)
            return lax.cond(  # At a band's edge, a tile may be the other consumer's alone.
                tile.is_in_band(refs.block_list.clauses[0]),
                lambda: pl.run_scoped(compute, accumulator(width), accumulator(width)),
                lambda: skip(step, totals),
            )

        return lax.fori_loop(*steps, advance, start), sums[...]

    totals, sums = pl.run_scoped(accumulate, accumulator(refs.d_out.shape[3]))
    own.release(share.slot, when=steps.end == steps.first)
    d_out = refs.known.finish(first, sums, totals)
    send(Parcel(d_out, refs.staging.at[consumer], refs.d_out.at[share.tokens]))

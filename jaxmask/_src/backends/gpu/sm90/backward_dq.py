"""Backward dQ, the kernel over queries: a consumer owns a tile of dQ, and sums it in one order."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._src.backends.gpu.common import fragments, layout, query_stats
from jaxmask._src.backends.gpu.common.anchors import Anchors, drift
from jaxmask._src.backends.gpu.common.fragments import LANES, ROWS, Ref, transposed
from jaxmask._src.backends.gpu.common.launch import launch
from jaxmask._src.backends.gpu.common.query_stats import LEVEL, MINUS_DELTA, STATS, StatSources
from jaxmask._src.backends.gpu.common.scorer import Scorer, needs_exact_math
from jaxmask._src.backends.gpu.common.tile import Tile
from jaxmask._src.backends.gpu.common.tile_gradient import OperandGradients, TileGradient
from jaxmask._src.backends.gpu.common.tile_mask import TileMask, load_span
from jaxmask._src.backends.gpu.common.tile_scheduler import TileScheduler
from jaxmask._src.backends.gpu.sm90.key_stream import KeyStream, Steps
from jaxmask._src.backends.gpu.sm90.persistent import ItemQueue, PersistentScheduler, Share
from jaxmask._src.backends.gpu.sm90.pipeline import Parcel, finish_sending, send, staging_for
from jaxmask._src.backends.gpu.sm90.wgmma import accumulator
from jaxmask._src.planning.block_list import BlockList, column_tile
from jaxmask._src.scores.scoring import Scoring


class _Refs(NamedTuple):
    q: Ref
    queue: ItemQueue
    stream: KeyStream
    d_out: Ref
    stats: Ref | StatSources
    anchors: Anchors
    block_list: BlockList
    scoring: Scoring
    dq: Ref
    staging: Ref | None
    made_stats: Ref  # This and each consumer's part of it are None, unless the kernel makes them.
    own_stats: Ref


def backward_dq(
    inputs: layout.BackwardInputs,
    anchors: Anchors,
    block_list: BlockList,
    together: int,
    scoring: Scoring,
    operands: OperandGradients,
    dq_dtype: jnp.dtype,
) -> tuple[Array, Array]:
    """Gives dQ and the queries' statistics, which it makes if the inputs have only their sources.

    Those made here serve tiles of 64 queries. `together` heads go through a tile side by side.
    """
    (q, k, v, d_out, stats), (rows, columns) = inputs, block_list.shape[:2]
    consumers, dims = rows // ROWS * together, k.shape[3] + v.shape[3]
    order = TileScheduler.of(q, k, block_list, together)
    makes_stats = isinstance(stats, StatSources)

    def own(x: layout.BackwardInputs | _Refs) -> tuple[Ref, ...]:
        return x.q, x.d_out, *(x.stats.out if makes_stats else ())

    # Wide heads leave no room for a staging buffer, and the widest none for a second of values.
    room = (96 if makes_stats or dims > 384 else 128) << 10
    is_rounded = dq_dtype == q.dtype
    tokens = q.shape[1] if is_rounded else block_list.row_tiles * rows
    refs = _Refs(
        q=q,
        queue=ItemQueue.of(own(inputs), dims, consumers),
        stream=KeyStream.of(k, v, columns, consumers, room=room),
        d_out=d_out,
        stats=stats,
        anchors=anchors,
        block_list=block_list,
        scoring=layout.laid_out(scoring, block_list.shape),
        dq=jax.ShapeDtypeStruct((len(q), tokens, *q.shape[2:]), dq_dtype),
        staging=staging_for(q, consumers, most=64) if dims <= 256 and is_rounded else None,
        made_stats=stats.output if makes_stats else None,
        own_stats=plgpu.SMEM((consumers, len(STATS), ROWS), jnp.float32) if makes_stats else None,
    )

    def body(refs: _Refs) -> None:
        by_head = refs.anchors.indices, *(refs.stats.normaliser if makes_stats else ())
        queue, stream = refs.queue, refs.stream
        scheduler = PersistentScheduler(order, queue, own(refs), stream, refs.block_list, by_head)
        scheduler.run(_Kernel(refs, scheduler, operands).compute)

    exact = needs_exact_math(scoring, q.dtype)
    done = launch(
        body, refs, "jaxmask_backward_dq", order.persistent_blocks, consumers + 1, exact_math=exact
    )
    return done.dq, done.made_stats if makes_stats else stats


class _Kernel(NamedTuple):
    refs: _Refs
    scheduler: PersistentScheduler
    operands: OperandGradients

    def compute(self, consumer: Array, share: Share, steps: Steps) -> None:
        refs, own, anchors = self.refs, self.refs.queue.own, self.refs.anchors
        keys, values, width = refs.stream.keys, refs.stream.values, refs.block_list.shape.columns
        scorer, place = Scorer(refs.scoring, share.sequence), (share.where, share.first_row)
        span = load_span(refs.block_list.clauses[0], *place)
        # The anchors are loaded early, to hide the waits, unless dQ leaves no registers for them.
        found = anchors.find(*place) if refs.dq.shape[3] <= 128 else None
        stats = self._stats_of(consumer, share, scorer, is_loaded=steps.end > steps.first)
        correct = None if found is None else anchors.load(*place, found)
        first = TileGradient(scorer, self.operands, 0, Tile(*place, jnp.int32(0), width), stats)
        level, minus_delta = first.stat(LEVEL), first.stat(MINUS_DELTA)
        is_shifted = first.is_shifted()

        def differentiate(step: Array, products: Ref, d_weights: Ref) -> Array:
            q, d_out, *_ = self.scheduler.own(consumer, share, step)
            plgpu.wgmma(products, q, transposed(*keys.contents(step)))
            plgpu.wgmma(d_weights, d_out, transposed(*values.contents(step)))
            entry = refs.stream.entry(step)
            tile = Tile(*place, column_tile(entry) * width, width)
            mask, gradient = TileMask(refs.block_list, tile, entry, span), first.at(tile)
            finished = plgpu.wgmma_accumulator_load(products, wait_n=1)
            _, slopes = gradient.weigh(finished, mask, level, is_shifted)
            centred = d_weights[...] + minus_delta
            values.release(step)
            if refs.staging is not None:
                own.release(share.slot, when=step == steps.end - 1)
            return gradient.of_products(slopes, centred, lambda: minus_delta)

        def accumulate(dq: Ref) -> tuple[Array, Array]:
            def add(step: Array, row_sums: Array) -> Array:
                (k,), _ = keys.wait(step), values.wait(step)
                accumulators = accumulator(width), accumulator(width)
                d_scores = pl.run_scoped(functools.partial(differentiate, step), *accumulators)
                rounded = d_scores.astype(k.dtype)
                plgpu.wgmma(dq, rounded, k)
                row_sums += fragments.lane_sums(drift(scorer, d_scores, rounded))
                plgpu.wgmma_wait(0)
                keys.release(step)
                return row_sums

            return lax.fori_loop(*steps, add, fragments.matrix_of(0, LANES)), dq[...]

        row_sums, dq = pl.run_scoped(accumulate, accumulator(refs.dq.shape[3]))
        correct = correct or anchors.load(*place, anchors.find(*place))
        dq = correct(dq, row_sums.sum(axis=1)) * scorer.scale
        if refs.dq.dtype != refs.q.dtype:  # Shared memory has no room to stage float32.
            own.release(share.slot)
            refs.dq[share.tokens] = dq
            finish_sending()  # The next item overwrites the statistics.
        elif refs.staging is None:  # The buffer of the queries carries dQ out.
            send(Parcel(dq, own.buffers[0].at[share.slot, consumer], refs.dq.at[share.tokens]))
            finish_sending()
            own.release(share.slot)
        else:
            own.release(share.slot, when=steps.end == steps.first)
            send(Parcel(dq, refs.staging.at[consumer], refs.dq.at[share.tokens]))

    def _stats_of(self, consumer: Array, share: Share, scorer: Scorer, is_loaded: Array) -> Ref:
        refs, own = self.refs, (*share.where, slice(None), share.rows)
        if not isinstance(refs.stats, StatSources):
            return refs.stats.at[own]
        made = refs.own_stats.at[consumer]
        _, d_out, out, remainder = self.scheduler.own(consumer, share, 0)
        finish = refs.stats.begin(made, scorer, share.where, share.first_row, tile=ROWS)
        delta = functools.partial(query_stats.delta, d_out, out, remainder)
        finish(lax.cond(is_loaded, delta, lambda: fragments.per_row_of(0)))
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(made, refs.made_stats.at[own])
        return made

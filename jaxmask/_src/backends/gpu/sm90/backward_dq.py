"""Backward dQ, the kernel over queries: a consumer owns a tile of dQ, and sums it in one order."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._src.backends.gpu.common import fragments, layout, query_stats, support
from jaxmask._src.backends.gpu.common.anchors import Anchors, drift
from jaxmask._src.backends.gpu.common.fragments import LANES, ROWS, Ref, transposed
from jaxmask._src.backends.gpu.common.launch import launch
from jaxmask._src.backends.gpu.common.padding import Padding
from jaxmask._src.backends.gpu.common.query_stats import LEVEL, MINUS_DELTA, STATS, StatSources
from jaxmask._src.backends.gpu.common.scorer import Scorer, needs_exact_math
from jaxmask._src.backends.gpu.common.tile import Tile, load_rows
from jaxmask._src.backends.gpu.common.tile_gradient import OperandGradients, TileGradient
from jaxmask._src.backends.gpu.common.tile_mask import TileMask, load_span
from jaxmask._src.backends.gpu.common.tile_scheduler import TileScheduler
from jaxmask._src.backends.gpu.sm90.halves import Halves, joined, own_dims
from jaxmask._src.backends.gpu.sm90.key_stream import KeyStream, Steps
from jaxmask._src.backends.gpu.sm90.persistent import ItemQueue, PersistentScheduler, Share
from jaxmask._src.backends.gpu.sm90.pipeline import Parcel, finish_sending, send_tokens, staging_for
from jaxmask._src.backends.gpu.sm90.tiles import is_wide
from jaxmask._src.backends.gpu.sm90.tokens import Tokens
from jaxmask._src.backends.gpu.sm90.warpgroups import clear_for_mma, clearing
from jaxmask._src.backends.gpu.sm90.wgmma import accumulator
from jaxmask._src.backends.protocol import Inputs
from jaxmask._src.planning.block_list import BlockList, TileShape, column_tile, must_check
from jaxmask._src.scores.scoring import Scoring


class _Refs(NamedTuple):
    q: Ref
    queue: ItemQueue
    stream: KeyStream
    d_out: Ref
    stats: Ref | StatSources
    anchors: Anchors
    block_list: BlockList
    query_padding: Padding | None
    key_padding: Padding | None
    meeting: Ref | None
    scoring: Scoring
    dq: Ref
    staging: Ref | None
    made_stats: Ref  # This and each consumer's part of it are None, unless the kernel makes them.
    own_stats: Ref
    halves: Halves | None


def backward_dq(
    call: Inputs,
    inputs: layout.BackwardInputs,
    anchors: Anchors,
    shape: TileShape,
    together: int,
    operands: OperandGradients,
    dq_dtype: jnp.dtype,
) -> tuple[Array, Array]:
    """Gives dQ and the queries' statistics, which it makes if the inputs have only their sources.

    Those made here serve tiles of 64 queries. `together` heads go through a tile side by side.
    """
    (q, k, v, d_out, stats), (rows, columns) = inputs, shape[:2]
    *_, visibility, scoring = call
    block_list = visibility.block_list(shape)
    assert block_list.row_tiles * rows <= anchors.indices.shape[2], "No load checks its bounds."
    dim, value_dim = widths = support.width(k.shape[3]), support.width(v.shape[3])
    consumers, dims, halves = rows // ROWS * together, dim + value_dim, Halves.of(q)
    order = TileScheduler.of(q, k, block_list, together)
    makes_stats = isinstance(stats, StatSources)

    def own(x: layout.BackwardInputs | _Refs) -> tuple[Ref, ...]:
        return x.q, x.d_out, *(x.stats.out if makes_stats else ())

    # Wide heads leave no room for a staging buffer, and the widest none for a second of values.
    room = (64 if halves else 96 if makes_stats or dims > 384 else 128) << 10
    is_staged = dims <= 256 and dq_dtype == q.dtype
    stream = KeyStream.of(k, v, columns, widths, consumers, room=room, like=columns)
    clears = not is_wide(max(widths))  # Wide heads come with their padding zeroed.
    key_padding = Padding.of(visibility.by_key, k.shape[2], columns) if clears else None
    refs = _Refs(
        q=q,
        queue=ItemQueue.of(own(inputs), stream, consumers),
        stream=stream,
        d_out=d_out,
        stats=stats,
        anchors=anchors,
        block_list=block_list,
        query_padding=Padding.of(visibility.by_query, q.shape[2], rows) if clears else None,
        key_padding=key_padding,
        meeting=key_padding and plgpu.Barrier(num_arrivals=consumers),
        scoring=layout.laid_out(scoring, shape),
        dq=jax.ShapeDtypeStruct(q.shape, dq_dtype),
        staging=staging_for(q, dim, consumers, most=64 * is_staged),
        made_stats=stats.output if makes_stats else None,
        own_stats=plgpu.SMEM((consumers, len(STATS), ROWS), jnp.float32) if makes_stats else None,
        halves=halves,
    )

    def body(refs: _Refs) -> None:
        by_head = refs.anchors.indices, *(refs.stats.normaliser if makes_stats else ())
        queue, stream = refs.queue, refs.stream
        scheduler = PersistentScheduler(order, queue, own(refs), stream, refs.block_list, by_head)
        scheduler.run(_Kernel(refs, scheduler, operands).compute)

    grid = "jaxmask_backward_dq", order.persistent_blocks, consumers + 1
    exact = needs_exact_math(scoring, q.dtype)
    done = launch(body, refs, *grid, exact_math=exact, in_pairs=order.is_halved)
    return done.dq, done.made_stats if makes_stats else stats


class _Kernel(NamedTuple):
    refs: _Refs
    scheduler: PersistentScheduler
    operands: OperandGradients

    def compute(self, consumer: Array, share: Share, steps: Steps) -> None:
        refs, own, anchors = self.refs, self.refs.queue.own, self.refs.anchors
        keys, values, width = refs.stream.keys, refs.stream.values, refs.block_list.shape.columns
        scorer, place = Scorer(refs.scoring, share.sequence), (share.where, share.first_row)
        span, halves = load_span(refs.block_list.clauses[0], *place), refs.halves
        dims = own_dims(refs.q, own.width), own.width
        # The anchors are loaded early, to hide the waits, unless dQ leaves no registers for them.
        found = anchors.find(*place) if own.width <= 128 else None
        self._clear_queries(consumer, share, is_loaded=steps.end > steps.first)
        stats = self._stats_of(consumer, share, scorer, is_loaded=steps.end > steps.first)
        correct = None if found is None else anchors.load(*place, found, *dims)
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
            finished = joined(halves, plgpu.wgmma_accumulator_load(products, wait_n=1), consumer)
            sent = halves and halves.send(d_weights[...], consumer, 1)
            _, slopes = gradient.weigh(finished, mask, level, is_shifted)
            whole = halves.whole(sent, consumer, 1) if halves and sent is not None else None
            centred = (d_weights[...] if whole is None else whole) + minus_delta
            values.release(step)
            if refs.staging is not None:
                own.release(share.slot, when=step == steps.end - 1)
            return gradient.of_products(slopes, centred, lambda: minus_delta)

        def accumulate(dq: Ref) -> tuple[Array, Array]:
            def add(step: Array, row_sums: Array) -> Array:
                (k,), (v,) = keys.wait(step), values.wait(step)
                self._clear_keys(consumer, share, step, k, v)
                accumulators = accumulator(width), accumulator(width)
                d_scores = pl.run_scoped(functools.partial(differentiate, step), *accumulators)
                rounded = d_scores.astype(k.dtype)
                plgpu.wgmma(dq, rounded, k)
                row_sums += fragments.lane_sums(drift(scorer, d_scores, rounded))
                plgpu.wgmma_wait(0)
                keys.release(step)
                return row_sums

            return lax.fori_loop(*steps, add, fragments.matrix_of(0, LANES)), dq[...]

        row_sums, dq = pl.run_scoped(accumulate, accumulator(own.width))
        correct = correct or anchors.load(*place, anchors.find(*place), *dims)
        dq = correct(dq, row_sums.sum(axis=1)) * scorer.scale
        tokens = Tokens(refs.dq, *share.tokens)
        if refs.staging is not None:
            own.release(share.slot, when=steps.end == steps.first)
            send_tokens(Parcel(dq, refs.staging.at[consumer], tokens))
        else:  # The buffer of the queries carries dQ out, unless that is in float32.
            queries = own.buffers[0].at[share.slot, consumer]
            send_tokens(Parcel(dq, queries if refs.dq.dtype == refs.q.dtype else None, tokens))
            finish_sending()  # The next item overwrites the statistics too.
            own.release(share.slot)

    def _clear_queries(self, consumer: Array, share: Share, is_loaded: Array) -> None:
        if (padding := self.refs.query_padding) is not None:
            real = load_rows(padding.real, share.where, share.first_row)
            q, d_out, *_ = self.scheduler.own(consumer, share, 0)
            tile = lax.div(share.first_row, jnp.int32(padding.tile))
            is_needed = is_loaded & padding.is_in(share.where, tile)
            pl.when(is_needed)(lambda: clear_for_mma(real, q, d_out))

    def _clear_keys(self, consumer: Array, share: Share, step: Array, *buffers: Ref) -> None:
        if (padding := (refs := self.refs).key_padding) is not None:
            entry, where = refs.stream.entry(step), refs.stream.where(share.where, refs.q.shape[2])
            clear = functools.partial(clearing, padding, where, column_tile(entry), consumer)
            pl.when(must_check(entry))(lambda: clear(refs.meeting)(*buffers))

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

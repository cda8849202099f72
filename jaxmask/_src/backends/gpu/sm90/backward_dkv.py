"""Backward dKV, the kernel over keys: four MMAs a tile give dK and dV, and a fifth may give dQ.

Each consumer has 64 of the block's keys, and their dK and dV in registers. `DqMma` makes dQ.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._src.backends.gpu.common import mailboxes
from jaxmask._src.backends.gpu.common.fragments import ROWS, WARP, Ref, opaque_zero, transposed
from jaxmask._src.backends.gpu.common.launch import launch
from jaxmask._src.backends.gpu.common.layout import BackwardInputs, laid_out
from jaxmask._src.backends.gpu.common.padding import Padding
from jaxmask._src.backends.gpu.common.query_stats import LEVEL, MINUS_DELTA
from jaxmask._src.backends.gpu.common.scorer import Scorer, needs_exact_math
from jaxmask._src.backends.gpu.common.splits import store_or_add
from jaxmask._src.backends.gpu.common.tile_gradient import BIAS, OperandGradients, TileGradient
from jaxmask._src.backends.gpu.common.tile_mask import ThreadSpan, TileMask, load_span
from jaxmask._src.backends.gpu.sm90 import dq_zeroing
from jaxmask._src.backends.gpu.sm90.bias_sums import BiasSums
from jaxmask._src.backends.gpu.sm90.dq_accumulator import DqAccumulator
from jaxmask._src.backends.gpu.sm90.dq_mma import DqMma, DqRefs
from jaxmask._src.backends.gpu.sm90.key_queue import Jobs, KeyQueue, do_all
from jaxmask._src.backends.gpu.sm90.key_schedule import KeySchedule
from jaxmask._src.backends.gpu.sm90.key_stream import Steps
from jaxmask._src.backends.gpu.sm90.pipeline import finish_sending
from jaxmask._src.backends.gpu.sm90.query_stream import QueryPipelines, QueryStream, Visit
from jaxmask._src.backends.gpu.sm90.strategy import Buffers, Strategy
from jaxmask._src.backends.gpu.sm90.tokens import Tokens
from jaxmask._src.backends.gpu.sm90.warpgroups import CONSUMERS, clearing, meet, specialise
from jaxmask._src.backends.gpu.sm90.wgmma import accumulator
from jaxmask._src.planning.block_list import BlockList, TileShape, column_tile
from jaxmask._src.planning.visibility import Visibility
from jaxmask._src.scores.scoring import Scoring
from jaxmask._src.terms.terms import has_edges


class _Refs(NamedTuple):
    inputs: BackwardInputs
    block_list: BlockList
    listed: Ref | None  # The jobs of a `SplitSchedule`.
    queue: KeyQueue | None
    query_padding: Padding | None
    key_padding: Padding | None
    scoring: Scoring
    gradients: tuple[Ref, Ref]  # dK and dV, each with a part for every even split.
    pipelines: QueryPipelines
    meeting: Ref
    dq: DqRefs | None
    bias_sums: Ref | None


def backward_dkv(
    inputs: BackwardInputs,
    visibility: Visibility,
    shape: TileShape,
    scoring: Scoring,
    operands: OperandGradients,
    strategy: Strategy,
) -> tuple[DqAccumulator | None, Array, Array]:
    block_list = visibility.block_list(shape)
    schedule = KeySchedule.of(inputs, block_list, strategy, operands.allows_splits)
    buffers = Buffers.of(strategy, inputs.q, inputs.k, inputs.v)
    dq = DqRefs.of(inputs, shape, scoring) if strategy is Strategy.SINGLE_PASS else None
    listed, sums_bias = schedule.splits and schedule.splits.jobs, strategy is Strategy.SHARED_BIAS
    blocks = schedule.blocks(learns=bool(operands.wanted), is_unmasked=visibility.hides_nothing)
    is_resident, contributors = blocks < schedule.size, CONSUMERS + 1 if dq else 0
    refs = _Refs(
        inputs=inputs,
        block_list=block_list,
        listed=listed,
        queue=KeyQueue.of(listed, CONSUMERS + 1, is_strided=sums_bias) if is_resident else None,
        query_padding=Padding.of(visibility.by_query, inputs.q.shape[2], shape.columns),
        key_padding=Padding.of(visibility.by_key, inputs.k.shape[2], shape.rows),
        scoring=laid_out(scoring, shape),
        gradients=(schedule.even.output_like(inputs.k), schedule.even.output_like(inputs.v)),
        pipelines=QueryPipelines.of(inputs, shape, buffers.queries, contributors, buffers.keys),
        meeting=plgpu.Barrier(num_arrivals=CONSUMERS),
        dq=dq,
        bias_sums=mailboxes.of(buffers.bias_sums, shape.columns) if sums_bias else None,
    )

    def body(refs: _Refs) -> None:
        def stream_of(index: Array, *split: Array) -> QueryStream:
            item, own = schedule.job(index, *split)
            return QueryStream(item, refs.inputs, refs.block_list, refs.pipelines, own)

        def consume(consumer: Array) -> None:
            refs.pipelines.own.release_all()
            refs.pipelines.queries.release_all()
            if refs.dq is not None:
                refs.dq.prepare(consumer)
                refs.pipelines.queries.contribute(0)

            def work(stream: QueryStream, steps: Steps) -> None:
                _Kernel(refs, stream, operands, strategy).consume(consumer, steps)

            do_jobs = functools.partial(do_all, jobs, refs.queue, work)
            if sums_bias:
                first = stream_of(lax.axis_index("block"))
                BiasSums(refs.bias_sums, first, operands, consumer).around(do_jobs)
            else:
                do_jobs()
            finish_sending()

        jobs = Jobs(schedule.size, refs.listed, stream_of)
        specialise(functools.partial(_produce, refs, jobs), consume)

    exact = needs_exact_math(scoring, inputs.q.dtype)
    done = launch(body, refs, "jaxmask_backward_dkv", blocks, CONSUMERS + 1, exact_math=exact)
    dk, dv = schedule.collect(done.gradients, inputs.k.dtype)
    return done.dq and done.dq.accumulated, dk, dv


def _produce(refs: _Refs, jobs: Jobs) -> None:
    """Two warps zero dQ, one loads the queries, and the last loads the keys and takes the jobs."""
    queue, dq, (own, queries, _) = refs.queue, refs.dq, refs.pipelines

    def zero(warp: Array, stream: QueryStream, steps: Steps) -> None:
        if dq is not None:
            dq.zeroing.run_ahead(warp, stream, steps.first, dq.accumulated)

    def load_queries(stream: QueryStream, steps: Steps) -> None:
        def load(step: Array, visit: Visit) -> None:
            stream.load(step, visit, WARP)
            if dq is not None:
                dq.zeroing.admit(queries, step)

        stream.each_step(load, steps.first)

    def load_keys(stream: QueryStream, steps: Steps) -> None:
        pl.when(steps.end > steps.first)(stream.prefetch_own)
        own.acquire(stream.turn)
        load, skip = functools.partial(stream.load_own, WARP), lambda: own.skip(stream.turn)
        lax.cond(steps.end > steps.first, load, skip)
        if queue is not None:
            queue.post_next(jobs, stream.turn)

    def close(step: Array) -> None:
        for act in (queries.acquire, queries.skip, queries.contribute):
            act(step)

    def work(stream: QueryStream, steps: Steps) -> None:
        @plgpu.warp_map
        def _(warp: Array) -> None:
            pl.when(warp < dq_zeroing.WARPS)(lambda: zero(warp, stream, steps))
            pl.when(warp == 2)(lambda: load_queries(stream, steps))
            pl.when(warp == 3)(lambda: load_keys(stream, steps))

    if dq is not None:
        dq.zeroing.prepare()
    end = do_all(jobs, queue, work)
    if dq is not None:  # The consumers have contributed to one more step. No barrier may stay open.
        plgpu.warp_map(lambda warp: pl.when(warp == 2)(lambda: close(end)))


class _Kernel(NamedTuple):
    refs: _Refs
    stream: QueryStream
    operands: OperandGradients
    strategy: Strategy
    span: ThreadSpan | None = None  # Once a consumer holds it in registers.

    def consume(self, consumer: Array, steps: Steps) -> None:
        refs, item, dq = self.refs, self.stream.item, self._dq_of(consumer)
        scorer = Scorer(refs.scoring, item.sequence)
        clear = clearing(refs.key_padding, item.where, item.tile, consumer, refs.meeting)
        kernel = self._replace(span=self._held_span(consumer) if scorer.is_bare else None)
        clear(*refs.pipelines.own.wait(self.stream.turn))

        def accumulate(dk: Ref, dv: Ref) -> tuple[Visit, Array, Array]:
            step = functools.partial(kernel._step_or_skip, consumer, scorer, dk, dv)
            nothing = Visit(jnp.int32(-1), jnp.int32(0))
            return lax.fori_loop(*steps, step, nothing), dk[...], dv[...]

        totals = (accumulator(x.shape[-1]) for x in refs.pipelines.own.buffers)
        last, dk, dv = pl.run_scoped(accumulate, *totals)
        if dq is not None:
            meet(refs.meeting)
            finish_sending()
            dq.stage(dq.start(steps.end - 1))
            dq.send(last)
        refs.pipelines.own.release(self.stream.turn)
        self._write(consumer, dk * scorer.scale, dv)

    def _held_span(self, consumer: Array) -> ThreadSpan | None:
        """Spares each partial tile a load. Options need the four registers more."""
        span, item = self.refs.block_list.clauses[0], self.stream.item
        if any(x.shape[1] > 1 for x in jax.tree.leaves(span)):  # The block's heads differ.
            return None
        _, keys, _ = self.stream.own_tokens
        return load_span(span, item.where, keys.start + consumer * ROWS)

    def _step_or_skip(
        self, consumer: Array, scorer: Scorer, dk: Ref, dv: Ref, step: Array, last: Visit
    ) -> Visit:
        stream, queries = self.stream, self.refs.pipelines.queries
        queries.wait(step)
        compute = functools.partial(self._step, consumer, scorer, dk, dv, step, last)
        span, may_meet = stream.block_list.clauses[0], self.refs.query_padding is not None
        if self.strategy.has_short_tiles and has_edges(span) and not may_meet:
            visit = stream.visit(step)
            tile = stream.tile(visit, consumer * ROWS)
            lax.cond(tile.is_in_band(span), compute, lambda: visit)
        else:
            visit = compute()
        queries.release(step)
        return visit

    def _step(
        self, consumer: Array, scorer: Scorer, dk: Ref, dv: Ref, step: Array, last: Visit
    ) -> Visit:
        """Also computes the `last` step's dQ: so late, neither consumer waits for the other."""
        consumer, queries = consumer + opaque_zero(step), self.refs.pipelines.queries
        q, d_out, stats = queries.contents(step)
        mine, width, dq = pl.ds(consumer * ROWS, ROWS), q.shape[0], self._dq_of(consumer)
        weigh = functools.partial(self._weigh, consumer, scorer, step)
        visit, weights, slopes = pl.run_scoped(weigh, accumulator(width))
        tile = self.stream.tile(visit, mine.start)
        gradient = TileGradient(scorer, self.operands, consumer, tile, stats)
        minus_delta = functools.partial(gradient.stat, MINUS_DELTA)

        def differentiate(centred: Ref) -> tuple[Array, dict[int, Array]]:
            centred[...] = minus_delta()  # In place of zeros and a subtraction.
            _, v = self.stream.own(step)
            plgpu.wgmma(centred, v.at[mine], transposed(d_out))
            if dq is not None:
                dq.send(last)
            return gradient.of_inputs(slopes, centred[...], minus_delta)

        unrounded, d_operands = pl.run_scoped(differentiate, accumulator(width))
        d_scores = unrounded.astype(q.dtype)
        if dq is not None:
            dq.keep(step, scorer, unrounded, d_scores)
        weights = gradient.weights_from(slopes) if weights is None else weights
        plgpu.wgmma(dv, weights.astype(q.dtype), d_out)
        plgpu.wgmma(dk, d_scores, q)
        plgpu.commit_smem()  # Also keeps TMA behind the reads of `stats`.
        if dq is not None:
            queries.contribute(step + 1)
        # Only now, as a commit would wait for the atomics.
        if (sums := self.refs.bias_sums) is not None:
            BiasSums(sums, self.stream, self.operands, consumer).add(visit, d_operands.pop(BIAS))
        gradient.add(d_operands)
        plgpu.wgmma_wait(0)
        return visit

    def _weigh(
        self, consumer: Array, scorer: Scorer, step: Array, products: Ref
    ) -> tuple[Visit, Array | None, list[Array]]:
        """Gives a step's visit, weights and their slopes, and stages the last step's dQ."""
        refs, stream, dq = self.refs, self.stream, self._dq_of(consumer)
        (q, d_out, stats), first_row = refs.pipelines.queries.contents(step), consumer * ROWS
        visit = stream.visit(step)
        tile = stream.tile(visit, first_row)
        gradient = TileGradient(scorer, self.operands, consumer, tile, stats)
        # If the scores leave the registers for it, the level is loaded ahead of the MMAs, and dQ
        # is computed under the exponentials.
        early_level = gradient.stat(LEVEL) if scorer.is_bare else None
        before = dq.start(step - 1) if dq and not scorer.is_bare else None
        k, _ = stream.own(step)
        plgpu.wgmma(products, k.at[pl.ds(first_row, ROWS)], transposed(q))
        after = dq.start(step - 1) if dq and scorer.is_bare else None
        mask, gradient = TileMask(refs.block_list, tile, visit.entry, self.span), gradient.at(tile)
        is_shifted, column = gradient.is_shifted(), column_tile(visit.entry)
        clear = clearing(refs.query_padding, tile.where, column, consumer, refs.meeting)

        if dq:
            finish_sending()
        if dq and before:
            dq.stage(before, later_mmas=1)
        level = gradient.stat(LEVEL) if early_level is None else early_level
        finished = plgpu.wgmma_accumulator_load(products, wait_n=0 if after is None else 1)
        weights, slopes = gradient.weigh(finished, mask, level, is_shifted)
        if dq and after:
            dq.stage(after)
        clear(q, d_out, are_in_use=True)
        # Rounding early frees registers, unless the weights are their own slopes.
        return visit, None if scorer.has_known_sums else weights.astype(q.dtype), slopes

    def _dq_of(self, consumer: Array) -> DqMma | None:
        return self.refs.dq and DqMma(self.refs.dq, self.stream, consumer)

    def _write(self, consumer: Array, dk: Array, dv: Array) -> None:
        refs, split, mine = self.refs, self.stream.split, pl.ds(consumer * ROWS, ROWS)

        def store(part: Array | int) -> None:
            sequence, keys, head = self.stream.own_tokens
            tokens = sequence, pl.ds(keys.start + mine.start, ROWS), head
            for total, out in zip((dk, dv), refs.gradients, strict=True):
                Tokens(out.at[part], *tokens).store(total)

        def add(destinations: tuple[Ref, ...]) -> None:
            for total, destination in zip((dk, dv), destinations, strict=True):
                plgpu.atomic_add(destination.at[mine], total[:, : destination.shape[1]])

        store_or_add(split, store, add)

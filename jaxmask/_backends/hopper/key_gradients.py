"""The backward kernel over keys: five products a tile give dK, dV and dQ.

Each consumer has 64 of the block's keys, and their dK and dV in registers. `DqProduct` makes dQ.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._backends.hopper.buffers import finish_sending, meet
from jaxmask._backends.hopper.dq_product import DqProduct, DqScratch
from jaxmask._backends.hopper.fragments import ROWS, Ref, accumulator, opaque_zero, transposed
from jaxmask._backends.hopper.launch import CONSUMERS, launch, specialise
from jaxmask._backends.hopper.long_walks import LongWalks
from jaxmask._backends.hopper.padding import Padding, clearing
from jaxmask._backends.hopper.per_query import LEVEL, MINUS_DELTA
from jaxmask._backends.hopper.query_stream import QueryRings, QueryStream, Ticket
from jaxmask._backends.hopper.query_sums import QuerySums
from jaxmask._backends.hopper.scorer import Scorer
from jaxmask._backends.hopper.scouts import Scouts
from jaxmask._backends.hopper.tile import ThreadSpan, TileMask, laid_out, load_span
from jaxmask._backends.hopper.tile_gradient import BackwardInputs, OperandGradients, TileGradient
from jaxmask._backends.hopper.work_order import WorkOrder
from jaxmask._planning.plan import Visibility
from jaxmask._planning.tile_shapes import TileShape
from jaxmask._planning.walk import Walk, column_tile
from jaxmask._scores.scoring import Scoring


class _Scratch(NamedTuple):
    rings: QueryRings
    meeting: Ref
    dq: DqScratch | None = None
    scouts: Any = None

    @classmethod
    def of(
        cls, inputs: BackwardInputs, shape: TileShape, scoring: Scoring, with_dq: bool
    ) -> "_Scratch":
        meeting = plgpu.Barrier(num_arrivals=CONSUMERS)
        if not with_dq:  # With room for more stages, the consumers may drift apart: 10% faster.
            return cls(QueryRings.of(inputs, shape, stages=4), meeting)
        rings = QueryRings.of(inputs, shape, stages=2, contributors=CONSUMERS + 1)
        return cls(rings, meeting, DqScratch.of(inputs.k, shape, scoring), Scouts.scratch())


def key_gradients(
    inputs: BackwardInputs,
    visibility: Visibility,
    shape: TileShape,
    scoring: Scoring,
    operands: OperandGradients,
    *,
    with_dq: bool,
    skips: bool,
) -> tuple[QuerySums | None, Array, Array]:
    """With `skips`, which needs no dQ and no padding, a consumer leaves out what its band hides."""
    (q, k, v), walk, (keys, queries) = inputs[:3], visibility.walk(shape), shape[:2]
    (batch, _, heads, _), kv_heads = q.shape, k.shape[2]
    order = WorkOrder(batch, kv_heads, kv_heads, walk.row_tiles, last_tile_first=False)
    sums = QuerySums.of(q, queries) if with_dq else None
    long_walks = LongWalks.of(order, walk, inputs) if with_dq else None

    def body(inputs: BackwardInputs, walk: Walk, jobs: Ref | None, *refs: Any) -> None:
        *refs_before, tiles, scratch = refs
        index, piece, totals = lax.axis_index("block"), None, None
        if long_walks is not None:
            index, piece, totals = long_walks.job(jobs, index)

        @pl.when(long_walks is None or index >= 0)
        def _() -> None:
            stream = QueryStream(order.item(index), inputs, walk, scratch.rings, piece)
            dq = sums and sums._replace(tiles=tiles)
            kernel = _Kernel(stream, scratch, dq, totals, skips, operands, *refs_before)
            specialise(kernel.produce, kernel.consume)

    scratch = _Scratch.of(inputs, shape, scoring, with_dq)
    outputs = *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (k, v)), sums and sums.tiles
    blocks = order.size if long_walks is None else long_walks.jobs.shape[1]
    dk, dv, tiles = launch(body, "jaxmask_key_gradients", blocks, outputs, scratch)(
        inputs,
        walk,
        long_walks and long_walks.jobs,
        Padding.of(visibility.by_query, heads, queries),
        Padding.of(visibility.by_key, kv_heads, keys),
        laid_out(scoring, shape),
    )
    if long_walks is not None:
        dk, dv = long_walks.fill_in(dk, dv)
    return sums and sums._replace(tiles=tiles), dk, dv


class _Kernel(NamedTuple):
    stream: QueryStream
    scratch: _Scratch
    dq: QuerySums | None
    totals: tuple[Ref, Ref] | None  # Where a piece of a walk adds its dK and dV.
    skips: bool
    operands: OperandGradients
    query_padding: Padding | None
    key_padding: Padding | None
    scoring: Scoring
    dk: Ref
    dv: Ref
    span: ThreadSpan | None = None  # Once a consumer holds it in registers.

    def produce(self) -> None:
        if self.dq is None:
            self.stream.produce()
        else:
            self.scratch.scouts.produce(self.stream, self.dq)

    def consume(self, consumer: Array) -> None:
        stream, (rings, meeting, *_), dq = self.stream, self.scratch, self._dq_of(consumer)
        rings.queries.release_all()
        if dq is not None:
            dq.prepare()
        scorer, steps = Scorer(self.scoring, stream.item.sequence), stream.steps()
        clear = clearing(self.key_padding, stream.item.where, stream.item.tile, consumer, meeting)
        kernel = self._replace(span=self._held_span(consumer) if scorer.is_bare else None)
        clear(*rings.own.wait(0))

        def accumulate(dk: Ref, dv: Ref) -> tuple[Ticket, Array, Array]:
            step = functools.partial(kernel._step_or_skip, consumer, scorer, dk, dv)
            return lax.fori_loop(0, steps, step, (jnp.int32(-1), jnp.int32(0))), dk[...], dv[...]

        if dq is not None:
            rings.queries.contribute(0)
        totals = (accumulator(x.shape[3]) for x in (self.dk, self.dv))
        last, dk, dv = pl.run_scoped(accumulate, *totals)
        rings.queries.wait(steps)
        if dq is not None:
            dq.stage(dq.start(steps - 1))
            dq.send(last)
        self._write(consumer, dk * scorer.scale, dv)
        finish_sending()

    def _held_span(self, consumer: Array) -> ThreadSpan | None:
        """Saves 2 to 5% where many tiles are partial. Options need the four registers more."""
        span, item = self.stream.walk.clauses[0], self.stream.item
        if any(x.shape[1] > 1 for x in jax.tree.leaves(span)):  # The block's heads differ.
            return None
        return load_span(span, item.where, self.stream.own_tokens[1].start + consumer * ROWS)

    def _step_or_skip(
        self, consumer: Array, scorer: Scorer, dk: Ref, dv: Ref, step: Array, last: Ticket
    ) -> Ticket:
        stream, ring = self.stream, self.scratch.rings.queries
        ring.wait(step)
        compute = functools.partial(self._step, consumer, scorer, dk, dv, step, last)
        if self.skips:
            ticket = stream.ticket(step)
            is_seen = stream.is_in_band(stream.tile(ticket, consumer * ROWS))
            lax.cond(is_seen, compute, lambda: ticket)
        else:
            ticket = compute()
        ring.release(step)
        return ticket

    def _step(
        self, consumer: Array, scorer: Scorer, dk: Ref, dv: Ref, step: Array, last: Ticket
    ) -> Ticket:
        """Also computes the `last` step's dQ: so late, neither consumer waits for the other."""
        consumer, ring = consumer + opaque_zero(step), self.scratch.rings.queries
        q, d_out, per_query = ring.contents(step)
        mine, width = pl.ds(consumer * ROWS, ROWS), q.shape[0]
        weigh = functools.partial(self._weigh, consumer, scorer, step)
        dq = self._dq_of(consumer)
        ticket, weights, slopes = pl.run_scoped(weigh, accumulator(width))
        tile = self.stream.tile(ticket, mine.start)
        gradient = TileGradient(scorer, self.operands, consumer, tile, per_query)
        minus_delta = functools.partial(gradient.field, MINUS_DELTA)

        def differentiate(centred: Ref) -> Array:
            centred[...] = minus_delta()  # In place of zeros and a subtraction: 4% faster.
            plgpu.wgmma(centred, self.stream.own(step)[1].at[mine], transposed(d_out))
            if dq is not None:
                dq.send(last)
            return gradient.of_products(slopes, centred[...], minus_delta)

        unrounded = pl.run_scoped(differentiate, accumulator(width))
        d_scores = unrounded.astype(q.dtype)
        if dq is not None:
            dq.keep(step, d_scores)
        plgpu.wgmma(dv, weights.astype(q.dtype), d_out)
        plgpu.wgmma(dk, d_scores, q)
        plgpu.commit_smem()  # Also keeps the copy engine behind the reads of `per_query`.
        if dq is not None:
            ring.contribute(step + 1)
            dq.add_drift(gradient, unrounded, d_scores)
            finish_sending()
        plgpu.wgmma_wait(0)
        return ticket

    def _weigh(
        self, consumer: Array, scorer: Scorer, step: Array, products: Ref
    ) -> tuple[Ticket, Array, list[Array]]:
        """Gives a step's ticket, weights and their slopes, and stages the last step's dQ."""
        stream, (rings, meeting, *_) = self.stream, self.scratch
        (q, d_out, per_query), first_row = rings.queries.contents(step), consumer * ROWS
        ticket = stream.ticket(step)
        tile = stream.tile(ticket, first_row)
        gradient = TileGradient(scorer, self.operands, consumer, tile, per_query)
        # If the scores leave the registers for it, the level is loaded ahead of the products, and
        # dQ is computed under the exponentials. Each gains 2 to 10%.
        early_level = gradient.field(LEVEL) if scorer.is_bare else None
        dq = self._dq_of(consumer)
        before = dq.start(step - 1) if dq and not scorer.is_bare else None
        plgpu.wgmma(products, stream.own(step)[0].at[pl.ds(first_row, ROWS)], transposed(q))
        after = dq.start(step - 1) if dq and scorer.is_bare else None
        mask = TileMask(stream.walk, tile, ticket[0], self.span)
        is_shifted = gradient.is_shifted()
        clear = clearing(self.query_padding, tile.where, column_tile(ticket[0]), consumer, meeting)

        if dq and before:
            dq.stage(before, later_products=1)
        level = gradient.field(LEVEL) if early_level is None else early_level
        finished = plgpu.wgmma_accumulator_load(products, wait_n=0 if after is None else 1)
        weights, slopes = gradient.weigh(finished, mask, level, is_shifted)
        if dq and after:
            dq.stage(after)
        clear(q, d_out)
        # Rounding early frees registers, unless the weights are their own slopes.
        return ticket, weights if scorer.is_bare else weights.astype(q.dtype), slopes

    def _dq_of(self, consumer: Array) -> DqProduct | None:
        if self.dq is None or self.scratch.dq is None:
            return None
        return DqProduct(self.stream, self.scratch.dq, self.dq, consumer)

    def _write(self, consumer: Array, dk: Array, dv: Array) -> None:
        stream, mine = self.stream, pl.ds(consumer * ROWS, ROWS)

        def store() -> None:
            # The buffers of K and V carry the results out, once both consumers are done with them.
            meet(self.scratch.meeting)
            sequence, keys, head = stream.own_tokens
            tokens = sequence, pl.ds(keys.start + mine.start, ROWS), head
            buffers, outs = stream.rings.own.contents(0), (self.dk, self.dv)
            for total, buffer, out in zip((dk, dv), buffers, outs, strict=True):
                buffer[mine] = total.astype(out.dtype)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(buffer.at[mine], out.at[tokens])

        def add() -> None:
            for total, destination in zip((dk, dv), self.totals or (), strict=True):
                plgpu.atomic_add(destination.at[mine], total)

        store() if stream.piece is None else lax.cond(stream.piece[1] == 1, store, add)

"""The forward kernel: a consumer has 64 queries, and takes their keys a tile at a time."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._arrays import shared_index
from jaxmask._backends.correction import Correction, leading_bits
from jaxmask._backends.hopper import tile_intrinsics
from jaxmask._backends.hopper.buffers import send_together, staging_for
from jaxmask._backends.hopper.fragments import (
    ROWS,
    Ref,
    accumulator,
    by_row,
    matrix_of,
    transposed,
)
from jaxmask._backends.hopper.launch import launch, padded_dim, specialise, tileable
from jaxmask._backends.hopper.padding import Padding, clearing
from jaxmask._backends.hopper.resident import KeyRings, Resident, Share
from jaxmask._backends.hopper.scorer import Scorer
from jaxmask._backends.hopper.softmax import Finished, OnlineSoftmax, weight_of_peak
from jaxmask._backends.hopper.tile import Tile, TileMask, laid_out, load_span
from jaxmask._backends.hopper.work_order import WorkOrder
from jaxmask._backends.interface import Key, Query, Value
from jaxmask._backends.passes import Attended, Normaliser
from jaxmask._planning.plan import Visibility
from jaxmask._planning.tile_shapes import forward_tile
from jaxmask._planning.walk import Walk, column_tile
from jaxmask._scores.scoring import Scoring


class _Scratch(NamedTuple):
    rings: KeyRings
    staging: tuple[Ref, ...]  # For the output, and perhaps for its remainder.
    meeting: Ref


def forward(
    query: Query, key: Key, value: Value, visibility: Visibility, scoring: Scoring
) -> Attended:
    (batch, q_len, heads, _), kv_heads = query.shape, key.shape[2]
    dim, value_dim = padded_dim(key), padded_dim(value)
    kind = visibility.kind(heads // kv_heads, plain=scoring.is_plain)
    shape, together = forward_tile(max(dim, value_dim), kind)
    walk, (rows, columns) = visibility.walk(shape), shape[:2]
    consumers = rows // ROWS * together
    q = tileable(query, ROWS, dim)
    k, v = tileable(key, columns, dim), tileable(value, columns, value_dim)

    order = WorkOrder(batch, heads // together, kv_heads, walk.row_tiles, last_tile_first=True)
    items_drawn = jax.new_ref(jnp.zeros(1, jnp.int32))
    per_query: Any = jax.ShapeDtypeStruct((batch, heads, walk.row_tiles * rows), jnp.float32)
    out: Any = jax.ShapeDtypeStruct((*q.shape[:3], value_dim), q.dtype)
    correction = Correction(out.update(dtype=jnp.int8), per_query.update(dtype=jnp.int32))
    outputs = (
        out,
        Normaliser(per_query, per_query),
        correction if scoring.wants_correction else None,
    )
    sent = (out, correction.remainder) if scoring.wants_correction else (out,)
    most = 128 if value_dim <= 128 else 128 // len(sent)  # Wide heads leave less room.
    scratch = _Scratch(
        rings=KeyRings.of([q], k, v, columns, consumers, room=128 << 10),
        staging=tuple(staging_for(x, consumers, most) for x in sent),
        meeting=plgpu.Barrier(num_arrivals=consumers),
    )
    assert scratch.rings.values.slots > 1, "A step waits for its values while it holds the last."

    def body(q: Ref, k: Ref, v: Ref, walk: Walk, *refs: Any) -> None:
        block = Resident(order, items_drawn, (q,), k, v, walk, refs[-1].rings)
        specialise(block.produce, _Kernel(block, heads // kv_heads, *refs).consume, consumers)

    run = launch(body, "jaxmask_forward", order.resident_blocks, outputs, scratch, consumers)
    padding = Padding.of(visibility.by_key, kv_heads, columns)
    return jax.tree.map(
        lambda x: x[:, :q_len, :, : value.shape[3]] if x.ndim == 4 else x[..., :q_len].mT,
        run(q, k, v, walk, padding, laid_out(scoring, shape)),
    )


class _Kernel(NamedTuple):
    block: Resident
    group: int
    padding: Padding | None
    scoring: Scoring
    out: Ref
    normaliser: tuple[Ref, Ref]
    correction: tuple[Ref, Ref] | None
    scratch: _Scratch

    def consume(self, consumer: Array) -> None:
        self.block.consume(consumer, functools.partial(self._compute, consumer))

    def _compute(self, consumer: Array, share: Share, first_step: Array, end: Array) -> None:
        scorer, sinks = Scorer(self.scoring, share.sequence), self.scoring.sinks
        sink = None if sinks is None else sinks[shared_index(sinks, share.where)]
        _, kv_len, _, value_dim = self.block.v.shape
        start = OnlineSoftmax.start(scorer, weight_of_peak(kv_len, self.out.dtype))
        attend = functools.partial(self._attend, share, consumer, (first_step, end), start)

        def see_nothing() -> tuple[Array, OnlineSoftmax]:
            self.block.rings.own.release(0)
            return matrix_of(0, value_dim), start

        out, softmax = lax.cond(
            end > first_step, lambda: pl.run_scoped(attend, accumulator(value_dim)), see_nothing
        )
        self._write(consumer, share, softmax.finish(out, scorer, sink))

    def _write(self, consumer: Array, share: Share, finished: Finished) -> None:
        out, staging = finished.out, [x.at[consumer] for x in self.scratch.staging]
        parcels = [(out, staging[0], self.out.at[share.tokens])]
        per_query: list[tuple[Ref, Any]] = [*zip(self.normaliser, finished.normaliser, strict=True)]
        if self.correction is not None:
            (remainder, anchors), growth = self.correction, finished.growth
            precise = out if growth is None else out * by_row(1 / growth, out)
            own = tile_intrinsics.low_bytes(leading_bits(precise, self.out.dtype))
            parcels.append((own, staging[1], remainder.at[share.tokens]))
            per_query.append((anchors, finished.anchors))
        send_together(*parcels)
        for destination, part in per_query:
            destination[*share.where, share.rows] = part

    def _attend(
        self,
        share: Share,
        consumer: Array,
        steps: tuple[Array, Array],
        start: OnlineSoftmax,
        out: Ref,
    ) -> tuple[Array, OnlineSoftmax]:
        """The sum of weighted values over one item's steps, and the softmax that normalises it."""
        walk, (queries, _, keys, tickets, values) = self.block.walk, self.block.rings
        scorer, width = Scorer(self.scoring, share.sequence), walk.shape.columns
        (first_step, end), meeting = steps, self.scratch.meeting
        kv_where = share.sequence, lax.div(share.head, jnp.int32(self.group))
        # Four registers spare a short walk a wait for global memory.
        span = load_span(walk.clauses[0], share.where, share.first_row)

        def weigh(step: Array, softmax: OnlineSoftmax, last_weights: Array | None, acc: Ref) -> Any:
            """Starts this tile's products and the last one's with the values, and gives weights."""
            (q,) = self.block.own(consumer, step)
            plgpu.wgmma(acc, q, transposed(*keys.contents(step)))
            if last_weights is not None:
                plgpu.wgmma(out, last_weights, *values.contents(step - 1))
                softmax = softmax.count(last_weights)
            ticket = tickets[keys.slot(step)]
            tile = Tile(share.where, share.first_row, column_tile(ticket) * width, width)
            mask = TileMask(walk, tile, ticket, span)
            clear = clearing(self.padding, kv_where, column_tile(ticket), consumer, meeting)

            products = plgpu.wgmma_accumulator_load(acc, wait_n=0 if last_weights is None else 1)
            keys.release(step)
            queries.release(0, when=step == end - 1)
            scores = mask.apply(scorer.scores(products, tile))
            greatest = scores.max(axis=1)
            clear(*values.wait(step))
            if last_weights is None:
                softmax, scores, _ = softmax.rise(scores, greatest, None, scorer, tile)
            else:
                so_far = out[...]
                values.release(step - 1)
                softmax, scores, out[...] = softmax.rise(scores, greatest, so_far, scorer, tile)
            softmax, weights = softmax.add(scores, scorer, tile)
            return softmax, weights.astype(q.dtype)

        def advance(step: Array, carry: tuple[OnlineSoftmax, Array | None]) -> Any:
            keys.wait(step)  # Before the accumulator exists, so that ptxas need not zero it.
            return pl.run_scoped(functools.partial(weigh, step, *carry), accumulator(width))

        first = advance(first_step, (start, None))
        softmax, weights = lax.fori_loop(first_step + 1, end, advance, first)
        plgpu.wgmma(out, weights, *values.contents(end - 1))
        softmax = softmax.count(weights)
        total = out[...]
        values.release(end - 1)
        return total, softmax

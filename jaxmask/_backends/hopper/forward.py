"""The forward kernel: each thread block stays resident, and takes one tile of queries at a time."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._arrays import round_up, shared_index
from jaxmask._backends.hopper import work_order
from jaxmask._backends.hopper.buffers import Ring, finish_sending, matrices, send
from jaxmask._backends.hopper.fragments import (
    ROWS,
    Ref,
    accumulator,
    by_row,
    matrix_of,
    opaque_zero,
    transposed,
)
from jaxmask._backends.hopper.key_stream import stream_keys
from jaxmask._backends.hopper.launch import CONSUMERS, launch, specialise, tileable
from jaxmask._backends.hopper.scorer import Scorer
from jaxmask._backends.hopper.softmax import OnlineSoftmax
from jaxmask._backends.hopper.tile import Tile, TileMask, laid_out, load_rows
from jaxmask._backends.hopper.work_order import Item, WorkOrder
from jaxmask._backends.interface import Key, Output, PerQuery, Query, Value, without_padding
from jaxmask._planning.plan import Visibility
from jaxmask._planning.tile_shapes import hopper_tiles
from jaxmask._planning.walk import Walk, column_tile
from jaxmask._scores.scoring import Scoring

_STAGES = 2


class _Scratch(NamedTuple):
    queries: Ring  # One slot.
    job: Ref  # The index of the item in `queries`, its number of steps, and the next draw.
    keys: Ring
    tickets: Ref  # The ticket of each slot of `keys`.
    values: Ring
    staging: Ref


def forward(
    query: Query, key: Key, value: Value, visibility: Visibility, scoring: Scoring
) -> tuple[Output, PerQuery, PerQuery]:
    batch, q_len, heads, _ = query.shape
    dim, value_dim, dtype = round_up(key.shape[3], 64), round_up(value.shape[3], 64), query.dtype
    walk = visibility.walk(hopper_tiles(dim, value_dim).forward)
    rows, columns = walk.shape[:2]
    value = without_padding(value, visibility.by_key)
    q = tileable(query, rows, dim)
    k, v = tileable(key, columns, dim), tileable(value, columns, value_dim)

    order = WorkOrder(batch, heads, key.shape[2], walk.row_tiles, last_tile_first=True)
    items_drawn = jax.new_ref(jnp.zeros(1, jnp.int32))
    scratch = _Scratch(
        queries=Ring.of(matrices((1, rows, dim), dtype), readers=CONSUMERS),
        job=plgpu.SMEM((3,), jnp.int32),
        keys=Ring.of(matrices((_STAGES, columns, dim), dtype), readers=CONSUMERS),
        tickets=plgpu.SMEM((_STAGES,), jnp.int32),
        values=Ring.of(matrices((_STAGES, columns, value_dim), dtype), readers=CONSUMERS),
        staging=matrices((CONSUMERS, ROWS, math.gcd(value_dim, 128)), dtype),
    )
    outputs = (
        jax.ShapeDtypeStruct((*q.shape[:3], value_dim), dtype),
        jax.ShapeDtypeStruct((2, batch, heads, walk.row_tiles * rows), jnp.float32),
    )

    def body(*refs: Any) -> None:
        kernel = _Kernel(order, items_drawn, *refs)
        specialise(kernel.produce, kernel.consume)

    blocks = order.resident_blocks
    run = launch(body, "jaxmask_forward", blocks=blocks, outputs=outputs, scratch=scratch)
    out, lse = run(q, k, v, walk, laid_out(scoring, walk.shape))
    peak, rest = lse[..., :q_len].swapaxes(2, 3)
    return out[:, :q_len, :, : value.shape[3]], peak, rest


class _Kernel(NamedTuple):
    """Steps count on from item to item, so that the rings keep turning."""

    order: WorkOrder
    items_drawn: Ref
    q: Ref
    k: Ref
    v: Ref
    walk: Walk
    scoring: Scoring
    out: Ref
    lse: Ref  # In two parts.
    scratch: _Scratch

    def produce(self) -> None:
        queries, job, keys, tickets, values, _ = self.scratch
        streams, heads = ((self.k, keys), (self.v, values)), self.q.shape[2]

        def load_item(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            index, first_step = carry
            item = self.order.item(index)
            steps = self.walk.steps(item.where, item.tile)
            start = self.walk.start(item.where, item.tile)
            queries.claim(0)
            job[0], job[1] = index, steps
            tile = self.q.at[item.tokens(self.walk.shape.rows)]
            lax.cond(steps > 0, lambda: queries.fill(0, tile), lambda: queries.skip(0))
            end = first_step + steps
            stream_keys(self.walk, item, heads, streams, tickets, (first_step, end), start)
            drawn = work_order.take_number(self.items_drawn, job.at[pl.ds(2, 1)])
            return self.order.resident_blocks + drawn, end

        lax.while_loop(self._is_item, load_item, (lax.axis_index("block"), jnp.int32(0)))
        queries.claim(0)
        job[0] = jnp.int32(self.order.size)
        queries.skip(0)

    def consume(self, consumer: Array) -> None:
        scratch, value_dim = self.scratch, self.v.shape[3]
        for ring in (scratch.queries, scratch.keys, scratch.values):
            ring.release_all()

        def next_index() -> Array:
            scratch.queries.wait(0)
            return scratch.job[0]

        def compute_item(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            index, first_step = carry
            item, end = self.order.item(index), first_step + scratch.job[1]
            scorer, sinks = Scorer(self.scoring, item.sequence), self.scoring.sinks
            sink = None if sinks is None else sinks[shared_index(sinks, item.where)]
            start = OnlineSoftmax.start(scorer, sink)
            attend = functools.partial(self._attend, item, consumer, (first_step, end), start)

            def see_nothing() -> tuple[Array, OnlineSoftmax]:
                scratch.queries.release(0)
                return matrix_of(0, value_dim), start

            out, softmax = lax.cond(
                end > first_step, lambda: pl.run_scoped(attend, accumulator(value_dim)), see_nothing
            )
            rows = pl.ds(self._first_row(item, consumer), ROWS)
            destination = self.out.at[item.sequence, rows, item.head]
            send(softmax.normalise(out), scratch.staging.at[consumer], destination)
            for part, values in enumerate(softmax.lse_parts(scorer)):
                self.lse[part, *item.where, rows] = values
            return next_index(), end

        lax.while_loop(self._is_item, compute_item, (next_index(), jnp.int32(0)))
        finish_sending()

    def _attend(
        self,
        item: Item,
        consumer: Array,
        steps: tuple[Array, Array],
        start: OnlineSoftmax,
        out: Ref,
    ) -> tuple[Array, OnlineSoftmax]:
        """The sum of weighted values over one item's steps, and the softmax that normalises it."""
        queries, _, keys, tickets, values, _ = self.scratch
        (first_step, end), first_row = steps, self._first_row(item, consumer)
        scorer, width = Scorer(self.scoring, item.sequence), self.walk.shape.columns
        # Four registers spare a short walk a wait for global memory.
        span = self.walk.clauses[0].map(rows=lambda x: load_rows(x, item.where, first_row))

        def weigh(step: Array, softmax: OnlineSoftmax, last_weights: Array | None, acc: Ref) -> Any:
            """Runs this tile's softmax under the last tile's product with the values."""
            q = queries.buffers[0].at[opaque_zero(step), pl.ds(consumer * ROWS, ROWS)]
            plgpu.wgmma(acc, q, transposed(*keys.wait(step)))
            if last_weights is not None:
                plgpu.wgmma(out, last_weights, *values.contents(step - 1))
            ticket = tickets[keys.slot(step)]
            tile = Tile(item.where, first_row, column_tile(ticket) * width, width)
            mask = TileMask(self.walk, tile, ticket, span)

            products = plgpu.wgmma_accumulator_load(acc, wait_n=0 if last_weights is None else 1)
            keys.release(step)
            queries.release(0, when=step == end - 1)
            softmax, weights, fade = softmax.add(mask.apply(scorer.scores(products, tile)), scorer)
            weights = scorer.dropper(tile)(weights)
            # Waiting here, not at their use, keeps ptxas from moving the softmax behind `out[...]`.
            values.wait(step)
            return softmax, weights, fade

        def weigh_tile(*args: Any) -> Any:
            return pl.run_scoped(functools.partial(weigh, *args), accumulator(width))

        def advance(step: Array, carry: tuple[OnlineSoftmax, Array]) -> tuple[OnlineSoftmax, Array]:
            softmax, weights, fade = weigh_tile(step, *carry)
            so_far = out[...]
            values.release(step - 1)
            out[...] = so_far * by_row(fade, so_far)
            return softmax, weights.astype(self.q.dtype)

        softmax, weights, _ = weigh_tile(first_step, start, None)
        carry = softmax, weights.astype(self.q.dtype)
        softmax, weights = lax.fori_loop(first_step + 1, end, advance, carry)
        plgpu.wgmma(out, weights, *values.contents(end - 1))
        total = out[...]
        values.release(end - 1)
        return total, softmax

    def _is_item(self, carry: tuple[Array, Array]) -> Array:
        return carry[0] < self.order.size

    def _first_row(self, item: Item, consumer: Array) -> Array:
        return item.tile * self.walk.shape.rows + consumer * ROWS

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

from jaxmask._arrays import round_up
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
from jaxmask._backends.hopper.launch import CONSUMERS, launch, specialise, tileable
from jaxmask._backends.hopper.softmax import OnlineSoftmax, Scorer
from jaxmask._backends.hopper.tile_mask import TileMask
from jaxmask._backends.hopper.work_order import Item, WorkOrder, largest_divisor
from jaxmask._backends.interface import Key, Output, PerQuery, Query, Scoring, Value
from jaxmask._planning.plan import Visibility
from jaxmask._planning.tile_shapes import hopper_tiles
from jaxmask._planning.walk import Cursor, Walk, column_tile

_STAGES = 2
KV_TOGETHER = 4
PERSISTENT = True


class _Scratch(NamedTuple):
    queries: Ring  # A slot for each consumer.
    keys: Ring
    values: Ring
    tickets: Ref  # The ticket of each slot of `keys`.
    staging: Ref


def forward(
    query: Query, key: Key, value: Value, visibility: Visibility, scoring: Scoring
) -> tuple[Output, PerQuery]:
    batch, q_len, heads, _ = query.shape
    kv_heads, dtype = key.shape[2], query.dtype
    dim, value_dim = round_up(key.shape[3], 64), round_up(value.shape[3], 64)
    walk = visibility.walk(hopper_tiles(dim, value_dim).forward)
    q = tileable(query, walk.shape.rows, dim)
    k, v = tileable(key, walk.shape.columns, dim), tileable(value, walk.shape.columns, value_dim)

    together = largest_divisor(kv_heads, at_most=KV_TOGETHER) * (heads // kv_heads)
    order = WorkOrder(batch, heads, walk.row_tiles, together, last_tile_first=True)
    blocks = order.resident_blocks if PERSISTENT else order.size
    scratch = _Scratch(
        queries=Ring.of(matrices((CONSUMERS, ROWS, dim), dtype), readers=1),
        keys=Ring.of(matrices((_STAGES, walk.shape.columns, dim), dtype), readers=CONSUMERS),
        values=Ring.of(
            matrices((_STAGES, walk.shape.columns, value_dim), dtype), readers=CONSUMERS
        ),
        tickets=plgpu.SMEM((_STAGES,), jnp.int32),
        staging=matrices((CONSUMERS, ROWS, math.gcd(value_dim, 128)), dtype),
    )
    outputs = (
        jax.ShapeDtypeStruct((*q.shape[:3], value_dim), dtype),
        jax.ShapeDtypeStruct((batch, heads, walk.row_tiles * walk.shape.rows), jnp.float32),
    )

    def body(*refs: Any) -> None:
        kernel = _Kernel(order, blocks, *refs)
        specialise(kernel.produce, kernel.consume)

    run = launch(body, "jaxmask_forward", blocks=blocks, outputs=outputs, scratch=scratch)
    out, lse = run(q, k, v, walk, scoring)
    return out[:, :q_len, :, : value.shape[3]], lse[:, :, :q_len].swapaxes(1, 2)


class _Kernel(NamedTuple):
    order: WorkOrder
    blocks: int
    q: Ref
    k: Ref
    v: Ref
    walk: Walk
    scoring: Scoring
    out: Ref
    lse: Ref
    scratch: _Scratch

    def produce(self, warp: Array) -> None:
        @pl.when(warp == CONSUMERS)
        def _() -> None:
            self.order.fold(self.blocks, self._load_keys_and_values, jnp.int32(0))

        # Queries have warps of their own, so that the next item's keys need not wait for them.
        @pl.when(warp < CONSUMERS)
        def _() -> None:
            self.order.fold(self.blocks, lambda item, _: self._load_queries(item, warp), None)

    def _load_queries(self, item: Item, consumer: Array) -> None:
        @pl.when(self.walk.steps(item.sequence, item.tile) > 0)
        def _() -> None:
            self.scratch.queries.claim(consumer)
            rows = pl.ds(self._first_row(item, consumer), ROWS)
            self.scratch.queries.fill(consumer, self.q.at[item.sequence, rows, item.head])

    def _load_keys_and_values(self, item: Item, first_step: Array) -> Array:
        keys, values, width = self.scratch.keys, self.scratch.values, self.walk.shape.columns
        kv_head = lax.div(item.head, self.q.shape[2] // self.k.shape[2])

        def load(step: Array, cursor: Cursor) -> Cursor:
            tile = item.sequence, pl.ds(column_tile(cursor.ticket) * width, width), kv_head
            following = self.walk.advance(item.sequence, item.tile, cursor)
            keys.claim(step)
            self.scratch.tickets[keys.slot(step)] = cursor.ticket
            keys.fill(step, self.k.at[tile])
            values.claim(step)
            values.fill(step, self.v.at[tile])
            return following

        end = first_step + self.walk.steps(item.sequence, item.tile)
        lax.fori_loop(first_step, end, load, self.walk.start(item.sequence, item.tile))
        return end

    def consume(self, consumer: Array) -> None:
        self.scratch.queries.release(consumer)
        self.scratch.keys.release_all()
        self.scratch.values.release_all()

        def compute(item: Item, first_step: Array) -> Array:
            end = first_step + self.walk.steps(item.sequence, item.tile)
            attend = functools.partial(self._attend, item, consumer, first_step, end)
            out, softmax = lax.cond(
                end > first_step,
                lambda: pl.run_scoped(attend, accumulator(self.v.shape[3])),
                lambda: (matrix_of(0, self.v.shape[3]), OnlineSoftmax.empty()),
            )
            rows = pl.ds(self._first_row(item, consumer), ROWS)
            destination = self.out.at[item.sequence, rows, item.head]
            send(softmax.normalise(out), self.scratch.staging.at[consumer], destination)
            self.lse[item.sequence, item.head, rows] = softmax.lse()
            return end

        self.order.fold(self.blocks, compute, jnp.int32(0))
        finish_sending()

    def _attend(
        self, item: Item, consumer: Array, first_step: Array, end: Array, out: Ref
    ) -> tuple[Array, OnlineSoftmax]:
        """The sum of weighted values over one item's steps, and the softmax that normalises it."""
        queries, keys, values, tickets, _ = self.scratch
        mask = TileMask(self.walk, item.sequence, self._first_row(item, consumer))
        scorer = Scorer(self.scoring, item.sequence)

        def add_values(step: Array, weights: Array) -> None:
            plgpu.wgmma(out, weights, *values.wait(step))

        def weigh(step: Array, softmax: OnlineSoftmax, last_weights: Array | None) -> Any:
            """Runs this tile's softmax under the last tile's product with the values: 6 to 12%."""

            def multiply(products: Ref) -> tuple[Array, Array]:
                q = queries.buffers[0].at[consumer + opaque_zero(step)]
                plgpu.wgmma(products, q, transposed(*keys.wait(step)))
                ticket = tickets[keys.slot(step)]
                if last_weights is None:
                    return products[...], ticket
                add_values(step - 1, last_weights)
                return plgpu.wgmma_accumulator_load(products, wait_n=1), ticket

            products, ticket = pl.run_scoped(multiply, accumulator(self.walk.shape.columns))
            keys.release(step)
            queries.release(consumer, when=step == end - 1)
            return softmax.add(mask.apply(scorer.capped(products), ticket), scorer.to_log2)

        def advance(step: Array, carry: tuple[OnlineSoftmax, Array]) -> tuple[OnlineSoftmax, Array]:
            softmax, weights, fade = weigh(step, *carry)
            so_far = out[...]
            values.release(step - 1)
            out[...] = so_far * by_row(fade, so_far)
            return softmax, weights.astype(self.q.dtype)

        queries.wait(consumer)
        softmax, weights, _ = weigh(first_step, OnlineSoftmax.empty(), None)
        carry = softmax, weights.astype(self.q.dtype)
        softmax, weights = lax.fori_loop(first_step + 1, end, advance, carry)
        add_values(end - 1, weights)
        total = out[...]
        values.release(end - 1)
        return total, softmax

    def _first_row(self, item: Item, consumer: Array) -> Array:
        return item.tile * self.walk.shape.rows + consumer * ROWS

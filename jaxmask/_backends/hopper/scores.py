"""The kernel that writes out masked scores: it multiplies the live tiles and fills the others."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._arrays import round_up, tile_count
from jaxmask._backends.hopper.buffers import Ring, finish_sending, matrices, send
from jaxmask._backends.hopper.fragments import ROWS, Ref, matrix_of, product, transposed
from jaxmask._backends.hopper.key_stream import stream_keys
from jaxmask._backends.hopper.launch import CONSUMERS, launch, specialise, tileable
from jaxmask._backends.hopper.scorer import Scorer
from jaxmask._backends.hopper.tile import Tile, TileMask
from jaxmask._backends.hopper.work_order import Item, WorkOrder
from jaxmask._backends.interface import Key, Query, Scores
from jaxmask._planning.plan import Visibility
from jaxmask._planning.tile_shapes import scores_tile
from jaxmask._planning.walk import Walk, column_tile
from jaxmask._scores.scoring import Scoring

_STAGES = 2


class _Scratch(NamedTuple):
    queries: Ring  # One slot.
    keys: Ring
    tickets: Ref
    staging: Ref
    filled_tile: Ref  # What a skipped tile is copied from.


def score(fill: float, query: Query, key: Key, visibility: Visibility, scoring: Scoring) -> Scores:
    (batch, q_len, heads, _), kv_len, dim = query.shape, key.shape[1], round_up(key.shape[3], 64)
    walk = visibility.walk(scores_tile(dim))
    rows, columns = walk.shape[:2]
    q, k = tileable(query, rows, dim), tileable(key, columns, dim)
    order = WorkOrder(batch, heads, key.shape[2], walk.row_tiles, last_tile_first=True)
    scratch = _Scratch(
        queries=Ring.of(matrices((1, rows, dim), q.dtype), readers=CONSUMERS),
        keys=Ring.of(matrices((_STAGES, columns, dim), q.dtype), readers=CONSUMERS),
        tickets=plgpu.SMEM((_STAGES,), jnp.int32),
        staging=matrices((CONSUMERS, ROWS, columns), jnp.float32),
        filled_tile=matrices((CONSUMERS, ROWS, columns), jnp.float32),
    )

    def body(*refs: Any) -> None:
        kernel = _Kernel(order.item(lax.axis_index("block")), fill, *refs)
        specialise(kernel.produce, kernel.consume)

    # The copy engine writes float32 in groups of 32 columns.
    output = jax.ShapeDtypeStruct((batch, heads, q.shape[1], round_up(k.shape[1], 32)), jnp.float32)
    run = launch(body, "jaxmask_scores", order.size, output, scratch)
    return run(q, k, walk, scoring)[:, :, :q_len, :kv_len]


class _Kernel(NamedTuple):
    item: Item
    fill: float
    q: Ref
    k: Ref
    walk: Walk
    scoring: Scoring
    out: Ref
    scratch: _Scratch

    def produce(self) -> None:
        item, scratch = self.item, self.scratch
        scratch.queries.fill(0, self.q.at[item.tokens(self.walk.shape.rows)])
        steps = jnp.int32(0), self.walk.steps(item.where, item.tile)
        streams, start = [(self.k, scratch.keys)], self.walk.start(item.where, item.tile)
        stream_keys(self.walk, item, self.q.shape[2], streams, scratch.tickets, steps, start)

    def consume(self, consumer: Array) -> None:
        item, (queries, keys, tickets, staging, filled_tile) = self.item, self.scratch
        keys.release_all()
        width, first_row = (
            self.walk.shape.columns,
            item.tile * self.walk.shape.rows + consumer * ROWS,
        )
        scorer = Scorer(self.scoring, item.sequence)
        filled_tile[consumer] = matrix_of(self.fill, width)
        plgpu.commit_smem()

        def destination(column: Array) -> Ref:
            return self.out.at[*item.where, pl.ds(first_row, ROWS), pl.ds(column * width, width)]

        def fill(start: Array, stop: Array) -> None:
            @pl.loop(start, stop)
            def _(column: Array) -> None:
                plgpu.copy_smem_to_gmem(filled_tile.at[consumer], destination(column))

        def step(index: Array, written: Array) -> Array:
            products = product(q.at[pl.ds(consumer * ROWS, ROWS)], transposed(*keys.wait(index)))
            ticket = tickets[keys.slot(index)]
            keys.release(index)
            column = column_tile(ticket)
            tile = Tile(item.where, first_row, column * width, width)
            scores = scorer.scores(products, tile) * scorer.unit
            masked = TileMask(self.walk, tile, ticket).apply(scores, self.fill)
            send(masked, staging.at[consumer], destination(column))
            fill(written, column)
            return column + 1

        (q,) = queries.wait(0)
        written = lax.fori_loop(0, self.walk.steps(item.where, item.tile), step, jnp.int32(0))
        fill(written, jnp.int32(tile_count(self.out.shape[3], width)))
        finish_sending()

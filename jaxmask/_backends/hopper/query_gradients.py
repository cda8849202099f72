"""The backward kernel over queries: a block owns one tile of dQ, and sums it in a fixed order."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._backends.hopper.buffers import Ring, finish_sending, matrices, send
from jaxmask._backends.hopper.fragments import ROWS, Ref, accumulator, opaque_zero, transposed
from jaxmask._backends.hopper.key_stream import stream_keys
from jaxmask._backends.hopper.launch import CONSUMERS, launch, specialise
from jaxmask._backends.hopper.scorer import Scorer
from jaxmask._backends.hopper.tile import Tile, TileMask, laid_out, load_rows
from jaxmask._backends.hopper.tile_gradient import BackwardInputs, OperandGradients, TileGradient
from jaxmask._backends.hopper.work_order import Item, WorkOrder
from jaxmask._planning.walk import Walk, column_tile
from jaxmask._scores.scoring import Scoring


class _Scratch(NamedTuple):
    own: Ring  # One slot, for the block's queries and their dO.
    keys: Ring
    tickets: Ref
    values: Ring


def query_gradients(
    inputs: BackwardInputs, walk: Walk, scoring: Scoring, operands: OperandGradients
) -> Array:
    (batch, _, heads, dim), dtype = inputs.q.shape, inputs.q.dtype
    (rows, columns), value_dim = walk.shape[:2], inputs.v.shape[3]
    order = WorkOrder(batch, heads, inputs.k.shape[2], walk.row_tiles, last_tile_first=True)
    stages = 4 if dim + value_dim <= 256 else 2
    value_stages = 1 if dim + value_dim > 384 else stages  # Shared memory holds no more.
    own = (matrices((1, rows, width), dtype) for width in (dim, value_dim))
    scratch = _Scratch(
        own=Ring.of(*own, readers=CONSUMERS),
        keys=Ring.of(matrices((stages, columns, dim), dtype), readers=CONSUMERS),
        tickets=plgpu.SMEM((stages,), jnp.int32),
        values=Ring.of(matrices((value_stages, columns, value_dim), dtype), readers=CONSUMERS),
    )

    def body(*refs: Any) -> None:
        kernel = _Kernel(order.item(lax.axis_index("block")), operands, *refs)
        specialise(kernel.produce, kernel.consume)

    output = jax.ShapeDtypeStruct(inputs.q.shape, dtype)
    run = launch(
        body, "jaxmask_query_gradients", blocks=order.size, outputs=output, scratch=scratch
    )
    return run(inputs, walk, laid_out(scoring, walk.shape))


class _Kernel(NamedTuple):
    item: Item
    operands: OperandGradients
    inputs: BackwardInputs
    walk: Walk
    scoring: Scoring
    dq: Ref
    scratch: _Scratch

    def produce(self) -> None:
        item, inputs, scratch = self.item, self.inputs, self.scratch
        own = item.tokens(self.walk.shape.rows)
        scratch.own.fill(0, inputs.q.at[own], inputs.d_out.at[own])
        streams = (inputs.k, scratch.keys), (inputs.v, scratch.values)
        steps = jnp.int32(0), self.walk.steps(item.where, item.tile)
        start = self.walk.start(item.where, item.tile)
        stream_keys(self.walk, item, inputs.q.shape[2], streams, scratch.tickets, steps, start)

    def consume(self, consumer: Array) -> None:
        item, (own, keys, tickets, values) = self.item, self.scratch
        keys.release_all()
        values.release_all()
        mine, width = pl.ds(consumer * ROWS, ROWS), self.walk.shape.columns
        first_row = item.tile * self.walk.shape.rows + consumer * ROWS
        lse, delta = (load_rows(x, item.where, first_row) for x in self.inputs[-2:])
        gradient = TileGradient(Scorer(self.scoring, item.sequence), self.operands, consumer)

        def step(index: Array, dq: Ref) -> None:
            q, d_out = (buffer.at[opaque_zero(index), mine] for buffer in own.buffers)

            def differentiate(products: Ref, d_weights: Ref) -> Array:
                plgpu.wgmma(products, q, transposed(*keys.wait(index)))
                ticket = tickets[keys.slot(index)]
                tile = Tile(item.where, first_row, column_tile(ticket) * width, width)
                mask = TileMask(self.walk, tile, ticket)
                plgpu.wgmma(d_weights, d_out, transposed(*values.wait(index)))
                per_query = (lambda: tile.spread(lse, 0)), (lambda: tile.spread(delta, 0))
                return gradient(products, d_weights, tile, mask, *per_query)[1]

            d_scores = pl.run_scoped(differentiate, accumulator(width), accumulator(width))
            values.release(index)
            plgpu.wgmma(dq, d_scores.astype(self.dq.dtype), *keys.contents(index))
            plgpu.wgmma_wait(0)
            keys.release(index)

        def accumulate(dq: Ref) -> Array:
            lax.fori_loop(0, self.walk.steps(item.where, item.tile), lambda i, _: step(i, dq), None)
            return dq[...]

        queries, _ = own.wait(0)
        dq = pl.run_scoped(accumulate, accumulator(self.dq.shape[3])) * gradient.scorer.scale
        send(dq, queries.at[mine], self.dq.at[item.sequence, pl.ds(first_row, ROWS), item.head])
        finish_sending()

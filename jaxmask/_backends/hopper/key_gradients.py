"""The backward kernel over keys: five products a tile give dK, dV and dQ.

A thread block owns one tile of keys, and walks the queries of every head that uses them. dK and
dV stay in registers; the copy engine adds each step's dQ into a float32 buffer. Scores are
transposed here: rows are keys.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._backends.hopper.buffers import Ring, finish_sending, matrices, send
from jaxmask._backends.hopper.fragments import (
    ROWS,
    Ref,
    accumulator,
    load_per_column,
    opaque_zero,
    transposed,
)
from jaxmask._backends.hopper.launch import CONSUMERS, launch, specialise
from jaxmask._backends.hopper.scorer import Scorer
from jaxmask._backends.hopper.tile import Tile, TileMask, laid_out
from jaxmask._backends.hopper.tile_gradient import BackwardInputs, OperandGradients, TileGradient
from jaxmask._backends.hopper.work_order import Item, WorkOrder
from jaxmask._planning.tile_shapes import TileShape
from jaxmask._planning.walk import Cursor, Walk, column_tile
from jaxmask._scores.scoring import Scoring

_STAGES = 2


class _Scratch(NamedTuple):
    own: Ring  # One slot, for the block's keys and values.
    queries: Ring  # With their lse.
    d_outs: Ring  # With their delta.
    tickets: Ref  # The ticket and the query head of each slot of `queries`.
    # The consumers swap halves through these. A slot is free once the ring's slot is refilled.
    d_scores: Ref  # In step with `queries`.
    weights: Ref | None  # In step with `d_outs`; only if the consumers share their keys.
    swapped: Ref
    staging: Ref


class _Share(NamedTuple):
    """The part of each product that one consumer computes, as slices of the tile."""

    keys: Any  # The scores' rows, and so dK's and dV's.
    queries: Any  # The scores' columns.
    dims: Any  # dK's columns.
    value_dims: Any  # dV's columns.
    dq_queries: Any
    dq_dims: Any

    @classmethod
    def of(cls, consumer: Array | int, shape: TileShape, dim: int, value_dim: int) -> "_Share":
        def part(size: int, split: bool) -> Any:
            half = size // CONSUMERS
            return pl.ds(consumer * half, half) if split else pl.ds(0, size)

        wide, many_queries = _shares_keys(shape), shape.columns > ROWS
        return cls(
            keys=part(shape.rows, not wide),
            queries=part(shape.columns, wide),
            dims=part(dim, wide),
            value_dims=part(value_dim, wide),
            dq_queries=part(shape.columns, many_queries),
            dq_dims=part(dim, not many_queries),
        )


def _shares_keys(shape: TileShape) -> bool:
    """With wide heads both consumers have the same keys, and half of dK's and dV's columns."""
    return shape.rows == ROWS


def key_gradients(
    inputs: BackwardInputs,
    walk: Walk,
    scoring: Scoring,
    operands: OperandGradients,
    *,
    with_dq: bool,
) -> tuple[Array | None, Array, Array]:
    q, k, v = inputs[:3]
    order = WorkOrder(len(k), k.shape[2], k.shape[2], walk.row_tiles, last_tile_first=False)
    dq = jax.new_ref(jnp.zeros((*inputs.lse.shape, q.shape[3]), jnp.float32)) if with_dq else None

    def body(*refs: Any) -> None:
        kernel = _Kernel(order.item(lax.axis_index("block")), dq, operands, *refs)
        specialise(kernel.produce, kernel.consume)

    outputs = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (k, v))
    scratch = _scratch(walk.shape, k.shape[3], v.shape[3], k.dtype)
    run = launch(body, "jaxmask_key_gradients", blocks=order.size, outputs=outputs, scratch=scratch)
    dk, dv = run(inputs, walk, laid_out(scoring, walk.shape))
    if dq is None:
        return None, dk, dv
    return (jax.freeze(dq) * scoring.scale(4)).astype(q.dtype).swapaxes(1, 2), dk, dv


def _scratch(shape: TileShape, dim: int, value_dim: int, dtype: Any) -> _Scratch:
    keys, queries = shape[:2]
    wide = _shares_keys(shape)
    # A slice must hold whole swizzle groups, and wide heads split 64 queries in two.
    operands = functools.partial(matrices, dtype=dtype, swizzle=64 if wide else 128)
    d_out_stages = 1 if dim + value_dim > 384 else _STAGES  # Shared memory holds no more.

    def ring(stages: int, width: int) -> Ring:
        per_query = plgpu.SMEM((stages, queries), jnp.float32)
        return Ring.of(operands((stages, queries, width)), per_query, readers=CONSUMERS)

    dq_width = math.gcd(64, _Share.of(0, shape, dim, value_dim).dq_dims.size)
    return _Scratch(
        own=Ring.of(operands((1, keys, dim)), operands((1, keys, value_dim)), readers=CONSUMERS),
        queries=ring(_STAGES, dim),
        d_outs=ring(d_out_stages, value_dim),
        tickets=plgpu.SMEM((_STAGES, 2), jnp.int32),
        d_scores=operands((_STAGES, keys, queries)),
        weights=operands((d_out_stages, keys, queries)) if wide else None,
        swapped=plgpu.Barrier(num_arrivals=CONSUMERS),
        staging=matrices((CONSUMERS, ROWS, dq_width), jnp.float32),
    )


class _Kernel(NamedTuple):
    item: Item  # Its head is a key head.
    dq: Ref | None
    operands: OperandGradients
    inputs: BackwardInputs
    walk: Walk
    scoring: Scoring
    dk: Ref
    dv: Ref
    scratch: _Scratch

    def _over_heads(self, body: Callable[[Array, Array, Array], None]) -> Array:
        """Calls `body(head, first_step, end)` for each query head. Gives the number of steps."""
        group = self.inputs.q.shape[2] // self.inputs.k.shape[2]

        def one(member: Array, first_step: Array) -> Array:
            head = self.item.head * group + member
            end = first_step + self.walk.steps((self.item.sequence, head), self.item.tile)
            body(head, first_step, end)
            return end

        return lax.fori_loop(jnp.int32(0), jnp.int32(group), one, jnp.int32(0))

    def produce(self) -> None:
        (sequence, _, tile), inputs, scratch = self.item, self.inputs, self.scratch
        own, width = self.item.tokens(self.walk.shape.rows), self.walk.shape.columns

        def load(head: Array, step: Array, cursor: Cursor) -> Cursor:
            rows = pl.ds(column_tile(cursor.ticket) * width, width)
            following = self.walk.advance((sequence, head), tile, cursor)
            scratch.queries.claim(step)
            scratch.tickets[scratch.queries.slot(step), 0] = cursor.ticket
            scratch.tickets[scratch.queries.slot(step), 1] = head
            tokens, per_query = (sequence, rows, head), (sequence, head, rows)
            scratch.queries.fill(step, inputs.q.at[tokens], inputs.lse.at[per_query])
            scratch.d_outs.claim(step)
            scratch.d_outs.fill(step, inputs.d_out.at[tokens], inputs.delta.at[per_query])
            return following

        def load_head(head: Array, first_step: Array, end: Array) -> None:
            start = self.walk.start((sequence, head), tile)
            lax.fori_loop(first_step, end, functools.partial(load, head), start)

        scratch.own.fill(0, inputs.k.at[own], inputs.v.at[own])
        self._over_heads(load_head)

    def consume(self, consumer: Array) -> None:
        scratch, share = self.scratch, self._share(consumer)
        scratch.queries.release_all()
        scratch.d_outs.release_all()
        scorer, steps = Scorer(self.scoring, self.item.sequence), self._over_heads(lambda *_: None)

        def accumulate(dk: Ref, dv: Ref) -> tuple[Array, Array]:
            lax.fori_loop(0, steps, lambda i, _: self._step(consumer, scorer, dk, dv, i), None)
            return dk[...], dv[...]

        k, v = scratch.own.wait(0)
        totals = accumulator(share.dims.size), accumulator(share.value_dims.size)
        dk, dv = pl.run_scoped(accumulate, *totals)

        self._meet()  # Both consumers are done with K and V, whose buffers carry the results out.
        k[share.keys, share.dims] = (dk * scorer.scale).astype(k.dtype)
        v[share.keys, share.value_dims] = dv.astype(v.dtype)
        self._meet()

        @pl.when(consumer == 0)
        def _() -> None:
            own = self.item.tokens(self.walk.shape.rows)
            plgpu.copy_smem_to_gmem(k, self.dk.at[own])
            plgpu.copy_smem_to_gmem(v, self.dv.at[own])

        finish_sending()

    def _share(self, consumer: Array) -> _Share:
        return _Share.of(consumer, self.walk.shape, self.dk.shape[3], self.dv.shape[3])

    def _step(self, consumer: Array, scorer: Scorer, dk: Ref, dv: Ref, step: Array) -> None:
        scratch, consumer = self.scratch, consumer + opaque_zero(step)
        share, slot = self._share(consumer), scratch.queries.slot(step)
        (q, _), (d_out, _) = scratch.queries.contents(step), scratch.d_outs.contents(step)

        gradient = TileGradient(scorer, self.operands, consumer)
        differentiate = functools.partial(self._differentiate, gradient, share, step)
        weights, d_scores = pl.run_scoped(differentiate, *[accumulator(share.queries.size)] * 2)
        all_d_scores = scratch.d_scores.at[slot]
        if scratch.weights is None:
            plgpu.wgmma(dv, weights, d_out)
            if self.dq is not None:
                all_d_scores[share.keys, share.queries] = d_scores
                self._meet()
        else:
            all_weights = scratch.weights.at[scratch.d_outs.slot(step)]
            all_d_scores[share.keys, share.queries] = d_scores
            all_weights[share.keys, share.queries] = weights
            self._meet()
            plgpu.wgmma(dv, all_weights, d_out.at[:, share.value_dims])
            d_scores = all_d_scores

        def add_dk() -> None:
            plgpu.wgmma(dk, d_scores, q.at[:, share.dims])

        def add_dq(dq: Ref) -> None:
            k = scratch.own.buffers[0].at[opaque_zero(step), :, share.dq_dims]
            plgpu.wgmma(dq, transposed(all_d_scores.at[:, share.dq_queries]), k)
            plgpu.wgmma_wait(1)
            scratch.d_outs.release(step)
            add_dk()
            ticket, head = scratch.tickets[slot, 0], scratch.tickets[slot, 1]
            first_query = column_tile(ticket) * self.walk.shape.columns + share.dq_queries.start
            own = self.item.sequence, head, pl.ds(first_query, ROWS), share.dq_dims
            result = plgpu.wgmma_accumulator_load(dq, wait_n=1)
            send(result, scratch.staging.at[consumer], cast(Ref, self.dq).at[own], add=True)

        if self.dq is None:
            add_dk()
            plgpu.commit_smem()  # The copy engine must not overtake the reads of lse and delta.
            plgpu.wgmma_wait(1)
            scratch.d_outs.release(step)
        else:
            pl.run_scoped(add_dq, accumulator(share.dq_dims.size))
        plgpu.wgmma_wait(0)
        scratch.queries.release(step)

    def _differentiate(
        self, gradient: TileGradient, share: _Share, step: Array, products: Ref, d_weights: Ref
    ) -> tuple[Array, ...]:
        """One step's weights and the gradient of its scores, rounded for the tensor cores."""
        scratch, (keys, queries) = self.scratch, self.walk.shape[:2]
        k, v = (buffer.at[opaque_zero(step), share.keys] for buffer in scratch.own.buffers)
        q, lse = (x.at[share.queries] for x in scratch.queries.wait(step))
        plgpu.wgmma(products, k, transposed(q))
        ticket, head = (scratch.tickets[scratch.queries.slot(step), n] for n in range(2))
        first_key = self.item.tile * keys + share.keys.start
        first_query = column_tile(ticket) * queries + share.queries.start
        tile = Tile((self.item.sequence, head), first_key, first_query, share.queries.size, True)
        mask = TileMask(self.walk, tile, ticket)
        d_out, delta = (x.at[share.queries] for x in scratch.d_outs.wait(step))
        plgpu.wgmma(d_weights, v, transposed(d_out))

        def loader(per_query: Ref) -> Callable[[], Array]:
            return lambda: tile.spread(load_per_column(per_query), 1)

        results = gradient(products, d_weights, tile, mask, loader(lse), loader(delta))
        return tuple(x.astype(k.dtype) for x in results)

    def _meet(self) -> None:
        """Waits for the other consumer, and lets the tensor cores see what both have stored."""
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.scratch.swapped)
        plgpu.barrier_wait(self.scratch.swapped)

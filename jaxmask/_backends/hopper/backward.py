"""The backward kernel: one pass, five products a tile.

A thread block owns one tile of keys, and walks the queries of every head that uses them. dK and
dV stay in registers; the copy engine adds each step's dQ into a float32 buffer. Scores are
transposed here: rows are keys.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._arrays import pad_axis, round_up
from jaxmask._backends.hopper.buffers import Ring, finish_sending, matrices, send
from jaxmask._backends.hopper.fragments import (
    ROWS,
    Ref,
    accumulator,
    by_column,
    load_per_column,
    opaque_zero,
    transposed,
)
from jaxmask._backends.hopper.launch import CONSUMERS, launch, specialise, tileable
from jaxmask._backends.hopper.softmax import LOG2_E, Scorer
from jaxmask._backends.hopper.tile_mask import TileMask
from jaxmask._backends.hopper.work_order import Item, WorkOrder
from jaxmask._backends.interface import Key, Query, Scoring, Value
from jaxmask._backends.passes import Upstream
from jaxmask._planning.plan import Visibility
from jaxmask._planning.tile_shapes import TileShape, hopper_tiles
from jaxmask._planning.walk import Cursor, Walk, column_tile

_STAGES = 2


class _Scratch(NamedTuple):
    k: Ref
    v: Ref
    kv_loaded: Ref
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


def backward(
    query: Query,
    key: Key,
    value: Value,
    visibility: Visibility,
    scoring: Scoring,
    upstream: Upstream,
) -> tuple[Query, Key, Value]:
    batch, q_len, heads, _ = query.shape
    dim, value_dim = round_up(key.shape[3], 64), round_up(value.shape[3], 64)
    shape = hopper_tiles(dim, value_dim).backward
    if shape.columns == ROWS:  # The consumers split dQ by columns, and need 64 each.
        dim = max(dim, CONSUMERS * 64)
    walk = visibility.walk(shape)
    q, k, v = (
        tileable(query, shape.columns, dim),
        tileable(key, shape.rows, dim),
        tileable(value, shape.rows, value_dim),
    )
    d_out = tileable(upstream.d_out, shape.columns, value_dim)
    padded_len = round_up(q_len, shape.columns)
    lse, delta = (
        pad_axis(x.swapaxes(1, 2), 2, padded_len) for x in (upstream.lse * LOG2_E, upstream.delta)
    )
    dq = jax.new_ref(jnp.zeros((batch, heads, padded_len, dim), jnp.float32))
    order = WorkOrder(batch, k.shape[2], k.shape[2], walk.row_tiles, last_tile_first=False)

    def body(*refs: Any) -> None:
        kernel = _Kernel(order.item(lax.axis_index("block")), dq, *refs)
        specialise(kernel.produce, kernel.consume)

    outputs = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (k, v))
    scratch = _scratch(shape, dim, value_dim, q.dtype)
    run = launch(body, "jaxmask_backward", blocks=order.size, outputs=outputs, scratch=scratch)
    dk, dv = run(q, k, v, d_out, lse, delta, walk, scoring)
    d_query = (jax.freeze(dq) * scoring.scale(4)).astype(q.dtype).swapaxes(1, 2)
    return (
        d_query[:, :q_len, :, : query.shape[3]],
        dk[:, : key.shape[1], :, : key.shape[3]],
        dv[:, : key.shape[1], :, : value.shape[3]],
    )


def _scratch(shape: TileShape, dim: int, value_dim: int, dtype: Any) -> _Scratch:
    keys, queries, _ = shape
    wide = _shares_keys(shape)
    # A slice must hold whole swizzle groups, and wide heads split 64 queries in two.
    operands = functools.partial(matrices, dtype=dtype, swizzle=64 if wide else 128)
    d_out_stages = 1 if dim + value_dim > 384 else _STAGES  # Shared memory holds no more.

    def ring(stages: int, width: int) -> Ring:
        per_query = plgpu.SMEM((stages, queries), jnp.float32)
        return Ring.of(operands((stages, queries, width)), per_query, readers=CONSUMERS)

    dq_width = math.gcd(64, _Share.of(0, shape, dim, value_dim).dq_dims.size)
    return _Scratch(
        k=operands((1, keys, dim)),
        v=operands((1, keys, value_dim)),
        kv_loaded=plgpu.Barrier(num_arrivals=2),
        queries=ring(_STAGES, dim),
        d_outs=ring(d_out_stages, value_dim),
        tickets=plgpu.SMEM((_STAGES, 2), jnp.int32),
        d_scores=operands((_STAGES, keys, queries)),
        weights=operands((d_out_stages, keys, queries)) if wide else None,
        swapped=plgpu.Barrier(num_arrivals=CONSUMERS),
        staging=matrices((CONSUMERS, ROWS, dq_width), jnp.float32),
    )


class _Kernel(NamedTuple):
    item: Item
    dq: Ref
    q: Ref
    k: Ref
    v: Ref
    d_out: Ref
    lse: Ref
    delta: Ref
    walk: Walk
    scoring: Scoring
    dk: Ref
    dv: Ref
    scratch: _Scratch

    @property
    def _group(self) -> int:
        return self.q.shape[2] // self.k.shape[2]

    @property
    def _own_keys(self) -> tuple[Any, ...]:
        keys = self.walk.shape.rows
        return self.item.sequence, pl.ds(self.item.tile * keys, keys), self.item.head

    def produce(self) -> None:
        (sequence, kv_head, tile), scratch = self.item, self.scratch
        queries = self.walk.shape.columns

        def load(head: Array, step: Array, cursor: Cursor) -> Cursor:
            rows = pl.ds(column_tile(cursor.ticket) * queries, queries)
            following = self.walk.advance(sequence, tile, cursor)
            scratch.queries.claim(step)
            scratch.tickets[scratch.queries.slot(step), 0] = cursor.ticket
            scratch.tickets[scratch.queries.slot(step), 1] = head
            tokens, per_query = (sequence, rows, head), (sequence, head, rows)
            scratch.queries.fill(step, self.q.at[tokens], self.lse.at[per_query])
            scratch.d_outs.claim(step)
            scratch.d_outs.fill(step, self.d_out.at[tokens], self.delta.at[per_query])
            return following

        plgpu.copy_gmem_to_smem(self.k.at[self._own_keys], scratch.k.at[0], scratch.kv_loaded)
        plgpu.copy_gmem_to_smem(self.v.at[self._own_keys], scratch.v.at[0], scratch.kv_loaded)
        steps = self.walk.steps(sequence, tile)

        @pl.loop(0, self._group)
        def _(member: Array) -> None:
            load_head = functools.partial(load, kv_head * self._group + member)
            start = self.walk.start(sequence, tile)
            lax.fori_loop(member * steps, (member + 1) * steps, load_head, start)

    def consume(self, consumer: Array) -> None:
        sequence, tile, scratch = self.item.sequence, self.item.tile, self.scratch
        scratch.queries.release_all()
        scratch.d_outs.release_all()
        share = self._share(consumer)
        scorer = Scorer(self.scoring, sequence)
        steps = self._group * self.walk.steps(sequence, tile)

        def accumulate(dk: Ref, dv: Ref) -> tuple[Array, Array]:
            lax.fori_loop(0, steps, lambda i, _: self._step(consumer, scorer, dk, dv, i), None)
            return dk[...], dv[...]

        plgpu.barrier_wait(scratch.kv_loaded)
        totals = accumulator(share.dims.size), accumulator(share.value_dims.size)
        dk, dv = pl.run_scoped(accumulate, *totals)

        self._meet()  # Both consumers are done with K and V, whose buffers carry the results out.
        scratch.k[0, share.keys, share.dims] = (dk * scorer.scale).astype(self.k.dtype)
        scratch.v[0, share.keys, share.value_dims] = dv.astype(self.v.dtype)
        self._meet()

        @pl.when(consumer == 0)
        def _() -> None:
            plgpu.copy_smem_to_gmem(scratch.k.at[0], self.dk.at[self._own_keys])
            plgpu.copy_smem_to_gmem(scratch.v.at[0], self.dv.at[self._own_keys])

        finish_sending()

    def _share(self, consumer: Array) -> _Share:
        return _Share.of(consumer, self.walk.shape, self.k.shape[3], self.v.shape[3])

    def _step(self, consumer: Array, scorer: Scorer, dk: Ref, dv: Ref, step: Array) -> None:
        scratch, dtype, zero = self.scratch, self.q.dtype, opaque_zero(step)
        consumer += zero
        share, k, v = self._share(consumer), scratch.k.at[zero], scratch.v.at[zero]
        first_key = self.item.tile * self.walk.shape.rows + share.keys.start
        mask = TileMask(self.walk, self.item.sequence, first_key)
        slot = scratch.queries.slot(step)
        (q, lse), (d_out, delta) = scratch.queries.contents(step), scratch.d_outs.contents(step)

        def differentiate(products: Ref, d_weights: Ref) -> tuple[Array, Array]:
            scratch.queries.wait(step)
            plgpu.wgmma(products, k.at[share.keys], transposed(q.at[share.queries]))
            ticket = scratch.tickets[slot, 0]
            scratch.d_outs.wait(step)
            plgpu.wgmma(d_weights, v.at[share.keys], transposed(d_out.at[share.queries]))
            scores = scorer.capped(plgpu.wgmma_accumulator_load(products, wait_n=1))
            scores = mask.apply(scores, ticket, share.queries.start)

            def per_query(values: Ref) -> Array:
                return by_column(load_per_column(values.at[share.queries]), scores)

            weights = jnp.exp2(scores * scorer.to_log2 - per_query(lse))
            d_scores = scorer.times_slope(weights, scores) * (d_weights[...] - per_query(delta))
            return weights.astype(dtype), d_scores.astype(dtype)

        tile = accumulator(share.queries.size)
        weights, d_scores = pl.run_scoped(differentiate, tile, tile)
        all_d_scores = scratch.d_scores.at[slot]
        if scratch.weights is None:
            plgpu.wgmma(dv, weights, d_out)
            all_d_scores[share.keys, share.queries] = d_scores
            self._meet()
        else:
            all_d_scores[share.keys, share.queries] = d_scores
            all_weights = scratch.weights.at[scratch.d_outs.slot(step)]
            all_weights[share.keys, share.queries] = weights
            self._meet()
            plgpu.wgmma(dv, all_weights, d_out.at[:, share.value_dims])
            d_scores = all_d_scores

        def add_dq(dq: Ref) -> None:
            plgpu.wgmma(
                dq, transposed(all_d_scores.at[:, share.dq_queries]), k.at[:, share.dq_dims]
            )
            plgpu.wgmma_wait(1)
            scratch.d_outs.release(step)
            plgpu.wgmma(dk, d_scores, q.at[:, share.dims])
            ticket, head = scratch.tickets[slot, 0], scratch.tickets[slot, 1]
            first_query = column_tile(ticket) * self.walk.shape.columns + share.dq_queries.start
            own = self.dq.at[self.item.sequence, head, pl.ds(first_query, ROWS), share.dq_dims]
            result = plgpu.wgmma_accumulator_load(dq, wait_n=1)
            send(result, scratch.staging.at[consumer], own, add=True)

        pl.run_scoped(add_dq, accumulator(share.dq_dims.size))
        plgpu.wgmma_wait(0)
        scratch.queries.release(step)

    def _meet(self) -> None:
        """Waits for the other consumer, and lets the tensor cores see what both have stored."""
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.scratch.swapped)
        plgpu.barrier_wait(self.scratch.swapped)

"""The forward kernel for a few queries, whose time is that of reading the keys and values.

The queries of all heads that share a key head become the rows of one product, so each key is read
once. The live tiles are split over thread blocks, and in each block dealt to the consumers in turn;
a second kernel merges the partial results.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._arrays import pad_axis, round_up, tile_count
from jaxmask._backends.hopper.buffers import Ring, finish_sending, matrices, send
from jaxmask._backends.hopper.fragments import (
    ROWS,
    Ref,
    accumulator,
    per_row_of,
    product,
    transposed,
)
from jaxmask._backends.hopper.head_packing import HeadPacking
from jaxmask._backends.hopper.key_stream import stream_keys
from jaxmask._backends.hopper.launch import CONSUMERS, bundled, launch, specialise, tileable
from jaxmask._backends.hopper.merge import THREADS, Parts, merge
from jaxmask._backends.hopper.padding import Padding, clear
from jaxmask._backends.hopper.scorer import Scorer
from jaxmask._backends.hopper.softmax import OnlineSoftmax, weight_of_peak
from jaxmask._backends.hopper.tile import Tile, TileMask, laid_out
from jaxmask._backends.hopper.work_order import Item
from jaxmask._backends.interface import Key, Query, Value
from jaxmask._backends.passes import Attended
from jaxmask._device import multiprocessors
from jaxmask._planning.plan import Visibility
from jaxmask._planning.tile_shapes import decode_tile
from jaxmask._planning.walk import Walk, column_tile, must_check, piece_of
from jaxmask._scores.scoring import Scoring
from jaxmask.tiling import Traversal

_RING_BYTES = 128 << 10  # Ample to keep the memory busy.
_WAVES = 16  # With fewer, the last long walks run alone; with more, blocks are mostly start-up.
_LEAST_STEPS = 8  # A shorter piece is mostly start-up too.


class _Scratch(NamedTuple):
    queries: Ref
    queries_arrived: Ref
    keys: Ring
    tickets: Ref
    values: Ring
    staging: Ref


def forward(
    query: Query, key: Key, value: Value, visibility: Visibility, scoring: Scoring
) -> Attended:
    (batch, q_len, heads, _), kv_heads, dtype = query.shape, key.shape[2], query.dtype
    # Padding would copy the whole cache, so the head dims are only what the tensor cores need.
    dim, value_dim = round_up(key.shape[3], 16), round_up(value.shape[3], 16)
    packing = HeadPacking(q_len, kv_heads, heads // kv_heads)
    walk = packing.walk(visibility.walk(decode_tile(q_len, packing.group, dim, value_dim)))
    width = walk.shape.columns
    q = pad_axis(packing.queries(query), 3, dim)
    k, v = tileable(key, width, dim), tileable(value, width, value_dim)
    padding = Padding.of(visibility.by_key, kv_heads, width)

    row_tiles = tile_count(q.shape[2], ROWS)
    splits = _splits(batch, kv_heads * row_tiles, tile_count(k.shape[1], width))
    # Heads run fastest: neighbouring blocks then read neighbouring memory.
    order = Traversal((batch, splits, row_tiles, kv_heads))
    fitting = _RING_BYTES // (width * (dim + value_dim) * dtype.itemsize)
    stages = 1 << (fitting.bit_length() - 1)
    piece = math.gcd(value_dim, 128 if dim + value_dim <= 256 else 64)
    scratch = _Scratch(
        queries=matrices((ROWS, dim), dtype),
        queries_arrived=plgpu.Barrier(),
        keys=Ring.of(matrices((stages, width, dim), dtype), readers=1),
        tickets=plgpu.SMEM((stages,), jnp.int32),
        values=Ring.of(matrices((stages, width, value_dim), dtype), readers=1),
        staging=matrices((CONSUMERS, ROWS, piece), jnp.float32),
    )
    parts = batch, kv_heads, splits * CONSUMERS
    per_row = jax.ShapeDtypeStruct((*parts, row_tiles * ROWS), jnp.float32)
    outputs = Parts(
        jax.ShapeDtypeStruct((*parts, q.shape[2], round_up(value_dim, THREADS)), jnp.float32),
        jax.ShapeDtypeStruct((2, *per_row.shape), jnp.float32),
        (per_row, per_row.update(dtype=jnp.int32)) if scoring.wants_correction else None,
    )
    bundle, unbundle = bundled((walk, padding and padding.real))

    def body(bundle: Ref, *refs: Any) -> None:
        sequence, split, row_tile, head = map(jnp.int32, order[lax.axis_index("block")])
        item = Item(sequence, head, jnp.int32(0))
        walk, real = unbundle(bundle)
        steps = walk.steps(item.where, item.tile)
        pieces = jnp.clip(lax.div(steps, jnp.int32(_LEAST_STEPS)), 1, splits)
        own = split, *piece_of(steps, split, pieces)
        kernel = _Kernel(item, packing.group, row_tile * ROWS, *own, walk, real, *refs)
        lax.cond(kernel.steps > 0, lambda: specialise(kernel.produce, kernel.consume), kernel.idle)

    run = launch(body, "jaxmask_decode", len(order), [outputs], scratch)
    packed = laid_out(packing.scoring(scoring), walk.shape)
    (parts,) = run(bundle, q, k, v, packed)
    merged = merge(parts, scoring, packing, k.shape[1], dtype)
    return jax.tree.map(lambda x: x[..., : value.shape[3]] if x.ndim == 4 else x, merged)


def _splits(batch: int, blocks_per_sequence: int, tiles: int) -> int:
    """Into how many pieces to cut each walk at most.

    Those of one sequence are alike, and should fill the GPU exactly once. Sequences differ in
    length, and even out only over several waves of blocks.
    """
    wanted = multiprocessors() * (1 if batch == 1 else _WAVES) // (batch * blocks_per_sequence)
    return max(1, min(wanted, tiles // _LEAST_STEPS))


class _Kernel(NamedTuple):
    item: Item  # Its head is a key head.
    group: int
    first_row: Array
    split: Array
    first_step: Array  # In the whole walk.
    steps: Array
    walk: Walk
    real: Ref | None  # Zero for the keys that are padding.
    q: Ref
    k: Ref
    v: Ref
    scoring: Scoring
    parts: Parts
    scratch: _Scratch

    def produce(self) -> None:
        item, scratch, rows = self.item, self.scratch, self._stored_rows()
        queries = scratch.queries.at[pl.ds(0, rows.size)]
        plgpu.copy_gmem_to_smem(self.q.at[*item.where, rows], queries, scratch.queries_arrived)
        streams = (self.k, scratch.keys), (self.v, scratch.values)
        steps = jnp.int32(0), self.steps
        start = self.walk.seek(item.where, item.tile, self.first_step)
        stream_keys(self.walk, item, self.k.shape[2], streams, scratch.tickets, steps, start)

    def consume(self, consumer: Array) -> None:
        scratch, scorer = self.scratch, Scorer(self.scoring, self.item.sequence)
        for slot in range(0, scratch.keys.slots, CONSUMERS):
            scratch.keys.release(slot + consumer)
            scratch.values.release(slot + consumer)
        turns = lax.div(self.steps - consumer + (CONSUMERS - 1), jnp.int32(CONSUMERS))

        def accumulate(out: Ref) -> tuple[OnlineSoftmax, Array]:
            def turn(n: Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
                return self._step(scorer, n * CONSUMERS + consumer, softmax, out)

            start = OnlineSoftmax.start(scorer, weight_of_peak(self.v.shape[1], self.v.dtype))
            return lax.fori_loop(0, turns, turn, start), out[...]

        plgpu.barrier_wait(scratch.queries_arrived)
        softmax, out = pl.run_scoped(accumulate, accumulator(self.v.shape[3]))
        destination = self.parts.outs.at[*self._part(consumer), self._stored_rows()]
        out, normaliser, growth, anchors = softmax.finish(out, scorer)
        send(out, scratch.staging.at[consumer], destination)
        self._store_normaliser(consumer, *normaliser)
        if self.parts.for_correction is not None:
            growth = per_row_of(1) if growth is None else growth
            for values, own in zip(self.parts.for_correction, (growth, anchors), strict=True):
                values[*self._part(consumer), pl.ds(self.first_row, ROWS)] = own
        finish_sending()

    def idle(self) -> None:
        """Marks the block's parts as empty, and leaves their outputs unwritten."""
        for consumer in range(CONSUMERS):
            self._store_normaliser(consumer, per_row_of(-jnp.inf), per_row_of(-jnp.inf))

    def _step(self, scorer: Scorer, step: Array, softmax: OnlineSoftmax, out: Ref) -> OnlineSoftmax:
        queries, _, keys, tickets, values, _ = self.scratch
        width = self.walk.shape.columns

        products, ticket = product(queries, transposed(*keys.wait(step))), tickets[keys.slot(step)]
        keys.release(step)
        first_key = column_tile(ticket) * width
        tile = Tile(self.item.where, self.first_row, first_key, width, rows_per_query=self.group)
        scores = TileMask(self.walk, tile, ticket).apply(scorer.scores(products, tile))
        softmax, scores, out[...] = softmax.rise(scores, scores.max(axis=1), out[...], scorer, tile)
        softmax, weights = softmax.add(scores, scorer, tile)
        weights = weights.astype(self.v.dtype)
        softmax = softmax.count(weights)

        (v,) = values.wait(step)
        if self.real is not None:
            own = self.real, self.item.where, column_tile(ticket), v
            pl.when(must_check(ticket))(lambda: clear(*own))
        plgpu.wgmma(out, weights, v)
        plgpu.wgmma_wait(0)
        values.release(step)
        return softmax

    def _part(self, consumer: Array | int) -> tuple[Array, ...]:
        return *self.item.where, self.split * CONSUMERS + consumer

    def _store_normaliser(self, consumer: Array | int, peak: Array, rest: Array) -> None:
        own = *self._part(consumer), pl.ds(self.first_row, ROWS)
        normalisers = self.parts.normalisers
        normalisers[0, *own], normalisers[1, *own] = peak, rest

    def _stored_rows(self) -> Any:
        """The other rows of the product hold garbage, which reaches no other row."""
        return pl.ds(self.first_row, min(ROWS, self.q.shape[2]))

"""The forward kernel for a few queries, whose time is that of reading the keys and values.

The queries of all heads that share a key head become the rows of one MMA, so each key is read once.
The block list is split over thread blocks, and in each dealt to the consumers in turn.
"""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._src.backends.gpu.common.combine import Partials, combine, most_splits, own_steps
from jaxmask._src.backends.gpu.common.fragments import ROWS, Ref, matrices, per_row_of, transposed
from jaxmask._src.backends.gpu.common.head_packing import PackedCall
from jaxmask._src.backends.gpu.common.launch import launch, place_in
from jaxmask._src.backends.gpu.common.padding import clear
from jaxmask._src.backends.gpu.common.scorer import Scorer, needs_exact_math
from jaxmask._src.backends.gpu.common.softmax import OnlineSoftmax, weight_of_max
from jaxmask._src.backends.gpu.common.tile import Tile, load_rows
from jaxmask._src.backends.gpu.common.tile_mask import TileMask
from jaxmask._src.backends.gpu.common.tile_scheduler import Item
from jaxmask._src.backends.gpu.sm90.halves import Halves, joined, own_dims
from jaxmask._src.backends.gpu.sm90.key_stream import KeyStream, Steps
from jaxmask._src.backends.gpu.sm90.pipeline import Parcel, finish_sending, send
from jaxmask._src.backends.gpu.sm90.tiles import decode_tile
from jaxmask._src.backends.gpu.sm90.warpgroups import CONSUMERS, specialise
from jaxmask._src.backends.gpu.sm90.wgmma import accumulator, mma
from jaxmask._src.backends.protocol import Attended, Inputs, Normaliser
from jaxmask._src.core.arrays import pad_axis, round_up, tile_count
from jaxmask._src.planning.block_list import BlockList, column_tile, must_check
from jaxmask._src.scores.scoring import Scoring


class _Refs(NamedTuple):
    bundle: Ref  # The block list, and which keys are real.
    q: Ref
    queries: Ref  # In shared memory.
    queries_arrived: Ref
    stream: KeyStream
    scoring: Scoring
    partials: Partials
    staging: Ref
    halves: Halves | None


def decode(inputs: Inputs) -> Attended:
    query, k, v, _, scoring = inputs
    (batch, q_len, heads, _), kv_heads, dtype = query.shape, k.shape[2], query.dtype
    halves = Halves.of(query)
    blocks = 2 if halves else 1  # For one head.
    dim, value_dim = dims = round_up(k.shape[3] // blocks, 16), round_up(v.shape[3] // blocks, 16)
    shape = decode_tile(q_len, heads // kv_heads, dim, value_dim)
    call, width = PackedCall.of(inputs, shape), shape.columns
    packing, q = call.packing, pad_axis(call.q, 3, blocks * dim)
    q = pad_axis(q, 2, round_up(packing.rows, 8 if packing.rows < ROWS else ROWS))  # For TMA.

    row_tiles = tile_count(q.shape[2], ROWS)
    splits = most_splits(batch, blocks * kv_heads * row_tiles, tile_count(k.shape[1], width))
    grid = batch, splits, row_tiles, kv_heads  # Neighbouring blocks read neighbouring memory.
    staged_columns = math.gcd(value_dim, 128 if dim + value_dim <= 256 else 64)
    refs = _Refs(
        bundle=call.bundle,
        q=q,
        queries=matrices((ROWS, dim), dtype),
        queries_arrived=plgpu.Barrier(),
        stream=KeyStream.of(k, v, width, dims, readers=1, most_stages=16),
        scoring=call.scoring,
        partials=Partials.of(
            (batch, kv_heads, splits * CONSUMERS), q.shape[2], blocks * value_dim, scoring
        ),
        staging=matrices((CONSUMERS, ROWS, staged_columns), jnp.float32),
        halves=halves,
    )

    def body(refs: _Refs) -> None:
        sequence, split, row_tile, head = place_in(grid)
        item, (block_list, real) = Item(sequence, head, jnp.int32(0)), call.unbundle(refs.bundle)
        first_step, steps = own_steps(block_list.steps(item.where, item.tile), split, splits)
        kernel = _Kernel(refs, block_list, real, packing.group, item, row_tile * ROWS, split, steps)
        produce = functools.partial(kernel.produce, first_step)
        lax.cond(steps > 0, lambda: specialise(produce, kernel.consume), kernel.idle)

    exact = needs_exact_math(scoring, q.dtype)
    partials = launch(
        body,
        refs,
        "jaxmask_decode",
        math.prod(grid),
        CONSUMERS + 1,
        exact_math=exact,
        in_pairs=bool(halves),
    ).partials
    return combine(partials, scoring, packing, k.shape[1], dtype)


class _Kernel(NamedTuple):
    refs: _Refs
    block_list: BlockList
    real: Ref | None  # Zero for the keys that are padding.
    group: int
    item: Item  # Its head is a key head.
    first_row: Array
    split: Array
    steps: Array

    def produce(self, first_step: Array) -> None:
        refs, item, rows = self.refs, self.item, self._stored_rows()
        queries = refs.queries.at[pl.ds(0, rows.size)]
        plgpu.copy_gmem_to_smem(
            refs.q.at[*item.where, rows, own_dims(refs.q, queries.shape[1])],
            queries,
            refs.queries_arrived,
        )
        start = self.block_list.seek(item.where, item.tile, first_step)
        steps = Steps(jnp.int32(0), self.steps)
        refs.stream.produce(self.block_list, item, refs.q.shape[1], start, steps)

    def consume(self, consumer: Array) -> None:
        refs, stream = self.refs, self.refs.stream
        scorer = Scorer(refs.scoring, self.item.sequence)
        for slot in range(0, stream.keys.slots, CONSUMERS):
            stream.keys.release(slot + consumer)
            stream.values.release(slot + consumer)
        turns = lax.div(self.steps - consumer + (CONSUMERS - 1), jnp.int32(CONSUMERS))

        def accumulate(out: Ref) -> tuple[OnlineSoftmax, Array]:
            def turn(n: Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
                return self._step(scorer, n * CONSUMERS + consumer, softmax, out)

            start = OnlineSoftmax.start(scorer, weight_of_max(stream.v.shape[1], stream.v.dtype))
            return lax.fori_loop(0, turns, turn, start), out[...]

        plgpu.barrier_wait(refs.queries_arrived)
        softmax, out = pl.run_scoped(accumulate, accumulator(width := stream.values.width))
        destination = refs.partials.outs.at[
            *self._part(consumer), self._stored_rows(), own_dims(stream.v, width)
        ]
        finished = softmax.finish(out, scorer)
        send(Parcel(finished.out, refs.staging.at[consumer], destination))
        refs.partials.store_per_row(self._part(consumer), self.first_row, finished)
        finish_sending()

    def idle(self) -> None:
        """Marks the block's parts as empty, and leaves their outputs unwritten."""
        for consumer in range(CONSUMERS):
            nothing = Normaliser(per_row_of(-jnp.inf), per_row_of(-jnp.inf))
            self.refs.partials.store_normaliser(self._part(consumer), self.first_row, nothing)

    def _step(self, scorer: Scorer, step: Array, softmax: OnlineSoftmax, out: Ref) -> OnlineSoftmax:
        stream, where, width = self.refs.stream, self.item.where, self.block_list.shape.columns
        products = mma(self.refs.queries, transposed(*stream.keys.wait(step)))
        entry = stream.entry(step)
        stream.keys.release(step)
        products = joined(self.refs.halves, products, step & 1)
        first_key = column_tile(entry) * width
        tile = Tile(where, self.first_row, first_key, width, rows_per_query=self.group)
        scores = TileMask(self.block_list, tile, entry).apply(scorer.scores(products, tile))
        greatest = scores.max(axis=1)
        softmax, scores, out[...] = softmax.update_max(scores, greatest, out[...], scorer, tile)
        softmax, weights = softmax.add(scores, scorer, tile)
        weights = weights.astype(stream.v.dtype)
        softmax = softmax.count(weights)

        (v,) = stream.values.wait(step)
        if (real := self.real) is not None:

            @pl.when(must_check(entry))
            def _() -> None:
                for row in range(0, width, ROWS):
                    clear(load_rows(real, where, first_key + row), v.at[pl.ds(row, ROWS)])
                plgpu.commit_smem()

        plgpu.wgmma(out, weights, v)
        plgpu.wgmma_wait(0)
        stream.values.release(step)
        return softmax

    def _part(self, consumer: Array | int) -> tuple[Array, ...]:
        return *self.item.where, self.split * CONSUMERS + consumer

    def _stored_rows(self) -> Any:
        """The MMA's other rows hold garbage, which reaches no other row."""
        return pl.ds(self.first_row, min(ROWS, self.refs.q.shape[2]))

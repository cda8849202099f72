"""The forward kernel for a few queries, whose time is that of reading the keys and values."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxmask._src.backends.gpu.common import global_rows, threads
from jaxmask._src.backends.gpu.common.combine import Partials, combine, most_splits, own_steps
from jaxmask._src.backends.gpu.common.fragments import ROWS, Ref
from jaxmask._src.backends.gpu.common.head_packing import PackedCall
from jaxmask._src.backends.gpu.common.launch import launch, place_in
from jaxmask._src.backends.gpu.common.scorer import Scorer, needs_exact_math
from jaxmask._src.backends.gpu.common.tile import Tile
from jaxmask._src.backends.gpu.common.tile_scheduler import Item
from jaxmask._src.backends.gpu.sm80.copies import Copy, buffer, contents
from jaxmask._src.backends.gpu.sm80.forward import Attention, Band
from jaxmask._src.backends.gpu.sm80.key_stream import KeyStream
from jaxmask._src.backends.gpu.sm80.mma import SIDE
from jaxmask._src.backends.gpu.sm80.pipeline import Prefetch, Walk
from jaxmask._src.backends.gpu.sm80.tiles import Tiling, decoded_rows
from jaxmask._src.backends.protocol import Attended, Inputs
from jaxmask._src.core.arrays import tile_count
from jaxmask._src.planning.block_list import TileShape, part_of
from jaxmask._src.scores.scoring import Scoring

_RESIDENT_BLOCKS = 2


class _Refs(NamedTuple):
    bundle: Ref  # The block list, and which keys are real.
    q: Ref
    queries: Ref  # In shared memory.
    stream: KeyStream
    scoring: Scoring
    partials: Partials


def decode(inputs: Inputs, tiling: Tiling, shape: TileShape) -> Attended:
    _, k, v, _, scoring = inputs
    call = PackedCall.of(inputs, shape)
    batch, kv_heads, rows, _ = call.q.shape
    row_tiles, key_tiles = tile_count(rows, ROWS), tile_count(k.shape[1], tiling.columns)
    splits = most_splits(batch, kv_heads * row_tiles, key_tiles, _RESIDENT_BLOCKS)
    grid = batch, splits, row_tiles, kv_heads  # Neighbouring blocks read neighbouring memory.
    refs = _Refs(
        bundle=call.bundle,
        q=call.q,
        queries=buffer(decoded_rows(call.packing.rows), tiling.width(k), dtype=k.dtype),
        stream=KeyStream.of(tiling, k, v),
        scoring=call.scoring,
        partials=Partials.of((batch, kv_heads, splits * tiling.ways), rows, v.shape[3], scoring),
    )

    def body(refs: _Refs) -> None:
        sequence, split, row_tile, head = place_in(grid)
        item, (block_list, real) = Item(sequence, head, jnp.int32(0)), call.unbundle(refs.bundle)
        steps = own_steps(block_list.steps(item.where, item.tile), split, splits)
        own = Copy(refs.q.at[item.where], row_tile * ROWS, contents(refs.queries))
        # Each way is a warp that has the first rows, and a part of the result of its own.
        way = threads.warp() if tiling.ways > 1 else 0
        first_row, part = row_tile * ROWS - way * SIDE, (*item.where, split * tiling.ways + way)
        width = tiling.columns // tiling.ways
        tile = Tile(item.where, first_row, jnp.int32(0), width, False, call.packing.group)
        attention = Attention(own.destination, [tile], block_list, Scorer(refs.scoring, sequence))
        has_rows = attention.has_rows(call.packing.rows)

        def step(walk: Walk, bands: list[Band], prefetch: Prefetch, *tiles: Ref) -> list[Band]:
            own = walk._replace(entry=part_of(walk.entry, way, tiling.ways))
            keys = (x.at[pl.ds(way * width, width)] for x in tiles)
            return attention.for_rows(has_rows)(own, bands, prefetch, *keys)

        pipeline = refs.stream.pipeline(block_list, real, item, kv_heads, [own], steps)
        ((softmax, sums),) = pipeline.run(step, attention.start(v, tiling))

        @pl.when(has_rows)
        def _() -> None:
            finished = softmax.finish(sums, attention.scorer)
            refs.partials.store_per_row(part, first_row, finished)
            outs = refs.partials.outs.at[*part, :, pl.ds(0, v.shape[3])]
            pl.when(steps[1] > 0)(lambda: global_rows.store(finished.out, outs, first_row))

    exact = needs_exact_math(scoring, k.dtype)
    partials = launch(body, refs, "jaxmask_mma_decode", math.prod(grid), exact_math=exact).partials
    return combine(partials, scoring, call.packing, k.shape[1], k.dtype)

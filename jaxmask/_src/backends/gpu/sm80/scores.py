"""The kernel that writes out masked scores: it multiplies the live tiles and fills the others."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from jaxmask._src.backends.gpu.common import global_rows
from jaxmask._src.backends.gpu.common.fragments import Ref, matrix_of
from jaxmask._src.backends.gpu.common.launch import launch
from jaxmask._src.backends.gpu.common.scorer import Scorer, needs_exact_math
from jaxmask._src.backends.gpu.common.tile_mask import TileMask
from jaxmask._src.backends.gpu.common.tile_scheduler import TileScheduler
from jaxmask._src.backends.gpu.sm80 import mma
from jaxmask._src.backends.gpu.sm80.copies import buffer
from jaxmask._src.backends.gpu.sm80.key_stream import KeyStream, own_tiles
from jaxmask._src.backends.gpu.sm80.pipeline import Prefetch, Walk
from jaxmask._src.backends.gpu.sm80.teams import bands_of
from jaxmask._src.backends.gpu.sm80.tiles import Tiling
from jaxmask._src.backends.protocol import Inputs, Scores
from jaxmask._src.core.arrays import tile_count
from jaxmask._src.planning.block_list import BlockList, column_tile
from jaxmask._src.scores.scoring import Scoring


class _Refs(NamedTuple):
    q: Ref
    queries: Ref  # In shared memory.
    stream: KeyStream
    block_list: BlockList
    scoring: Scoring
    out: Ref


def score(fill: float, inputs: Inputs, tiling: Tiling) -> Scores:
    q, k, _, visibility, scoring = inputs
    (batch, q_len, heads, _), width = q.shape, tiling.columns
    block_list, key_tiles = visibility.block_list(tiling.shape()), tile_count(k.shape[1], width)
    order = TileScheduler.of(q, k, block_list)
    out = jax.ShapeDtypeStruct((batch, heads, q_len, key_tiles * width), jnp.float32)
    queries = buffer(tiling.rows, tiling.width(q), dtype=q.dtype)
    refs = _Refs(q, queries, KeyStream.of(tiling, k), block_list, scoring, out)

    def body(refs: _Refs) -> None:
        item = order.item(lax.axis_index("block"))
        (own,) = own_tiles(item, None, [refs.q], [refs.queries])
        _, (band,) = bands_of(item, tiling)
        scorer = Scorer(refs.scoring, item.sequence)

        def write(column: Array, scores: Array) -> None:
            destination = refs.out.at[*item.where, :, pl.ds(column * width, width)]
            global_rows.store(scores, destination, band.first_row)

        def fill_in(start: Array, stop: Array) -> None:
            pl.loop(start, stop)(lambda column: write(column, matrix_of(fill, width)))

        def step(walk: Walk, written: Array, prefetch: Prefetch, k: Ref) -> Array:
            prefetch()
            column = column_tile(walk.entry)
            tile = band._replace(first_column=column * width)
            (products,) = mma.dots(own.destination, k)
            scores = scorer.scores(products, tile) * scorer.unit
            write(column, TileMask(refs.block_list, tile, walk.entry).apply(scores, fill))
            fill_in(written, column)
            return column + 1

        pipeline = refs.stream.pipeline(refs.block_list, None, item, heads, [own])
        fill_in(pipeline.run(step, jnp.int32(0)), jnp.int32(key_tiles))

    exact = needs_exact_math(scoring, q.dtype)
    return launch(body, refs, "jaxmask_mma_scores", order.size, exact_math=exact).out[
        ..., : k.shape[1]
    ]

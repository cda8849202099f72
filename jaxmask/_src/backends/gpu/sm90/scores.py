"""The kernel that writes out masked scores: it multiplies the live tiles and fills the others."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._src.backends.gpu.common.fragments import ROWS, Ref, matrices, matrix_of, transposed
from jaxmask._src.backends.gpu.common.launch import launch
from jaxmask._src.backends.gpu.common.layout import tileable
from jaxmask._src.backends.gpu.common.scorer import Scorer
from jaxmask._src.backends.gpu.common.tile import Tile
from jaxmask._src.backends.gpu.common.tile_mask import TileMask
from jaxmask._src.backends.gpu.common.tile_scheduler import Item, TileScheduler
from jaxmask._src.backends.gpu.sm90.key_stream import KeyStream, Steps
from jaxmask._src.backends.gpu.sm90.pipeline import Parcel, Pipeline, finish_sending, send
from jaxmask._src.backends.gpu.sm90.tiles import scores_tile
from jaxmask._src.backends.gpu.sm90.warpgroups import CONSUMERS, specialise
from jaxmask._src.backends.gpu.sm90.wgmma import mma
from jaxmask._src.backends.protocol import Inputs, Scores
from jaxmask._src.core.arrays import round_up, tile_count
from jaxmask._src.planning.block_list import BlockList, column_tile
from jaxmask._src.scores.scoring import Scoring


class _Refs(NamedTuple):
    q: Ref
    queries: Pipeline  # One slot.
    stream: KeyStream
    block_list: BlockList
    scoring: Scoring
    out: Ref
    staging: Ref
    filled_tile: Ref  # What a skipped tile is copied from.


def score(fill: float, inputs: Inputs) -> Scores:
    query, key, _, visibility, scoring = inputs
    (batch, q_len, heads, _), kv_len, dim = query.shape, key.shape[1], round_up(key.shape[3], 64)
    block_list = visibility.block_list(scores_tile(dim))
    rows, columns = block_list.shape[:2]
    q, k = tileable(query, rows, dim), tileable(key, columns, dim)
    order = TileScheduler.of(q, k, block_list)
    queries = Pipeline.of(matrices((1, rows, dim), q.dtype), readers=CONSUMERS)
    stream = KeyStream.of(k, None, columns, (dim, 0), CONSUMERS, most_stages=2)
    # TMA writes float32 in groups of 32 columns.
    out = jax.ShapeDtypeStruct((batch, heads, q.shape[1], round_up(k.shape[1], 32)), jnp.float32)
    tiles = matrices((CONSUMERS, ROWS, columns), jnp.float32)
    refs = _Refs(q, queries, stream, block_list, scoring, out, staging=tiles, filled_tile=tiles)

    def body(refs: _Refs) -> None:
        item = order.item(lax.axis_index("block"))
        specialise(lambda: _produce(refs, item), lambda n: _consume(refs, item, n, fill))

    done = launch(body, refs, "jaxmask_scores", order.size, CONSUMERS + 1)
    return done.out[:, :, :q_len, :kv_len]


def _produce(refs: _Refs, item: Item) -> None:
    refs.queries.fill(0, refs.q.at[item.tokens(refs.block_list.shape.rows)])
    steps = Steps(jnp.int32(0), refs.block_list.steps(item.where, item.tile))
    start = refs.block_list.start(item.where, item.tile)
    refs.stream.produce(refs.block_list, item, refs.q.shape[2], start, steps)


def _consume(refs: _Refs, item: Item, consumer: Array, fill_value: float) -> None:
    keys, (height, width) = refs.stream.keys, refs.block_list.shape[:2]
    keys.release_all()
    first_row = item.tile * height + consumer * ROWS
    scorer = Scorer(refs.scoring, item.sequence)
    refs.filled_tile[consumer] = matrix_of(fill_value, width)
    plgpu.commit_smem()

    def destination(column: Array) -> Ref:
        return refs.out.at[*item.where, pl.ds(first_row, ROWS), pl.ds(column * width, width)]

    def fill(start: Array, stop: Array) -> None:
        @pl.loop(start, stop)
        def _(column: Array) -> None:
            plgpu.copy_smem_to_gmem(refs.filled_tile.at[consumer], destination(column))

    def step(index: Array, written: Array) -> Array:
        products = mma(q.at[pl.ds(consumer * ROWS, ROWS)], transposed(*keys.wait(index)))
        entry = refs.stream.entry(index)
        keys.release(index)
        column = column_tile(entry)
        tile = Tile(item.where, first_row, column * width, width)
        scores = scorer.scores(products, tile) * scorer.unit
        masked = TileMask(refs.block_list, tile, entry).apply(scores, fill_value)
        send(Parcel(masked, refs.staging.at[consumer], destination(column)))
        fill(written, column)
        return column + 1

    (q,) = refs.queries.wait(0)
    written = lax.fori_loop(0, refs.block_list.steps(item.where, item.tile), step, jnp.int32(0))
    fill(written, jnp.int32(tile_count(refs.out.shape[3], width)))
    finish_sending()

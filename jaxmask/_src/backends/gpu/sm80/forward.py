"""The forward kernel: a block has a tile of queries, and takes their keys a tile at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._src.backends.gpu.common import global_rows, intrinsics, layout, threads
from jaxmask._src.backends.gpu.common.fragments import LANES, MATRIX, ROWS, Ref, matrix_of
from jaxmask._src.backends.gpu.common.padding import real_flags
from jaxmask._src.backends.gpu.common.scorer import Scorer, needs_exact_math
from jaxmask._src.backends.gpu.common.softmax import Finished, OnlineSoftmax, weight_of_max
from jaxmask._src.backends.gpu.common.tile import Tile
from jaxmask._src.backends.gpu.common.tile_mask import TileMask
from jaxmask._src.backends.gpu.common.tile_scheduler import TileScheduler
from jaxmask._src.backends.gpu.sm80 import eight_bits, mma
from jaxmask._src.backends.gpu.sm80.copies import buffer
from jaxmask._src.backends.gpu.sm80.key_stream import KeyStream, own_tiles
from jaxmask._src.backends.gpu.sm80.pipeline import Prefetch, Walk
from jaxmask._src.backends.gpu.sm80.teams import bands_of, launch_teams
from jaxmask._src.backends.gpu.sm80.tiles import Tiling
from jaxmask._src.backends.protocol import Attended, Inputs
from jaxmask._src.planning.block_list import BlockList, column_tile
from jaxmask._src.scores.scoring import Scoring


class _Refs(NamedTuple):
    q: Ref
    queries: Ref  # In shared memory.
    stream: KeyStream
    block_list: BlockList
    real: Ref | None  # Zero for the keys that are padding.
    scoring: Scoring
    results: Ref  # As `Attended`, but with `(batch, heads, T)` for a number a query.


def forward(inputs: Inputs, tiling: Tiling) -> Attended:
    q, k, v, visibility, scoring = inputs
    (batch, _, heads, _), block_list = q.shape, visibility.block_list(tiling.shape())
    order = TileScheduler.of(q, k, block_list)
    out: Any = jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), q.dtype)
    per_query = batch, heads, block_list.row_tiles * tiling.rows
    refs = _Refs(
        q=q,
        queries=buffer(tiling.kept_rows, tiling.width(q), dtype=q.dtype),
        stream=KeyStream.of(tiling, k, v),
        block_list=block_list,
        real=real_flags(visibility.by_key, k.shape[2], tiling.columns),
        scoring=layout.laid_out(scoring, block_list.shape),
        results=layout.attended_like(out, per_query, scoring),
    )

    def body(refs: _Refs, index: Array) -> None:
        item = order.item(index)
        (own,) = own_tiles(item, None, [refs.q], [refs.queries])
        mine, tiles = bands_of(item, tiling)
        scorer = Scorer(refs.scoring, item.sequence)
        attention = Attention(own.destination.at[mine], tiles, refs.block_list, scorer)
        pipeline = refs.stream.pipeline(refs.block_list, refs.real, item, heads, [own])
        is_short = q.shape[1] < 8 * tiling.rows and -q.shape[1] % tiling.kept_rows >= 16
        step = attention.for_rows(attention.has_rows(q.shape[1])) if is_short else attention.step
        bands = pipeline._replace(by_warp=tiling.by_warp).run(step, attention.start(v, tiling))
        for tile, (softmax, sums) in zip(tiles, bands, strict=True):
            _write(refs.results, tile, softmax.finish(sums, scorer, scorer.load_sink(item.head)))

    exact = needs_exact_math(scoring, q.dtype)
    done = launch_teams(body, refs, "jaxmask_mma_forward", order.size, tiling, exact)
    return jax.tree.map(lambda x: x if x.ndim == 4 else x[..., : q.shape[1]].mT, done.results)


class Band(NamedTuple):
    softmax: OnlineSoftmax
    sums: Array  # Of the weighted values.


class Attention(NamedTuple):
    """A warpgroup's work on each tile of keys."""

    queries: Ref
    tiles: Sequence[Tile]
    block_list: BlockList
    scorer: Scorer

    def start(self, v: Array, tiling: Tiling) -> list[Band]:
        # After a narrow first tile, a row max is often stale, and its anchor too weak a cure.
        max_weight = weight_of_max(v.shape[1], v.dtype)
        softmax = OnlineSoftmax.start(self.scorer, max_weight, always_tallies=True)
        return [Band(softmax, matrix_of(0, tiling.width(v)))] * len(self.tiles)

    def has_rows(self, rows: int) -> Array:
        """Whether the warp has any of the first so many."""
        row = plgpu.broadcasted_iota(jnp.int32, (ROWS, LANES), 0, layout=MATRIX).max(axis=1)
        return intrinsics.any_in_warp((self.tiles[0].first_row + row).astype(jnp.uint32) < rows)

    def for_rows(self, has_rows: Array) -> Callable[..., list[Band]]:
        """A `step` in which a warp only copies, unless it `has_rows`."""

        def step(walk: Walk, bands: list[Band], prefetch: Prefetch, *tiles: Ref) -> list[Band]:
            prefetch()
            compute = functools.partial(self.step, walk, bands, lambda: None, *tiles)
            return lax.cond(has_rows, compute, lambda: bands)

        return step

    def step(self, walk: Walk, bands: list[Band], prefetch: Prefetch, k: Ref, v: Ref) -> list[Band]:
        first_key = column_tile(walk.entry) * k.shape[0]
        tiles = [tile._replace(first_column=first_key) for tile in self.tiles]
        masks = [TileMask(self.block_list, tile, walk.entry) for tile in tiles]
        scorers = [self.scorer.loading(tile) for tile in tiles]
        products = mma.dots(self.queries, k)
        prefetch()
        if k.dtype.itemsize == 1:
            scales = eight_bits.scales(k)
            products = [x * scales for x in products]

        def rescale(band: Band, products: Array, mask: TileMask, scorer: Scorer, tile: Tile) -> Any:
            scores = mask.apply(scorer.scores(products, tile))
            own = threads.own_maxes(scores)
            return band.softmax.update_max(scores, own, band.sums, scorer, tile, is_partial=True)

        def weigh(softmax: OnlineSoftmax, scores: Array, scorer: Scorer, tile: Tile) -> Any:
            softmax, weights = softmax.add(scores, scorer, tile)
            rounded = self._rounded(weights, v)
            return softmax.count(rounded, mma.add_row_sums), rounded

        # All branches come first, so that the exponentials can run between the MMAs.
        rescaled = map(rescale, bands, products, masks, scorers, tiles)
        softmaxes, scores, sums = zip(*rescaled, strict=True)
        softmaxes, weights = zip(*map(weigh, softmaxes, scores, scorers, tiles), strict=True)
        return list(map(Band, softmaxes, mma.accumulate(sums, weights, v)))

    def _rounded(self, weights: Array, v: Ref) -> Array:
        if v.dtype.itemsize > 1:
            return weights.astype(v.dtype)
        scaled = weights * eight_bits.scales(v)  # Float16 lacks the range, so it takes two terms.
        return scaled.astype(jnp.bfloat16) if self.queries.dtype == jnp.bfloat16 else scaled


def _write(results: Ref, tile: Tile, finished: Finished) -> None:
    (out, normaliser, correction), (sequence, head) = results, tile.where
    global_rows.store(finished.out, out.at[sequence, :, head], tile.first_row)
    rows = sequence, head, tile.rows
    normaliser.row_max[rows], normaliser.log_sum[rows] = finished.normaliser
    if correction is not None:
        remainder = correction.remainder.at[sequence, :, head]
        global_rows.store(finished.remainder(out.dtype), remainder, tile.first_row)
        correction.anchors[rows] = finished.anchors

"""Backward dKV, the kernel over keys: four MMAs a tile give dK and dV, and a fifth may give dQ.

A block owns a tile of keys, and the queries of every head that uses them stream past. Scores are
transposed: rows are keys. For dQ, the warps swap their score gradients through shared memory.
"""

import functools
import operator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxmask._src.backends.gpu.common.anchors import drift
from jaxmask._src.backends.gpu.common.fragments import ROWS, Ref, matrix_of
from jaxmask._src.backends.gpu.common.launch import launch
from jaxmask._src.backends.gpu.common.layout import BackwardInputs, laid_out, output_like
from jaxmask._src.backends.gpu.common.padding import real_flags
from jaxmask._src.backends.gpu.common.query_stats import LEVEL, MINUS_DELTA
from jaxmask._src.backends.gpu.common.scorer import Scorer, needs_exact_math
from jaxmask._src.backends.gpu.common.splits import Split, SplitSchedule
from jaxmask._src.backends.gpu.common.tile import Tile
from jaxmask._src.backends.gpu.common.tile_gradient import OperandGradients, TileGradient
from jaxmask._src.backends.gpu.common.tile_mask import TileMask
from jaxmask._src.backends.gpu.common.tile_scheduler import Item, TileScheduler
from jaxmask._src.backends.gpu.sm80 import mma, stores, threads
from jaxmask._src.backends.gpu.sm80.copies import buffer, contents
from jaxmask._src.backends.gpu.sm80.key_stream import bands_of, own_tiles
from jaxmask._src.backends.gpu.sm80.pipeline import Pipeline
from jaxmask._src.backends.gpu.sm80.query_stream import QueryStream, Visit
from jaxmask._src.backends.gpu.sm80.tiles import Tiling
from jaxmask._src.backends.protocol import PerQuery
from jaxmask._src.planning.block_list import BlockList, column_tile
from jaxmask._src.planning.visibility import Visibility
from jaxmask._src.scores.scoring import Scoring


class DqAccumulator(NamedTuple):
    blocks: Ref  # `(batch, heads, T / 8, 8 * dim)`, as `mma.add_to_global` fills it.
    row_sums: Ref  # `(batch, heads, T)`: they show the drift. Both are in whole tiles.

    @classmethod
    def of(cls, inputs: BackwardInputs) -> Self:
        (batch, heads, _, tokens), dim = inputs.stats.shape, inputs.q.shape[3]
        shapes = (batch, heads, tokens // 8, 8 * dim), (batch, heads, tokens)
        return cls(*(jax.new_ref(jnp.zeros(shape, jnp.float32)) for shape in shapes))

    def collect(self, q_len: int) -> tuple[Float[Array, "batch T heads dim"], PerQuery]:
        """dQ without the scale, and the sums."""
        dq, row_sums = mma.from_blocks(jax.freeze(self.blocks)), jax.freeze(self.row_sums)
        return dq[:, :, :q_len].swapaxes(1, 2), row_sums[..., :q_len].mT


class _Refs(NamedTuple):
    own: tuple[Ref, Ref]  # The keys and the values.
    buffers: list[Ref]
    real_keys: Ref | None
    stream: QueryStream
    block_list: BlockList
    jobs: Ref | None  # Of a `SplitSchedule`.
    scoring: Scoring
    d_scores: Ref  # This and the next are for swapping.
    weights: Ref | None
    gradients: tuple[Ref, Ref]


class _Totals(NamedTuple):
    dk: mma.Bands
    dv: mma.Bands


def backward_dkv(
    inputs: BackwardInputs,
    visibility: Visibility,
    tiling: Tiling,
    scoring: Scoring,
    operands: OperandGradients,
    dq: DqAccumulator | None,
) -> tuple[Array, ...]:
    (_, k, v, _, _), block_list = inputs, visibility.block_list(tiling.shape(by_key=True))
    order = TileScheduler.of(inputs.q, k, block_list)
    splits = dq and SplitSchedule.of(order, block_list, inputs)
    swapped = buffer(tiling.rows, tiling.columns, dtype=k.dtype)
    refs = _Refs(
        own=(k, v),
        buffers=[buffer(tiling.rows, x.shape[3], dtype=x.dtype) for x in (k, v)],
        real_keys=real_flags(visibility.by_key, k.shape[2], tiling.rows),
        stream=QueryStream.of(tiling, inputs, visibility),
        block_list=block_list,
        jobs=splits and splits.jobs,
        scoring=laid_out(scoring, block_list.shape),
        d_scores=swapped,
        weights=swapped if tiling.is_wide else None,
        gradients=(output_like(k), output_like(v)),
    )

    def body(refs: _Refs) -> None:
        block = lax.axis_index("block")
        index, split = splits.job(refs.jobs, block) if splits else (block, None)

        @pl.when(not splits or index >= 0)
        def _() -> None:
            item = order.item(index)
            scorer = Scorer(refs.scoring, item.sequence)
            _Kernel(refs, tiling, item, scorer, operands, dq).run(split)

    blocks = splits.jobs.shape[1] if splits else order.size
    exact = needs_exact_math(scoring, k.dtype)
    done = launch(
        body, refs, "jaxmask_mma_backward_dkv", blocks, tiling.warpgroups, exact_math=exact
    )
    return splits.fill_in(*done.gradients) if splits else done.gradients


class _Kernel(NamedTuple):
    refs: _Refs
    tiling: Tiling
    item: Item  # Its head is a key head.
    scorer: Scorer
    operands: OperandGradients
    dq: DqAccumulator | None

    def run(self, split: Split | None) -> None:
        refs, tiling = self.refs, self.tiling
        own = own_tiles(self.item, refs.real_keys, refs.own, refs.buffers)
        zeros = ([matrix_of(0, self._part(x.shape[3]).size)] * tiling.bands for x in refs.own)

        def along(pipeline: Pipeline[Visit], totals: _Totals) -> _Totals:
            step = self._wide_step if tiling.is_wide else self._step
            return pipeline.run(step, totals, self.dq and self._add_dq)

        kv_heads = refs.own[0].shape[2]
        stream = functools.partial(refs.stream.each_pipeline, refs.block_list, self.item, kv_heads)
        dk, dv = stream(own, split, along, _Totals(*zeros))
        self._write(_Totals([x * self.scorer.scale for x in dk], dv), split)

    def _part(self, size: int) -> Any:
        """The warpgroup's share of a step's queries, or of a head's dims."""
        if not self.tiling.is_wide:
            return pl.ds(0, size)
        return pl.ds(lax.axis_index("warpgroup") * (size // 2), size // 2)

    def _step(self, visit: Visit, totals: _Totals, q: Ref, d_out: Ref, stats: Ref) -> _Totals:
        gradients = self._gradients(visit, stats)
        weights, slopes = self._weights(visit, gradients, q)
        dv = mma.accumulate(totals.dv, weights, d_out)  # Now, so that they free their registers.
        d_scores = self._d_scores(gradients, slopes, d_out)
        if self.dq is not None:
            self._swap(d_scores, self.refs.d_scores)
        return _Totals(mma.accumulate(totals.dk, d_scores, q), dv)

    def _wide_step(self, visit: Visit, totals: _Totals, q: Ref, d_out: Ref, stats: Ref) -> _Totals:
        """A warpgroup scores half of the queries, and then sums all into half of the dims."""
        refs, queries = self.refs, self._part(self.tiling.columns)
        gradients = self._gradients(visit, stats)
        weights, slopes = self._weights(visit, gradients, q.at[queries])
        self._swap(weights, refs.weights)
        self._swap(self._d_scores(gradients, slopes, d_out.at[queries]), refs.d_scores)
        threads.meet()
        q, d_out = (x.at[:, self._part(x.shape[1])] for x in (q, d_out))
        dv = mma.accumulate(totals.dv, contents(refs.weights), d_out)
        return _Totals(mma.accumulate(totals.dk, contents(refs.d_scores), q), dv)

    def _gradients(self, visit: Visit, stats: Ref) -> list[TileGradient]:
        """One for each of the warpgroup's bands."""
        tiling, queries = self.tiling, self._part(self.tiling.columns)
        first = column_tile(visit.cursor.entry) * tiling.columns + queries.start
        where, (_, bands) = (self.item.sequence, visit.head), bands_of(self.item, tiling)
        tiles = (Tile(where, band.first_row, first, queries.size, by_key=True) for band in bands)
        writer = lax.axis_index("warpgroup") if tiling.is_wide else 0
        own = stats.at[:, queries]
        return [TileGradient(self.scorer, self.operands, writer, tile, own) for tile in tiles]

    def _own(self) -> list[Ref]:
        """The warpgroup's keys and values."""
        return [contents(x).at[bands_of(self.item, self.tiling)[0]] for x in self.refs.buffers]

    def _weights(
        self, visit: Visit, gradients: list[TileGradient], q: Ref
    ) -> tuple[mma.Bands, list[list[Array]]]:
        """The rounded weights, and their slopes."""
        masks = [TileMask(self.refs.block_list, x.tile, visit.cursor.entry) for x in gradients]
        bands = zip(gradients, mma.dots(self._own()[0], q), masks, strict=True)
        both = [
            x.weigh(products, mask, x.stat(LEVEL), x.is_shifted()) for x, products, mask in bands
        ]
        return [weights.astype(q.dtype) for weights, _ in both], [slopes for _, slopes in both]

    def _d_scores(
        self, gradients: list[TileGradient], slopes: list[list[Array]], d_out: Ref
    ) -> mma.Bands:
        """Gives them rounded, and adds up what shows dQ's drift."""
        minus_delta, tile = functools.partial(gradients[0].stat, MINUS_DELTA), gradients[0].tile
        centred = mma.dots(self._own()[1], d_out, [minus_delta()] * len(gradients))
        bands = zip(gradients, slopes, centred, strict=True)
        unrounded = [gradient.of_products(own, x, minus_delta) for gradient, own, x in bands]
        d_scores = [x.astype(d_out.dtype) for x in unrounded]
        if self.dq is not None and d_out.dtype != jnp.float32:
            drifts = map(functools.partial(drift, self.scorer), unrounded, d_scores)
            row_sums = self.dq.row_sums.at[*tile.where, tile.columns]
            stores.add_column_sums(functools.reduce(operator.add, drifts), row_sums)
        return d_scores

    def _swap(self, bands: mma.Bands, buffer: Ref) -> None:
        (mine, _), queries = bands_of(self.item, self.tiling), self._part(self.tiling.columns)
        for n, band in enumerate(bands):
            stores.to_shared(band, buffer.at[pl.ds(mine.start + n * ROWS, ROWS), queries])

    def _add_dq(self, visit: Visit) -> None:
        assert self.dq is not None
        groups = self.tiling.columns // 8
        queries = pl.ds(column_tile(visit.cursor.entry) * groups, groups)
        blocks = self.dq.blocks.at[self.item.sequence, visit.head, queries]
        mma.add_to_global(contents(self.refs.buffers[0]), contents(self.refs.d_scores), blocks)

    def _write(self, totals: _Totals, split: Split | None) -> None:
        (mine, tiles), (sequence, head, _) = bands_of(self.item, self.tiling), self.item

        def store() -> None:
            for bands, out in zip(totals, self.refs.gradients, strict=True):
                own = out.at[sequence, :, head, self._part(out.shape[3])]
                for total, tile in zip(bands, tiles, strict=True):
                    stores.to_global(total, own, tile.first_row)

        def add(destinations: tuple[Ref, ...]) -> None:
            for bands, out in zip(totals, destinations, strict=True):
                for n, total in enumerate(bands):
                    rows = pl.ds(mine.start + n * ROWS, ROWS)
                    plgpu.atomic_add(out.at[rows, self._part(out.shape[1])], total)

        store() if split is None else lax.cond(split.out_of == 1, store, lambda: add(split.totals))

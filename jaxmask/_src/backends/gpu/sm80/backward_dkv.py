"""Backward dKV, the kernel over keys: four MMAs a tile give dK and dV, and a fifth may give dQ.

A block owns a tile of keys, and the queries of every head that uses them stream past. Scores are
transposed: rows are keys. For dQ, the warps swap their score gradients through shared memory.

Two warpgroups may have *roles*. The first makes the weights and dV, and the second the score
gradients, dK and dQ. Each then holds one sum in place of two, and so has room for twice the keys.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._src.backends.gpu.common import global_rows, mailboxes, threads
from jaxmask._src.backends.gpu.common.anchors import drift
from jaxmask._src.backends.gpu.common.fragments import ROWS, Ref, matrix_of
from jaxmask._src.backends.gpu.common.layout import BackwardInputs, laid_out
from jaxmask._src.backends.gpu.common.padding import real_flags
from jaxmask._src.backends.gpu.common.query_stats import LEVEL, MINUS_DELTA
from jaxmask._src.backends.gpu.common.scorer import Scorer, needs_exact_math
from jaxmask._src.backends.gpu.common.splits import (
    EvenSplits,
    Split,
    SplitSchedule,
    job_at,
    store_or_add,
)
from jaxmask._src.backends.gpu.common.tile import Tile
from jaxmask._src.backends.gpu.common.tile_gradient import OperandGradients, TileGradient
from jaxmask._src.backends.gpu.common.tile_mask import TileMask
from jaxmask._src.backends.gpu.common.tile_scheduler import Item, TileScheduler
from jaxmask._src.backends.gpu.sm80 import mma, stores
from jaxmask._src.backends.gpu.sm80.copies import buffer, contents
from jaxmask._src.backends.gpu.sm80.dq_accumulator import DqAccumulator
from jaxmask._src.backends.gpu.sm80.dq_writer import DqWriter
from jaxmask._src.backends.gpu.sm80.key_stream import own_tiles
from jaxmask._src.backends.gpu.sm80.pipeline import Pipeline, Prefetch
from jaxmask._src.backends.gpu.sm80.query_stream import QueryStream, Visit
from jaxmask._src.backends.gpu.sm80.teams import bands_of, launch_teams
from jaxmask._src.backends.gpu.sm80.tiles import Tiling
from jaxmask._src.backends.protocol import Inputs
from jaxmask._src.planning.block_list import BlockList, column_tile
from jaxmask._src.scores.scoring import Scoring

_DK, _DV = range(2)
_Totals = dict[int, list[Array]]  # Those of dK and dV that a warpgroup sums.


class _Refs(NamedTuple):
    own: tuple[Ref, Ref]  # The keys and the values.
    buffers: list[Ref]
    real_keys: Ref | None
    stream: QueryStream
    block_list: BlockList
    jobs: Ref | None  # Of a `SplitSchedule`.
    scoring: Scoring
    d_scores: Ref  # This and the next are for swapping.
    mailboxes: Ref
    gradients: list[Ref]  # dK and dV, each with a part for every even split.
    dq: DqAccumulator | DqWriter | None


def backward_dkv(
    call: Inputs,
    inputs: BackwardInputs,
    stream: QueryStream,
    tiling: Tiling,
    operands: OperandGradients,
    dq: DqAccumulator | DqWriter | None,
) -> tuple[Array, Array, DqAccumulator | DqWriter | None]:
    _, k, v, visibility, scoring = call
    block_list = visibility.block_list(tiling.shape(by_key=True))
    order, is_direct = TileScheduler.of(inputs.q, k, block_list), isinstance(dq, DqWriter)
    splits = SplitSchedule.of(order, block_list, inputs) if isinstance(dq, DqAccumulator) else None
    may_split = is_direct and not tiling.by_warp and operands.allows_splits
    even = EvenSplits.of(order, block_list, inputs, are_allowed=may_split)
    refs = _Refs(
        own=(k, v),
        buffers=[buffer(tiling.kept_rows, tiling.width(x), dtype=x.dtype) for x in (k, v)],
        real_keys=real_flags(visibility.by_key, k.shape[2], tiling.rows),
        stream=stream,
        block_list=block_list,
        jobs=splits and splits.jobs,
        scoring=laid_out(scoring, block_list.shape),
        d_scores=buffer(tiling.kept_rows, tiling.columns, dtype=k.dtype),
        mailboxes=mailboxes.of(tiling.bands, tiling.columns) if tiling.has_roles else None,
        gradients=[*map(even.output_like, (k, v))],
        dq=dq,
    )

    def body(refs: _Refs, index: Array) -> None:
        index, split = even.job(index)
        if splits:
            index, *rest = job_at(refs.jobs, index)
            split = splits.split(*rest)

        @pl.when(not splits or index >= 0)
        def _() -> None:
            item = order.item(index)
            if isinstance(refs.dq, DqWriter):
                group = inputs.q.shape[2] // k.shape[2]
                zero = functools.partial(refs.dq.zero_skipped, refs.block_list, item, group, tiling)
                pl.when((lax.axis_index("warpgroup") == 0) & (not split or split.number == 0))(zero)
            _Kernel(refs, tiling, item, Scorer(refs.scoring, item.sequence), operands).run(split)

    blocks = splits.jobs.shape[1] if splits else even.size
    exact = needs_exact_math(scoring, k.dtype)
    done = launch_teams(body, refs, "jaxmask_mma_backward_dkv", blocks, tiling, exact)
    dk, dv = (even.total(x, k.dtype) for x in done.gradients)
    dk, dv = splits.fill_in(dk, dv) if splits else (dk, dv)
    return dk, dv, done.dq


class _Kernel(NamedTuple):
    refs: _Refs
    tiling: Tiling
    item: Item  # Its head is a key head.
    scorer: Scorer
    operands: OperandGradients

    def run(self, split: Split | None) -> None:
        if not self.tiling.has_roles:
            return self._sum(split, (_DK, _DV), self._step, (self._add_drift, self._add_dq))
        lax.cond(
            lax.axis_index("warpgroup") == 0,
            lambda: self._sum(split, (_DV,), self._step_for_dv, (self._add_drift,), copiers=128),
            lambda: self._sum(split, (_DK,), self._step_for_dk, (self._add_dq,), copiers=0),
        )

    def _sum(
        self,
        split: Split | None,
        wanted: tuple[int, ...],
        step: Callable[..., _Totals],
        afterwards: Sequence[Callable[[Visit], None]],
        copiers: int | None = None,
    ) -> None:
        """Takes all steps, and writes the `wanted` gradients."""
        refs, kv_heads = self.refs, self.refs.own[0].shape[2]
        own = own_tiles(self.item, refs.real_keys, refs.own, refs.buffers)
        bands, has_sums = self.tiling.bands, isinstance(self.refs.dq, DqAccumulator)
        zeros = {n: [matrix_of(0, self.tiling.width(refs.own[n]))] * bands for n in wanted}

        def along(pipeline: Pipeline[Visit], totals: _Totals) -> _Totals:
            run = pipeline._replace(copiers=copiers).run
            return run(step, totals, afterwards if has_sums else (), preload)

        def preload(visit: Visit) -> Visit:
            # Without the MMA for dQ to hide it, an early load only takes registers.
            load = self.scorer.preload_bias if has_sums and _DV in wanted else lambda _: None
            return visit._replace(biases=[*map(load, self._tiles(visit))])

        stream = functools.partial(refs.stream.each_pipeline, refs.block_list, self.item, kv_heads)
        totals = stream(own, split, along, zeros, self.tiling.by_warp)
        if _DK in totals:
            totals[_DK] = [x * self.scorer.scale for x in totals[_DK]]
        self._write(totals, split)

    def _step(self, visit: Visit, totals: _Totals, prefetch: Prefetch, *tiles: Ref) -> _Totals:
        q, d_out, stats = tiles
        gradients = self._gradients(visit, stats)
        weights, slopes = self._weights(visit, gradients, prefetch, q)
        rounded = [x.astype(q.dtype) for x in weights]
        dv = mma.accumulate(totals[_DV], rounded, d_out)  # Now, so that they free their registers.
        d_scores = self._d_scores(gradients, slopes, self._centred(gradients, d_out))
        if isinstance(self.refs.dq, DqAccumulator) and self.tiling.stages > 1:
            threads.meet()  # The last step's have been read.
        if self.refs.dq is not None:
            self._swap(d_scores)
        dk = mma.accumulate(totals[_DK], d_scores, q)
        if isinstance(self.refs.dq, DqWriter):
            threads.meet(self.tiling.by_warp)
            swapped, keys = contents(self.refs.d_scores), contents(self.refs.buffers[0])
            self.refs.dq.write(gradients[0].tile, swapped, keys, stats, self.scorer.scale)
        return {_DK: dk, _DV: dv}

    def _step_for_dv(
        self, visit: Visit, totals: _Totals, prefetch: Prefetch, *tiles: Ref
    ) -> _Totals:
        q, d_out, stats = tiles
        weights, slopes = self._weights(visit, self._gradients(visit, stats), prefetch, q)
        for n, bands in enumerate(zip(*slopes, strict=True)):
            if n:
                threads.meet()  # The last slope has been collected.
            for band, mailbox in zip(bands, self._mailboxes(), strict=True):
                mailboxes.post(band, mailbox)
            threads.meet()
        return {_DV: mma.accumulate(totals[_DV], [x.astype(q.dtype) for x in weights], d_out)}

    def _step_for_dk(self, visit: Visit, totals: _Totals, _: Prefetch, *tiles: Ref) -> _Totals:
        q, d_out, stats = tiles
        gradients, slopes = self._gradients(visit, stats), []
        centred = self._centred(gradients, d_out)
        for n in range(1 + len(self.operands.wanted)):
            if n:
                threads.meet()
            threads.meet()  # The slope has been posted.
            slopes.append([mailboxes.collect(x) for x in self._mailboxes()])
        d_scores = self._d_scores(gradients, list(zip(*slopes, strict=True)), centred)
        if self.refs.dq is not None:
            self._swap(d_scores)
        return {_DK: mma.accumulate(totals[_DK], d_scores, q)}

    @property
    def _drifts(self) -> bool:
        return self.refs.d_scores.dtype != jnp.float32

    def _mailboxes(self) -> list[Ref]:
        return [self.refs.mailboxes.at[n] for n in range(self.tiling.bands)]

    def _tiles(self, visit: Visit) -> list[Tile]:
        """One for each of the warpgroup's bands."""
        width, where = self.tiling.columns, (self.item.sequence, visit.head)
        first, (_, bands) = column_tile(visit.walk.entry) * width, bands_of(self.item, self.tiling)
        return [band._replace(where=where, first_column=first, by_key=True) for band in bands]

    def _gradients(self, visit: Visit, stats: Ref) -> list[TileGradient]:
        return [TileGradient(self.scorer, self.operands, 0, x, stats) for x in self._tiles(visit)]

    def _own(self) -> list[Ref]:
        """The warpgroup's keys and values."""
        return [contents(x).at[bands_of(self.item, self.tiling)[0]] for x in self.refs.buffers]

    def _weights(
        self, visit: Visit, gradients: list[TileGradient], prefetch: Prefetch, q: Ref
    ) -> tuple[mma.Bands, list[list[Array]]]:
        """With their slopes."""
        masks = [TileMask(self.refs.block_list, x.tile, visit.walk.entry) for x in gradients]
        loading = [x.at(x.tile, bias) for x, bias in zip(gradients, visit.biases, strict=True)]
        bands = zip(loading, mma.dots(self._own()[0], q), masks, strict=True)
        level, is_shifted = functools.partial(gradients[0].stat, LEVEL), gradients[0].is_shifted()
        prefetch()
        both = [x.weigh(products, mask, level(), is_shifted) for x, products, mask in bands]
        return [weights for weights, _ in both], [slopes for _, slopes in both]

    def _centred(self, gradients: list[TileGradient], d_out: Ref) -> mma.Bands:
        """The weights' gradient, less `delta`."""
        start = [gradients[0].stat(MINUS_DELTA)] * len(gradients)
        return mma.dots(self._own()[1], d_out, start, is_whole=True)

    def _d_scores(
        self, gradients: list[TileGradient], slopes: Sequence[Sequence[Array]], centred: mma.Bands
    ) -> mma.Bands:
        """Gives them rounded. Where their sums are not known, it adds up what rounding did."""
        minus_delta, tile = functools.partial(gradients[0].stat, MINUS_DELTA), gradients[0].tile
        bands = zip(gradients, slopes, centred, strict=True)
        unrounded = [gradient.of_products([*own], x, minus_delta) for gradient, own, x in bands]
        d_scores = [x.astype(self.refs.d_scores.dtype) for x in unrounded]
        if (
            isinstance(self.refs.dq, DqAccumulator)
            and self._drifts
            and not self.scorer.has_known_sums
        ):
            drifts = map(functools.partial(drift, self.scorer), unrounded, d_scores)
            stores.add_column_sums(
                functools.reduce(operator.add, drifts), self.refs.dq.sums_of(tile)
            )
        return d_scores

    def _swap(self, d_scores: mma.Bands) -> None:
        mine, _ = bands_of(self.item, self.tiling)
        for n, band in enumerate(d_scores):
            rows = pl.ds(mine.start + n * ROWS, mine.size // len(d_scores))
            stores.to_shared(band, self.refs.d_scores.at[rows])

    def _add_drift(self, visit: Visit) -> None:
        assert isinstance(self.refs.dq, DqAccumulator)
        if self._drifts and self.scorer.has_known_sums:
            row_sums = self.refs.dq.sums_of(self._tiles(visit)[0])
            mma.add_column_sums(contents(self.refs.d_scores), row_sums)

    def _add_dq(self, visit: Visit) -> None:
        assert isinstance(self.refs.dq, DqAccumulator)
        keys, d_scores = contents(self.refs.buffers[0]), contents(self.refs.d_scores)
        blocks = self.refs.dq.blocks_of(self._tiles(visit)[0])
        mma.add_to_global(keys, d_scores, blocks, self.tiling.warpgroups_for_dq)

    def _write(self, totals: _Totals, split: Split | None) -> None:
        (mine, tiles), (sequence, head, _) = bands_of(self.item, self.tiling), self.item

        def store(part: Array | int) -> None:
            for n, bands in totals.items():
                own = self.refs.gradients[n].at[part, sequence, :, head]
                for total, tile in zip(bands, tiles, strict=True):
                    global_rows.store(total, own, tile.first_row)

        def add(destinations: tuple[Ref, ...]) -> None:
            for n, bands in totals.items():
                for band, total in enumerate(bands):
                    rows = pl.ds(mine.start + band * ROWS, ROWS)
                    plgpu.atomic_add(destinations[n].at[rows], total[:, : destinations[n].shape[1]])

        store_or_add(split, store, add)

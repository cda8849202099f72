"""A consumer's part of dQ in backward dKV, and of the sums that show dQ's drift.

The consumers swap their score gradients through shared memory. Each multiplies 64 queries of them
with some columns of the keys, and TMA adds the result into `DqAccumulator`.
"""

import functools
import math
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxmask._src.backends.correction import has_known_sums
from jaxmask._src.backends.gpu.common import intrinsics
from jaxmask._src.backends.gpu.common.anchors import drift
from jaxmask._src.backends.gpu.common.fragments import ROWS, WARPS, Ref, load_per_row, matrices
from jaxmask._src.backends.gpu.common.layout import BackwardInputs
from jaxmask._src.backends.gpu.common.scorer import Scorer
from jaxmask._src.backends.gpu.sm90 import wgmma
from jaxmask._src.backends.gpu.sm90.dq_accumulator import DqAccumulator
from jaxmask._src.backends.gpu.sm90.dq_zeroing import ZeroingWarps
from jaxmask._src.backends.gpu.sm90.query_stream import QueryStream, Visit
from jaxmask._src.backends.gpu.sm90.tiles import width_by_key
from jaxmask._src.backends.gpu.sm90.warpgroups import CONSUMERS
from jaxmask._src.core.arrays import round_up
from jaxmask._src.planning.block_list import TileShape, column_tile
from jaxmask._src.scores.scoring import Scoring

# A part of dQ, and the terms of its drift.
Started: TypeAlias = tuple[Float[Array, "rows columns"], list[Float[Array, "rows"]]]


class DqRefs(NamedTuple):
    accumulated: DqAccumulator
    d_scores: Ref  # Those of even steps, and of odd ones.
    staging: Ref
    ones: Ref | None  # Where it can, the MMA also sums the rounded rows of dS: shuffles are slower.
    warp_sums: Ref | None  # Each warp's part of what that leaves, for even steps and odd ones.
    zeroing: ZeroingWarps

    @classmethod
    def of(cls, inputs: BackwardInputs, shape: TileShape, scoring: Scoring) -> "DqRefs":
        dim, dtype = width_by_key(inputs.k.shape[3]), inputs.k.dtype
        has_ones = _columns(dim) == _panel(dim)
        warp_sums = plgpu.SMEM((2, CONSUMERS, WARPS, shape.columns), jnp.float32)
        return cls(
            DqAccumulator.of(inputs.q, shape.columns),
            matrices((2, shape.rows, shape.columns), dtype, like=dim),
            plgpu.SMEM((CONSUMERS, _columns(dim) + 1, ROWS), jnp.float32),
            plgpu.SMEM((CONSUMERS, wgmma.ONES), dtype) if has_ones else None,
            None if has_ones and has_known_sums(scoring) else warp_sums,
            ZeroingWarps.scratch(),
        )

    def prepare(self, consumer: Array) -> None:
        if self.ones is not None:
            self.ones[consumer] = jnp.ones(self.ones.shape[1], self.ones.dtype)
            plgpu.commit_smem()


class DqMma(NamedTuple):
    refs: DqRefs
    stream: QueryStream
    consumer: Array

    def keep(self, step: Array, scorer: Scorer, unrounded: Array, d_scores: Array) -> None:
        self.refs.d_scores[step & 1, pl.ds(self.consumer * ROWS, ROWS)] = d_scores
        if (sums := self.refs.warp_sums) is not None:
            left = drift(scorer, unrounded, d_scores) if self.refs.ones is None else -unrounded
            intrinsics.store_column_sums(left, sums.at[step & 1, self.consumer])

    def start(self, step: Array) -> Started:
        """Before the first step the factors hold garbage, which is not sent."""
        (queries, columns), (k, _) = self._part(), self.stream.own(step + 1)
        d_scores, ones = self.refs.d_scores.at[step & 1, :, queries], self.refs.ones
        transforms = matrices(k.shape, k.dtype).transforms
        ones = None if ones is None else ones.at[self.consumer]
        dq, *terms = wgmma.start_transposed(d_scores, k.at[:, columns], transforms, ones)
        if (sums := self.refs.warp_sums) is not None:
            warps = np.ndindex(CONSUMERS, WARPS)
            terms = [*(load_per_row(sums.at[step & 1, *warp, queries]) for warp in warps), *terms]
        return dq, terms

    def stage(self, started: Started, later_mmas: int = 0) -> None:
        plgpu.wgmma_wait(later_mmas)
        (dq, terms), staged = started, self.refs.staging.at[self.consumer]
        intrinsics.store_strips(dq, functools.reduce(jnp.add, terms), staged)

    def send(self, visit: Visit) -> None:
        (entry, head), consumer, sums = visit, self.consumer, self.refs.accumulated
        tiles = sums.tiles_per_step
        index = column_tile(entry) * tiles + consumer * (tiles - 1)
        tile = sums.tiles.at[self.stream.item.sequence, head, index]
        staged, whole = self.refs.staging.at[consumer], self.stream.pipelines.own.width
        columns, ahead = _columns(whole), whole - _columns(whole)
        add = functools.partial(plgpu.copy_smem_to_gmem, reduction_op="add")
        plgpu.commit_smem()
        # Of two that share a tile, the second sends all it has, and the first what lies ahead.
        if ahead:
            is_first = (entry >= 0) & (consumer == 0)
            add(staged.at[:ahead], tile.at[:ahead], is_first, commit_group=False)
        is_last, dim = (entry >= 0) & (consumer + tiles > 1), tile.shape[0] - 1
        if dim - ahead < columns:  # The head ends before the buffer does.
            add(staged.at[: dim - ahead], tile.at[ahead:dim], is_last, commit_group=False)
            add(staged.at[columns:], tile.at[dim:], is_last)
        else:
            add(staged, tile.at[ahead:], is_last)

    def _part(self) -> tuple[Any, Any]:
        """The consumer's queries and columns of a step's dQ: the longer side is shared out."""
        queries, dim = self.stream.block_list.shape.columns, self.stream.pipelines.own.width
        own_queries = pl.ds(self.consumer * (queries - ROWS), ROWS)
        return own_queries, pl.ds(self.consumer * (dim - _columns(dim)), _columns(dim))


def _panel(dim: int) -> int:
    """The columns that the keys' swizzle keeps together."""
    return math.gcd(64, dim)


def _columns(dim: int) -> int:
    """A consumer's half of them, in whole panels."""
    return round_up(dim // 2, _panel(dim))

"""A consumer's part of dQ in the kernel over keys, and of the sums that show dQ's drift.

The consumers swap their score gradients through shared memory. Each multiplies 64 queries of them
with 64 columns of the keys, and the copy engine adds the result into `QuerySums`.
"""

from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxmask._backends.correction import has_known_sums
from jaxmask._backends.hopper import query_sums, tile_intrinsics
from jaxmask._backends.hopper.anchors import drift
from jaxmask._backends.hopper.buffers import matrices
from jaxmask._backends.hopper.fragments import LANES, ROWS, Ref
from jaxmask._backends.hopper.launch import CONSUMERS
from jaxmask._backends.hopper.query_stream import QueryStream, Ticket
from jaxmask._backends.hopper.query_sums import QuerySums
from jaxmask._backends.hopper.tile_gradient import TileGradient
from jaxmask._backends.interface import Key
from jaxmask._planning.tile_shapes import TileShape
from jaxmask._planning.walk import column_tile
from jaxmask._scores.scoring import Scoring

_COLUMNS = 64
Started: TypeAlias = tuple[Float[Array, "rows 64"], Float[Array, "rows"]]


class DqScratch(NamedTuple):
    d_scores: Ref  # Those of even steps, and of odd ones.
    staging: Ref
    # Where it can, the product also sums the rows of dS: shuffles take twice as long.
    ones: Ref | None
    staged_sums: Ref | None

    @classmethod
    def of(cls, k: Key, shape: TileShape, scoring: Scoring) -> "DqScratch":
        sums = has_known_sums(scoring) and k.shape[3] % _COLUMNS == 0
        return cls(
            matrices((2, *shape[:2]), k.dtype, like=k.shape[3]),
            query_sums.staging(CONSUMERS, _COLUMNS),
            plgpu.SMEM((CONSUMERS, tile_intrinsics.ONES), k.dtype) if sums else None,
            plgpu.SMEM((CONSUMERS, ROWS), jnp.float32) if sums else None,
        )


class DqProduct(NamedTuple):
    stream: QueryStream
    scratch: DqScratch
    sums: QuerySums
    consumer: Array

    def prepare(self) -> None:
        if (ones := self.scratch.ones) is not None:
            ones[self.consumer] = jnp.ones(ones.shape[1], ones.dtype)
            plgpu.commit_smem()

    def keep(self, step: Array, d_scores: Array) -> None:
        self.scratch.d_scores[step & 1, pl.ds(self.consumer * ROWS, ROWS)] = d_scores

    def add_drift(self, gradient: TileGradient, unrounded: Array, d_scores: Array) -> None:
        """Unless the product will."""
        if self.scratch.ones is None:
            totals = self.sums.row_sums.at[*gradient.tile.where, self.consumer]
            own = drift(gradient.scorer, unrounded, d_scores)
            tile_intrinsics.add_column_sums(own, totals.at[gradient.tile.columns])

    def start(self, step: Array) -> Started:
        """Before the first step the factors hold garbage, which is not sent."""
        (queries, columns), (k, _) = self._part(), self.stream.own(step + 1)
        d_scores, ones = self.scratch.d_scores.at[step & 1, :, queries], self.scratch.ones
        transforms = matrices(k.shape, k.dtype).transforms
        ones = None if ones is None else ones.at[self.consumer]
        return tile_intrinsics.start_product(d_scores, k.at[:, columns], transforms, ones)

    def stage(self, started: Started, later_products: int = 0) -> None:
        plgpu.wgmma_wait(later_products)
        query_sums.stage(started[0], self.scratch.staging.at[self.consumer])
        if self.scratch.staged_sums is not None:
            self.scratch.staged_sums[self.consumer] = started[1]

    def send(self, of_step: Ticket) -> None:
        (ticket, head), (_, columns), consumer = of_step, self._part(), self.consumer
        where, tiles = (self.stream.item.sequence, head), self.stream.walk.shape.columns // ROWS
        index = column_tile(ticket) * tiles + consumer * (tiles - 1)
        tile, first = self.sums.tiles.at[*where, index], columns.start >> 3
        staged = self.scratch.staging.at[consumer]
        # If the two parts exceed the step's dQ, the second repeats some or all of the first.
        repeated = (CONSUMERS * _COLUMNS // tiles - self.stream.inputs.k.shape[3]) // LANES
        plgpu.commit_smem()
        if repeated:
            query_sums.add(staged.at[:repeated], tile, first, (ticket >= 0) & (consumer == 0))
        if repeated < staged.shape[0]:
            query_sums.add(staged.at[repeated:], tile, first + repeated, ticket >= 0)
        if (sums := self.scratch.staged_sums) is not None:
            totals = self.sums.row_sums.at[*where, consumer, pl.ds(index * ROWS, ROWS)]
            is_due = (ticket >= 0) & (consumer < tiles)
            plgpu.copy_smem_to_gmem(sums.at[consumer], totals, is_due, reduction_op="add")

    def _part(self) -> tuple[Any, Any]:
        """The consumer's queries and columns of a step's dQ: the longer side is shared out."""
        sizes = (self.stream.walk.shape.columns, ROWS), (self.stream.inputs.k.shape[3], _COLUMNS)
        queries, columns = (pl.ds(self.consumer * (whole - own), own) for whole, own in sizes)
        return queries, columns

"""Warps of the producer that run ahead of its loads, and zero the dQ accumulator for each step.

The first block to need a tile zeroes it, which saves two passes over the whole buffer. An atomic
may wait behind the blocks' additions for longer than a step takes, so two warps take turns, and
neither is the one that loads.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._src.backends.gpu.common.fragments import ROWS, Ref
from jaxmask._src.backends.gpu.sm90 import counters
from jaxmask._src.backends.gpu.sm90.dq_accumulator import DqAccumulator
from jaxmask._src.backends.gpu.sm90.pipeline import Pipeline
from jaxmask._src.backends.gpu.sm90.query_stream import QueryStream, Visit
from jaxmask._src.core.arrays import Where
from jaxmask._src.planning.block_list import column_tile

WARPS = 2  # A power of two, like the next, so that each keeps to its own slots.
_STEPS_AHEAD = 8  # What is zeroed much earlier leaves L2 before it is used.
_ZEROS = 32  # The columns that one copy zeroes.
_ZEROED = 1 << 30  # A step's state is how often it was asked for, plus this once it is zeroed.


class ZeroingWarps(NamedTuple):
    ready: Pipeline  # It has no buffers. A filled slot says that a step's tiles may be added to.
    zeros: Ref

    @classmethod
    def scratch(cls) -> "ZeroingWarps":
        zeros = plgpu.SMEM((_ZEROS + 8, ROWS), jnp.float32)  # A warpgroup fills 8 rows at once.
        return cls(Pipeline.of(slots=_STEPS_AHEAD, readers=1, more_writers=1), zeros)

    def prepare(self) -> None:
        """For the whole producer."""
        self.zeros[...] = jnp.zeros(self.zeros.shape, jnp.float32)
        plgpu.commit_smem()
        self.ready.release_all()

    def run_ahead(
        self, warp: Array, stream: QueryStream, first: Array, sums: DqAccumulator
    ) -> None:
        def zero(step: Array, visit: Visit) -> None:
            @pl.when(step & (WARPS - 1) == warp)
            def _() -> None:
                self.ready.acquire(step)
                self._zero_once(sums, (stream.item.sequence, visit.head), column_tile(visit.entry))
                self.ready.contribute(step)

        stream.each_step(zero, first)

    def admit(self, queries: Pipeline, step: Array) -> None:
        """For the warp that loads. It counts as one of the step's contributors."""
        self.ready.wait(step)
        self.ready.release(step)
        queries.contribute(step)

    def _zero_once(self, sums: DqAccumulator, where: Where, column: Array) -> None:
        """A warp returns once a step's tiles may be added to. The first to ask waits for nobody."""
        state, dim = sums.states.at[*where, pl.ds(column, 1)], sums.tiles.shape[3] - 1
        seen = counters.acquire_add(state, 1)

        @pl.when(seen == 0)
        def _() -> None:
            for tile in range(sums.tiles_per_step):
                own = sums.tiles.at[*where, column * sums.tiles_per_step + tile]
                for first in range(0, dim, _ZEROS):
                    size = _ZEROS if first + _ZEROS < dim else dim + 1 - first
                    plgpu.copy_smem_to_gmem(self.zeros.at[:size], own.at[pl.ds(first, size)])
            plgpu.wait_smem_to_gmem(0)
            counters.release_add(state, _ZEROED)

        pl.when((seen > 0) & (seen < _ZEROED))(lambda: counters.wait_for(state, _ZEROED))

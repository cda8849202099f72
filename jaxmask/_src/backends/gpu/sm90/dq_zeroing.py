"""Warps of the producer that run ahead of its loads, and zero the dQ accumulator for each step.

The first block to need a tile zeroes it, which saves two passes over the whole buffer. An atomic
may wait behind the blocks' additions for longer than a step takes, so two warps take turns, and
neither is the one that loads.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu.utils import memref_ptr
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int32

from jaxmask._src.backends.gpu.common.fragments import ROWS, Ref
from jaxmask._src.backends.gpu.common.intrinsics import REF, SCALAR, inline, run, scalar
from jaxmask._src.backends.gpu.sm90.dq_accumulator import DqAccumulator
from jaxmask._src.backends.gpu.sm90.pipeline import Pipeline
from jaxmask._src.backends.gpu.sm90.query_stream import QueryStream, Visit
from jaxmask._src.core.arrays import Where
from jaxmask._src.planning.block_list import column_tile

_WARPS = 2  # A power of two, like the next, so that each keeps to its own slots.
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

    def produce(self, stream: QueryStream, sums: DqAccumulator) -> None:
        """In place of `stream.produce`. It counts as one of the stream's contributors."""
        self.zeros[...] = jnp.zeros(self.zeros.shape, jnp.float32)
        plgpu.commit_smem()

        def admit(step: Array) -> None:
            @pl.when(step > 0)  # A step sends the dQ of the one before.
            def _() -> None:
                self.ready.wait(step - 1)
                self.ready.release(step - 1)

            stream.pipelines.queries.contribute(step)

        def run_ahead(warp: Array, step: Array, visit: Visit) -> None:
            @pl.when(step & (_WARPS - 1) == warp)
            def _() -> None:
                pl.when(step >= _STEPS_AHEAD)(lambda: self.ready.acquire(step))
                self._zero_once(sums, (stream.item.sequence, visit.head), column_tile(visit.entry))
                self.ready.contribute(step)

        @plgpu.warp_map
        def _(warp: Array) -> None:
            @pl.when(warp == _WARPS)
            def _() -> None:
                stream.produce(admit, copiers=32)

            @pl.when(warp < _WARPS)
            def _() -> None:
                stream.each_step(functools.partial(run_ahead, warp))

    def _zero_once(self, sums: DqAccumulator, where: Where, column: Array) -> None:
        """A warp returns once a step's tiles may be added to. The first to ask waits for nobody."""
        state, dim = sums.states.at[*where, pl.ds(column, 1)], sums.tiles.shape[3] - 1
        seen = warp_acquire_add(state, 1)

        @pl.when(seen == 0)
        def _() -> None:
            for tile in range(sums.tiles_per_step):
                own = sums.tiles.at[*where, column * sums.tiles_per_step + tile]
                for first in range(0, dim, _ZEROS):
                    size = _ZEROS if first + _ZEROS < dim else dim + 1 - first
                    plgpu.copy_smem_to_gmem(self.zeros.at[:size], own.at[pl.ds(first, size)])
            plgpu.wait_smem_to_gmem(0)
            warp_release_add(state, _ZEROED)

        pl.when((seen > 0) & (seen < _ZEROED))(lambda: wait_for(state, _ZEROED))


# The next three hand memory that TMA has written to another block's TMA. That goes through the
# async proxy, and a counter through the generic one, so each side needs a proxy fence as well.
_PROXY_FENCE = "fence.proxy.async.global;"
_FIRST_LANE = ".reg .pred p; .reg .b32 n; mov.u32 n, %laneid; setp.eq.u32 p, n, 0;"
_WARP_BARRIER = "bar.warp.sync 0xffffffff;"  # Unlike a shuffle, it orders the lanes' accesses.


def warp_release_add(counter: Ref, amount: int) -> None:
    """A single warp adds to a counter. Whoever acquires the sum sees the warp's finished copies."""
    add = f"@p red.release.gpu.add.u32 [$0], {amount};"
    _on_counter(f"{{ {_FIRST_LANE} {_PROXY_FENCE} {_WARP_BARRIER} {add} }}", counter)


def warp_acquire_add(counter: Ref, amount: int) -> Int32[Array, ""]:
    """A single warp adds to a counter, and acquires the value before, for copies that follow."""
    ptx = (
        f"{{ {_FIRST_LANE} @p atom.acquire.gpu.add.u32 n, [$1], {amount}; {_WARP_BARRIER} "
        f"{_PROXY_FENCE} shfl.sync.idx.b32 $0, n, 0, 31, 0xffffffff; }}"
    )

    def add(_: Any, counter: Any) -> Any:
        return scalar(run(ptx, memref_ptr(counter), result_types=counter.type.element_type))

    return inline(add, (REF,), SCALAR)(counter)


def wait_for(counter: Ref, least: int) -> None:
    """Spins until a counter reaches `least`, and acquires it. A warp has no `while_loop`."""
    spin = f"again: ld.acquire.gpu.u32 n, [$0]; setp.lt.u32 p, n, {least}; @p bra again;"
    _on_counter(f"{{ .reg .pred p; .reg .b32 n; {spin} {_PROXY_FENCE} }}", counter)


def _on_counter(ptx: str, counter: Ref) -> None:
    def execute(_: Any, counter: Any) -> None:
        run(ptx, memref_ptr(counter))

    inline(execute, (REF,))(counter)

"""Warp specialisation: a producer has TMA fill the pipelines, and consumers have 64 rows each."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int32

from jaxmask._src.backends.gpu.common.fragments import ROWS, Ref
from jaxmask._src.backends.gpu.common.padding import Padding, clear
from jaxmask._src.backends.gpu.common.tile import load_rows
from jaxmask._src.core.arrays import Where

CONSUMERS = 2
# For each number of consumers, the registers of a thread of the producer and of a consumer. They
# share what the block starts with; a consumer that asks for more waits forever.
_REGISTERS = {2: (24, 240), 3: (32, 160), 4: (32, 112)}


def specialise(
    produce: Callable[[], None], consume: Callable[[Array], None], consumers: int = CONSUMERS
) -> None:
    """Runs `produce()` in the last warpgroup, and `consume(index)` in the others."""
    warpgroup, (few, many) = lax.axis_index("warpgroup"), _REGISTERS[consumers]

    @pl.when(warpgroup == consumers)
    def _() -> None:
        plgpu.set_max_registers(few, action="decrease")
        produce()

    @pl.when(warpgroup < consumers)
    def _() -> None:
        plgpu.set_max_registers(many, action="increase")
        consume(warpgroup)


def meet(barrier: Ref) -> None:
    """Waits for the other consumers."""
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)


def clearing(
    padding: Padding | None, where: Where, tile: Array, consumer: Array, meeting: Ref
) -> Callable[..., None]:
    """A function that clears buffers which all consumers will read. All must call it.

    Make it early: it starts loading the tile's flags. Each consumer clears 64 rows, if it has any.
    """
    if padding is None:
        return lambda *buffers, are_in_use=False: None
    has_padding, rows = padding.is_in(where, tile), padding.tile
    own = jnp.minimum(consumer * ROWS, rows - ROWS)
    real = load_rows(padding.real, where, tile * rows + own)

    def together(*buffers: Ref, are_in_use: bool = False) -> None:
        @pl.when(has_padding)
        def _() -> None:
            if are_in_use:
                meet(meeting)
            parts = (x.at[pl.ds(own, ROWS)] for x in buffers)
            pl.when(consumer * ROWS < rows)(lambda: clear_for_mma(real, *parts))
            meet(meeting)

    return together


def clear_for_mma(real: Int32[Array, "rows"], *bands: Ref) -> None:
    clear(real, *bands)
    plgpu.commit_smem()

"""Warp specialisation: a producer has TMA fill the pipelines, and consumers have 64 rows each."""

from collections.abc import Callable

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._src.backends.gpu.common.fragments import Ref
from jaxmask._src.backends.gpu.common.padding import Padding, clear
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
    """A function that clears buffers which all consumers read. All must call it.

    Make it early: it starts loading whether the tile has any padding.
    """
    if padding is None:
        return lambda *buffers: None
    has_padding = padding.is_in(where, tile)

    def together(buffers: tuple[Ref, ...]) -> None:
        meet(meeting)
        pl.when(consumer == 0)(lambda: clear_for_mma(padding.real, where, tile, *buffers))
        meet(meeting)

    return lambda *buffers: pl.when(has_padding)(lambda: together(buffers))


def clear_for_mma(real: Ref, where: Where, tile: Array, *buffers: Ref) -> None:
    clear(real, where, tile, *buffers)
    plgpu.commit_smem()

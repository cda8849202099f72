"""Shared memory: rings that carry tiles in, and a staging buffer that carries results out."""

import math
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmask._backends.hopper.fragments import ROWS, Ref
from jaxmask._pytree import pytree, static

Step: TypeAlias = Array | int


def matrices(shape: tuple[int, ...], dtype: DTypeLike, like: int | None = None) -> Any:
    """Shared memory in the tiled, swizzled layout that the tensor cores read.

    A product's two factors need one swizzle: `like` is the number of columns of the other.
    """
    swizzle = math.gcd(128, math.gcd(64, like or shape[-1]) * jnp.dtype(dtype).itemsize)
    tile = 8, swizzle // jnp.dtype(dtype).itemsize
    transforms = plgpu.TilingTransform(tile), plgpu.SwizzleTransform(swizzle)  # pyright: ignore[reportAbstractUsage]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def staging_for(x: Float[Array, "... dim"], consumers: int, most: int) -> Any:
    """For each consumer, room for whole rows like `x`'s, or for even pieces of `most` columns."""
    dim = x.shape[-1]
    return matrices((consumers, ROWS, dim if dim <= most else math.gcd(dim, most)), x.dtype)


@pytree
class Ring:
    """Slots that the producer fills and the consumers read, each guarded by two barriers.

    A slot goes round `release` (by every reader), `claim`, `fill`, `wait`. So the readers begin
    by releasing every slot.
    """

    buffers: tuple[Ref, ...]  # Each leads with the slots.
    filled: Ref
    freed: Ref
    slots: int = static()

    @classmethod
    def of(cls, *buffers: Any, readers: int, more_writers: int = 0, slots: int = 0) -> "Ring":
        """Only a ring without buffers needs to be told its `slots`."""
        slots = slots or buffers[0].shape[0]
        filled = plgpu.Barrier(num_arrivals=len(buffers) + more_writers, num_barriers=slots)
        return cls(buffers, filled, plgpu.Barrier(num_arrivals=readers, num_barriers=slots), slots)

    def slot(self, step: Step) -> Any:
        return step & (self.slots - 1)  # The number of slots is a power of two.

    def claim(self, step: Step) -> None:
        plgpu.barrier_wait(self.freed.at[self.slot(step)])

    def fill(self, step: Step, *sources: Ref, part: int | None = None) -> None:
        """With `more_writers`, each fills one part of a slot."""
        slot = self.slot(step)
        for source, buffer in zip(sources, self.buffers, strict=True):
            destination = buffer.at[slot] if part is None else buffer.at[slot, part]
            plgpu.copy_gmem_to_smem(source, destination, self.filled.at[slot])

    def skip(self, step: Step) -> None:
        """Hands a claimed slot to the readers without filling it."""
        for _ in self.buffers:
            self.contribute(step)

    def contribute(self, step: Step) -> None:
        """Counts as one of the writers that the slot's readers wait for."""
        plgpu.barrier_arrive(self.filled.at[self.slot(step)])

    def store(self, step: Step, result: Array) -> None:
        """Claims a slot, and fills it from registers."""
        self.claim(step)
        (buffer,) = self.contents(step)
        buffer[...] = result.astype(buffer.dtype)
        plgpu.commit_smem()
        self.skip(step)

    def wait(self, step: Step) -> tuple[Ref, ...]:
        plgpu.barrier_wait(self.filled.at[self.slot(step)])
        return self.contents(step)

    def contents(self, step: Step) -> tuple[Ref, ...]:
        return tuple(buffer.at[self.slot(step)] for buffer in self.buffers)

    def release(self, step: Step, when: Array | None = None) -> None:
        plgpu.barrier_arrive(self.freed.at[self.slot(step)], predicate=when)

    def release_all(self) -> None:
        for slot in range(self.slots):
            plgpu.barrier_arrive(self.freed.at[slot])


def meet(barrier: Ref) -> None:
    """Waits for the other consumers."""
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)


def send(result: Float[Array, "rows columns"], staging: Ref, destination: Ref) -> None:
    """Starts writing `result` to global memory, in pieces as wide as `staging`.

    The destination may have fewer rows.
    """
    send_together((result, staging, destination))


def send_together(*parcels: tuple[Float[Array, "rows columns"], Ref, Ref]) -> None:
    """`send` for results of one shape, each with its own staging buffer: none waits for another."""
    columns, width = (x.shape[1] for x in parcels[0][:2])
    for start in range(0, columns, width):
        finish_sending()
        for result, staging, _ in parcels:
            staging[...] = result[:, start : start + width].astype(staging.dtype)
        plgpu.commit_smem()
        for _, staging, destination in parcels:
            piece = destination.at[:, pl.ds(start, width)]
            plgpu.copy_smem_to_gmem(staging.at[: piece.shape[0]], piece)


def finish_sending() -> None:
    """Waits until this warpgroup's staging buffers may be reused, or the block may end."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)

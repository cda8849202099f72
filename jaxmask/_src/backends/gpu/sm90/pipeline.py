"""Pipelines that carry tiles into shared memory, and staging buffers that carry them out."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxmask._src.backends.gpu.common.fragments import ROWS, Ref, matrices
from jaxmask._src.backends.gpu.sm90 import tokens
from jaxmask._src.backends.gpu.sm90.tokens import Tokens
from jaxmask._src.core.pytree import pytree, static

Step: TypeAlias = Array | int


def staging_for(
    x: Float[Any, "batch tokens heads dim"], width: int, consumers: int, most: int
) -> Any:
    """For each consumer, room for whole rows of `x`, or for even chunks of `most` columns."""
    if most == 0 or tokens.is_ragged(x, ROWS, width):
        return None
    return matrices((consumers, ROWS, width if width <= most else math.gcd(width, most)), x.dtype)


@pytree
class Pipeline:
    """Slots that the producer fills and the consumers read, each guarded by two barriers.

    A slot goes round `release` (by every reader), `acquire`, `fill`, `wait`. So the readers begin
    by releasing every slot.
    """

    buffers: tuple[Ref, ...]  # Each leads with the slots.
    filled: Ref
    freed: Ref
    slots: int = static()
    transforms: tuple[Any, ...] = static()  # Of the buffers.
    by_threads: bool = static()  # Whether cp.async may fill a slot.

    @classmethod
    def of(
        cls,
        *buffers: Any,
        readers: int,
        sources: Sequence[Any] = (),
        more_writers: int = 0,
        slots: int = 0,
    ) -> "Pipeline":
        """`sources` have the first buffers' tokens. Without buffers it must be told its `slots`."""
        slots = slots or buffers[0].shape[0]
        filled = plgpu.Barrier(num_arrivals=len(buffers) + more_writers, num_barriers=slots)
        freed = plgpu.Barrier(num_arrivals=readers, num_barriers=slots)
        both = zip(sources, buffers, strict=False)
        by_threads = any(tokens.needs_threads(x, to, to.transforms) for x, to in both)
        return cls(buffers, filled, freed, slots, tuple(x.transforms for x in buffers), by_threads)

    @property
    def width(self) -> int:
        return self.buffers[0].shape[-1]

    def slot(self, step: Step) -> Any:
        return step % self.slots if self.slots.bit_count() > 1 else step & (self.slots - 1)

    def acquire(self, step: Step) -> None:
        plgpu.barrier_wait(self.freed.at[self.slot(step)])

    def fill(
        self, step: Step, *sources: Tokens | Ref, part: int | None = None, copiers: int = 128
    ) -> None:
        """With `more_writers`, each fills one part of a slot. `copiers` threads make this call."""
        slot = self.slot(step)
        for source, buffer, transforms in zip(sources, self.buffers, self.transforms, strict=True):
            to, width = buffer.at[slot] if part is None else buffer.at[slot, part], buffer.shape[-1]
            if not isinstance(source, Tokens):
                plgpu.copy_gmem_to_smem(source, to, self.filled.at[slot])
            elif source.is_ragged(width):
                source.copy(to, transforms, self.filled, slot, copiers)
            else:
                plgpu.copy_gmem_to_smem(source.for_tma(width), to, self.filled.at[slot])

    def skip(self, step: Step) -> None:
        """Hands an acquired slot to the readers without filling it."""
        for _ in self.buffers:
            self.contribute(step)

    def contribute(self, step: Step) -> None:
        """Counts as one of the writers that the slot's readers wait for."""
        plgpu.barrier_arrive(self.filled.at[self.slot(step)])

    def store(self, step: Step, result: Array) -> None:
        """Acquires a slot, and fills it from registers."""
        self.acquire(step)
        (buffer,) = self.contents(step)
        buffer[...] = result.astype(buffer.dtype)
        plgpu.commit_smem()
        self.skip(step)

    def wait(self, step: Step) -> tuple[Ref, ...]:
        plgpu.barrier_wait(self.filled.at[self.slot(step)])
        if self.by_threads:
            tokens.show_to_mma()
        return self.contents(step)

    def contents(self, step: Step) -> tuple[Ref, ...]:
        return tuple(buffer.at[self.slot(step)] for buffer in self.buffers)

    def release(self, step: Step, when: Array | None = None) -> None:
        plgpu.barrier_arrive(self.freed.at[self.slot(step)], predicate=when)

    def release_all(self) -> None:
        for slot in range(self.slots):
            plgpu.barrier_arrive(self.freed.at[slot])


class Parcel(NamedTuple):
    result: Float[Array, "rows columns"]
    staging: Ref
    destination: Ref  # It may have fewer rows.


def send(*parcels: Parcel) -> None:
    """Starts writing results of one shape to global memory, in chunks as wide as their staging."""
    columns, width = parcels[0].result.shape[1], parcels[0].staging.shape[1]
    for start in range(0, columns, width):
        finish_sending()
        for result, staging, _ in parcels:
            staging[...] = result[:, start : start + width].astype(staging.dtype)
        plgpu.commit_smem()
        for _, staging, destination in parcels:
            chunk = destination.at[:, pl.ds(start, width)]
            plgpu.copy_smem_to_gmem(staging.at[: chunk.shape[0]], chunk, commit_group=False)
        plgpu.commit_smem_to_gmem_group()


def send_tokens(*parcels: Parcel) -> None:
    """To `Tokens`. They go straight from registers if one has no staging, or is ragged."""
    width = parcels[0].result.shape[1]
    if any(x.staging is None or x.destination.is_ragged(width) for x in parcels):
        for result, _, destination in parcels:
            destination.store(result)
    else:
        send(*(x._replace(destination=x.destination.for_tma(width)) for x in parcels))


def finish_sending() -> None:
    """Waits until this warpgroup's staging buffers may be reused, or the block may end."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)

"""Thread blocks that stay resident, and each take one tile of queries after another.

The producer loads the next item while the consumers finish the last. An item's first step is the
slot after the last item's, so that the rings keep turning.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._backends.hopper import intrinsics
from jaxmask._backends.hopper.buffers import Ring, finish_sending, matrices
from jaxmask._backends.hopper.fragments import ROWS, Ref, opaque_zero
from jaxmask._backends.hopper.key_stream import stream_keys
from jaxmask._backends.hopper.work_order import Item, WorkOrder
from jaxmask._planning.walk import Walk


class KeyRings(NamedTuple):
    own: Ring  # One slot, for the item's queries. Each buffer has a part for each consumer.
    job: Ref  # The index of the item in `own`, its number of steps, and the next draw.
    keys: Ring
    tickets: Ref  # The ticket of each slot of `keys`.
    values: Ring

    @classmethod
    def of(
        cls, own: Sequence[Array], k: Array, v: Array, width: int, consumers: int, room: int
    ) -> "KeyRings":
        """The keys and values get as many stages as fit in `room` bytes, up to four."""
        parts = [matrices((1, consumers, ROWS, x.shape[3]), x.dtype) for x in own]
        key_bytes, value_bytes = (width * x.shape[3] * x.dtype.itemsize for x in (k, v))
        stages = 4 if 4 * (key_bytes + value_bytes) <= room else 2
        value_stages = stages if stages * (key_bytes + value_bytes) <= room else 1
        return cls(
            Ring.of(*parts, readers=consumers, more_writers=len(own) * (consumers - 1)),
            plgpu.SMEM((3,), jnp.int32),
            Ring.of(matrices((stages, width, k.shape[3]), k.dtype), readers=consumers),
            plgpu.SMEM((stages,), jnp.int32),
            Ring.of(matrices((value_stages, width, v.shape[3]), v.dtype), readers=consumers),
        )


class Share(NamedTuple):
    """One consumer's 64 queries."""

    sequence: Array
    head: Array
    first_row: Array

    @property
    def where(self) -> tuple[Array, Array]:
        return self.sequence, self.head

    @property
    def rows(self) -> Any:
        return pl.ds(self.first_row, ROWS)

    @property
    def tokens(self) -> tuple[Any, ...]:
        return self.sequence, self.rows, self.head


class Resident(NamedTuple):
    order: WorkOrder  # An item's head stands for a few that share their keys and their walk.
    items_drawn: Ref
    sources: tuple[Ref, ...]  # Of `rings.own`.
    k: Ref
    v: Ref
    walk: Walk
    rings: KeyRings
    by_head: tuple[Ref, ...] = ()  # `(batch, heads, T)`. Consumers load these themselves.

    def own(self, consumer: Array, step: Any) -> tuple[Ref, ...]:
        return tuple(x.at[opaque_zero(step), consumer] for x in self.rings.own.buffers)

    def produce(self) -> None:
        own, job, keys, tickets, values = self.rings
        streams, consumers = ((self.k, keys), (self.v, values)), range(own.buffers[0].shape[1])

        def prefetch_own(item: Item) -> None:
            """Into L2, as their slot is not free yet: 8 to 20% on a window of 128."""
            for share in (self._share(item, consumer) for consumer in consumers):
                for source in self.sources:
                    plgpu.async_prefetch(source.at[share.tokens])
                for source in self.by_head:
                    plgpu.async_prefetch(source.at[*share.where, share.rows])

        def load_own(item: Item) -> None:
            for consumer in consumers:
                tokens = self._share(item, consumer).tokens
                own.fill(0, *(source.at[tokens] for source in self.sources), part=consumer)

        def skip_own() -> None:
            for _ in consumers:
                own.skip(0)

        def load_item(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            index, first_step = carry
            item = self.order.item(index)
            steps = self.walk.steps(item.where, item.tile)
            start = self.walk.start(item.where, item.tile)
            pl.when(steps > 0)(functools.partial(prefetch_own, item))
            own.claim(0)
            job[0], job[1] = index, steps
            lax.cond(steps > 0, functools.partial(load_own, item), skip_own)
            end, heads = first_step + steps, self.order.heads
            stream_keys(self.walk, item, heads, streams, tickets, (first_step, end), start)
            # Dealt out in turn, not drawn, items can take 1.6 times as long.
            drawn = intrinsics.draw(self.items_drawn, job.at[pl.ds(2, 1)])
            return self.order.resident_blocks + drawn, keys.slot(end)

        lax.while_loop(self._is_item, load_item, (lax.axis_index("block"), jnp.int32(0)))
        own.claim(0)
        job[0] = jnp.int32(self.order.size)
        skip_own()

    def consume(self, consumer: Array, compute: Callable[[Share, Array, Array], None]) -> None:
        """Calls `compute(share, first_step, end)` for each item. That must release `rings.own`."""
        own, job, keys, _, values = self.rings
        for ring in (own, keys, values):
            ring.release_all()

        def next_index() -> Array:
            own.wait(0)
            return job[0]

        def compute_item(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            index, first_step = carry
            end = first_step + job[1]
            compute(self._share(self.order.item(index), consumer), first_step, end)
            return next_index(), keys.slot(end)

        lax.while_loop(self._is_item, compute_item, (next_index(), jnp.int32(0)))
        finish_sending()

    def _is_item(self, carry: tuple[Array, Array]) -> Array:
        return carry[0] < self.order.size

    def _share(self, item: Item, consumer: Array | int) -> Share:
        index = jnp.int32(consumer)
        together = jnp.int32(self.sources[0].shape[2] // self.order.heads)
        first_row = item.tile * self.walk.shape.rows + lax.div(index, together) * ROWS
        return Share(item.sequence, item.head * together + lax.rem(index, together), first_row)

"""The persistent scheduler: blocks stay resident, and each takes one tile of queries after another.

The producer loads the next item while the consumers finish the last. An item's first step is the
slot after the last item's, so that the pipelines never drain.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._src.backends.gpu.common import intrinsics
from jaxmask._src.backends.gpu.common.fragments import ROWS, Ref, matrices, opaque_zero
from jaxmask._src.backends.gpu.common.tile_scheduler import Item, TileScheduler
from jaxmask._src.backends.gpu.sm90.key_stream import KeyStream, Steps
from jaxmask._src.backends.gpu.sm90.pipeline import Pipeline, finish_sending
from jaxmask._src.backends.gpu.sm90.tokens import Tokens
from jaxmask._src.backends.gpu.sm90.warpgroups import specialise
from jaxmask._src.planning.block_list import BlockList

_INDEX, _STEPS, _MAILBOX = _JOB = range(3)


class ItemQueue(NamedTuple):
    own: Pipeline  # For an item's queries. Each buffer has a part for each consumer.
    jobs: Ref  # For each slot of `own`: the item's index and its number of steps.
    taken: Ref  # How many items all blocks have taken, besides their first.

    @classmethod
    def of(
        cls, own: Sequence[Array], stream: KeyStream, consumers: int, of_keys: int = 1
    ) -> "ItemQueue":
        """The first so many of `own` are laid out like the keys, and the others like the values."""
        # Slim heads leave room to load the next item's queries.
        slots = 2 if stream.keys.width + stream.values.width <= 128 else 1

        def buffer(x: Array, other: Pipeline) -> Any:
            columns = other.transforms[0][0].tiling[1]
            return matrices((slots, consumers, ROWS, other.width), x.dtype, columns)

        parts = [
            buffer(x, stream.keys if n < of_keys else stream.values) for n, x in enumerate(own)
        ]
        more_writers = len(own) * (consumers - 1)
        return cls(
            Pipeline.of(*parts, readers=consumers, sources=own, more_writers=more_writers),
            plgpu.SMEM((slots, len(_JOB)), jnp.int32),
            jax.new_ref(jnp.zeros(1, jnp.int32)),
        )


class Share(NamedTuple):
    """One consumer's 64 queries."""

    sequence: Array
    head: Array
    first_row: Array
    slot: Array  # Of `ItemQueue.own`.

    @property
    def where(self) -> tuple[Array, Array]:
        return self.sequence, self.head

    @property
    def rows(self) -> Any:
        return pl.ds(self.first_row, ROWS)

    @property
    def tokens(self) -> tuple[Any, ...]:
        return self.sequence, self.rows, self.head


class _Progress(NamedTuple):
    item: Array  # Its index.
    slot: Array
    first_step: Array


class PersistentScheduler(NamedTuple):
    order: TileScheduler  # An item's head stands for a few that share their keys and block list.
    queue: ItemQueue
    sources: tuple[Ref, ...]  # Of `queue.own`.
    stream: KeyStream
    block_list: BlockList
    by_head: tuple[Ref, ...] = ()  # `(batch, heads, T)`. Consumers load these themselves.

    def run(self, compute: Callable[[Array, Share, Steps], None]) -> None:
        """Calls `compute(consumer, share, steps)` for each item. It releases the slot."""
        consumers = self.queue.own.buffers[0].shape[1]
        specialise(lambda: self._produce(consumers), lambda n: self._consume(n, compute), consumers)

    def own(self, consumer: Array, share: Share, step: Any) -> tuple[Ref, ...]:
        return tuple(x.at[share.slot + opaque_zero(step), consumer] for x in self.queue.own.buffers)

    def _produce(self, consumers: int) -> None:
        own, jobs, taken = self.queue

        def prefetch_own(item: Item, slot: Array) -> None:
            """Into L2, as their slot is not free yet. Short items would wait for them."""
            for share in (self._share(item, consumer, slot) for consumer in range(consumers)):
                for source, buffer in zip(self.sources, own.buffers, strict=True):
                    Tokens(source, *share.tokens).prefetch(buffer.shape[-1])
                for source in self.by_head:
                    plgpu.async_prefetch(source.at[*share.where, share.rows])

        def load_own(item: Item, slot: Array) -> None:
            for consumer in range(consumers):
                tokens = self._share(item, consumer, slot).tokens
                own.fill(slot, *(Tokens(x, *tokens) for x in self.sources), part=consumer)

        def skip_own(slot: Array) -> None:
            for _ in range(consumers):
                own.skip(slot)

        def load_item(progress: _Progress) -> _Progress:
            index, slot, first_step = progress
            item = self.order.item(index)
            steps = self.block_list.steps(item.where, item.tile)
            start = self.block_list.start(item.where, item.tile)
            pl.when(steps > 0)(lambda: prefetch_own(item, slot))
            own.acquire(slot)
            jobs[slot, _INDEX], jobs[slot, _STEPS] = index, steps
            lax.cond(steps > 0, lambda: load_own(item, slot), lambda: skip_own(slot))
            end, heads = first_step + steps, self.order.heads
            self.stream.produce(self.block_list, item, heads, start, Steps(first_step, end))
            # Items differ in length, so a fixed share of them would leave some blocks idle.
            before = intrinsics.fetch_increment(taken, jobs.at[0, pl.ds(_MAILBOX, 1)])
            following = self.order.persistent_blocks + before
            return _Progress(following, own.slot(slot + 1), self.stream.keys.slot(end))

        first = _Progress(lax.axis_index("block"), jnp.int32(0), jnp.int32(0))
        slot = lax.while_loop(self._is_item, load_item, first).slot
        own.acquire(slot)
        jobs[slot, _INDEX] = jnp.int32(self.order.size)
        skip_own(slot)

    def _consume(self, consumer: Array, compute: Callable[[Array, Share, Steps], None]) -> None:
        own, jobs, keys = self.queue.own, self.queue.jobs, self.stream.keys
        for pipeline in (own, keys, self.stream.values):
            pipeline.release_all()

        def arrived(slot: Array, first_step: Array) -> _Progress:
            own.wait(slot)
            return _Progress(jobs[slot, _INDEX], slot, first_step)

        def compute_item(progress: _Progress) -> _Progress:
            index, slot, first_step = progress
            steps = Steps(first_step, first_step + jobs[slot, _STEPS])
            compute(consumer, self._share(self.order.item(index), consumer, slot), steps)
            return arrived(own.slot(slot + 1), keys.slot(steps.end))

        lax.while_loop(self._is_item, compute_item, arrived(jnp.int32(0), jnp.int32(0)))
        finish_sending()

    def _is_item(self, progress: _Progress) -> Array:
        return progress.item < self.order.size

    def _share(self, item: Item, consumer: Array | int, slot: Array) -> Share:
        index = jnp.int32(consumer)
        together = jnp.int32(self.sources[0].shape[2] // self.order.heads)
        first_row = item.tile * self.block_list.shape.rows + lax.div(index, together) * ROWS
        head = item.head * together + lax.rem(index, together)
        return Share(item.sequence, head, first_row, slot)

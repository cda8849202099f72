"""How a kernel that owns a tile of keys reads the queries of all heads that use them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from jaxmask._src.backends.gpu.common.fragments import Ref
from jaxmask._src.backends.gpu.common.layout import BackwardInputs
from jaxmask._src.backends.gpu.common.padding import real_flags
from jaxmask._src.backends.gpu.common.splits import Split, split_of
from jaxmask._src.backends.gpu.common.tile_scheduler import Item
from jaxmask._src.backends.gpu.sm80 import threads
from jaxmask._src.backends.gpu.sm80.copies import Copy, buffer, contents
from jaxmask._src.backends.gpu.sm80.key_stream import flags_of
from jaxmask._src.backends.gpu.sm80.pipeline import Pipeline, Walk
from jaxmask._src.backends.gpu.sm80.tiles import Tiling
from jaxmask._src.planning.block_list import BlockList, column_tile, must_check
from jaxmask._src.planning.visibility import Visibility

_Carry = TypeVar("_Carry")


class Visit(NamedTuple):
    walk: Walk
    head: Array


class QueryStream(NamedTuple):
    sources: tuple[Ref, Ref]  # The queries and dO.
    buffers: tuple[Ref, ...]
    stats: Ref
    stats_buffer: Ref
    real: Ref | None  # Zero for the queries that are padding.

    @classmethod
    def of(cls, tiling: Tiling, inputs: BackwardInputs, visibility: Visibility) -> "QueryStream":
        sources, (stages, width) = (inputs.q, inputs.d_out), (tiling.stages, tiling.columns)
        return cls(
            sources,
            tuple(buffer(stages, width, tiling.width(x), dtype=x.dtype) for x in sources),
            inputs.stats,
            buffer(stages, inputs.stats.shape[2], width, dtype=jnp.float32),
            real_flags(visibility.by_query, inputs.q.shape[2], width),
        )

    def each_pipeline(
        self,
        block_list: BlockList,
        item: Item,
        kv_heads: int,
        own: Sequence[Copy],
        split: Split | None,
        run: Callable[[Pipeline[Visit], _Carry], _Carry],
        carry: _Carry,
    ) -> _Carry:
        """Heads that share their block list share a pipeline, and others have one each."""
        group = self.sources[0].shape[2] // kv_heads
        first_head = item.head * group
        if block_list.step_counts.shape[1] == 1 or group == 1:
            return run(self._pipeline(block_list, item, first_head, group, own, split), carry)

        def of_head(head: Array, carry: _Carry) -> _Carry:
            threads.meet()  # The last pipeline's tiles are free.
            return run(self._pipeline(block_list, item, head, 1, own, split), carry)

        return lax.fori_loop(first_head, first_head + group, of_head, carry)

    def _pipeline(
        self,
        block_list: BlockList,
        item: Item,
        first_head: Array,
        heads: int,
        own: Sequence[Copy],
        split: Split | None,
    ) -> Pipeline[Visit]:
        """Takes each entry for all the `heads` in turn."""
        row, width = ((item.sequence, first_head), item.tile), block_list.shape.columns
        steps, cursor, head = block_list.steps(*row) * heads, block_list.start(*row), first_head
        if split is not None:
            skipped, steps = split_of(steps, split.number, split.out_of)
            entries, members = (divide(skipped, jnp.int32(heads)) for divide in (lax.div, lax.rem))
            cursor, head = block_list.seek(*row, entries), first_head + members
        first = Visit(Walk.at(block_list, row, cursor), head)

        def advance(visit: Visit) -> Visit:
            def onward() -> Visit:
                return Visit(visit.walk.advance(block_list, row), first_head)

            is_last = visit.head == first_head + heads - 1
            beside = visit._replace(head=visit.head + 1)
            return onward() if heads == 1 else lax.cond(is_last, onward, lambda: beside)

        def streamed(visit: Visit, slot: Array) -> list[Copy]:
            entry, where = visit.walk.entry, (item.sequence, visit.head)
            first = column_tile(entry) * width
            padding = flags_of(self.real, where), must_check(entry)
            operands = (
                Copy(x.at[item.sequence, :, visit.head], first, contents(to.at[slot]), *padding)
                for x, to in zip(self.sources, self.buffers, strict=True)
            )
            stats, to = self.stats.at[*where, :, pl.ds(first, width)], self.stats_buffer.at[slot]
            return [*operands, Copy(stats, 0, contents(to), is_operand=False)]

        return Pipeline(self.stats_buffer.shape[0], steps, first, advance, streamed, own)

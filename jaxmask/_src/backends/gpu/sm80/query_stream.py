"""How a kernel that owns a tile of keys reads the queries of all heads that use them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from jaxmask._src.backends.gpu.common import threads
from jaxmask._src.backends.gpu.common.fragments import Ref
from jaxmask._src.backends.gpu.common.layout import BackwardInputs
from jaxmask._src.backends.gpu.common.padding import real_flags
from jaxmask._src.backends.gpu.common.splits import Split, split_of
from jaxmask._src.backends.gpu.common.tile_scheduler import Item
from jaxmask._src.backends.gpu.sm80.copies import Copy, buffer, contents
from jaxmask._src.backends.gpu.sm80.key_stream import flags_of
from jaxmask._src.backends.gpu.sm80.pipeline import Pipeline, Transfer, Walk
from jaxmask._src.backends.gpu.sm80.stats import StatsWithDelta
from jaxmask._src.backends.gpu.sm80.tiles import Tiling
from jaxmask._src.backends.protocol import BackwardArgs, Inputs
from jaxmask._src.core.arrays import pad_axis
from jaxmask._src.core.pytree import pytree, static
from jaxmask._src.planning.block_list import BlockList, column_tile, must_check

_Carry = TypeVar("_Carry")


class Visit(NamedTuple):
    walk: Walk
    head: Array
    biases: Sequence[Array | None] = ()  # Of a warpgroup's bands, once they are preloaded.


@pytree
class Outputs:
    """For a stream that sums `delta` itself."""

    sources: tuple[Ref, Ref]  # The output and its remainder.
    buffers: tuple[Ref, ...]
    gain: float = static()
    has_d_lse: bool = static()


class QueryStream(NamedTuple):
    sources: tuple[Ref, Ref]  # The queries and dO.
    buffers: tuple[Ref, ...]
    stats: Ref
    stats_buffer: Ref
    real: Ref | None  # Zero for the queries that are padding.
    outputs: Outputs | None

    @classmethod
    def of(
        cls, tiling: Tiling, inputs: BackwardInputs, call: Inputs, saved: BackwardArgs | None
    ) -> "QueryStream":
        """With `saved`, it sums `delta`."""
        (stages, width), sources = (tiling.stages, tiling.columns), (inputs.q, inputs.d_out)
        outputs = None

        def buffers(arrays: Sequence[Array]) -> tuple[Ref, ...]:
            return tuple(buffer(stages, width, tiling.width(x), dtype=x.dtype) for x in arrays)

        if saved is not None and saved.correction is not None:
            out, remainder = (
                pad_axis(x, 3, inputs.v.shape[3]) for x in (saved.out, saved.correction.remainder)
            )
            own = out, remainder
            outputs = Outputs(own, buffers(own), call.scoring.gain, saved.d_lse is not None)
        return cls(
            sources,
            buffers(sources),
            inputs.stats,
            buffer(stages, inputs.stats.shape[2], width, dtype=jnp.float32),
            real_flags(call.visibility.by_query, inputs.q.shape[2], width),
            outputs,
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
        by_warp: bool,
    ) -> _Carry:
        """Heads that share their block list share a pipeline, and others have one each."""
        group = self.sources[0].shape[2] // kv_heads
        first_head = item.head * group

        def pipeline(first: Array, heads: int) -> Pipeline[Visit]:
            made = self._pipeline(block_list, item, first, heads, own, split)
            return made._replace(by_warp=by_warp)

        if block_list.step_counts.shape[1] == 1 or group == 1:
            return run(pipeline(first_head, group), carry)

        def of_head(head: Array, carry: _Carry) -> _Carry:
            threads.meet(by_warp)  # The last pipeline's tiles are free.
            return run(pipeline(head, 1), carry)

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

        def streamed(visit: Visit, slot: Array) -> list[Transfer]:
            entry, where = visit.walk.entry, (item.sequence, visit.head)
            first = column_tile(entry) * width

            def copy(x: Ref, to: Ref, *padding: Any) -> Copy:
                return Copy(
                    x.at[item.sequence, :, visit.head], first, contents(to.at[slot]), *padding
                )

            padding = flags_of(self.real, where), must_check(entry)
            q, d_out = (copy(*x, *padding) for x in zip(self.sources, self.buffers, strict=True))
            source, to = self.stats.at[*where, :, pl.ds(first, width)], self.stats_buffer.at[slot]
            stats = Copy(source, 0, contents(to), is_operand=False)
            if (outputs := self.outputs) is None:
                return [q, d_out, stats]
            out, remainder = map(copy, outputs.sources, outputs.buffers)
            own = d_out, out, remainder._replace(chunk=8)  # The same threads get the same dims.
            return [q, d_out, StatsWithDelta(stats, *own, outputs.gain, outputs.has_d_lse)]

        return Pipeline(self.stats_buffer.shape[0], steps, first, advance, streamed, own)

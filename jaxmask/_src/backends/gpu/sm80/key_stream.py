"""How a kernel that owns a tile of queries reads the keys and values on their block list."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxmask._src.backends.gpu.common.fragments import Ref
from jaxmask._src.backends.gpu.common.tile_scheduler import Item
from jaxmask._src.backends.gpu.sm80.copies import Copy, buffer, contents
from jaxmask._src.backends.gpu.sm80.pages import Pages, nans
from jaxmask._src.backends.gpu.sm80.pipeline import Pipeline, Walk
from jaxmask._src.backends.gpu.sm80.tiles import Tiling
from jaxmask._src.backends.stored import Stored
from jaxmask._src.core.arrays import round_up, shared_index
from jaxmask._src.core.pytree import pytree, static
from jaxmask._src.planning.block_list import BlockList, column_tile, must_check


@pytree
class _Source:
    """Keys or values as they are stored. A pool of pages stands as one sequence that all share."""

    data: Ref  # `(#batch, tokens, kv_heads, dim)`.
    scales: Ref | None = None
    pages: Pages | None = None  # With every sequence's table.
    page_size: int = static(default=0)

    @classmethod
    def of(cls, x: Array | Stored) -> "_Source":
        if not isinstance(x, Stored):
            return cls(x)
        arrays = x.data, None if x.scales is None else x.scales[..., None]
        if x.page_table is None:
            return cls(*arrays)
        data, scales = jax.tree.map(lambda y: y.reshape(1, -1, *y.shape[2:]), arrays)
        row_bytes = round_up(x.shape[3], 32) * x.dtype.itemsize
        return cls(data, scales, Pages(x.page_table, nans(row_bytes)), x.data.shape[1])

    def copy(self, sequence: Array, head: Array, *arguments: Any) -> Copy:
        """The `arguments` are those of a `Copy` that follow its source."""
        own = *shared_index(self.data, (sequence,)), slice(None), head
        return Copy(
            self.data.at[own],
            *arguments,
            scales=None if self.scales is None else self.scales.at[own],
            pages=self.pages and self.pages._replace(table=self.pages.table.at[sequence]),
            page_size=self.page_size,
        )


class KeyStream(NamedTuple):
    sources: tuple[_Source, ...]  # The keys, and perhaps the values.
    buffers: tuple[Ref, ...]

    @classmethod
    def of(cls, tiling: Tiling, *sources: Array | Stored) -> "KeyStream":
        shape, own = (tiling.stages, tiling.columns), tuple(map(_Source.of, sources))
        return cls(
            own, tuple(buffer(*shape, tiling.width(x.data), dtype=x.data.dtype) for x in own)
        )

    def pipeline(
        self,
        block_list: BlockList,
        real: Ref | None,
        item: Item,
        heads: int,
        own: Sequence[Copy],
        split: tuple[Array, Array] | None = None,
    ) -> Pipeline[Walk]:
        """For an item of one of the `heads`. A `split` is a first step and a number of steps."""
        kv_head = lax.div(item.head, jnp.int32(heads // self.sources[0].data.shape[2]))
        row, flags = (item.where, item.tile), flags_of(real, (item.sequence, kv_head))

        def streamed(walk: Walk, slot: Array) -> list[Copy]:
            first = column_tile(walk.entry) * block_list.shape.columns
            padding = flags, must_check(walk.entry)
            return [
                x.copy(item.sequence, kv_head, first, contents(to.at[slot]), *padding)
                for x, to in zip(self.sources, self.buffers, strict=True)
            ]

        first = block_list.start(*row) if split is None else block_list.seek(*row, split[0])
        steps = block_list.steps(*row) if split is None else split[1]
        walk = Walk.at(block_list, row, first)
        advance = functools.partial(Walk.advance, block_list=block_list, row=row)
        return Pipeline(self.buffers[0].shape[0], steps, walk, advance, streamed, own)


def flags_of(real: Ref | None, where: tuple[Array, Array]) -> Ref | None:
    return None if real is None else real.at[shared_index(real, where)]


def own_tiles(
    item: Item, real: Ref | None, sources: Sequence[Ref], buffers: Sequence[Ref]
) -> list[Copy]:
    """The item's tokens of each source."""
    first, flags = item.tile * buffers[0].shape[0], flags_of(real, item.where)
    return [
        Copy(x.at[item.sequence, :, item.head], first, contents(to), flags)
        for x, to in zip(sources, buffers, strict=True)
    ]

"""The order in which thread blocks take their work items."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from jaxmask._src.backends.gpu.common.support import is_halved
from jaxmask._src.core.device import multiprocessors
from jaxmask._src.planning.block_list import BlockList
from jaxmask.tiling import Traversal

# More heads at a time leave fewer long items for the end, and fewer blocks adding to the same dQ.
# Fewer keep what they share in L2.
_KV_HEADS_TOGETHER = 8


def resident_blocks(items: int) -> int:
    return min(items, multiprocessors())


class Item(NamedTuple):
    """One tile of rows of one head."""

    sequence: Array
    head: Array
    tile: Array

    @property
    def where(self) -> tuple[Array, Array]:
        return self.sequence, self.head

    def tokens(self, height: int) -> tuple[Any, ...]:
        """The item's part of a `(batch, tokens, heads, dim)` array."""
        return self.sequence, pl.ds(self.tile * height, height), self.head


class TileScheduler(NamedTuple):
    """Goes through a few heads at a time, so that what their items share stays in L2."""

    batch: int
    heads: int
    kv_heads: int
    tiles: int
    last_tile_first: bool  # The end that has the most work under a causal mask should start.
    most_together: int
    is_halved: bool

    @classmethod
    def of(cls, q: Array, k: Array, block_list: BlockList, together: int = 1) -> "TileScheduler":
        """An item is a tile of keys, or of the queries of so many heads `together`."""
        heads = k.shape[2] if block_list.shape.by_key else q.shape[2] // together
        # Chosen blocks lie anywhere, so all of a head's tokens compete for L2.
        most = _KV_HEADS_TOGETHER if block_list.first_runs is None else 1
        sizes = len(q), heads, k.shape[2], block_list.row_tiles
        return cls(*sizes, not block_list.shape.by_key, most, is_halved(q.shape[3]))

    @property
    def size(self) -> int:
        return self.batch * self.heads * self.tiles

    @property
    def persistent_blocks(self) -> int:
        """Two blocks that share a head would not take the same next item, so they take none."""
        return self.size if self.is_halved else resident_blocks(self.size)

    def item(self, index: Array) -> Item:
        """The sequence runs slowest, which `KeySchedule` relies on."""
        kv_together = max(n for n in range(1, self.most_together + 1) if self.kv_heads % n == 0)
        sets = self.kv_heads // kv_together
        together = self.heads // sets
        steps = Traversal((self.batch, sets, self.tiles, together))
        sequence, head_set, tile, head = map(jnp.int32, steps[index])
        tile = self.tiles - 1 - tile if self.last_tile_first else tile
        return Item(sequence, head_set * together + head, tile)

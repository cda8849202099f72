"""The order in which thread blocks take their work items."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxmask._device import multiprocessors

_Carry = TypeVar("_Carry")


class Item(NamedTuple):
    """One tile of rows of one head."""

    sequence: Array
    head: Array
    tile: Array


class WorkOrder(NamedTuple):
    """Goes through a few heads at a time, so that what their items share stays in L2."""

    batch: int
    heads: int
    tiles: int
    heads_together: int
    last_tile_first: bool  # Under a causal mask, whichever end has the most work should start.

    @property
    def size(self) -> int:
        return self.batch * self.heads * self.tiles

    @property
    def resident_blocks(self) -> int:
        return min(self.size, multiprocessors())

    def item(self, index: Array) -> Item:
        index, head = lax.div(index, self.heads_together), lax.rem(index, self.heads_together)
        index, tile = lax.div(index, self.tiles), lax.rem(index, self.tiles)
        sets = self.heads // self.heads_together
        head += lax.rem(index, sets) * self.heads_together
        return Item(
            lax.div(index, sets), head, self.tiles - 1 - tile if self.last_tile_first else tile
        )

    def fold(self, blocks: int, body: Callable[[Item, _Carry], _Carry], carry: _Carry) -> _Carry:
        """Folds `body` over this block's items. Dealing them back and forth evens the load."""
        block = lax.axis_index("block")

        def index(turn: Array) -> Array:
            return turn * blocks + jnp.where((turn & 1) == 1, blocks - 1 - block, block)

        whole_turns = jnp.int32(self.size // blocks)
        turns = whole_turns + (index(whole_turns) < self.size).astype(jnp.int32)
        return lax.fori_loop(0, turns, lambda turn, c: body(self.item(index(turn)), c), carry)


def largest_divisor(number: int, at_most: int) -> int:
    return max(d for d in range(1, max(1, at_most) + 1) if number % d == 0)

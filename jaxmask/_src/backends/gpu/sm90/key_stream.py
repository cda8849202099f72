"""How a kernel that owns a tile of queries reads the keys and values on their block list."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._src.backends.gpu.common.fragments import Ref, matrices
from jaxmask._src.backends.gpu.common.tile_scheduler import Item
from jaxmask._src.backends.gpu.sm90.pipeline import Pipeline
from jaxmask._src.backends.gpu.sm90.tokens import Tokens
from jaxmask._src.core.arrays import Where
from jaxmask._src.planning.block_list import BlockList, Cursor, column_tile


class Steps(NamedTuple):
    first: Array
    end: Array


class KeyStream(NamedTuple):
    k: Ref
    v: Ref  # This and `values` are None for a kernel that reads only keys.
    keys: Pipeline
    entries: Ref  # For each slot of `keys`.
    values: Any
    tangents: tuple[Ref, ...]  # Of `k` and `v`, if any. Each shares its primal's slots.

    @classmethod
    def of(
        cls,
        k: Ref,
        v: Ref,
        width: int,
        dims: tuple[int, int],
        readers: int,
        most_stages: int = 4,
        room: int = 128 << 10,
        tangents: tuple[Ref, ...] = (),
        like: int = 64,
    ) -> "KeyStream":
        """With as many stages as fit in `room` bytes. The keys get two at least.

        A tile has `width` keys, and `dims` are those of a key and a value in shared memory.
        The keys are `matrices` for a product with `like` columns.
        """
        copies = 2 if tangents else 1
        fitting = room // (width * copies * sum(dims) * k.dtype.itemsize)
        stages = min(1 << (max(fitting, 2).bit_length() - 1), most_stages)

        def pipeline(x: Array, stages: int, dim: int, like: int) -> Pipeline:
            buffer = matrices((stages, width, dim), x.dtype, math.gcd(like, dim))
            return Pipeline.of(*[buffer] * copies, readers=readers, sources=[x])

        values = None if v is None else pipeline(v, min(stages, fitting), dims[1], width)
        return cls(
            k,
            v,
            pipeline(k, stages, dims[0], like),
            plgpu.SMEM((stages,), jnp.int32),
            values,
            tangents,
        )

    def entry(self, step: Array) -> Array:
        return self.entries[self.keys.slot(step)]

    def where(self, of_queries: Where, heads: int) -> tuple[Array, Array]:
        """The sequence and the key head, for one of so many `heads`."""
        sequence, head = map(jnp.int32, of_queries)
        return sequence, lax.div(head, jnp.int32(heads // self.k.shape[2]))

    def produce(
        self, block_list: BlockList, item: Item, heads: int, start: Cursor, steps: Steps
    ) -> None:
        """Fills the `steps` with the tiles from `start` on, for an item of one of the `heads`."""
        (_, kv_head), width = self.where(item.where, heads), block_list.shape.columns

        def load(step: Array, cursor: Cursor) -> Cursor:
            tile = item.sequence, pl.ds(column_tile(cursor.entry) * width, width), kv_head
            following = block_list.advance(item.where, item.tile, cursor)
            self.keys.acquire(step)
            self.entries[self.keys.slot(step)] = cursor.entry
            self.keys.fill(step, *(Tokens(x, *tile) for x in (self.k, *self.tangents[:1])))
            if self.v is not None:
                self.values.acquire(step)
                self.values.fill(step, *(Tokens(x, *tile) for x in (self.v, *self.tangents[1:])))
            return following

        lax.fori_loop(*steps, load, start)

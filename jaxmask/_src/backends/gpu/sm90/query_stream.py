"""What both backward dKV kernels share: a block owns a tile of keys, and its queries stream past.

They come from every head that uses those keys. Scores are transposed: rows are keys.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._src.backends.gpu.common.fragments import Ref, matrices, opaque_zero
from jaxmask._src.backends.gpu.common.layout import BackwardInputs
from jaxmask._src.backends.gpu.common.query_stats import STATS
from jaxmask._src.backends.gpu.common.splits import Split, split_of
from jaxmask._src.backends.gpu.common.tile import Tile
from jaxmask._src.backends.gpu.common.tile_scheduler import Item
from jaxmask._src.backends.gpu.sm90.pipeline import Pipeline
from jaxmask._src.backends.gpu.sm90.tiles import width_by_key
from jaxmask._src.backends.gpu.sm90.tokens import Tokens
from jaxmask._src.backends.gpu.sm90.warpgroups import CONSUMERS
from jaxmask._src.planning.block_list import BlockList, Cursor, TileShape, column_tile


class Visit(NamedTuple):
    """A step's entry in the block list of a query head."""

    entry: Array
    head: Array


class QueryPipelines(NamedTuple):
    own: Pipeline  # For the block's keys and values.
    queries: Pipeline  # With their dO, and their statistics.
    visits: Ref  # For each slot of `queries`.

    @classmethod
    def of(
        cls,
        inputs: BackwardInputs,
        shape: TileShape,
        stages: int,
        contributors: int = 0,
        turns: int = 1,
    ) -> "QueryPipelines":
        """A step's readers wait for so many `contributors` besides the producer.

        There is room for the keys and values of so many `turns`.
        """
        (keys, queries), (q, k, v, d_out, _) = shape[:2], inputs

        def buffers(slots: int, rows: int) -> list[Any]:
            dims = width_by_key(k.shape[3]), width_by_key(v.shape[3])
            return [matrices((slots, rows, n), q.dtype, math.gcd(queries, n)) for n in dims]

        streamed = *buffers(stages, queries), plgpu.SMEM((stages, len(STATS), queries), jnp.float32)
        return cls(
            Pipeline.of(*buffers(turns, keys), readers=CONSUMERS, sources=(k, v)),
            Pipeline.of(
                *streamed, readers=CONSUMERS, sources=(q, d_out), more_writers=contributors
            ),
            plgpu.SMEM((stages, 2), jnp.int32),
        )


class QueryStream(NamedTuple):
    item: Item  # Its head is a key head.
    inputs: BackwardInputs
    block_list: BlockList
    pipelines: QueryPipelines
    split: Split | None = None  # Of the steps of all those heads together.
    turn: Array | int = 0  # The step of `own`.

    @property
    def own_tokens(self) -> tuple[Any, ...]:
        return self.item.tokens(self.block_list.shape.rows)

    def own(self, step: Array) -> tuple[Ref, ...]:
        """The block's keys and values, for use in a loop."""
        own = self.pipelines.own
        slot = opaque_zero(step) + own.slot(self.turn) if own.slots > 1 else opaque_zero(step)
        return tuple(buffer.at[slot] for buffer in own.buffers)

    def steps(self) -> Array:
        return self._over_heads(lambda *_: None)

    def visit(self, step: Array) -> Visit:
        slot = self.pipelines.queries.slot(step)
        return Visit(self.pipelines.visits[slot, 0], self.pipelines.visits[slot, 1])

    def tile(self, visit: Visit, first_row: Array | int) -> Tile:
        keys, queries = self.block_list.shape[:2]
        corner = self.item.tile * keys + first_row, column_tile(visit.entry) * queries
        return Tile((self.item.sequence, visit.head), *corner, queries, by_key=True)

    def prefetch_own(self) -> None:
        own = self.pipelines.own.buffers
        for x, buffer in zip((self.inputs.k, self.inputs.v), own, strict=True):
            Tokens(x, *self.own_tokens).prefetch(buffer.shape[-1])

    def load_own(self, copiers: int = 128) -> None:
        """`copiers` threads run this, and the next."""
        own = (Tokens(x, *self.own_tokens) for x in (self.inputs.k, self.inputs.v))
        self.pipelines.own.fill(self.turn, *own, copiers=copiers)

    def load(self, step: Array, visit: Visit, copiers: int = 128) -> None:
        sequence, inputs, pipelines = self.item.sequence, self.inputs, self.pipelines
        queries = self.block_list.shape.columns
        rows = pl.ds(column_tile(visit.entry) * queries, queries)
        slot = pipelines.queries.slot(step)
        pipelines.queries.acquire(step)
        pipelines.visits[slot, 0], pipelines.visits[slot, 1] = visit
        stats = inputs.stats.at[sequence, visit.head, :, rows]
        tokens = (Tokens(x, sequence, rows, visit.head) for x in (inputs.q, inputs.d_out))
        pipelines.queries.fill(step, *tokens, stats, copiers=copiers)

    def each_step(self, body: Callable[[Array, Visit], None], first: Array | int = 0) -> None:
        """Calls `body(step, visit)` along the block lists, counting from `first`."""

        def of_head(head: Array, skipped: Array | None, first_step: Array, end: Array) -> None:
            row = (self.item.sequence, head), self.item.tile

            def advance(step: Array, cursor: Cursor) -> Cursor:
                following = self.block_list.advance(*row, cursor)
                body(step, Visit(cursor.entry, head))
                return following

            seek = functools.partial(self.block_list.seek, *row, may_exit_early=False)
            start = self.block_list.start(*row) if skipped is None else seek(skipped)
            lax.fori_loop(first + first_step, first + end, advance, start)

        self._over_heads(of_head)

    def _over_heads(self, body: Callable[[Array, Array | None, Array, Array], None]) -> Array:
        """Calls `body(head, skipped, first_step, end)` for each head. Gives the number of steps."""
        group = self.inputs.q.shape[2] // self.inputs.k.shape[2]

        def steps_of(member: Array) -> Array:
            where = self.item.sequence, self.item.head * group + member
            return self.block_list.steps(where, self.item.tile)

        def over_group(add: Callable[[Array, Array], Array]) -> Array:
            return lax.fori_loop(jnp.int32(0), jnp.int32(group), add, jnp.int32(0))

        def whole(member: Array, first_step: Array) -> Array:
            end = first_step + steps_of(member)
            body(self.item.head * group + member, None, first_step, end)
            return end

        if self.split is None:
            return over_group(whole)
        total = over_group(lambda member, before: before + steps_of(member))
        start, count = split_of(total, self.split.number, self.split.out_of)

        def part(member: Array, before: Array) -> Array:
            after = before + steps_of(member)
            first_step, end = (jnp.clip(x - start, 0, count) for x in (before, after))
            body(self.item.head * group + member, jnp.maximum(start - before, 0), first_step, end)
            return after

        over_group(part)
        return count

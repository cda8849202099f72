"""What the kernels over keys share: a block owns a tile of keys, and its queries stream past.

It walks the queries of every head that uses those keys. Scores are transposed: rows are keys.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._backends.hopper.buffers import Ring, matrices
from jaxmask._backends.hopper.fragments import ROWS, Ref, opaque_zero
from jaxmask._backends.hopper.launch import CONSUMERS
from jaxmask._backends.hopper.per_query import FIELDS
from jaxmask._backends.hopper.tile import Tile
from jaxmask._backends.hopper.tile_gradient import BackwardInputs
from jaxmask._backends.hopper.work_order import Item
from jaxmask._masks.frame import INT_MAX
from jaxmask._masks.terms import band
from jaxmask._planning.tile_shapes import TileShape
from jaxmask._planning.walk import Cursor, Walk, column_tile, piece_of

Ticket: TypeAlias = tuple[Array, Array]  # With its query head.


class QueryRings(NamedTuple):
    own: Ring  # One slot, for the block's keys and values.
    queries: Ring  # With their dO, and their `per_query` fields.
    tickets: Ref  # For each slot of `queries`.

    @classmethod
    def of(
        cls, inputs: BackwardInputs, shape: TileShape, stages: int, contributors: int = 0
    ) -> "QueryRings":
        """A step's readers wait for so many `contributors` besides the producer."""
        (keys, queries), dtype = shape[:2], inputs.q.dtype
        dims = inputs.k.shape[3], inputs.v.shape[3]
        streamed = [matrices((stages, queries, dim), dtype) for dim in dims]
        streamed.append(plgpu.SMEM((stages, len(FIELDS), queries), jnp.float32))
        return cls(
            Ring.of(*(matrices((1, keys, dim), dtype) for dim in dims), readers=CONSUMERS),
            Ring.of(*streamed, readers=CONSUMERS, more_writers=contributors),
            plgpu.SMEM((stages, 2), jnp.int32),
        )


class QueryStream(NamedTuple):
    item: Item  # Its head is a key head.
    inputs: BackwardInputs
    walk: Walk
    rings: QueryRings
    piece: tuple[Array, Array] | None = None  # The block takes piece `i` of `n` of all its steps.

    @property
    def own_tokens(self) -> tuple[Any, ...]:
        return self.item.tokens(self.walk.shape.rows)

    def own(self, step: Array) -> tuple[Ref, ...]:
        """The block's keys and values, for use in a loop."""
        return tuple(buffer.at[opaque_zero(step)] for buffer in self.rings.own.buffers)

    def steps(self) -> Array:
        return self._over_heads(lambda *_: None)

    def ticket(self, step: Array) -> Ticket:
        slot = self.rings.queries.slot(step)
        return self.rings.tickets[slot, 0], self.rings.tickets[slot, 1]

    def tile(self, ticket: Ticket, first_row: Array | int) -> Tile:
        keys, queries = self.walk.shape[:2]
        corner = self.item.tile * keys + first_row, column_tile(ticket[0]) * queries
        return Tile((self.item.sequence, ticket[1]), *corner, queries, by_key=True)

    def is_in_band(self, tile: Tile) -> Array:
        """Whether a consumer's tile meets the mask's static bounds on `query - key`."""
        low, high = (int(min(max(x, -INT_MAX), INT_MAX)) for x in band(self.walk.clauses[0]))
        ahead = tile.first_column - tile.first_row
        return (ahead + tile.width > low) & (ahead - ROWS < high)

    def produce(self, admit: Callable[[Array], None] = lambda _: None) -> None:
        """Calls `admit(step)` once a step's loads are under way."""
        sequence, inputs, rings = self.item.sequence, self.inputs, self.rings
        width = self.walk.shape.columns

        def load(step: Array, ticket: Ticket) -> None:
            rows, head = pl.ds(column_tile(ticket[0]) * width, width), ticket[1]
            rings.queries.claim(step)
            slot = rings.queries.slot(step)
            rings.tickets[slot, 0], rings.tickets[slot, 1] = ticket
            per_query = inputs.per_query.at[sequence, head, :, rows]
            tokens = sequence, rows, head
            rings.queries.fill(step, inputs.q.at[tokens], inputs.d_out.at[tokens], per_query)
            admit(step)

        rings.own.fill(0, inputs.k.at[self.own_tokens], inputs.v.at[self.own_tokens])
        steps = self.each_step(load)
        rings.queries.claim(steps)  # An empty step, at which the contributors hand over the last.
        rings.queries.skip(steps)
        admit(steps)

    def each_step(self, body: Callable[[Array, Ticket], None]) -> Array:
        """Calls `body(step, ticket)` along the walk. Gives the number of steps."""

        def walk_head(head: Array, skipped: Array | None, first_step: Array, end: Array) -> None:
            row = (self.item.sequence, head), self.item.tile

            def visit(step: Array, cursor: Cursor) -> Cursor:
                following = self.walk.advance(*row, cursor)
                body(step, (cursor.ticket, head))
                return following

            seek = functools.partial(self.walk.seek, *row, may_exit_early=False)
            start = self.walk.start(*row) if skipped is None else seek(skipped)
            lax.fori_loop(first_step, end, visit, start)

        return self._over_heads(walk_head)

    def _over_heads(self, body: Callable[[Array, Array | None, Array, Array], None]) -> Array:
        """Calls `body(head, skipped, first_step, end)` for each head. Gives the number of steps."""
        group = self.inputs.q.shape[2] // self.inputs.k.shape[2]

        def steps_of(member: Array) -> Array:
            where = self.item.sequence, self.item.head * group + member
            return self.walk.steps(where, self.item.tile)

        def over_group(add: Callable[[Array, Array], Array]) -> Array:
            return lax.fori_loop(jnp.int32(0), jnp.int32(group), add, jnp.int32(0))

        def whole(member: Array, first_step: Array) -> Array:
            end = first_step + steps_of(member)
            body(self.item.head * group + member, None, first_step, end)
            return end

        if self.piece is None:
            return over_group(whole)
        start, count = piece_of(over_group(lambda n, total: total + steps_of(n)), *self.piece)

        def part(member: Array, before: Array) -> Array:
            after = before + steps_of(member)
            first_step, end = (jnp.clip(x - start, 0, count) for x in (before, after))
            body(self.item.head * group + member, jnp.maximum(start - before, 0), first_step, end)
            return after

        over_group(part)
        return count

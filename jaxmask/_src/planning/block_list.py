"""The tiles that a backend visits for each tile of rows, and what to check on each.

A term is split into clauses that must all hold. An *entry* is one int32 that names a column tile
and, with a bit for each clause, the clauses that may hide a pair in it; a full tile has no bit
set. Neighbouring tiles with the same bits form a run, and a block list stores only its runs, so
its size is linear in the tokens.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxmask._src.core.arrays import Where, shared_index
from jaxmask._src.core.pytree import pytree, static
from jaxmask._src.terms import bits
from jaxmask._src.terms.terms import AllOf, Term

CLAUSE_BITS = 3
ALL_CLAUSES = (1 << CLAUSE_BITS) - 1


def column_tile(entry: Array) -> Array:
    return entry >> CLAUSE_BITS


def part_of(entry: Array, part: Array | int, parts: int) -> Array:
    """The entry of one part of the tile, in a list whose tiles are so many times as narrow."""
    return ((column_tile(entry) * parts + part) << CLAUSE_BITS) | (entry & ALL_CLAUSES)


def must_check(entry: Array, clause: int | None = None) -> Array:
    """Whether the entry's tile needs a clause checked, or by default any."""
    return (entry & (ALL_CLAUSES if clause is None else 1 << clause)) != 0


class TileShape(NamedTuple):
    """A tile has `rows` queries and `columns` keys or, if `by_key`, the reverse."""

    rows: int
    columns: int
    by_key: bool = False
    # So many neighbouring heads go together, through every tile that one needs. 0 is all.
    heads: int = 1


class Cursor(NamedTuple):
    run: Int32[Array, ""]
    entry: Int32[Array, ""]


@pytree
class BlockList:
    """Inside a kernel the arrays are references to them; the methods serve both."""

    clauses: tuple[Term, ...]  # Padded to whole tiles. The first is a Span and hides the padding.
    run_entries: Int32[Array, "#batch #heads #row_tiles runs"]  # Of each run's first tile.
    run_stops: Int32[Array, "#batch #heads #row_tiles runs"]  # The tile after each run's last.
    step_counts: Int32[Array, "#batch #heads row_tiles"]
    shape: TileShape = static()
    # If rows differ too much in their runs, those of all rows are one list, and they start here.
    first_runs: Int32[Array, "#batch #heads row_tiles"] | None = None

    @property
    def row_tiles(self) -> int:
        return self.step_counts.shape[2]

    def visible(self, row: Array, column: Array) -> Bool[Array, "#batch #heads rows columns"]:
        """Evaluates the mask on one tile, outside a kernel."""
        height, width = self.shape[:2]
        cut = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)

        def own(words: Array) -> Array:
            return cut(words, row * height, height, 3)

        def unpack(words: Array) -> Array:
            count = width // bits.WORD
            return bits.unpack(cut(own(words), column * count, count, 2), width)

        term = AllOf(self.clauses).map(
            rows=lambda x: cut(x, row * height, height, 2)[..., None],
            columns=lambda x: cut(x, column * width, width, 2)[..., None, :],
            bits=unpack,
            band=lambda words: bits.unpack(
                bits.wrapped(own(words), column * (width // bits.WORD), width), width
            ),
        )
        return term.visible(column * width, jnp.arange(width, dtype=jnp.int32))

    def steps(self, where: Where, row_tile: Array) -> Int32[Array, ""]:
        return self.step_counts[*shared_index(self.step_counts, where), row_tile]

    def start(self, where: Where, row_tile: Array) -> Cursor:
        runs, first = self._runs(where, row_tile), self._first_run(where, row_tile)
        return Cursor(jnp.int32(first), self.run_entries[*runs, first])

    def seek(
        self, where: Where, row_tile: Array, step: Array, *, may_exit_early: bool = True
    ) -> Cursor:
        """A single warp may not exit early, as Pallas has no `while_loop` for it."""
        runs, last = self._runs(where, row_tile), self.run_stops.shape[3] - 1

        def length(run: Array) -> Array:
            return self.run_stops[*runs, run] - column_tile(self.run_entries[*runs, run])

        def lies_beyond(place: tuple[Array, Array]) -> Array:
            run, left = place
            return (run < last) & (left > 0) & (left >= length(run))

        def hop(place: tuple[Array, Array]) -> tuple[Array, Array]:
            return place[0] + 1, place[1] - length(place[0])

        def hop_if_beyond(_: Array, place: tuple[Array, Array]) -> tuple[Array, Array]:
            select = functools.partial(lax.select, lies_beyond(place))
            return jax.tree.map(select, hop(place), place)

        place = jnp.int32(self._first_run(where, row_tile)), step
        if may_exit_early:
            run, left = lax.while_loop(lies_beyond, hop, place)
        else:
            run, left = lax.fori_loop(jnp.int32(0), jnp.minimum(step, last), hop_if_beyond, place)
        return Cursor(run, self.run_entries[*runs, run] + (left << CLAUSE_BITS))

    def advance(self, where: Where, row_tile: Array, cursor: Cursor) -> Cursor:
        runs = self._runs(where, row_tile)
        following = cursor.entry + (1 << CLAUSE_BITS)
        run_ends = column_tile(following) == self.run_stops[*runs, cursor.run]
        run = jnp.minimum(cursor.run + run_ends.astype(jnp.int32), self.run_stops.shape[3] - 1)
        return Cursor(run, jnp.where(run_ends, self.run_entries[*runs, run], following))

    def next_run(self, where: Where, row_tile: Array, run: Array) -> Cursor:
        run = jnp.minimum(run + 1, self.run_stops.shape[3] - 1)
        return Cursor(run, self.run_entries[*self._runs(where, row_tile), run])

    def stop(self, where: Where, row_tile: Array, run: Array) -> Int32[Array, ""]:
        return self.run_stops[*self._runs(where, row_tile), run]

    def _runs(self, where: Where, row_tile: Array) -> Where:
        return *shared_index(self.run_entries, where), row_tile if self.first_runs is None else 0

    def _first_run(self, where: Where, row_tile: Array) -> Array | int:
        if self.first_runs is None:
            return 0
        return self.first_runs[*shared_index(self.first_runs, where), row_tile]

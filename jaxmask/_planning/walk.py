"""The tiles that a backend visits for each tile of rows, and what to check on each.

A term is split into clauses that must all hold. A *ticket* is one int32 that names a column tile
and, with a bit for each clause, the clauses that may hide a pair in it; a full tile has no bit
set. Neighbouring tiles with the same bits form a run, and a walk stores only its runs, so its
size is linear in the tokens.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from jaxmask._arrays import Where, by_group, pad_axis, shared_index, tile_count
from jaxmask._masks import bits
from jaxmask._masks.frame import INT_MAX
from jaxmask._masks.terms import AllOf, Equal, Span, Term, all_of, conjuncts, has_bits
from jaxmask._planning.bounds import Bounder, bounder, occurrences
from jaxmask._planning.tile_shapes import TileShape
from jaxmask._pytree import pytree, static
from jaxmask.tiling import Layout

CLAUSE_BITS = 3
ALL_CLAUSES = (1 << CLAUSE_BITS) - 1
# A row tile with more runs than this ends in one run that covers the rest and checks everything.
# Bits outweigh their runs by far, so they have no limit.
MAX_RUNS = 64
# How many tile pairs are classified at a time, which bounds the planner's memory.
_CHUNK = 1 << 22


def column_tile(ticket: Array) -> Array:
    return ticket >> CLAUSE_BITS


def must_check(ticket: Array, clause: int | None = None) -> Array:
    """Whether the ticket's tile needs a clause checked, or by default any."""
    return (ticket & (ALL_CLAUSES if clause is None else 1 << clause)) != 0


def piece_of(steps: Array, piece: Array, pieces: Array) -> tuple[Array, Array]:
    """Cuts a walk into even pieces. Gives one's first step, and its number of steps."""
    each = lax.div(steps + pieces - 1, pieces)
    first = jnp.minimum(piece * each, steps)
    return first, jnp.minimum(each, steps - first)


class Cursor(NamedTuple):
    run: Int32[Array, ""]
    ticket: Int32[Array, ""]


@pytree
class Walk:
    """Inside a kernel the arrays are references to them; the methods serve both."""

    clauses: tuple[Term, ...]  # Padded to whole tiles. The first is a Span and hides the padding.
    run_tickets: Int32[Array, "#batch #heads row_tiles runs"]  # Of each run's first tile.
    run_stops: Int32[Array, "#batch #heads row_tiles runs"]  # The tile after each run's last.
    step_counts: Int32[Array, "#batch #heads row_tiles"]
    shape: TileShape = static()

    @property
    def row_tiles(self) -> int:
        return self.step_counts.shape[2]

    def steps(self, where: Where, row_tile: Array) -> Int32[Array, ""]:
        return self.step_counts[*shared_index(self.step_counts, where), row_tile]

    def start(self, where: Where, row_tile: Array) -> Cursor:
        runs = *shared_index(self.run_tickets, where), row_tile
        return Cursor(jnp.int32(0), self.run_tickets[*runs, 0])

    def seek(
        self, where: Where, row_tile: Array, step: Array, *, may_exit_early: bool = True
    ) -> Cursor:
        """A single warp may not exit early, as Pallas has no `while_loop` for it."""
        runs, last = (*shared_index(self.run_tickets, where), row_tile), self.run_stops.shape[3] - 1

        def length(run: Array) -> Array:
            return self.run_stops[*runs, run] - column_tile(self.run_tickets[*runs, run])

        def lies_beyond(place: tuple[Array, Array]) -> Array:
            run, left = place
            return (run < last) & (left > 0) & (left >= length(run))

        def hop(place: tuple[Array, Array]) -> tuple[Array, Array]:
            return place[0] + 1, place[1] - length(place[0])

        def hop_if_beyond(_: Array, place: tuple[Array, Array]) -> tuple[Array, Array]:
            return jax.tree.map(
                functools.partial(lax.select, lies_beyond(place)), hop(place), place
            )

        place = jnp.int32(0), step
        if may_exit_early:
            run, left = lax.while_loop(lies_beyond, hop, place)
        else:
            run, left = lax.fori_loop(jnp.int32(0), jnp.minimum(step, last), hop_if_beyond, place)
        return Cursor(run, self.run_tickets[*runs, run] + (left << CLAUSE_BITS))

    def advance(self, where: Where, row_tile: Array, cursor: Cursor) -> Cursor:
        runs = *shared_index(self.run_tickets, where), row_tile
        following = cursor.ticket + (1 << CLAUSE_BITS)
        run_ends = column_tile(following) == self.run_stops[*runs, cursor.run]
        run = jnp.minimum(cursor.run + run_ends.astype(jnp.int32), self.run_stops.shape[3] - 1)
        return Cursor(run, jnp.where(run_ends, self.run_tickets[*runs, run], following))


def make_walk(term: Term, rows: int, columns: int, shape: TileShape) -> Walk:
    """Plans `term` on a matrix of `rows` by `columns`, both positive."""
    row_tiles, column_tiles = tile_count(rows, shape.rows), tile_count(columns, shape.columns)
    clauses = _clauses(term, rows, columns, shape)
    span = clauses[0]
    assert isinstance(span, Span)
    if len(clauses) == 1:
        return Walk(clauses, *_runs_of_span(span, shape), shape)
    bounders = [bounder(clause, shape, span.live_rows(), confined=True) for clause in clauses]

    # Only the tiles in the span's static band are candidates.
    lowest = int(min(max(span.band[0], -rows), columns))
    band_width = max(0, min(span.band[1], columns) - lowest) + shape.rows
    candidates = min(column_tiles, math.ceil(band_width / shape.columns) + 1)

    def plan_row(row: Array) -> tuple[Array, Array, Array]:
        first_row = Layout((rows,)).tile((shape.rows,), (row,)).offset
        first = jnp.clip((first_row + lowest) // shape.columns, 0, column_tiles - candidates)
        tiles = first + jnp.arange(candidates, dtype=jnp.int32)
        kinds = _kinds(bounders, row, tiles, shape.heads)
        return _runs(kinds, tiles, candidates if has_bits(term) else MAX_RUNS)

    chunk = min(row_tiles, max(1, _CHUNK // candidates))
    planned = lax.map(plan_row, jnp.arange(row_tiles, dtype=jnp.int32), batch_size=chunk)
    tickets, stops, counts = (jnp.moveaxis(x, 0, 2) for x in planned)
    return Walk(clauses, tickets, stops, counts, shape)


def _clauses(term: Term, rows: int, columns: int, shape: TileShape) -> tuple[Term, ...]:
    padded_rows = tile_count(rows, shape.rows) * shape.rows
    padded_columns = tile_count(columns, shape.columns) * shape.columns
    # Repeating the last value leaves each tile's least and greatest as they are.
    padded = term.map(
        rows=lambda x: pad_axis(x, 2, padded_rows, "edge"),
        columns=lambda x: pad_axis(x, 2, padded_columns, "edge"),
        bits=lambda x: bits.extend(pad_axis(x, 3, padded_rows, "edge"), columns, padded_columns),
    )
    is_real = jnp.arange(padded_rows, dtype=jnp.int32)[None, None] < rows
    last = jnp.where(is_real, jnp.int32(columns - 1), jnp.int32(-1))
    # Ids that come in one run are a span, which is far cheaper to check.
    ranges = (occurrences(part)[0] for part in conjuncts(padded) if isinstance(part, Equal))
    clauses = conjuncts(all_of([Span(jnp.zeros_like(last), last), padded, *ranges]))
    if len(clauses) <= CLAUSE_BITS:
        return clauses
    return (*clauses[: CLAUSE_BITS - 1], AllOf(clauses[CLAUSE_BITS - 1 :]))


def _runs_of_span(span: Span, shape: TileShape) -> tuple[Array, Array, Array]:
    """A span alone needs no search: its full tiles lie between two runs of partial ones."""

    def per_tile(x: Array) -> Array:
        x = by_group(x, shape.heads)
        return x.reshape(*x.shape[:3], -1, shape.rows)

    first, last = map(per_tile, jnp.broadcast_arrays(span.first, span.last))
    live, width = first <= last, shape.columns
    end = jnp.where(live, last // width + 1, 0).max((2, 4))
    begin = jnp.minimum(jnp.where(live, first // width, INT_MAX).min((2, 4)), end)
    full_begin, full_end = -(-first.max((2, 4)) // width), (last.min((2, 4)) + 1) // width
    has_full = full_begin < full_end
    full_begin, full_end = (jnp.where(has_full, x, end)[..., None] for x in (full_begin, full_end))

    # A walk has no empty run before a live one, so an empty first run is left out.
    run = jnp.arange(3, dtype=jnp.int32) + (full_begin == begin[..., None])

    edges = [
        jnp.broadcast_to(x, run.shape)
        for x in (begin[..., None], full_begin, full_end, end[..., None])
    ]

    def edge(run: Array) -> Array:
        return lax.select_n(jnp.minimum(run, 3), *edges)

    return (edge(run) << CLAUSE_BITS) | (run != 1), edge(run + 1), end - begin


def _kinds(
    bounders: list[Bounder], row: Array, tiles: Int32[Array, "candidates"], together: int
) -> Int32[Array, "#batch #heads candidates"]:
    """For each tile the bits of the clauses to check, or -1 if it can be skipped."""
    live, checks = jnp.bool_(True), jnp.int32(0)
    for clause, bound in enumerate(bounders):
        some, every = bound(row, tiles)
        every = by_group(every, together).all(2)
        live, checks = live & some, checks | ((~every).astype(jnp.int32) << clause)
    return jnp.where(by_group(live, together).any(2), checks, -1)


def _runs(
    kinds: Int32[Array, "*lead candidates"], tiles: Int32[Array, "candidates"], most: int
) -> tuple[Int32[Array, "*lead runs"], Int32[Array, "*lead runs"], Int32[Array, "*lead"]]:
    """One row tile's run tickets, run stops and number of steps."""
    live = kinds >= 0
    beside = jnp.pad(kinds, ((0, 0), (0, 0), (1, 1)), constant_values=-1)
    starts = jnp.where(live & (kinds != beside[..., :-2]), (tiles << CLAUSE_BITS) | kinds, INT_MAX)
    ends = jnp.where(live & (kinds != beside[..., 2:]), tiles + 1, INT_MAX)
    # Sorting moves the marks to the front, in order.
    tickets, stops = lax.sort(jnp.stack([starts, ends]), is_stable=False)

    if len(tiles) > most:
        overflows = (tickets[..., most, None] != INT_MAX) & (jnp.arange(most) == most - 1)
        end = jnp.where(live, tiles + 1, 0).max(-1, keepdims=True)
        tickets = jnp.where(overflows, tickets[..., :most] | ALL_CLAUSES, tickets[..., :most])
        stops = jnp.where(overflows, end, stops[..., :most])
    used = stops != INT_MAX
    tickets, stops = jnp.where(used, tickets, 0), jnp.where(used, stops, 0)
    return tickets, stops, (stops - column_tile(tickets)).sum(-1, dtype=jnp.int32)

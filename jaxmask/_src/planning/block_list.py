"""The tiles that a backend visits for each tile of rows, and what to check on each.

A term is split into clauses that must all hold. An *entry* is one int32 that names a column tile
and, with a bit for each clause, the clauses that may hide a pair in it; a full tile has no bit
set. Neighbouring tiles with the same bits form a run, and a block list stores only its runs, so
its size is linear in the tokens.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxmask._src.core.arrays import Where, by_group, pad_axis, shared_index, tile_count
from jaxmask._src.core.pytree import pytree, static
from jaxmask._src.core.sizes import INT_MAX
from jaxmask._src.planning.bounds import Bounder, bounder, occurrences
from jaxmask._src.terms import bits
from jaxmask._src.terms.terms import AllOf, Equal, Span, Term, all_of, conjuncts, has_bits
from jaxmask.tiling import Layout

CLAUSE_BITS = 3
ALL_CLAUSES = (1 << CLAUSE_BITS) - 1
# A row tile with more runs than this ends in one run that covers the rest and checks everything.
# Bits outweigh their runs by far, so they have no limit.
MAX_RUNS = 64
# How many tile pairs are classified at a time, which bounds the planner's memory.
_CHUNK = 1 << 22


def column_tile(entry: Array) -> Array:
    return entry >> CLAUSE_BITS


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
    run_entries: Int32[Array, "#batch #heads row_tiles runs"]  # Of each run's first tile.
    run_stops: Int32[Array, "#batch #heads row_tiles runs"]  # The tile after each run's last.
    step_counts: Int32[Array, "#batch #heads row_tiles"]
    shape: TileShape = static()

    @property
    def row_tiles(self) -> int:
        return self.step_counts.shape[2]

    def visible(self, row: Array, column: Array) -> Bool[Array, "#batch #heads rows columns"]:
        """Evaluates the mask on one tile, outside a kernel."""
        height, width = self.shape[:2]
        cut = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)

        def unpack(words: Array) -> Array:
            own, count = cut(words, row * height, height, 3), width // bits.WORD
            return bits.unpack(cut(own, column * count, count, 2), width)

        term = AllOf(self.clauses).map(
            rows=lambda x: cut(x, row * height, height, 2)[..., None],
            columns=lambda x: cut(x, column * width, width, 2)[..., None, :],
            bits=unpack,
        )
        return term.visible(column * width, jnp.arange(width, dtype=jnp.int32))

    def steps(self, where: Where, row_tile: Array) -> Int32[Array, ""]:
        return self.step_counts[*shared_index(self.step_counts, where), row_tile]

    def start(self, where: Where, row_tile: Array) -> Cursor:
        runs = *shared_index(self.run_entries, where), row_tile
        return Cursor(jnp.int32(0), self.run_entries[*runs, 0])

    def seek(
        self, where: Where, row_tile: Array, step: Array, *, may_exit_early: bool = True
    ) -> Cursor:
        """A single warp may not exit early, as Pallas has no `while_loop` for it."""
        runs, last = (*shared_index(self.run_entries, where), row_tile), self.run_stops.shape[3] - 1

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

        place = jnp.int32(0), step
        if may_exit_early:
            run, left = lax.while_loop(lies_beyond, hop, place)
        else:
            run, left = lax.fori_loop(jnp.int32(0), jnp.minimum(step, last), hop_if_beyond, place)
        return Cursor(run, self.run_entries[*runs, run] + (left << CLAUSE_BITS))

    def advance(self, where: Where, row_tile: Array, cursor: Cursor) -> Cursor:
        runs = *shared_index(self.run_entries, where), row_tile
        following = cursor.entry + (1 << CLAUSE_BITS)
        run_ends = column_tile(following) == self.run_stops[*runs, cursor.run]
        run = jnp.minimum(cursor.run + run_ends.astype(jnp.int32), self.run_stops.shape[3] - 1)
        return Cursor(run, jnp.where(run_ends, self.run_entries[*runs, run], following))


def make_block_list(term: Term, rows: int, columns: int, shape: TileShape) -> BlockList:
    """Plans `term` on a matrix of `rows` by `columns`, both positive."""
    row_tiles, column_tiles = tile_count(rows, shape.rows), tile_count(columns, shape.columns)
    clauses = _clauses(term, rows, columns, shape)
    span = clauses[0]
    assert isinstance(span, Span)
    if len(clauses) == 1:
        return BlockList(clauses, *_runs_of_span(span, shape), shape)
    bounders = [bounder(clause, shape[:2], span.live_rows(), confined=True) for clause in clauses]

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
    entries, stops, counts = (jnp.moveaxis(x, 0, 2) for x in planned)
    return BlockList(clauses, entries, stops, counts, shape)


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

    # No empty run may come before a live one, so an empty first run is left out.
    run = jnp.arange(3, dtype=jnp.int32) + (full_begin == begin[..., None])
    edges = begin[..., None], full_begin, full_end, end[..., None]
    edges = [jnp.broadcast_to(x, run.shape) for x in edges]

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
    """One row tile's run entries, run stops and number of steps."""
    live = kinds >= 0
    beside = jnp.pad(kinds, ((0, 0), (0, 0), (1, 1)), constant_values=-1)
    starts = jnp.where(live & (kinds != beside[..., :-2]), (tiles << CLAUSE_BITS) | kinds, INT_MAX)
    ends = jnp.where(live & (kinds != beside[..., 2:]), tiles + 1, INT_MAX)
    # Sorting moves the marks to the front, in order.
    entries, stops = lax.sort(jnp.stack([starts, ends]), is_stable=False)

    if len(tiles) > most:
        overflows = (entries[..., most, None] != INT_MAX) & (jnp.arange(most) == most - 1)
        end = jnp.where(live, tiles + 1, 0).max(-1, keepdims=True)
        entries = jnp.where(overflows, entries[..., :most] | ALL_CLAUSES, entries[..., :most])
        stops = jnp.where(overflows, end, stops[..., :most])
    used = stops != INT_MAX
    entries, stops = jnp.where(used, entries, 0), jnp.where(used, stops, 0)
    return entries, stops, (stops - column_tile(entries)).sum(-1, dtype=jnp.int32)


@pytree
class Visibility:
    """All that a backend knows of a mask. Every array leads with the flattened batch, or 1."""

    by_query: Term
    by_key: Term
    block_lists: dict[TileShape, BlockList]
    q_len: int = static()
    kv_len: int = static()

    @property
    def is_same_for_all_heads(self) -> bool:
        return all(x.shape[1] == 1 for x in jax.tree.leaves(self.by_query))

    def block_list(self, shape: TileShape) -> BlockList:
        if shape in self.block_lists:
            return self.block_lists[shape]
        if shape.by_key:
            return make_block_list(self.by_key, self.kv_len, self.q_len, shape)
        return make_block_list(self.by_query, self.q_len, self.kv_len, shape)

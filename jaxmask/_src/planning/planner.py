"""Makes the block list of a term."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from jaxmask._src.core.arrays import (
    by_group,
    map_leading,
    pad_axis,
    round_up,
    tile_count,
)
from jaxmask._src.core.limits import MOST_TOKENS
from jaxmask._src.core.sizes import INT_MAX
from jaxmask._src.core.symbolic import at_most, exceeds, is_symbolic, least
from jaxmask._src.planning.block_list import (
    ALL_CLAUSES,
    CLAUSE_BITS,
    BlockList,
    TileShape,
    column_tile,
)
from jaxmask._src.planning.bounds import Bounder, bounder, occurrences
from jaxmask._src.planning.listed import Ranges
from jaxmask._src.terms import bits
from jaxmask._src.terms.terms import (
    AllOf,
    Equal,
    Listed,
    Span,
    Term,
    all_of,
    band,
    conjuncts,
    has_bits,
    parts_of,
)

# A row tile with more runs than this ends in one run that covers the rest and checks everything.
# Bits outweigh their runs by far, so they have no limit.
MAX_RUNS = 64
# How many tile pairs are classified at a time, which bounds the planner's memory.
_CHUNK = 1 << 22


def make_block_list(term: Term, rows: int, columns: int, shape: TileShape) -> BlockList:
    """Plans `term` on a matrix of `rows` by `columns`, both positive."""
    clauses = _clauses(term, rows, columns, shape)
    if len(clauses) == 1:
        return BlockList(clauses, *_runs_of_span(cast(Span, clauses[0]), shape), shape)
    if not _in_order(clauses):
        return BlockList(clauses, *_search(clauses, rows, columns, shape), shape)
    clauses = lax.optimization_barrier(clauses)  # XLA would spend long on folding their constants.

    def nothing(part: Term) -> Term:
        if not isinstance(part, Listed) or part.width is None:
            return part
        first = jnp.ones((1, 1, tile_count(rows, shape.rows) * shape.rows), jnp.int32)
        first = lax.optimization_barrier(first)
        return Span(first, first - 1, band=(math.inf, -math.inf))

    unlisted = jax.tree.map(nothing, clauses, is_leaf=lambda part: isinstance(part, Listed))
    return _with_listed(clauses, *_search(unlisted, rows, columns, shape)[:2], columns, shape)


def _in_order(clauses: tuple[Term, ...]) -> list[Listed]:
    return [part for part in parts_of(AllOf(clauses), Listed) if part.width is not None]


def _bounders(clauses: tuple[Term, ...], shape: TileShape) -> list[Bounder]:
    relevant = cast(Span, clauses[0]).live_rows()
    return [bounder(clause, shape[:2], relevant, confined=True) for clause in clauses]


def _search(
    clauses: tuple[Term, ...], rows: int, columns: int, shape: TileShape
) -> tuple[Array, Array, Array]:
    """Classifies every tile in the static band."""
    row_tiles, column_tiles = tile_count(rows, shape.rows), tile_count(columns, shape.columns)
    bounders, (low, high) = _bounders(clauses, shape), band(whole := AllOf(clauses))
    lowest = int(min(max(low, -least(rows, MOST_TOKENS)), MOST_TOKENS))
    band_width = int(max(0, min(high, least(columns, MOST_TOKENS)) - lowest)) + shape.rows
    candidates = tile_count(band_width, shape.columns) + 1
    if not exceeds(column_tiles, candidates) and not (
        is_symbolic(columns) and high - low < MOST_TOKENS
    ):
        candidates = column_tiles

    def plan_row(row: Array) -> tuple[Array, Array, Array]:
        first = jnp.minimum((row * shape.rows + lowest) // shape.columns, column_tiles - candidates)
        tiles = first.clip(0) + jnp.arange(candidates, dtype=jnp.int32)
        kinds = _kinds(bounders, row, tiles, shape.heads)
        if is_symbolic(columns):  # There may be fewer tiles than candidates.
            kinds = jnp.where(tiles < column_tiles, kinds, -1)
        return _runs(kinds, tiles, candidates if has_bits(whole) else MAX_RUNS)

    planned = _in_chunks(plan_row, jnp.arange(row_tiles, dtype=jnp.int32), _CHUNK // candidates)
    entries, stops, counts = (jnp.moveaxis(x, 0, 2) for x in planned)
    return entries, stops, counts


def _with_listed(
    clauses: tuple[Term, ...], entries: Array, stops: Array, columns: int, shape: TileShape
) -> BlockList:
    """Lays the tiles that lists touch over the runs that the mask has without its lists.

    All queries may list one block, so a row's runs have no useful bound, but their sum has one.
    """
    row_tiles, column_tiles = entries.shape[2], tile_count(columns, shape.columns)

    def of_group(clauses: tuple[Term, ...], entries: Array, stops: Array) -> tuple[Array, ...]:
        clauses, entries, stops = jax.tree.map(lambda x: x[None], clauses), entries[0], stops[0]
        listed = [Ranges.of(part, shape[:2]).tiles() for part in _in_order(clauses)]
        listed = [tiles[::-1] if shape.by_key else tiles for tiles in listed]
        of_runs = jnp.arange(row_tiles, dtype=jnp.int32).repeat(entries.shape[1])
        edges = [(of_runs, x.ravel()) for x in (column_tile(entries), stops)]
        edges += [(row, column + after) for row, column in listed for after in (0, 1)]
        # From one edge to the next in its row lies one tile, or a stretch that no list touches.
        row, first = map(jnp.concatenate, zip(*edges, strict=True))
        row, first = _sorted(row, first, row_tiles, column_tiles)
        stop = jnp.where(jnp.roll(row, -1) == row, jnp.roll(first, -1), 0).clip(first, column_tiles)
        bounders = _bounders(clauses, shape)

        def kind_of(stretch: tuple[Array, Array, Array]) -> Array:
            row, first, stop = stretch
            is_in = (column_tile(entries[row]) <= first) & (first < stops[row])
            of_run = jnp.where(is_in, entries[row] & ALL_CLAUSES, -1).max()
            own = _kinds(bounders, row, jnp.minimum(first, column_tiles - 1)[None], 0)[0, 0, 0]
            return jnp.where(stop > first, jnp.where(stop == first + 1, own, of_run), -1)

        cost = entries.shape[1] + sum(tiles[0].shape[0] for tiles in listed) // row_tiles
        kinds = _in_chunks(kind_of, (row, first, stop), _CHUNK // cost)
        is_live = kinds >= 0
        place = jnp.where(is_live, jnp.cumsum(is_live, dtype=jnp.int32) - 1, row.shape[0])
        runs = jnp.stack([(first << CLAUSE_BITS) | kinds, stop])
        runs = jnp.zeros_like(runs).at[:, place].set(runs, mode="drop")
        lengths = jnp.stack([jnp.where(is_live, stop - first, 0), is_live], 1)
        steps, counts = jax.ops.segment_sum(lengths, row, row_tiles, True).T
        return runs[:1], runs[1:], steps, jnp.cumsum(counts, dtype=jnp.int32) - counts

    grouped = jax.tree.map(lambda x: by_group(x, shape.heads), clauses)
    given = grouped, entries[:, :, None], stops[:, :, None]
    entries, stops, steps, starts = map_leading(functools.partial(map_leading, of_group), *given)
    return BlockList(clauses, entries, stops, steps, shape, starts)


def _sorted(row: Array, column: Array, rows: int, columns: int) -> Sequence[Array]:
    """By row and then by column. One key sorts far faster than two, where it can hold both."""
    if not at_most(rows * (columns + 1), INT_MAX):
        return lax.sort((row, column), num_keys=2, is_stable=False)
    key = lax.sort(row * (columns + 1) + jnp.minimum(column, columns), is_stable=False)
    return jnp.divmod(key, columns + 1)


def _in_chunks(function: Callable[[Any], Any], items: Any, most: int) -> Any:
    """`vmap` over at `most` so many items at a time, which bounds the memory, but one at least."""
    if is_symbolic(count := jax.tree.leaves(items)[0].shape[0], most):
        return lax.map(function, items)
    if (chunks := tile_count(count, max(1, most))) <= 1:
        return jax.vmap(function)(items)
    # Even chunks, as a shorter last one would be compiled by itself.
    even = jax.tree.map(lambda x: pad_axis(x, 0, round_up(count, chunks), "edge"), items)
    results = lax.map(function, even, batch_size=tile_count(count, chunks))
    return jax.tree.map(lambda x: x[:count], results)


def _clauses(term: Term, rows: int, columns: int, shape: TileShape) -> tuple[Term, ...]:
    padded_rows = tile_count(rows, shape.rows) * shape.rows
    padded_columns = tile_count(columns, shape.columns) * shape.columns
    # Repeating the last value leaves each tile's least and greatest as they are.
    padded = term.map(
        rows=lambda x: pad_axis(x, 2, padded_rows, "edge"),
        columns=lambda x: pad_axis(x, 2, padded_columns, "edge"),
        bits=lambda x: bits.extend(pad_axis(x, 3, padded_rows, "edge"), columns, padded_columns),
        band=lambda x: pad_axis(x, 3, padded_rows, "edge"),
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
    live, count = kinds >= 0, tiles.shape[0]
    room = most if is_symbolic(count) else min(count, most)
    beside = jnp.pad(kinds, ((0, 0), (0, 0), (1, 1)), constant_values=-1)
    is_start, is_end = (live & (kinds != x) for x in (beside[..., :-2], beside[..., 2:]))
    run = jnp.cumsum(is_start, -1, jnp.int32) - 1
    # The last place also takes the runs that have none: it keeps their first start and last stop.
    places = jnp.where(jnp.stack([is_start, is_end]), jnp.minimum(run, room - 1), room)
    marks = jnp.stack(jnp.broadcast_arrays(INT_MAX - (tiles << CLAUSE_BITS | kinds), tiles + 1))

    def collect(places: Array, marks: Array) -> Array:
        if places.ndim > 1:
            return jax.vmap(collect)(places, marks)
        return jnp.zeros(room, jnp.int32).at[places].max(marks, mode="drop")

    starts, stops = collect(places, marks)
    entries = jnp.where(stops > 0, INT_MAX - starts, 0)
    overflows = (run[..., -1:] >= room) & (jnp.arange(room, dtype=jnp.int32) == room - 1)
    entries = jnp.where(overflows, entries | ALL_CLAUSES, entries)
    return entries, stops, (stops - column_tile(entries)).sum(-1, dtype=jnp.int32)

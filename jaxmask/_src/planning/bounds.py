"""Bounds a term on whole tiles, from the least and greatest of its values in each.

The bounds are safe: a tile without `some` has no visible pair, and a tile with `every` has no
hidden one. A tile with `some` may still turn out empty.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxmask._src.core.arrays import map_leading, tile_count
from jaxmask._src.core.sizes import INT_MAX, INT_MIN
from jaxmask._src.planning import intervals
from jaxmask._src.planning.listed import Ranges
from jaxmask._src.terms.bits import WORD, Words
from jaxmask._src.terms.formula import Formula
from jaxmask._src.terms.terms import (
    AllOf,
    AnyOf,
    BandBits,
    Between,
    Bits,
    Equal,
    Listed,
    NoneOf,
    Present,
    Span,
    Term,
)
from jaxmask.tiling import Layout


class Bounds(NamedTuple):
    some: Bool[Array, "#batch #heads candidates"]
    every: Bool[Array, "#batch #heads candidates"]

    def both(self, other: "Bounds") -> "Bounds":
        return Bounds(self.some & other.some, self.every & other.every)

    def either(self, other: "Bounds") -> "Bounds":
        return Bounds(self.some | other.some, self.every | other.every)

    def inverse(self) -> "Bounds":
        return Bounds(~self.every, ~self.some)


# Takes the index of one row tile, and the indices of some column tiles.
Bounder: TypeAlias = Callable[[Int32[Array, ""], Int32[Array, "candidates"]], Bounds]
RowFlags: TypeAlias = Bool[Array, "#batch #heads rows"]
Sides: TypeAlias = tuple[int, int]  # A tile's rows and columns.


def bounder(term: Term, sides: Sides, relevant: RowFlags, confined: bool = False) -> Bounder:
    """Summarises `term`, whose arrays fill whole tiles, in time and memory linear in their size.

    `some` ignores the rows that are not `relevant`, because something else hides them. If the
    term is `confined`, something else also hides all outside the `occurrences` of its `Equal`
    conjuncts, and `every` ignores those pairs.
    """
    match term:
        case Span():
            return _span(term.first, term.last, sides, relevant)
        case Between():
            return _between(term, sides, relevant)
        case Equal():
            return _equal(term, sides, relevant, confined)
        case Present():
            flags = _tiled(term.flags, sides[1]) != 0
            some, every = flags.any(-1), flags.all(-1)
            return lambda row, columns: Bounds(some[..., columns], every[..., columns])
        case BandBits():
            return _band_bits(term.words, sides)
        case Bits():
            return _bits(term.words, sides)
        case Listed():
            return _listed(term, sides)
        case Formula():
            return _formula(term, sides)
        case AllOf() | AnyOf():
            if isinstance(term, AllOf) and isinstance(span := term.terms[0], Span):
                relevant &= span.live_rows()
            parts = [
                bounder(part, sides, relevant, confined and isinstance(term, AllOf))
                for part in term.terms
            ]
            join = Bounds.both if isinstance(term, AllOf) else Bounds.either
            return lambda *tiles: functools.reduce(join, (part(*tiles) for part in parts))
        case NoneOf():
            union = bounder(AnyOf(term.terms), sides, jnp.ones_like(relevant))
            return lambda *tiles: union(*tiles).inverse()
    raise TypeError(f"Cannot plan a {type(term).__name__}.")


def _tiled(
    x: Int32[Array, "#batch #heads tokens"], tile: int
) -> Int32[Array, "#batch #heads tiles tile"]:
    return x.reshape(*x.shape[:-1], -1, tile)


def _intervals(
    low: Array, high: Array, tile: int, relevant: RowFlags
) -> Callable[[Array, Array, Array], Bounds]:
    """Compares the intervals of a row tile with column tiles' least and greatest values."""
    live = _tiled(relevant & (low <= high), tile)  # Empty rows must not widen the hull.
    low, high = _tiled(low, tile), _tiled(high, tile)
    hull = jnp.where(live, low, INT_MAX).min(-1), jnp.where(live, high, INT_MIN).max(-1)
    core = low.max(-1), high.min(-1)

    def compare(row: Array, least: Array, greatest: Array) -> Bounds:
        hull_low, hull_high, core_low, core_high = (x[..., row, None] for x in (*hull, *core))
        some = (hull_low <= greatest) & (least <= hull_high)
        return Bounds(some, (core_low <= least) & (greatest <= core_high))

    return compare


def _span(first: Array, last: Array, sides: Sides, relevant: RowFlags) -> Bounder:
    compare = _intervals(first, last, sides[0], relevant)

    def bound(row: Array, columns: Array) -> Bounds:
        tile = Layout((INT_MAX,)).tile((sides[1],), (columns,))
        return compare(row, jnp.asarray(tile(0)), jnp.asarray(tile(tile.size - 1)))

    return bound


def _bits(words: Words, sides: Sides) -> Bounder:
    """Exact: the bounds of bits are never merely safe."""
    if (width := sides[1]) < WORD:  # A tile's bits become a word, by extending their sign.
        ahead = WORD - width - jnp.arange(0, WORD, width, dtype=jnp.int32)[:, None]
        parts = (words[:, :, :, None] << ahead) >> (WORD - width)
        words = parts.reshape(*words.shape[:2], -1, words.shape[3])
    tiles = _tiled(words, sides[0])
    tiles = tiles.reshape(*tiles.shape[:2], -1, max(1, width // WORD), *tiles.shape[3:])
    some, every = (tiles != 0).any((3, 5)), (tiles == -1).all((3, 5))
    return lambda row, columns: Bounds(some[..., row][..., columns], every[..., row][..., columns])


def _band_bits(words: Words, sides: Sides) -> Bounder:
    """Where a tile leaves the band, it is bounded by other columns' bits too, which is safe."""
    tiles = _tiled(words, sides[0])
    some, every = (tiles != 0).any(4), (tiles == -1).all(4)
    steps = jnp.arange(tile_count(sides[1], WORD), dtype=jnp.int32)

    def bound(row: Array, columns: Array) -> Bounds:
        own = ((columns * sides[1] // WORD)[:, None] + steps) % words.shape[2]
        return Bounds(some[:, :, own, row].any(3), every[:, :, own, row].all(3))

    return bound


def _listed(term: Listed, sides: Sides) -> Bounder:
    if term.width is None:  # Any tile may hold any block.
        return lambda _, columns: Bounds(
            *(jnp.full((1, 1, columns.shape[0]), x) for x in (True, False))
        )
    ranges = Ranges.of(term, sides)

    def bound(row: Array, columns: Array) -> Bounds:
        tiles = jnp.full_like(columns, row), columns
        return Bounds(*ranges.cover(*(tiles[::-1] if term.by_key else tiles)))

    return bound


def _formula(term: Formula, sides: Sides) -> Bounder:
    def hull(values: Array, tile: int) -> intervals.Interval:
        tiles = _tiled(values, tile).astype(jnp.float32)
        return jnp.stack([tiles.min(-1), tiles.max(-1)])

    hulls = term.map(rows=lambda x: hull(x, sides[0]), columns=lambda x: hull(x, sides[1]))

    def bound(row: Array, columns: Array) -> Bounds:
        own = hulls.map(rows=lambda x: x[..., row, None], columns=lambda x: x[..., columns])
        inputs = jnp.broadcast_arrays(*own.of_rows, *own.of_columns)
        every, some = intervals.bounds(term.program, *inputs) > 0
        return Bounds(some, every)

    return bound


def _between(term: Between, sides: Sides, relevant: RowFlags) -> Bounder:
    compare = _intervals(term.low, term.high, sides[0], relevant)
    values = _tiled(term.values, sides[1])
    present = values >= 0  # Absent columns match nothing, and must not widen the tile either.
    least, greatest = jnp.where(present, values, INT_MAX).min(-1), values.max(-1)
    complete = present.all(-1)

    def bound(row: Array, columns: Array) -> Bounds:
        some, every = compare(row, least[..., columns], greatest[..., columns])
        return Bounds(some, every & complete[..., columns])

    return bound


def _equal(term: Equal, sides: Sides, relevant: RowFlags, confined: bool) -> Bounder:
    compare = _intervals(term.row_ids, term.row_ids, sides[0], relevant)
    ids = _tiled(term.column_ids, sides[1])
    least, greatest = ids.min(-1), ids.max(-1)
    # Shuffled ids make a tile's least and greatest say little, so also ask where each id occurs.
    span, is_exact = occurrences(term)
    nearby = _span(span.first, span.last, sides, relevant)
    is_settled = _tiled((is_exact | ~relevant) & confined, sides[0]).all(-1)

    def bound(row: Array, columns: Array) -> Bounds:
        some, every = compare(row, least[..., columns], greatest[..., columns])
        return Bounds(some & nearby(row, columns).some, every | is_settled[..., row, None])

    return bound


def occurrences(term: Equal) -> tuple[Span, RowFlags]:
    """For each row, a span that holds all columns of its id, and whether it holds no others.

    A hash table is cheaper than a sort, and a collision only widens the span.
    """
    # All heads share their ids. Mapping shows a compiler that shards of the batch are independent.
    first, last, is_exact = map_leading(_occurrences, term.row_ids[:, 0], term.column_ids[:, 0])
    return Span(first[:, None], last[:, None]), is_exact[:, None]


def _occurrences(
    row_ids: Int32[Array, "rows"], column_ids: Int32[Array, "columns"]
) -> tuple[Int32[Array, "rows"], Int32[Array, "rows"], Bool[Array, "rows"]]:
    columns = column_ids.shape[0]
    slots = 2 * columns + 1
    index = jnp.arange(columns, dtype=jnp.int32)
    if row_ids.shape[0] == 1:  # A step of decoding needs no table of the whole cache.
        matches = column_ids == row_ids
        parts = (
            jnp.where(matches, index, columns),
            jnp.where(matches, index, -1),
            jnp.int32(matches),
        )
        first, last, count = lax.reduce(  # As one reduction, it takes fewer launches.
            parts,
            tuple(map(jnp.int32, (INT_MAX, -1, 0))),
            lambda x, y: (jnp.minimum(x[0], y[0]), jnp.maximum(x[1], y[1]), x[2] + y[2]),
            (0,),
        )
        # A caller that dropped the count would get a second reduction.
        first, last, count = lax.optimization_barrier((first, last, count))
        return first.clip(max=columns)[None], last[None], (count > last - first)[None]
    # Only the two ends of a run of equal ids write, so that few writes contend for a slot.
    starts = (column_ids != jnp.roll(column_ids, 1)) | (index == 0)
    ends = (column_ids != jnp.roll(column_ids, -1)) | (index == columns - 1)
    slot = jnp.where(starts | ends, column_ids % slots, slots)
    # `~` turns a least into a greatest.
    marks = jnp.stack([index, ~index, jnp.where(starts, ~index, columns)], -1)
    table = jnp.full((slots, 3), columns, jnp.int32)
    found = table.at[slot].min(marks, mode="drop")[row_ids % slots]
    first, last, last_start = found[:, 0], ~found[:, 1], ~found[:, 2]
    is_own_run = (first == last_start) & (column_ids[first] == row_ids)
    # LLVM would make a minus of the `~`, and ptxas can drop a minus from a chain of minima.
    return lax.optimization_barrier((first, last, is_own_run | (last < first)))

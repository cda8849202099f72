"""Shrinks a mask and its tiles to a grid of cells that loses no visible pair, and labels them."""

import enum
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Int8

from jaxmask._src.core.arrays import default_promotion, tile_count
from jaxmask._src.core.modes import at_once
from jaxmask._src.drawing import bands
from jaxmask._src.drawing.request import Request
from jaxmask._src.masks.base import Mask
from jaxmask._src.planning.block_list import BlockList, column_tile, must_check

_PAIRS_AT_A_TIME = 2**22
_Tiles = Int[Array, "tiles"]


class Cell(enum.IntEnum):
    """What a pair is. A cell of several pairs is the greatest of them, so thin lines stay."""

    SKIPPED = 0
    HIDDEN = 1  # In a partial tile.
    FULL = 2
    VISIBLE = 3  # In a partial tile.


class Scale(NamedTuple):
    """Along one axis, a tile is cut into `parts` cells, or a `group` of tiles makes one."""

    tile: int
    parts: int
    group: int

    @classmethod
    def of(cls, length: int, tile: int, most_cells: int) -> "Scale":
        tokens = max(1, tile_count(length, most_cells))
        if tokens >= tile:
            return cls(tile, 1, tile_count(tokens, tile))
        even = next((n for n in range(tokens, 2 * tokens) if tile % n == 0), tokens)
        return cls(tile, tile // even, 1)

    @property
    def tokens(self) -> float:
        """In a cell, on average."""
        return self.tile * self.group / self.parts

    def cell_count(self, length: int) -> int:
        return (length - 1) * self.parts // (self.tile * self.group) + 1 if length else 0

    def any_in_parts(self, visible: Bool[Array, "... tile"]) -> Bool[Array, "... parts"]:
        if self.tile % self.parts == 0:
            return visible.reshape(*visible.shape[:-1], self.parts, -1).any(-1)
        edges = -(-np.arange(self.parts + 1) * self.tile // self.parts)
        tokens = edges[:-1, None] + np.arange(tile_count(self.tile, self.parts))
        return visible[..., np.minimum(tokens, edges[1:, None] - 1)].any(-1)


class Grid(NamedTuple):
    cells: Int8[np.ndarray, "rows columns"]
    scales: tuple[Scale, Scale]  # Of the queries and the keys.
    full_tiles: int
    partial_tiles: int
    skipped_tiles: int


@default_promotion()
def survey(mask: Mask, request: Request, most_rows: int, most_columns: int) -> Grid:
    q_len, kv_len = request.sizes[2:]
    down = Scale.of(q_len, request.tile.rows, most_rows)
    across = Scale.of(kv_len, request.tile.columns, most_columns)
    row_tiles, column_tiles = request.tile_counts
    groups = tile_count(row_tiles, down.group), tile_count(column_tiles, across.group)
    cells = np.zeros((*groups, down.parts, across.parts), np.int8)
    full = partial = done = 0
    with at_once():  # A concrete mask can be drawn while its user is traced.
        for block_list in bands.block_lists(mask, request) if cells.size else ():
            kinds = _tile_kinds(block_list, column_tiles)
            _mark(cells, block_list, kinds, done, down, across)
            full += int(np.count_nonzero(kinds == Cell.FULL))
            partial += int(np.count_nonzero(kinds == Cell.HIDDEN))
            done += block_list.row_tiles
    flat = cells.swapaxes(1, 2).reshape(groups[0] * down.parts, groups[1] * across.parts)
    real = flat[: down.cell_count(q_len), : across.cell_count(kv_len)]
    return Grid(real, (down, across), full, partial, row_tiles * column_tiles - full - partial)


def _tile_kinds(block_list: BlockList, column_tiles: int) -> Int8[np.ndarray, "rows columns"]:
    """Partial tiles are `HIDDEN`, until their pairs have been looked at."""
    entries, stops = jax.device_get((block_list.run_entries, block_list.run_stops))
    entries, stops = entries[0, 0], stops[0, 0]
    kinds = np.where(must_check(entries), Cell.HIDDEN, Cell.FULL).astype(np.int8)
    rows = np.arange(block_list.row_tiles)[:, None]
    if block_list.first_runs is not None:
        starts = np.asarray(block_list.first_runs[0, 0])
        rows = np.searchsorted(starts, np.arange(entries.size), "right")[None] - 1
    changes = np.zeros((block_list.row_tiles, column_tiles + 1), np.int8)
    np.add.at(changes, (rows, column_tile(entries)), kinds)
    np.add.at(changes, (rows, stops), -kinds)
    return changes.cumsum(1, dtype=np.int8)[:, :-1]


def _mark(
    cells: Int8[np.ndarray, "row_groups column_groups row_parts column_parts"],
    block_list: BlockList,
    kinds: Int8[np.ndarray, "row_tiles column_tiles"],
    first_row_tile: int,
    down: Scale,
    across: Scale,
) -> None:
    """Raises `cells` to what one band holds."""
    row_groups = (first_row_tile + np.arange(len(kinds))) // down.group
    greatest = np.maximum.reduceat(kinds, np.arange(0, kinds.shape[1], across.group), axis=1)
    np.maximum.at(cells, row_groups, greatest[..., None, None])

    rows, columns = np.nonzero(kinds == Cell.HIDDEN)
    groups = row_groups[rows] * cells.shape[1] + columns // across.group
    by_group = cells.reshape(-1, down.parts, across.parts)
    at_a_time = max(1, _PAIRS_AT_A_TIME // math.prod(block_list.shape[:2]))
    at_a_time = min(at_a_time, kinds.size)
    # A group's first few tiles mostly settle it, so its later ones wait for a later round.
    rounds = np.log2(1 + _rank_among_equals(groups)).astype(np.int8)
    for this_round in np.unique(rounds):
        is_open = (by_group != Cell.VISIBLE).any((1, 2))
        due = np.flatnonzero((rounds == this_round) & is_open[groups])
        for start in range(0, len(due), at_a_time):
            tiles = np.resize(due[start : start + at_a_time], at_a_time)  # One shape, one compile.
            seen = np.asarray(_any_visible(block_list, rows[tiles], columns[tiles], down, across))
            tile, *part = np.nonzero(seen)
            by_group[groups[tiles[tile]], *part] = Cell.VISIBLE


def _rank_among_equals(values: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    order, ranks = np.argsort(values, kind="stable"), np.empty_like(values)
    ranks[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return ranks


@functools.partial(jax.jit, static_argnums=(3, 4))
def _any_visible(
    block_list: BlockList, rows: _Tiles, columns: _Tiles, down: Scale, across: Scale
) -> Bool[Array, "tiles row_parts column_parts"]:
    def of_tile(row: Array, column: Array) -> Array:
        visible = block_list.visible(row, column)[0, 0]
        return down.any_in_parts(across.any_in_parts(visible).T).T

    return jax.vmap(of_tile)(rows.astype(jnp.int32), columns.astype(jnp.int32))


LABELS = {
    Cell.FULL: "full tile",
    Cell.VISIBLE: "partial: visible",
    Cell.HIDDEN: "partial: hidden",
    Cell.SKIPPED: "skipped",
}
# Blue and orange stay apart for colour-blind eyes, and what is visible is dark in grey too.
COLOURS = {
    Cell.FULL: "#2f6db5",
    Cell.VISIBLE: "#e07b10",
    Cell.HIDDEN: "#fbdfb8",
    Cell.SKIPPED: "#f1f3f5",
}


def caption(mask: Mask, request: Request) -> str:
    """Names the sequence and the head if the picture depends on them."""
    *batch, heads = mask._shape()
    parts = [repr(mask)]
    if any(size > 1 for size in batch) or mask._reads("b"):
        parts.append(f"sequence {request.sequence}")
    if heads > 1 or mask._reads("h"):
        parts.append(f"head {request.head}")
    return ", ".join(parts)


def tile_counts(grid: Grid) -> str:
    return (
        f"{grid.full_tiles:,} full, {grid.partial_tiles:,} partial, {grid.skipped_tiles:,} skipped"
    )

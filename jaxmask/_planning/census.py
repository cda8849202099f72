"""Counts and draws a concrete walk's tiles, on the host."""

import numpy as np
from jaxtyping import Int

from jaxmask._planning.walk import ALL_CLAUSES, CLAUSE_BITS, Walk

SKIPPED, PARTIAL, FULL = range(3)


def _runs(walk: Walk) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    tickets = np.asarray(walk.run_tickets)
    kinds = np.where(tickets & ALL_CLAUSES, PARTIAL, FULL)
    return tickets >> CLAUSE_BITS, np.asarray(walk.run_stops), kinds


def count_tiles(walk: Walk, kind: int) -> int:
    """The number of partial or of full tiles, over the walk's own batch and heads."""
    starts, stops, kinds = _runs(walk)
    return int((stops - starts)[kinds == kind].sum(dtype=np.int64))


def tile_kinds(
    walk: Walk, column_tiles: int
) -> Int[np.ndarray, "batch heads row_tiles column_tiles"]:
    starts, stops, kinds = (x[..., None] for x in _runs(walk))
    columns = np.arange(column_tiles)
    return np.where((starts <= columns) & (columns < stops), kinds, SKIPPED).max(-2)

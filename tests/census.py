"""Writes a walk's runs out, tile by tile."""

import numpy as np

from jaxmask._planning.walk import ALL_CLAUSES, CLAUSE_BITS

SKIPPED, PARTIAL, FULL = range(3)


def tile_kinds(walk, column_tiles):
    """Of shape `(batch, heads, row_tiles, column_tiles)`."""
    tickets, stops = (np.asarray(x)[..., None] for x in (walk.run_tickets, walk.run_stops))
    columns, kinds = np.arange(column_tiles), np.where(tickets & ALL_CLAUSES, PARTIAL, FULL)
    return np.where((tickets >> CLAUSE_BITS <= columns) & (columns < stops), kinds, SKIPPED).max(-2)

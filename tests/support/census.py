"""Writes a block list's runs out, tile by tile."""

import numpy as np

from jaxmask._src.planning.block_list import ALL_CLAUSES, CLAUSE_BITS

SKIPPED, PARTIAL, FULL = range(3)


def tile_kinds(block_list, column_tiles):
    """Of shape `(batch, heads, row_tiles, column_tiles)`."""
    entries, stops = (
        np.asarray(x)[..., None] for x in (block_list.run_entries, block_list.run_stops)
    )
    columns, kinds = np.arange(column_tiles), np.where(entries & ALL_CLAUSES, PARTIAL, FULL)
    return np.where((entries >> CLAUSE_BITS <= columns) & (columns < stops), kinds, SKIPPED).max(-2)

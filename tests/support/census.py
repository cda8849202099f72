"""Writes a block list's runs out, tile by tile."""

import numpy as np

from jaxmask._src.planning.block_list import ALL_CLAUSES, CLAUSE_BITS

SKIPPED, PARTIAL, FULL = range(3)


def tile_kinds(block_list, column_tiles):
    """Of shape `(batch, heads, row_tiles, column_tiles)`."""
    kinds = np.full((*block_list.step_counts.shape, column_tiles), SKIPPED)
    entries, stops = np.asarray(block_list.run_entries), np.asarray(block_list.run_stops)
    for *lead, row, run in np.argwhere(stops > entries >> CLAUSE_BITS):
        entry, stop = entries[*lead, row, run], stops[*lead, row, run]
        if block_list.first_runs is not None:
            row = (np.asarray(block_list.first_runs[*lead]) <= run).sum() - 1
        kinds[*lead, row, entry >> CLAUSE_BITS : stop] = PARTIAL if entry & ALL_CLAUSES else FULL
    return kinds

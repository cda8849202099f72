"""Packs documents into rows of equal length, and deals the rows out in batches."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Int32, UInt8

PAD_ID = 0
_OPEN_ROWS = 64  # Looking no further back for a gap keeps packing linear in the text.


class Rows(NamedTuple):
    """The documents `abc` and `de` in a row of six.

    tokens        a b c d e .
    document_ids  1 1 1 2 2 0
    positions     0 1 2 0 1 0
    """

    tokens: UInt8[ArrayLike, "rows T"]
    document_ids: Int32[ArrayLike, "rows T"]
    positions: Int32[ArrayLike, "rows T"]


def pack(documents: Sequence[bytes], row_length: int, seed: int) -> Rows:
    """Shuffles the documents into rows. One longer than a row is first cut into several."""
    pieces = [d[at : at + row_length] for d in documents for at in range(0, len(d), row_length)]
    shuffled = [pieces[i] for i in np.random.default_rng(seed).permutation(len(pieces))]
    contents = _first_fit(shuffled, row_length)

    shape = (len(contents), row_length)
    tokens, positions = np.zeros(shape, np.uint8), np.zeros(shape, np.int32)
    document_ids = np.full(shape, PAD_ID, np.int32)
    for row, content in enumerate(contents):
        start = 0
        for document_id, piece in enumerate(content, PAD_ID + 1):
            place = row, slice(start, start + len(piece))
            tokens[place] = np.frombuffer(piece, np.uint8)
            document_ids[place] = document_id
            positions[place] = np.arange(len(piece))
            start += len(piece)
    return Rows(tokens, document_ids, positions)


def batches(rows: Rows, rows_per_batch: int, seed: int) -> Iterator[Rows]:
    """Batches without end: every row once in a random order, then again in another."""
    rng = np.random.default_rng(seed)
    waiting = np.empty(0, int)
    while True:
        while len(waiting) < rows_per_batch:
            waiting = np.append(waiting, rng.permutation(len(rows.tokens)))
        chosen, waiting = np.split(waiting, [rows_per_batch])
        yield Rows(*(array[chosen] for array in rows))


def _first_fit(pieces: Sequence[bytes], row_length: int) -> list[list[bytes]]:
    contents: list[list[bytes]] = []
    room: list[int] = []
    for piece in pieces:
        recent = range(len(room))[-_OPEN_ROWS:]
        row = next((row for row in recent if room[row] >= len(piece)), len(room))
        if row == len(room):
            contents.append([])
            room.append(row_length)
        contents[row].append(piece)
        room[row] -= len(piece)
    return contents

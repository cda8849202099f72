"""`Mask.show`: a picture in characters."""

import math
import sys
import weakref

from jaxmask._src.drawing.cells import LABELS, Cell, caption, survey, tile_counts
from jaxmask._src.drawing.request import Request
from jaxmask._src.masks.base import Mask

_MOST_CELLS = 32  # At two characters each, which makes them square, they fit in 80 columns.
_GLYPHS = {Cell.FULL: "██", Cell.VISIBLE: "▒▒", Cell.HIDDEN: "· ", Cell.SKIPPED: "  "}
_TO_ASCII = str.maketrans("█▒·┌┐└┘─│", "#+.++++-|")


class Text:
    """A picture that appears once: where it is printed or displayed, or else when it is dropped.

    Printing at once would double it under `print`, and a plain string would show nothing in a
    script.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self._print_if_unread = weakref.finalize(self, print, text)

    def __repr__(self) -> str:
        self._print_if_unread.detach()
        return self._text


def show(mask: Mask, request: Request) -> Text:
    grid = survey(mask, request, _MOST_CELLS, _MOST_CELLS)
    (q_len, kv_len), tile = request.sizes[2:], request.tile
    rule = "──" * grid.cells.shape[1]
    high, wide = (math.ceil(scale.tokens) for scale in grid.scales)
    shrunk = f", {high:,} x {wide:,} to a cell" if high * wide > 1 else ""
    lines = [
        caption(mask, request),
        f"{q_len:,} queries down, {kv_len:,} keys across{shrunk}",
        f"┌{rule}┐",
        *(f"│{''.join(_GLYPHS[cell] for cell in row)}│" for row in grid.cells),
        f"└{rule}┘",
        "   ".join(f"{_GLYPHS[c].strip() or '(blank)'} {text}" for c, text in LABELS.items()),
        f"tiles of {tile.rows} x {tile.columns}: {tile_counts(grid)}",
    ]
    return Text(_printable("\n".join(lines)))


def _printable(text: str) -> str:
    try:
        text.encode(getattr(sys.stdout, "encoding", None) or "utf-8")
    except UnicodeEncodeError:
        return text.translate(_TO_ASCII)
    return text

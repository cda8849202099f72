"""The words and the colours that all pictures share."""

from jaxmask._drawing.cells import Cell, Grid
from jaxmask._drawing.request import Request
from jaxmask._masks.base import Mask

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


def title(mask: Mask, request: Request) -> str:
    """Names the sequence and the head if the picture depends on them."""
    *batch, heads = mask._shape()
    parts = [repr(mask)]
    if any(size > 1 for size in batch) or mask._reads("b"):
        parts.append(f"sequence {request.sequence}")
    if heads > 1 or mask._reads("h"):
        parts.append(f"head {request.head}")
    return ", ".join(parts)


def counts(grid: Grid) -> str:
    return (
        f"{grid.full_tiles:,} full, {grid.partial_tiles:,} partial, {grid.skipped_tiles:,} skipped"
    )

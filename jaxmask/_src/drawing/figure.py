"""`Mask.plot`: a picture in matplotlib. Importing this module loads it."""

import re
import textwrap

import numpy as np

from jaxmask._src.drawing.cells import COLOURS, LABELS, Cell, Grid, caption, survey, tile_counts
from jaxmask._src.drawing.request import Request
from jaxmask._src.masks.base import Mask

try:
    from matplotlib.axes import Axes
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Rectangle
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError(
        "Mask.plot needs matplotlib: install it, or jaxmask's `plot` extra (pip install '.[plot]' "
        "in a clone). Mask.show draws in text without it."
    ) from error

# A cell narrower than a pixel could vanish, and a layout may yet shrink the axes.
_CELLS_A_PIXEL = 0.7
_PIXELS_BETWEEN_LINES = 6
_TITLE_POINTS = 9


def plot(mask: Mask, request: Request, ax: Axes | None) -> Axes:
    if ax is not None and not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, got {type(ax).__name__}.")
    q_len, kv_len = request.sizes[2:]
    is_alike = q_len <= 4 * kv_len and kv_len <= 4 * q_len  # Or else square pairs leave a sliver.
    is_own = ax is None
    ax = _new_axes(min(q_len / max(kv_len, 1), 1)) if ax is None else ax
    ax.set(xlim=(0, kv_len or 1), ylim=(q_len or 1, 0), aspect="equal" if is_alike else "auto")
    ax.apply_aspect()
    box = ax.get_window_extent()
    most = (max(1, int(pixels * _CELLS_A_PIXEL)) for pixels in (box.height, box.width))
    try:
        grid = survey(mask, request, *most)
    except Exception:
        if is_own:
            _close(ax)
        raise
    if grid.cells.size:
        _draw_cells(ax, grid)
        _draw_tile_edges(ax, request, box.height, box.width)
    _label(ax, caption(mask, request), request, grid)
    if is_own:
        _add_legend(ax)
    return ax


def _new_axes(height_to_width: float) -> Axes:
    from matplotlib import pyplot  # It picks a backend, which callers with an Axes may not want.

    height = 1.3 + 4.2 * max(height_to_width, 0.25)
    return pyplot.subplots(figsize=(5.4, height), layout="constrained")[1]


def _close(ax: Axes) -> None:
    from matplotlib import pyplot

    pyplot.close(ax.get_figure(root=True))


def _draw_cells(ax: Axes, grid: Grid) -> None:
    height, width = (n * s.tokens for n, s in zip(grid.cells.shape, grid.scales, strict=True))
    ax.imshow(
        grid.cells,
        cmap=ListedColormap([COLOURS[cell] for cell in Cell]),
        vmin=min(Cell),
        vmax=max(Cell),
        extent=(0, width, height, 0),
        origin="upper",
        aspect=ax.get_aspect(),
        interpolation="nearest",
    )
    ax.set(xlim=(0, width), ylim=(height, 0))  # The last cells are whole, however few their tokens.


def _draw_tile_edges(ax: Axes, request: Request, height: float, width: float) -> None:
    (q_len, kv_len), tile = request.sizes[2:], request.tile
    if min(height * tile.rows / q_len, width * tile.columns / kv_len) < _PIXELS_BETWEEN_LINES:
        return
    style = {"colors": "white", "linewidths": 0.6, "alpha": 0.6}
    ax.hlines(np.arange(tile.rows, q_len, tile.rows), 0, kv_len, **style)
    ax.vlines(np.arange(tile.columns, kv_len, tile.columns), 0, q_len, **style)


def _label(ax: Axes, title: str, request: Request, grid: Grid) -> None:
    inches = ax.get_window_extent().width / ax.figure.dpi
    characters = max(24, int(inches * 72 / (0.6 * _TITLE_POINTS)))
    title = re.sub("<array [^>]*>", lambda array: array[0].replace(" ", "\N{NBSP}"), title)
    lines = textwrap.wrap(title, characters, max_lines=3, placeholder=" ...")
    ax.set_title(
        "\n".join(lines).replace("\N{NBSP}", " "), fontsize=_TITLE_POINTS, family="monospace"
    )
    tiles = f"tiles of {request.tile.rows} x {request.tile.columns}:"
    counts = tile_counts(grid)
    between = " " if len(tiles) + len(counts) < 1.2 * characters else "\n"
    ax.set_xlabel(f"keys\n{tiles}{between}{counts}", fontsize="small")
    ax.set_ylabel("queries", fontsize="small")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(4, integer=True))
        axis.set_major_formatter("{x:,.0f}")
    ax.tick_params(labelsize="small")
    ax.grid(visible=False)
    # A frame or a tick would cover a line along the edge, as of global keys.
    for spine in ax.spines.values():
        spine.set(visible=False, position=("outward", 2))
    for cell, label in LABELS.items():  # For `legend()` to find.
        swatch = Rectangle((0, 0), 0, 0, facecolor=COLOURS[cell], label=label)
        ax.add_artist(swatch).set_in_layout(False)


def _add_legend(ax: Axes) -> None:
    ax.figure.legend(loc="outside lower center", ncols=len(Cell), frameon=False, fontsize="small")

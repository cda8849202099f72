"""`explain`: what `attention` would do with the same arguments."""

import functools
import html
import inspect
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxmask._src.api.attention import attention
from jaxmask._src.api.call import Call
from jaxmask._src.api.plan import bind
from jaxmask._src.core.arrays import default_promotion, is_traced, tile_count
from jaxmask._src.core.modes import at_once
from jaxmask._src.core.sizes import Sizes
from jaxmask._src.drawing.cells import COLOURS, Cell
from jaxmask._src.masks.base import Mask
from jaxmask._src.planning.block_list import BlockList, TileShape, column_tile, must_check

_UNCOUNTED = "not counted, as the mask is traced"


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found. Tiles are the forward pass's, for the whole batch.

    They are those of one head, or of all if the kernels visit other tiles for each. The counts
    are None if the mask holds traced values. It prints as two lines, and Jupyter shows a table.

    Attributes:
        implementation: The backend that would run.
        reason: Why that one.
        tile_shape: The queries and the keys of a tile. `Mask.plot` takes it as `tile`.
        full_tiles: Tiles in which every pair is visible, so that none is checked.
        partial_tiles: Tiles that are computed, and masked pair by pair.
        skipped_tiles: Tiles that cost nothing.
    """

    implementation: str
    reason: str
    tile_shape: tuple[int, int]
    full_tiles: int | None
    partial_tiles: int | None
    skipped_tiles: int | None

    @property
    def work_saved(self) -> float | None:
        """The share of tiles that are skipped, from 0 to 1."""
        if self.full_tiles is None or self.partial_tiles is None or self.skipped_tiles is None:
            return None
        return self.skipped_tiles / max(
            1, self.full_tiles + self.partial_tiles + self.skipped_tiles
        )

    def __repr__(self) -> str:
        counts = _UNCOUNTED
        if self.work_saved is not None:
            counts = f"{self._counts()} ({_percent(self.work_saved)} of the work saved)"
        queries, keys = self.tile_shape
        return (
            f"{self.implementation}, because {self.reason}\n"
            f"tiles of {queries} queries x {keys} keys: {counts}"
        )

    def _repr_html_(self) -> str:
        rows = {
            "Backend": html.escape(f"{self.implementation}, because {self.reason}"),
            "Tile": "{} queries &times; {} keys".format(*self.tile_shape),
        }
        if self.work_saved is None:
            rows["Tiles"] = _UNCOUNTED
        else:
            counts = self.full_tiles or 0, self.partial_tiles or 0, self.skipped_tiles or 0
            rows["Tiles"] = self._counts() + _bar(*counts)
            rows["Work saved"] = _percent(self.work_saved)
        left = 'style="text-align: left"'
        lines = (f"<tr><th {left}>{name}</th><td {left}>{x}</td></tr>" for name, x in rows.items())
        return f"<table>{''.join(lines)}</table>"

    def _counts(self) -> str:
        full, partial, skipped = self.full_tiles, self.partial_tiles, self.skipped_tiles
        return f"{full:,} full, {partial:,} partial, {skipped:,} skipped"


def _percent(share: float) -> str:
    """Never rounds a mask that leaves some work up to 100%."""
    return f"{share:.0%}" if share < 0.99 or share == 1 else f"{min(share, 0.9999):.2%}"


def _bar(full: int, partial: int, skipped: int) -> str:
    parts = {Cell.FULL: full, Cell.VISIBLE: partial, Cell.SKIPPED: skipped}
    pieces = (
        f'<div style="flex: {count}; min-width: 2px; background: {COLOURS[cell]}"></div>'
        for cell, count in parts.items()
        if count
    )
    return (
        f'<div style="display: flex; height: 1em; border: 1px solid #aaa">{"".join(pieces)}</div>'
    )


def explain(query: Any, key: Any, value: Any, mask: Any = None, **options: Any) -> Explanation:
    """Says which implementation `attention` would run and why, and how many tiles it would skip.

    It takes `attention`'s arguments and raises its errors, but computes no attention, so the
    three arrays may be `jax.ShapeDtypeStruct`s.

    >>> import jaxmask as jm
    >>> x = jax.ShapeDtypeStruct((1, 8192, 8, 64), "float32")
    >>> report = jm.explain(x, x, x, jm.sliding_window(256))
    >>> report.work_saved > 0.75
    True
    """
    inspect.signature(attention).bind(query, key, value, mask, **options)
    call = Call.check((query, key, value), mask, options)
    sizes, choice = call.sizes, call.choice
    report = functools.partial(Explanation, choice.backend.name, choice.reason)
    shape = choice.runs.forward_tile(choice.platform, jax.eval_shape(Call.bind, call))
    if choice.runs.is_dense:
        return report(shape[:2], 0, 0 if 0 in sizes.shape else sizes.batch, 0)
    if is_traced(call.mask):
        return report(shape[:2], None, None, None)
    block_list = _block_list_now(call.mask, sizes, shape)
    batch, heads, row_tiles = block_list.step_counts.shape
    full, partial = (sizes.batch // batch * n for n in _full_and_partial(block_list))
    total = sizes.batch * heads * row_tiles * tile_count(sizes.kv_len, shape.columns)
    return report(shape[:2], full, partial, total - full - partial)


def _full_and_partial(block_list: BlockList) -> tuple[int, int]:
    entries, stops = jax.device_get((block_list.run_entries, block_list.run_stops))
    lengths, is_partial = (stops - column_tile(entries)).astype(np.int64), must_check(entries)
    return int(lengths[~is_partial].sum()), int(lengths[is_partial].sum())


@default_promotion()
def _block_list_now(mask: Mask, sizes: Sizes, shape: TileShape) -> BlockList:
    """Plans a concrete mask at once, even if the caller is being traced."""
    with at_once():
        mask._require_room_for_bits(sizes)
        return _block_list(mask, sizes, shape)


@functools.partial(jax.jit, static_argnames=("sizes", "shape"))
def _block_list(mask: Mask, sizes: Sizes, shape: TileShape) -> BlockList:
    return bind(mask, sizes).block_list(shape)

"""Checks what a picture is asked to show."""

import math
from typing import Any, NamedTuple

from jaxmask._src.core.arrays import is_traced, tile_count
from jaxmask._src.core.sizes import Sizes
from jaxmask._src.masks import arguments
from jaxmask._src.masks.base import Mask
from jaxmask._src.masks.sizing import require_one_reading
from jaxmask._src.planning.block_list import TileShape

# A picture holds a byte for each tile, and evaluates whole tiles.
_MOST_TILES, _LONGEST_SIDE = 2**28, 4096


class Request(NamedTuple):
    sizes: Sizes
    sequence: int
    head: int
    tile: TileShape

    @property
    def tile_counts(self) -> tuple[int, int]:
        q_len, kv_len = self.sizes[2:]
        return tile_count(q_len, self.tile.rows), tile_count(kv_len, self.tile.columns)


def check(mask: Mask, T: Any, S: Any, sequence: Any, head: Any, tile: Any) -> Request:
    if is_traced(mask):
        raise TypeError(
            f"A picture needs the mask's values, but {mask!r} is traced. Draw it outside jit, vmap "
            "and scan, or pass it to jax.debug.callback and draw it there."
        )
    own = arguments.sizes(mask._shape(), T, S, None, None)
    require_one_reading(mask, own, is_free=True)
    sequence, head = _index("sequence", sequence, own.batch), _index("head", head, own.heads)
    # Where the mask has no such dim, a function in it may still read the index.
    batch_shape = (sequence + 1,) if own.batch == 1 else own.batch_shape
    sizes = own._replace(batch_shape=batch_shape, heads=max(own.heads, head + 1))
    request = Request(sizes, sequence, head, _tile_shape(tile))
    if (tiles := math.prod(request.tile_counts)) > _MOST_TILES:
        raise ValueError(
            f"tile={tile} cuts {T:,} x {S:,} pairs into {tiles:,} tiles: expected at most "
            f"{_MOST_TILES:,}. Pass a larger tile."
        )
    return request


def _index(name: str, value: Any, size: int) -> int:
    index = arguments.integers(name, value)
    if index.ndim:
        raise TypeError(f"{name} must be one int, got shape {index.shape}.")
    if index < 0 or (size != 1 and index >= size):
        expected = "at least 0" if size == 1 else f"at least 0 and below the mask's {size} {name}s"
        raise IndexError(f"{name} must be {expected}, got {value}.")
    return int(index)


def _tile_shape(tile: Any) -> TileShape:
    sides = tile if isinstance(tile, tuple | list) else (tile, tile)
    if len(sides) != 2:
        raise TypeError(f"tile must be an int or (queries, keys), got {tile!r}.")
    rows, columns = (arguments.length("tile", side) for side in sides)
    if not all(1 <= side <= _LONGEST_SIDE for side in (rows, columns)):
        raise ValueError(f"tile must have sides from 1 to {_LONGEST_SIDE}, got {tile}.")
    return TileShape(rows, columns)

"""Who takes an item: a block, or if a whole sequence fits one warp's 16 rows, each of its warps.

Such a warp has its own part of shared memory, and waits for no other. So four sequences or heads
fill a tile, and no MMA mixes them, which would let one's NaN into another.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._src.backends.gpu.common import threads
from jaxmask._src.backends.gpu.common.fragments import ROWS, WARPS
from jaxmask._src.backends.gpu.common.launch import launch
from jaxmask._src.backends.gpu.common.tile import Tile
from jaxmask._src.backends.gpu.common.tile_scheduler import Item
from jaxmask._src.backends.gpu.sm80.tiles import Tiling
from jaxmask._src.core.arrays import tile_count

_Refs = TypeVar("_Refs")


def launch_teams(
    body: Callable[[_Refs, Array], None],
    refs: _Refs,
    name: str,
    count: int,
    tiling: Tiling,
    exact_math: bool,
) -> _Refs:
    """As `launch`, but `refs` has the shared memory of one team, and `body` gets its number too."""

    def of_block(own: _Refs) -> None:
        body(own, lax.axis_index("block"))

    if not tiling.by_warp:
        return launch(of_block, refs, name, count, tiling.warpgroups, exact_math=exact_math)

    def for_all(x: Any) -> Any:
        return plgpu.SMEM((WARPS * x.shape[0], *x.shape[1:]), x.dtype) if _is_shared(x) else x

    def of_warp(whole: _Refs) -> None:
        warp = threads.warp()

        def part(like: Any, x: Any) -> Any:
            return x.at[pl.ds(warp * like.shape[0], like.shape[0])] if _is_shared(like) else x

        number = lax.axis_index("block") * WARPS + warp
        pl.when(number < count)(lambda: body(jax.tree.map(part, refs, whole), number))

    blocks = tile_count(count, WARPS)
    return launch(of_warp, jax.tree.map(for_all, refs), name, blocks, exact_math=exact_math)


def _is_shared(x: Any) -> bool:
    return isinstance(x, pl.MemoryRef)


def bands_of(item: Item, tiling: Tiling) -> tuple[Any, list[Tile]]:
    """The warpgroup's rows of the team's, and its tiles in the first columns."""
    height, zero = ROWS * tiling.bands, jnp.int32(0)
    if tiling.by_warp:  # The tile starts so early that the warp's rows are the first.
        first = -threads.warp() * tiling.kept_rows
        tile = Tile(item.where, first, zero, tiling.columns, by_warp=True)
        return pl.ds(0, tiling.kept_rows), [tile]
    first = 0 if height == tiling.rows else lax.axis_index("warpgroup") * height
    rows = (item.tile * tiling.rows + first + n for n in range(0, height, ROWS))
    return pl.ds(first, height), [Tile(item.where, n, zero, tiling.columns) for n in rows]

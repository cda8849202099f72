"""How the kernels' operands lie in global memory: padded to tiles, and turned as they are read."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Shaped

from jaxmask._src.backends.correction import Correction
from jaxmask._src.backends.gpu.common import thread_order
from jaxmask._src.backends.gpu.common.fragments import Ref
from jaxmask._src.backends.protocol import Attended, Normaliser
from jaxmask._src.core.arrays import pad_axis, pad_pairs, round_up
from jaxmask._src.planning.block_list import TileShape
from jaxmask._src.scores.scoring import Scoring

LONGEST_TILE = 128  # No backward tile reaches past a multiple of this, so one padding serves all.
_MOST_COPIED_PAIRS = 1 << 24  # A larger bias is seldom read often enough to repay a copy.
_MOST_BUNDLED = 1 << 18  # Copying more numbers takes longer than a launch.


class BackwardInputs(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    d_out: Ref
    stats: Ref = None  # `(batch, heads, stats, T)`, or their `StatSources`.


def tileable(x: Float[Array, "batch tokens heads dim"], tile: int, dim: int) -> Array:
    """Pads the head dim to `dim`, and the tokens only as far as TMA needs."""
    return pad_axis(pad_axis(x, 3, dim), 1, max(tile, round_up(x.shape[1], 8)))


def in_whole_tiles(x: Shaped[Array, "batch tokens heads dim"], tile: int, dim: int) -> Array:
    """For loads into registers, which check no bounds."""
    return pad_axis(pad_axis(x, 3, dim), 1, round_up(x.shape[1], tile))


def by_head(
    x: Shaped[Array, "batch T heads"], tile: int = LONGEST_TILE
) -> Shaped[Array, "batch heads tokens"]:
    """In whole tiles, by default of any backward kernel."""
    return pad_axis(x.swapaxes(1, 2), 2, round_up(x.shape[1], tile))


def laid_out(scoring: Scoring, shape: TileShape) -> Scoring:
    """`scoring` with its arrays turned and padded as `Tile.pairs` reads them."""

    def lay_out(x: Array) -> Array:
        x = x.astype(jnp.int32) if x.dtype == bool else x
        x = pad_pairs(x.swapaxes(2, 3) if shape.by_key else x, shape.rows, shape.columns)
        may_copy = shape.by_key or x.size <= _MOST_COPIED_PAIRS  # Turning it is a copy anyway.
        is_whole = 1 not in x.shape[2:] and x.dtype in (jnp.bfloat16, jnp.float16, jnp.float32)
        return thread_order.for_loading(x) if may_copy and is_whole else x

    return scoring.map_pairs(lay_out)


def output_like(x: Array) -> Any:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def attended_like(out: Any, per_query: tuple[int, ...], scoring: Scoring) -> Attended:
    """The outputs of a forward pass, given the first and the shape of a number for each query."""
    floats: Any = jax.ShapeDtypeStruct(per_query, jnp.float32)
    correction = Correction(out.update(dtype=jnp.int8), floats.update(dtype=jnp.int32))
    return out, Normaliser(floats, floats), correction if scoring.wants_correction else None


def bundled(tables: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Joins a tree's small int32 arrays into one. The function takes references to what it gives.

    XLA then makes them all in one kernel, not in one each.
    """
    arrays, structure = jax.tree.flatten(tables)
    small = {n: x for n, x in enumerate(arrays) if x.size <= _MOST_BUNDLED}
    flat = [pad_axis(x.ravel(), 0, round_up(x.size, 4)) for x in small.values()]  # For vectors.
    starts = itertools.accumulate((x.size for x in flat), initial=0)
    places = {n: (pl.ds(next(starts), x.size), x.shape) for n, x in small.items()}

    def split(bundle: Any) -> Any:
        joined, large = bundle
        own = {n: joined.at[part].reshape(shape) for n, (part, shape) in places.items()} | large
        return structure.unflatten(own[n] for n in range(len(arrays)))

    large = {n: x for n, x in enumerate(arrays) if n not in small}
    return (jnp.concatenate(flat) if flat else None, large), split

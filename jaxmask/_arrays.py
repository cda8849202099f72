"""Small helpers for arrays and their sizes."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jaxtyping import Array


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def tile_count(size: int, tile: int) -> int:
    return -(-size // tile)


def round_up(size: int, multiple: int) -> int:
    return tile_count(size, multiple) * multiple


def pad_axis(x: Array, axis: int, size: int, mode: str = "constant") -> Array:
    """Extends `axis` at its end to `size`."""
    if x.shape[axis] == size:
        return x
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, widths, mode=mode)

"""Small helpers for arrays and their sizes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxmask._src.core.symbolic import is_symbolic

Where: TypeAlias = tuple[Array | int, ...]  # A sequence, and perhaps a head.


def shared_index(x: Any, where: Where) -> Where:
    """The index into the leading dims of `x`, which have size 1 where all share it."""
    return tuple(0 if size == 1 else index for size, index in zip(x.shape, where, strict=False))


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    aligned = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(n in (1, size) for n, size in aligned)


def with_rank(values: Array, rank: int) -> Array:
    """Adds or removes leading dims of size 1."""
    return values.reshape(((1,) * rank + values.shape)[values.ndim :])


def by_group(x: Array, size: int) -> Array:
    """Splits the heads, on axis 1, into groups of `size`, or 0 for all. Shared stays shared."""
    size = min(x.shape[1], size or x.shape[1])
    return x.reshape(x.shape[0], x.shape[1] // max(size, 1), size, *x.shape[2:])


def accumulator_dtype(dtype: DTypeLike) -> jnp.dtype:
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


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
    if is_symbolic(size, x.shape[axis]):  # `jnp.pad` cannot tell that the width is not negative.
        if mode == "edge":
            return jnp.take(x, jnp.arange(size, dtype=jnp.int32), axis, mode="clip")
        more = [(0, size - n if at == axis % x.ndim else 0, 0) for at, n in enumerate(x.shape)]
        return lax.pad(x, jnp.zeros((), x.dtype), more)
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, widths, mode=mode)


def cut_axis(x: Array, axis: int, size: int) -> Array:
    """Undoes `pad_axis`. JAX cannot tell that a symbolic slice is within bounds."""
    if not is_symbolic(size, x.shape[axis]):
        return lax.slice_in_dim(x, 0, size, axis=axis)
    return jnp.take(x, jnp.arange(size, dtype=jnp.int32), axis, mode="clip")


def pad_pairs(x: Array, rows: int, columns: int) -> Array:
    """Extends the last two dims to whole tiles, unless they have size 1 and so broadcast."""
    for axis, tile in ((-2, rows), (-1, columns)):
        x = x if x.shape[axis] == 1 else pad_axis(x, axis, round_up(x.shape[axis], tile))
    return x


def map_leading(function: Callable[..., Any], *args: Any) -> Any:
    """Maps over the first dim of every array, broadcasting those in which it has size 1."""
    axes = jax.tree.map(lambda x: None if x.shape[0] == 1 else 0, args)
    args = jax.tree.map(lambda x: x[0] if x.shape[0] == 1 else x, args)
    if not jax.tree.leaves(axes):
        return jax.tree.map(lambda y: y[None], function(*args))
    return jax.vmap(function, axes)(*args)


@contextlib.contextmanager
def default_promotion() -> Iterator[None]:
    """NumPy's broadcasting and JAX's standard dtypes, which the index arithmetic is written for.

    It decorates the places where tracing enters that arithmetic. A user's functions are traced
    outside them, under the user's own rules. Its infinities are meant, and raise no alarm.
    """
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield

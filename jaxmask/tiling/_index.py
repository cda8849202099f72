"""Arithmetic on indices, static or traced, that emits no operation it can do without."""

from typing import Any, TypeAlias

import numpy as np
from jax import lax

# A Python int, a NumPy array or a traced array. Results are of the kind that went in, which a
# union cannot say.
Index: TypeAlias = Any


def is_int(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def check_index(name: str, index: Index, size: int | None) -> None:
    """Refuses what is no integer, and a static scalar below 0 or from `size` on."""
    if is_int(index):
        if index < 0 or (size is not None and index >= size):
            expected = "at least 0" if size is None else f"from 0 to {size - 1}"
            raise IndexError(f"{name} must be {expected}, got {index}")
    elif not (hasattr(index, "dtype") and np.issubdtype(index.dtype, np.integer)):
        raise TypeError(f"{name} must be an int or an array of integers, got {index!r}")


def add(a: Index, b: Index) -> Index:
    if is_int(a) and a == 0:
        return b
    return a if is_int(b) and b == 0 else a + b


def times(index: Index, factor: int) -> Index:
    if factor == 0:
        return 0
    return index if factor == 1 else index * factor


def digit(index: Index, weight: int, base: int, *, last: bool) -> Index:
    """`index // weight % base`, without the remainder if this is the `last`, slowest digit."""
    # On traced values, // and % add a correction for negative operands, which an index never is.
    static = isinstance(index, int | np.integer | np.ndarray)
    if weight != 1:
        index = index // weight if static else lax.div(index, index.dtype.type(weight))
    if not last:
        index = index % base if static else lax.rem(index, index.dtype.type(base))
    return index

"""Modes: a size and a stride, or nested tuples of sizes and strides, the first fastest."""

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

from jaxmask.tiling._index import Index, add, check_index, digit, is_int, times

Nested: TypeAlias = "int | tuple[Nested, ...]"


def as_nested(name: str, value: Any) -> Nested:
    """`value` as tuples of Python ints."""
    if is_int(value):
        return int(value)
    if not isinstance(value, tuple | list):
        raise TypeError(f"{name} must hold static ints or tuples of them, got {value!r}")
    if not value:
        raise ValueError(f"{name} must hold at least one int in every tuple, got {value!r}")
    return tuple(as_nested(name, item) for item in value)


def leaves(nested: Any) -> list[Any]:
    if not isinstance(nested, tuple):
        return [nested]
    return [leaf for item in nested for leaf in leaves(item)]


def nest_like(shape: Nested, values: Iterator[Any]) -> Any:
    if isinstance(shape, int):
        return next(values)
    return tuple(nest_like(mode, values) for mode in shape)


def same_nesting(a: Nested, b: Nested) -> bool:
    if isinstance(a, int) or isinstance(b, int):
        return isinstance(a, int) and isinstance(b, int)
    return len(a) == len(b) and all(map(same_nesting, a, b))


def size(shape: Nested) -> int:
    return math.prod(leaves(shape))


def compact_strides(shape: Nested) -> Any:
    sizes = leaves(shape)
    return nest_like(shape, (math.prod(sizes[:n]) for n in range(len(sizes))))


def offset_of_index(shape: Nested, strides: Nested, index: Index) -> Index:
    """Where the `index`-th element lies. Past the end, the slowest mode goes on."""
    runs = _runs(shape, strides)
    offset, weight = 0, 1
    for n, (length, stride) in enumerate(runs):
        if stride != 0:
            offset = add(
                offset, times(digit(index, weight, length, last=n == len(runs) - 1), stride)
            )
        weight *= length
    return offset


def offset_of_coordinates(shape: Nested, strides: Any, coordinates: Index) -> Index:
    """Where the element lies that an index, or a tuple with an entry for each mode, names."""
    if not isinstance(coordinates, tuple):
        check_index(f"an index into shape {shape}", coordinates, size(shape))
        return 0 if size(shape) == 1 else offset_of_index(shape, strides, coordinates)
    if isinstance(shape, int) or len(coordinates) != len(shape):
        raise ValueError(
            f"coordinates must have one entry for each mode of shape {shape}, got {coordinates}"
        )
    offset = 0
    for mode in zip(shape, strides, coordinates, strict=True):
        offset = add(offset, offset_of_coordinates(*mode))
    return offset


def first(name: str, count: int, shape: Nested, strides: Nested) -> tuple[Nested, Nested]:
    """The mode that holds the first `count` elements, and so any aligned block of as many."""
    *inner, (_, last_stride) = _runs(shape, strides)
    kept, left = [], count
    for length, stride in inner:
        if length % left == 0:
            last_stride = stride
            break
        if left % length != 0:
            raise ValueError(
                f"{name} cuts mode {shape} with strides {strides} into blocks of {count}, which "
                f"differ in layout; expected a divisor or a multiple of {count // left * length}"
            )
        kept.append((length, stride))
        left //= length
    if not kept:
        return left, last_stride
    lengths, steps = zip(*kept, (left, last_stride), strict=True)
    return lengths, steps


def _runs(shape: Nested, strides: Nested) -> list[tuple[int, int]]:
    """The fewest (size, stride) pairs with the same offsets: each costs a division."""
    pairs = list(zip(leaves(shape), leaves(strides), strict=True))
    runs: list[tuple[int, int]] = []
    for length, stride in [pair for pair in pairs if pair[0] > 1] or pairs[-1:]:
        if runs and stride == math.prod(runs[-1]):
            runs[-1] = (runs[-1][0] * length, runs[-1][1])
        else:
            runs.append((length, stride))
    return runs

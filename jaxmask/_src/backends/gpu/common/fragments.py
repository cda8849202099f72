"""Arrays in a warpgroup's registers or in shared memory, laid out as the tensor cores want them."""

import functools
import math
import operator
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Shaped

Ref: TypeAlias = Any  # A reference to global or shared memory, an accumulator or a barrier.

ROWS = 64  # A warpgroup multiplies this many rows at once.
WARPS = 4  # In a warpgroup. Each has 16 of the rows.
WARP = 32  # Threads.
LANES = 8  # Of every 8 columns in a row, each of four threads holds two neighbours.
MATRIX = plgpu.Layout.WGMMA
PER_ROW, PER_COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)


def matrices(shape: tuple[int, ...], dtype: DTypeLike, like: int | None = None) -> Any:
    """Shared memory in a tiled, swizzled layout.

    An MMA's two factors need one swizzle: `like` is the number of columns of the other.
    """
    swizzle = math.gcd(128, math.gcd(64, like or shape[-1]) * jnp.dtype(dtype).itemsize)
    tile = 8, swizzle // jnp.dtype(dtype).itemsize
    transforms = plgpu.TilingTransform(tile), plgpu.SwizzleTransform(swizzle)  # pyright: ignore[reportAbstractUsage]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def lane_sums(x: Shaped[Array, "rows columns"]) -> Shaped[Array, "rows lanes"]:
    """Sums each row as far as threads can without exchanging anything."""
    return functools.reduce(
        operator.add, (x[:, n : n + LANES] for n in range(0, x.shape[1], LANES))
    )


def matrix_of(value: float, columns: int) -> Array:
    return plgpu.layout_cast(jnp.full((ROWS, columns), value, jnp.float32), MATRIX)


def per_row_of(value: Array | float, dtype: DTypeLike = jnp.float32) -> Array:
    return plgpu.layout_cast(jnp.full((ROWS,), value, dtype), PER_ROW)


def load_per_row(source: Ref) -> Shaped[Array, "rows"]:
    return plgpu.load(source, layout=PER_ROW, optimized=False)


def load_per_column(source: Ref) -> Shaped[Array, "columns"]:
    return plgpu.load(source, layout=PER_COLUMN, optimized=False)


def by_row(x: Shaped[Array, "rows"], like: Array) -> Shaped[Array, "rows columns"]:
    return lax.broadcast_in_dim(x, like.shape, [0])


def transposed(matrix: Ref) -> Ref:
    return matrix.transpose((1, 0))


def opaque_zero(step: Array) -> Array:
    """A zero that the compiler cannot see through, made from a number below 2**30.

    Index an operand that a loop reuses with it, or its descriptors are hoisted, and spill.
    """
    return step >> 30

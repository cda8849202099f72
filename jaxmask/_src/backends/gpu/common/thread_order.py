"""A bias and its gradient, stored in the order in which a warpgroup's threads hold a tile.

Row by row, each of a warp's loads and adds would touch parts of eight cache lines. Call `load` and
`add` through the module, where tests put stand-ins.
"""

from typing import Any

import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import vector
from jaxtyping import Array, Float

from jaxmask._src.backends.gpu.common.fragments import LANES, MATRIX, ROWS, WARP, WARPS, Ref
from jaxmask._src.backends.gpu.common.intrinsics import (
    INPUT,
    REF,
    array_type,
    inline,
    run,
    thread_in_block,
)

STRIP = ROWS * LANES  # The numbers in 8 columns.
_THREADS, _VECTOR = 128, 16  # A thread loads so many bytes at once.


def for_loading(x: Float[Array, "b h rows columns"]) -> Float[Array, "b h bands strips 512"]:
    """For numbers of two or four bytes."""
    *lead, rows, columns = x.shape
    strips = 4 // x.dtype.itemsize
    # A row is a warp, a half and a group of four threads. A column ends in a thread and its pair.
    parts = x.reshape(-1, WARPS, 2, 8, columns // (strips * LANES), strips, 4, 2)
    return parts.transpose(0, 4, 1, 3, 6, 5, 2, 7).reshape(*lead, rows // ROWS, -1, STRIP)


def load(tile: Ref, by_warp: bool) -> Float[Array, "rows columns"]:
    """From a tile's part of what `for_loading` gave."""
    shape, words = (ROWS, tile.shape[0] * LANES), tile.dtype.itemsize // 2

    def read(_: Any, tile: Any) -> Any:
        own, i32 = _address(tile, _VECTOR, by_warp), ir.IntegerType.get_signless(32)
        zero = mgpu.c(0, tile.type.element_type)
        result = mgpu.FragmentedArray.splat(zero, shape, MATRIX.to_mgpu())
        for n, pairs in enumerate(result.registers.reshape(-1, 4 // words)):
            ptx = f"ld.global.nc.v4.b32 {{$0, $1, $2, $3}}, [$4 + {n * _THREADS * _VECTOR}];"
            loaded = run(ptx, own, result_types=[i32] * 4)
            for place, pair in enumerate(pairs):
                bits = loaded[place * words : (place + 1) * words]
                joined = vector.from_elements(ir.VectorType.get((words,), i32), bits)
                pairs[place] = vector.bitcast(pair.type, joined)
        return result

    return inline(read, (INPUT,), array_type(shape, tile.dtype, MATRIX))(tile)


def add(tile: Ref, x: Float[Array, "rows columns"], by_warp: bool) -> None:
    """Atomically, to a tile's part of what `from_sums` takes."""

    def write(_: Any, tile: Any, x: Any) -> None:
        own = _address(tile, 4, by_warp)
        numbers = (vector.extract(pair, [], [n]) for pair in x.registers.flat for n in range(2))
        for n, number in enumerate(numbers):
            run(f"red.global.add.f32 [$0 + {n * _THREADS * 4}], $1;", own, number)

    inline(write, (REF, MATRIX))(tile, x.astype(jnp.float32))


def from_sums(x: Float[Array, "b h bands strips 512"]) -> Float[Array, "b h rows columns"]:
    *lead, bands, strips, _ = x.shape
    parts = x.reshape(-1, strips, 2, 2, WARPS, 8, 4)
    return parts.transpose(0, 4, 2, 5, 1, 6, 3).reshape(*lead, bands * ROWS, strips * LANES)


def _address(tile: Any, stride: int, by_warp: bool) -> Any:
    offset = (thread_in_block() & (WARP if by_warp else _THREADS) - 1) * stride
    byte = ir.IntegerType.get_signless(8)
    return mgpu_utils.getelementptr(mgpu_utils.memref_ptr(tile), [offset.registers.item()], byte)

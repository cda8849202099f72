"""Keys and values in 8 bits. They stay so in shared memory, and are widened in registers.

Each number fits 16 bits exactly. So the scales can go on the scores and the weights, which are
fewer. Widening parts a word's even bytes from its odd ones, and the MMAs see the dims so.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.extend.mlir import ir
from jaxtyping import Array, Float

from jaxmask._src.backends.gpu.common import threads
from jaxmask._src.backends.gpu.common.fragments import LANES, MATRIX, ROWS, Ref
from jaxmask._src.backends.gpu.common.intrinsics import (
    REF,
    array_type,
    filled,
    inline,
    run,
    thread_in_block,
)
from jaxmask._src.backends.gpu.common.threads import Memory, Register, address, pitch


def even_dims_first(x: Float[Array, "*lead dim"]) -> Float[Array, "*lead dim"]:
    """Of each 16."""
    return x.reshape(*x.shape[:-1], -1, 8, 2).mT.reshape(x.shape)


def dims_in_order(x: Float[Array, "*lead dim"]) -> Float[Array, "*lead dim"]:
    return x.reshape(*x.shape[:-1], -1, 2, 8).mT.reshape(x.shape)


def scales(tile: Ref) -> Float[Array, "rows tokens"]:
    """Each lies in the spare chunk after its token."""
    (tokens, dim), shape = tile.shape, (ROWS, tile.shape[0])

    def load(_: Any, tile: Memory) -> Any:
        thread, f32 = thread_in_block(), ir.F32Type.get()
        own = address(tile, (thread & 3) * 2, thread * 0 + dim)
        loads = (f"ld.shared.f32 $0, [$1 + {n * pitch(tile)}];" for n in range(tokens) if n % 8 < 2)
        found = [run(ptx, own, result_types=f32) for ptx in loads]
        pairs = [found[2 * n : 2 * n + 2] for n in range(tokens // LANES) for _ in range(2)]
        return filled(f32, shape, MATRIX, pairs)

    return inline(load, (REF,), array_type(shape, jnp.float32, MATRIX))(tile)


def widened(word: Register, source: Any, kind: str) -> list[Register]:
    """Its even bytes and its odd ones, as pairs of `kind`. `cvt` would be slower."""
    is_integer, is_half = isinstance(source, ir.IntegerType), kind == "f16"

    def twice(bits: int) -> str:
        return hex(bits * 0x10001)

    def merged(result: str, x: str, mask: int, rest: str) -> str:
        return f"lop3.b32 {result}, {x}, {twice(mask)}, {rest}, 0xea;"  # (x & mask) | rest.

    if is_integer:  # The low 7 bits end one float, and the sign bit another, which is subtracted.
        base, factor = (0x6400, 0x3C00) if is_half else (0x4300, 0x3F80)
        parts = "mov.b32 n, $1;", "shr.u32 n, $1, 8;"
        ptx = merged("x", "n", 0x7F, twice(base)) + merged("y", "n", 0x80, twice(base | 0x8000))
    else:  # With its bits in their places, it is too small by the difference of the biases.
        shift, factor = (1, 0x5C00) if is_half else (4, 0x7B80)
        parts = "shl.b32 n, $1, 8;", "mov.b32 n, $1;"
        ptx = f"shr.u32 x, n, {shift}; and.b32 x, x, {twice(0x7F00 >> shift)}; "
        ptx += merged("x", "n", 0x8000, "x") + f"mov.b32 y, {twice(0x8000)};"
    ptx += f"mov.b32 n, {twice(factor)}; fma.rn.{kind}x2 $0, x, n, y;"
    widen = functools.partial(mgpu_utils.inline_ptx, result_types=threads.word())
    return [widen(f"{{ .reg .b32 n, x, y; {part} {ptx} }}", word) for part in parts]

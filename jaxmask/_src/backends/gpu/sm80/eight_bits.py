"""Widens a tile of 8-bit numbers where it has landed in shared memory, in inline code.

A thread's chunk lands inside the room that its 16 wide numbers will take, so no two threads meet.
"""

from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector

from jaxmask._src.backends.gpu.common.intrinsics import run
from jaxmask._src.backends.gpu.sm80 import threads
from jaxmask._src.backends.gpu.sm80.threads import CHUNK, Memory, Number, Register, address


def landing(tile: Memory, byte: Number) -> Number:
    """For the chunk at this byte of a row. Half of the threads start late, in the other banks."""
    return (byte + _late(byte)) * threads.itemsize(tile)


def place_of_scale(tile: Memory) -> int:
    """In a row's spare chunk."""
    return tile.type.shape[1] * threads.itemsize(tile)


def widen(tile: Memory, row: Number, byte: Number, acrosses: range, is_float: bool) -> None:
    size, f32, word = threads.itemsize(tile), ir.F32Type.get(), threads.word()
    own = address(tile, row, byte * 0 + place_of_scale(tile))
    scale = run("ld.shared.f32 $0, [$1];", own, result_types=f32)
    halves = _late(byte), _late(byte) ^ 8
    sources = [address(tile, row, landing(tile, byte) + half) for half in halves]
    targets = [address(tile, row, (byte + half) * size) for half in halves]
    for across in acrosses:
        load = f"ld.shared.v2.b32 {{$0, $1}}, [$2 + {across * size}];"
        loaded = [run(load, source, result_types=[word] * 2) for source in sources]
        for target, words in zip(targets, loaded, strict=True):
            numbers = [arith.mulf(x, scale) for n in words for x in _as_floats(n, is_float)]
            pairs = (_pair(tile, *numbers[n : n + 2]) for n in range(0, 8, 2))
            for term, parts in enumerate(zip(*map(threads.words, pairs), strict=True)):
                place = f"[$0 + {across * size + term * CHUNK}]"
                run(f"st.shared.v4.b32 {place}, {{$1, $2, $3, $4}};", target, *parts)


def _late(byte: Number) -> Number:
    return byte >> 3 & 8


def _as_floats(word: Register, is_float: bool) -> list[Register]:
    """By moving bits: the instruction that converts is slow, and Ampere has none for floats."""
    if is_float:  # Into the places of a float32, which is then too small by 2**120.
        ptx = "shl.b32 n, $1, {shift}; shr.s32 n, n, 4; and.b32 n, n, 0x87f00000; mov.b32 x, n; "
        ptx += "mul.f32 $0, x, 0f7B800000;"
    else:  # With 128 added, into the last bits of 2**23.
        word = arith.xori(word, mgpu.c(-0x7F7F7F80, word.type))
        ptx = "prmt.b32 n, $1, 0x4b000000, 0x744{n}; mov.b32 x, n; sub.f32 $0, x, 0f4B000080;"
    steps = (ptx.format(n=n, shift=24 - 8 * n) for n in range(4))
    blocks = (f"{{ .reg .b32 n; .reg .f32 x; {x} }}" for x in steps)
    return [mgpu_utils.inline_ptx(x, word, result_types=ir.F32Type.get()) for x in blocks]


def _pair(tile: Memory, *numbers: Register) -> Any:
    wide, dtype = ir.VectorType.get((2,), numbers[0].type), tile.type.element_type
    pair = vector.from_elements(wide, numbers)
    return (
        pair if dtype == wide.element_type else arith.truncf(ir.VectorType.get((2,), dtype), pair)
    )

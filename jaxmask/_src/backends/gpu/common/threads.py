"""One thread's view of a kernel, for inline code."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from jax import lax
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jaxtyping import Array, Float, Int32

from jaxmask._src.backends.gpu.common.fragments import MATRIX, PER_ROW, ROWS, WARP, WARPS
from jaxmask._src.backends.gpu.common.intrinsics import (
    SCALAR,
    array_type,
    filled,
    inline,
    run,
    strides,
    thread_in_block,
)

# These are Mosaic's own values. A `Number` is a scalar that has Python's operators.
Register: TypeAlias = Any
Number: TypeAlias = Any
Memory: TypeAlias = Any
NUMBER = SCALAR.layout
CHUNK = 16  # The bytes that a thread copies at once, and those of a row of `ldmatrix`.


def word() -> Any:
    return ir.IntegerType.get_signless(32)


def value(number: Number) -> Register:
    return number.registers.item()


def itemsize(matrix: Memory) -> int:
    return mgpu_utils.bytewidth(matrix.type.element_type)


def pitch(matrix: Memory) -> int:
    """The bytes from one row to the next."""
    return int(strides(matrix)[0]) * itemsize(matrix)


def address(matrix: Memory, row: Number | int, byte: Number) -> Register:
    if not isinstance(row, int) and not mgpu_utils.is_smem_ref(matrix):
        wide = ir.IntegerType.get_signless(64)
        row, byte = (x.astype(wide, is_signed=True) for x in (row, byte))
    offset, unit = value(row * pitch(matrix) + byte), ir.IntegerType.get_signless(8)
    return mgpu_utils.getelementptr(mgpu_utils.memref_ptr(matrix), [offset], unit)


def first_row(thread: Number) -> Number:
    """A thread's other row is 8 further."""
    return (thread >> 5 & 3) * 16 + (thread >> 2 & 7)


def chooser(thread: Number, bit: int) -> Callable[[Register, Register], Register]:
    """Gives its first argument to the threads without that bit, and its second to the others."""
    has_bit = value((thread & bit) != 0)
    return lambda without, with_it: arith.select(has_bit, with_it, without)


def elements(pair: Register) -> list[Register]:
    return [vector.extract(pair, [], [n]) for n in range(2)]


def terms(first: Register, second: Register) -> list[Register]:
    """Two float32 as two words of bfloat16: the rounded numbers, and what rounding left over."""
    ptx = (
        "{ .reg .b32 high, a, b; cvt.rn.satfinite.bf16x2.f32 high, $3, $2; "
        "shl.b32 a, high, 16; and.b32 b, high, 0xffff0000; sub.f32 a, $2, a; sub.f32 b, $3, b; "
        "cvt.rn.bf16x2.f32 $1, b, a; mov.b32 $0, high; }"
    )
    return list(mgpu_utils.inline_ptx(ptx, first, second, result_types=[word()] * 2))


def words(pair: Register) -> list[Register]:
    """A thread's two neighbours in a row, as the tensor cores take them: a word for each term."""
    if mgpu_utils.bytewidth(pair.type) == 8:
        return terms(*elements(pair))
    return [mgpu_utils.bitcast(pair, word())]


def own_maxes(x: Float[Array, "rows columns"]) -> Float[Array, "rows"]:
    """Of the columns that the thread holds. So the four threads of a row differ."""

    def greatest(_: Any, x: Any) -> Any:
        pairs = (functools.reduce(arith.maximumf, row) for row in x.registers.reshape(-1, 2).T)
        return filled(
            x.mlir_dtype, (ROWS,), PER_ROW, [[arith.maximumf(*elements(n))] for n in pairs]
        )

    return inline(greatest, (MATRIX,), array_type((ROWS,), x.dtype, PER_ROW))(x)


def run_if(condition: Number | None, ptx: str, *operands: Register) -> None:
    """One instruction without results. None is true."""
    if condition is None:
        run(ptx, *operands)
    else:
        run(f"@${len(operands)} {ptx}", *operands, value(condition))


def emit(ptx: str) -> None:
    inline(lambda _: run(ptx) and None, ())()


def warp() -> Int32[Array, ""]:
    """Its place in the block. A branch on this must hold no barrier."""
    return inline(lambda _: thread_in_block() >> 5, (), SCALAR)()


def in_team(by_warp: bool) -> int:
    """How many threads work on one item: a warp's, or the block's."""
    return WARP if by_warp else WARPS * WARP * lax.axis_size("warpgroup")


def thread_in_team(by_warp: bool) -> Number:
    """In inline code: its place among those."""
    return thread_in_block() & WARP - 1 if by_warp else thread_in_block()


def meet(by_warp: bool = False) -> None:
    """Waits until the team's other threads have come to a `meet`, this one or another."""
    emit("bar.warp.sync 0xffffffff;" if by_warp else f"bar.sync 0, {in_team(False)};")

"""mma.sync, and ldmatrix, which reads its operands from shared memory.

A warp holds 16 rows of each of its warpgroup's *bands* of 64. With two bands, all that it reads of
the right operand serves twice. Float32 takes three MMAs: the trailing terms' product is left out,
except in dP. `delta` has that product, and where a query sees one key the two must cancel.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.extend.mlir import ir
from jaxtyping import Array, Float

from jaxmask._src.backends.gpu.common import fragments, threads
from jaxmask._src.backends.gpu.common.fragments import LANES, MATRIX, ROWS, WARPS, Ref
from jaxmask._src.backends.gpu.common.intrinsics import (
    REF,
    array_type,
    filled,
    inline,
    run,
    thread_in_block,
)
from jaxmask._src.backends.gpu.common.threads import CHUNK, Memory, Number, Register, address, pitch
from jaxmask._src.backends.gpu.sm80 import eight_bits
from jaxmask._src.core.arrays import tile_count

Bands: TypeAlias = Sequence[Float[Array, "rows columns"]]
# A warp's sums: for each 16 rows and each 8 columns, a thread's four numbers.
_Sums: TypeAlias = np.ndarray
# For the `n`th 16 of an operand's outer dim and the 16 of the inner from `k` on: each term's words.
_Operand: TypeAlias = Callable[[int, int], Sequence[Sequence[Register]]]
SIDE = 16  # Of an MMA.
_FRESH_COLUMNS = 32
_MOST_SUMS = 64 * 32  # That a warp holds beside dK or dV.


def dots(
    left: Bands | Ref, right: Ref, start: Bands | None = None, *, is_whole: bool = False
) -> list[Float[Array, "rows columns"]]:
    """`start + left @ right.T`. If it `is_whole`, float32 takes all four products of its terms."""
    bands = len(left) if isinstance(left, Sequence) else tile_count(left.shape[0], ROWS)
    start = start or [fragments.matrix_of(0, right.shape[0])] * bands
    return _add_product(start, left, right, right_is_transposed=False, is_whole=is_whole)


def accumulate(totals: Bands, left: Bands, right: Ref) -> list[Float[Array, "rows dim"]]:
    """`totals + left @ right`. The operands have one dtype, unless the right has 8 bits."""
    if left[0].dtype != jnp.float32:
        return _add_product(totals, left, right, right_is_transposed=True)
    # The tensor cores round their sums towards zero, which would add up over a long sequence.
    width, parts = math.gcd(right.shape[1], _FRESH_COLUMNS), []
    for n in range(0, right.shape[1], width):
        zeros = [fragments.matrix_of(0, width)] * len(totals)
        fresh = _add_product(zeros, left, right.at[:, pl.ds(n, width)], right_is_transposed=True)
        parts.append([total[:, n : n + width] + x for total, x in zip(totals, fresh, strict=True)])
    return [jnp.concatenate(band, axis=1) for band in zip(*parts, strict=True)]


def _add_product(
    totals: Bands,
    left: Bands | Ref,
    right: Ref,
    *,
    right_is_transposed: bool,
    is_whole: bool = False,
) -> list[Array]:
    is_shared, columns = not isinstance(left, Sequence), totals[0].shape[1]
    lefts = [left] if is_shared else left

    def multiply(_: Any, right: Memory, *rest: Any) -> Any:
        starts, lefts = rest[: len(totals)], rest[len(totals) :]
        warps = min(WARPS, lefts[0].type.shape[0] // SIDE) if is_shared else WARPS
        first_row = (thread_in_block() >> 5 & warps - 1) * SIDE
        dtype = lefts[0].type.element_type if is_shared else lefts[0].mlir_dtype
        a = _shared(lefts[0], first_row, ROWS, is_left=True) if is_shared else _held(lefts)
        if threads.itemsize(right) == 1:
            b = _widened(right, _kind(dtype), is_transposed=right_is_transposed)
        else:
            b = _shared(right, 0, SIDE, columns, is_transposed=right_is_transposed)
        depth = right.type.shape[0 if right_is_transposed else 1]
        return _added(starts, a, b, depth, dtype, is_whole)

    types = REF, *[MATRIX] * len(totals), *[REF if is_shared else MATRIX] * len(lefts)
    results = [array_type((ROWS, columns), jnp.float32, MATRIX)] * len(totals)
    return inline(multiply, types, results)(right, *totals, *lefts)


def add_row_sums(totals: Float[Array, "rows lanes"], x: Float[Array, "rows columns"]) -> Array:
    """Adds an eighth of a 16-bit row's sum to each lane: one MMA for 16 columns."""

    def add(_: Any, totals: Any, x: Any) -> Any:
        eighths = mgpu.c(1 / LANES, ir.VectorType.get((2,), x.mlir_dtype))
        right = [threads.words(eighths) * 2]
        return _added([totals], _held([x]), lambda *_: right, x.shape[1], x.mlir_dtype)[0]

    return inline(add, (MATRIX, MATRIX), array_type(totals.shape, jnp.float32, MATRIX))(totals, x)


def _added(totals: Sequence[Any], *arguments: Any) -> Any:
    """`_multiply`, for sums in bands."""
    sums = np.array([[*map(threads.elements, x.registers.flat)] for x in totals], object)
    _multiply(sums.reshape(len(totals), -1, 4), *arguments)
    return [filled(ir.F32Type.get(), totals[0].shape, MATRIX, x.tolist()) for x in sums]


def add_to_global(left: Ref, right: Ref, totals: Ref, warpgroups: int) -> None:
    """Adds `left.T @ right` atomically, shared out over so many warpgroups. See `from_blocks`."""
    (depth, dim), columns, warps = left.shape, right.shape[1], WARPS * warpgroups
    # A warp reads least for a part that is square.
    cuts = [n for n in (1, 2, 4, 8) if not (warps % n or dim % (SIDE * n))]
    cuts = [n for n in cuts if columns * n % (warps * LANES) == 0]
    down = min(cuts, key=lambda n: dim // n + columns * n // warps)
    height, width = dim // down, columns * down // warps
    sides, at_once = height // SIDE, _MOST_SUMS // (SIDE * width)

    def add(_: Any, left: Memory, right: Memory, totals: Memory) -> None:
        thread, zero = thread_in_block() & 32 * warps - 1, mgpu.c(0, ir.F32Type.get())
        row, column = (thread >> 5 & down - 1) * height, (thread >> 4 + down.bit_length()) * width
        b = _shared(right, column, SIDE, width, is_transposed=True)
        lane = (thread & 3) * 8 + (thread >> 2 & 7)
        own = address(totals, column >> 3, (row * 8 + lane) * 4)
        for first in range(0, sides, at_once):
            a = _shared(left, row + first * SIDE, SIDE, is_left=True, is_transposed=True)
            sums = np.array([[[zero] * 4] * (width // LANES)] * min(at_once, sides - first), object)
            _multiply(sums, a, b, depth, right.type.element_type)
            for (m, n, place), x in np.ndenumerate(sums):
                offset = n * pitch(totals) + (4 * (first + m) + place) * 128
                run(f"red.global.add.f32 [$0 + {offset}], $1;", own, x)

    inline(add, (REF, REF, REF))(left, right, totals)


def from_blocks(totals: Float[Array, "*lead groups 8*dim"]) -> Float[Array, "*lead 8*groups dim"]:
    """The transpose of what `add_to_global` summed. In its order, a warp adds to whole lines."""
    *lead, groups, size = totals.shape
    blocks = totals.reshape(-1, size // 64, 2, 4, 8).transpose(0, 3, 2, 1, 4)
    return blocks.reshape(*lead, 8 * groups, size // 8)


def transposed_dots(
    left: Memory, right: Memory, row: Number, column: Number, width: int
) -> tuple[Any, Any]:
    """In inline code: a warp's part of `left.T @ right`, and of `left.T`'s row sums in 16 bits."""
    dtype, f32, strips = right.type.element_type, ir.F32Type.get(), width // LANES
    a = _shared(left, row, SIDE, is_left=True, is_transposed=True)
    b, has_sums = _shared(right, column, SIDE, width, is_transposed=True), dtype != f32
    ones = threads.words(mgpu.c(1, ir.VectorType.get((2,), dtype))) * 2

    def then_ones(n: int, k: int) -> Sequence[Sequence[Register]]:
        return [[*(b(n, k)[0] if n * SIDE < width else ()), *ones]]

    sums = np.array([[[mgpu.c(0, f32)] * 4] * (strips + 1)], object)
    used, depth = sums[:, : strips + has_sums], left.type.shape[0]
    _multiply(used, a, then_ones if has_sums else b, depth, dtype)
    product = filled(f32, (ROWS, width), MATRIX, sums.reshape(-1, 2).tolist())
    return product, sums[0, -1, ::2]


def add_column_sums(tile: Ref, totals: Ref) -> None:
    """Adds those of a 16-bit tile atomically. The block's first warps take 16 columns each."""
    depth, columns = tile.shape

    def add(_: Any, tile: Memory, totals: Memory) -> None:
        thread, dtype = thread_in_block(), tile.type.element_type
        first = (thread >> 5) * SIDE
        with mgpu.when(threads.value(first < columns)):
            ones = [threads.words(mgpu.c(1, ir.VectorType.get((2,), dtype))) * 2]
            sums = np.array([[[mgpu.c(0, ir.F32Type.get())] * 4]], object)
            left = _shared(tile, first, SIDE, is_left=True, is_transposed=True)
            _multiply(sums, left, lambda *_: ones, depth, dtype)
            own = address(totals, 0, (first + (thread >> 2 & 7)) * 4)
            for half in range(2):
                ptx = f"red.global.add.f32 [$0 + {32 * half}], $1;"
                threads.run_if((thread & 3) == 0, ptx, own, sums[0, 0, 2 * half])

    inline(add, (REF, REF))(tile, totals)


def _multiply(
    sums: _Sums, left: _Operand, right: _Operand, depth: int, dtype: Any, is_whole: bool = False
) -> None:
    """Adds to `sums` in place."""
    kind = _kind(dtype)
    ptx = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    pairs = [(1, 1)] * is_whole + [(1, 0), (0, 1), (0, 0)]
    for k in range(0, depth, SIDE):
        lefts = [left(m, k) for m in range(len(sums))]
        for first in range(0, sums.shape[1], 2):
            b, halves = right(first // 2, k), range(min(2, sums.shape[1] - first))
            orders = [(i, j) for i, j in pairs if i < len(lefts[0]) and j < len(b)]
            for (i, j), (m, a), half in itertools.product(orders, enumerate(lefts), halves):
                operands = *a[i], *b[j][2 * half : 2 * half + 2], *sums[m, first + half]
                sums[m, first + half] = run(ptx, *operands, result_types=[ir.F32Type.get()] * 4)


def _kind(dtype: Any) -> str:
    return "f16" if isinstance(dtype, ir.F16Type) else "bf16"


def _held(bands: Sequence[Any]) -> _Operand:
    """A thread holds a left operand's numbers just as it holds a sum's."""

    def words(band: int, k: int) -> Sequence[Sequence[Register]]:
        pairs = bands[band].registers.flat[k // 4 : k // 4 + 4]
        return list(zip(*map(threads.words, pairs), strict=True))

    return words


def _shared(
    tile: Memory,
    first: Number | int,
    step: int,
    size: int = SIDE,
    *,
    is_left: bool = False,
    is_transposed: bool = False,
) -> _Operand:
    """The outer dim is the rows, or if it `is_transposed` the columns.

    Along that dim, the warp reads 16 every `step`, from `first` on. The last 16 of `size` may be 8.
    """
    thread, itemsize = thread_in_block(), threads.itemsize(tile)
    # Each 8 threads point at the rows of one 8 x 8 quarter, in the order that the MMA takes them.
    fast, slow = thread & 8, thread >> 1 & 8
    outer, inner = (first + fast, slow) if is_left else (first + slow, fast)
    row, column = (inner, outer) if is_transposed else (outer, inner)
    own = address(tile, row + (thread & 7), column * itemsize)

    def words(n: int, k: int) -> Sequence[Sequence[Register]]:
        row, column = (k, n * step) if is_transposed else (n * step, k)
        count = 2 if size - n * step == LANES else 4
        results = ", ".join(f"${n}" for n in range(count))
        load = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * is_transposed}.shared.b16"
        offsets = (row * pitch(tile) + column * itemsize + t * CHUNK for t in range(itemsize // 2))
        ptx = (f"{load} {{{results}}}, [${count} + {offset}];" for offset in offsets)
        return [run(x, own, result_types=[threads.word()] * count) for x in ptx]

    return words


def _widened(tile: Memory, kind: str, *, is_transposed: bool) -> _Operand:
    """A right operand of 8 bits, without its scales. `ldmatrix` takes two numbers for one."""
    thread = thread_in_block()
    own = address(tile, thread & SIDE - 1, thread * 0)
    load = f"ldmatrix.sync.aligned.m8n8.x2{'.trans' * is_transposed}.shared.b16 {{$0, $1}}"

    def words(n: int, k: int) -> Sequence[Sequence[Register]]:
        row, column = (k, n * SIDE) if is_transposed else (n * SIDE, k)
        ptx = f"{load}, [$2 + {row * pitch(tile) + column}];"
        halves = run(ptx, own, result_types=[threads.word()] * 2)
        wide = [eight_bits.widened(x, tile.type.element_type, kind) for x in halves]
        return [[*itertools.chain(*(zip(*wide, strict=True) if is_transposed else wide))]]

    return words

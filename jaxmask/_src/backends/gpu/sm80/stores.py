"""From a warpgroup's registers, into shared and global memory."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith
from jaxtyping import Array, Float, Shaped

from jaxmask._src.backends.gpu.common.fragments import LANES, MATRIX, ROWS, Ref
from jaxmask._src.backends.gpu.common.intrinsics import (
    REF,
    array_type,
    filled,
    inline,
    run,
    thread_in_block,
)
from jaxmask._src.backends.gpu.sm80 import threads
from jaxmask._src.backends.gpu.sm80.threads import CHUNK, Memory, Number, Register, address, pitch


def _first_row(thread: Number) -> Number:
    """A thread's other row is 8 further."""
    return (thread >> 5 & 3) * 16 + (thread >> 2 & 7)


def to_shared(x: Float[Array, "rows columns"], tile: Ref) -> None:
    """As an MMA's operand."""

    def store(_: Any, x: Any, tile: Memory) -> None:
        thread = thread_in_block()
        own = address(tile, _first_row(thread), (thread & 3) * 4)
        for n, pair in enumerate(x.registers.flat):
            offset = n % 2 * 8 * pitch(tile) + n // 2 * LANES * threads.itemsize(tile)
            for term, word in enumerate(threads.words(pair)):
                run(f"st.shared.b32 [$0 + {offset + term * CHUNK}], $1;", own, word)

    inline(store, (MATRIX, REF))(x.astype(tile.dtype), tile)


def mailboxes(count: int, columns: int) -> Any:
    """Each holds a band of float32, in the order of the threads' registers."""
    return plgpu.SMEM((count, columns // LANES, ROWS * LANES), jnp.float32)


def post(x: Float[Array, "rows columns"], mailbox: Ref) -> None:
    """For `collect`, in the same thread of another warpgroup."""

    def store(_: Any, x: Any, mailbox: Memory) -> None:
        own = address(mailbox, 0, (thread_in_block() & 127) * CHUNK)
        for n, pairs in enumerate(x.registers.reshape(-1, 2)):
            ptx = f"st.shared.v4.f32 [$0 + {n * pitch(mailbox)}], {{$1, $2, $3, $4}};"
            run(ptx, own, *threads.elements(pairs[0]), *threads.elements(pairs[1]))

    inline(store, (MATRIX, REF))(x, mailbox)


def collect(mailbox: Ref) -> Float[Array, "rows columns"]:
    shape = ROWS, mailbox.shape[0] * LANES

    def load(_: Any, mailbox: Memory) -> Any:
        own, f32 = address(mailbox, 0, (thread_in_block() & 127) * CHUNK), ir.F32Type.get()
        ptx = "ld.shared.v4.f32 {{$0, $1, $2, $3}}, [$4 + {}];"
        offsets = (n * pitch(mailbox) for n in range(shape[1] // LANES))
        strips = [run(ptx.format(n), own, result_types=[f32] * 4) for n in offsets]
        return filled(f32, shape, MATRIX, [x[n : n + 2] for x in strips for n in (0, 2)])

    return inline(load, (REF,), array_type(shape, jnp.float32, MATRIX))(mailbox)


def to_global(
    x: Shaped[Array, "rows columns"], matrix: Ref, first_row: Array, stop: Array | None = None
) -> None:
    """Writes the rows from `first_row` on, as far as `stop` and the edges of `matrix` allow."""

    def store(_: Any, x: Any, matrix: Memory, first: Number, stop: Number) -> None:
        write(x, matrix, (first + _first_row(thread_in_block()), stop), 0, x.shape[1])

    stop = jnp.int32(matrix.shape[0]) if stop is None else jnp.minimum(stop, matrix.shape[0])
    types = MATRIX, REF, threads.NUMBER, threads.NUMBER
    inline(store, types)(x.astype(matrix.dtype), matrix, jnp.int32(first_row), stop)


def write(x: Any, matrix: Memory, rows: tuple[Number, Any], first_column: Any, widest: int) -> None:
    """`to_global` in inline code, from a thread's first row to a stop. No warp passes `widest`."""
    size, lane, columns = threads.itemsize(matrix), thread_in_block() & 3, matrix.type.shape[1]
    row, stop = rows
    # A row's four threads swap pairs until each has a run, so that they write whole sectors.
    together = 1 if size == 4 else math.gcd(x.shape[1] // LANES, 4)
    column = (lane & together - 1) * LANES + (lane & -together) * 2 + first_column
    own, pairs = address(matrix, row, column * size), x.registers.reshape(-1, together, 2)
    for half in range(2):
        has_row = row + 8 * half < stop
        for n, strips in enumerate(pairs[..., half]):
            words, across = _as_words(list(strips), lane), n * together * LANES
            exists = has_row & (column + across < columns) if widest > columns else has_row
            kind = f".v{len(words)}.b32" if len(words) > 1 else ".b32"
            operands = ", ".join(f"${place}" for place in range(1, len(words) + 1))
            offset = 8 * half * pitch(matrix) + across * size
            threads.run_if(exists, f"st.global{kind} [$0 + {offset}], {{{operands}}};", own, *words)


def _transposed(pairs: list[Register], lane: Number) -> list[Register]:
    """Among as many neighbouring threads as there are pairs, the `n`th gets everyone's `n`th."""
    for distance in (1, 2)[: len(pairs) // 2]:
        choose = _chooser(lane, distance)
        for lower in (n for n in range(len(pairs)) if not n & distance):
            low, high = pairs[lower], pairs[lower + distance]
            got = mgpu_utils.shfl_bfly(choose(high, low), distance)
            pairs[lower], pairs[lower + distance] = choose(low, got), choose(got, high)
    return pairs


def _as_words(pairs: list[Register], lane: Number) -> list[Register]:
    """A thread's run, from its pairs of as many strips."""
    size, word = mgpu_utils.bytewidth(pairs[0].type), threads.word()
    if size == 8:
        return [mgpu_utils.bitcast(x, word) for x in threads.elements(*pairs)]
    if size == 4:
        return _transposed([mgpu_utils.bitcast(x, word) for x in pairs], lane)
    half = ir.IntegerType.get_signless(16)
    halves = _transposed([arith.extui(word, mgpu_utils.bitcast(x, half)) for x in pairs], lane)
    join = functools.partial(
        mgpu_utils.inline_ptx, "prmt.b32 $0, $1, $2, 0x5410;", result_types=word
    )
    return list(map(join, halves[::2], halves[1::2]))


def add_column_sums(x: Float[Array, "rows columns"], totals: Ref) -> None:
    """Each warp adds the sums of its rows atomically.

    Eight threads share a column. In each round they swap half of the columns that they have left.
    """

    def add(_: Any, x: Any, totals: Memory) -> None:
        thread = thread_in_block()
        strips = [arith.addf(*rows) for rows in x.registers.reshape(-1, 2)]
        own = [n for pair in strips for n in threads.elements(pair)]
        index, alike = thread & 0, 0  # Threads that differ only in these bits end with one sum.
        for distance in (16, 8, 4):
            choose, half = _chooser(thread, distance), len(own) // 2
            if not half:
                own = [arith.addf(own[0], mgpu_utils.shfl_bfly(own[0], distance))]
                alike |= distance
                continue
            own = [
                arith.addf(choose(low, high), mgpu_utils.shfl_bfly(choose(high, low), distance))
                for low, high in zip(own[:half], own[half:], strict=True)
            ]
            index += (thread >> distance.bit_length() - 1 & 1) * half
        is_first = (thread & alike) == 0 if alike else None
        for n, total in enumerate(own):
            column = (index + n >> 1) * LANES + (thread & 3) * 2 + (index + n & 1)
            place = address(totals, 0, column * 4)
            threads.run_if(is_first, "red.global.add.f32 [$0], $1;", place, total)

    inline(add, (MATRIX, REF))(x, totals)


def _chooser(thread: Number, bit: int) -> Callable[[Register, Register], Register]:
    """Gives its first argument to the threads without that bit, and its second to the others."""
    has_bit = threads.value((thread & bit) != 0)
    return lambda without, with_it: arith.select(has_bit, with_it, without)

"""From a warpgroup's registers straight into global memory, up to an array's edges."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith
from jaxtyping import Array, Shaped

from jaxmask._src.backends.gpu.common import threads
from jaxmask._src.backends.gpu.common.fragments import LANES, MATRIX, Ref
from jaxmask._src.backends.gpu.common.intrinsics import (
    REF,
    inline,
    thread_in_block,
)
from jaxmask._src.backends.gpu.common.threads import Memory, Number, Register, address, pitch


def store(
    x: Shaped[Array, "rows columns"], matrix: Ref, first_row: Array, stop: Array | None = None
) -> None:
    """Writes the rows from `first_row` on, as far as `stop` and the edges of `matrix` allow."""

    def each(_: Any, x: Any, matrix: Memory, first: Number, stop: Number) -> None:
        write(x, matrix, (first + threads.first_row(thread_in_block()), stop), 0, x.shape[1])

    stop = jnp.int32(matrix.shape[0]) if stop is None else jnp.minimum(stop, matrix.shape[0])
    types = MATRIX, REF, threads.NUMBER, threads.NUMBER
    inline(each, types)(x.astype(matrix.dtype), matrix, jnp.int32(first_row), stop)


def write(x: Any, matrix: Memory, rows: tuple[Number, Any], first_column: Any, widest: int) -> None:
    """`store` in inline code, from a thread's first row to a stop. No warp passes `widest`."""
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
        choose = threads.chooser(lane, distance)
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

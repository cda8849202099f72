"""From a warpgroup's registers, into shared memory, and into sums in global memory."""

from typing import Any

from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.extend.mlir.dialects import arith
from jaxtyping import Array, Float

from jaxmask._src.backends.gpu.common import threads
from jaxmask._src.backends.gpu.common.fragments import LANES, MATRIX, ROWS, Ref
from jaxmask._src.backends.gpu.common.intrinsics import (
    REF,
    inline,
    run,
    thread_in_block,
)
from jaxmask._src.backends.gpu.common.threads import CHUNK, Memory, address, pitch


def to_shared(x: Float[Array, "rows columns"], tile: Ref) -> None:
    """As an MMA's operand. A `tile` of 16 rows is the warp's own."""

    def store(_: Any, x: Any, tile: Memory) -> None:
        thread = threads.thread_in_team(by_warp=tile.type.shape[0] < ROWS)
        own = address(tile, threads.first_row(thread), (thread & 3) * 4)
        for n, pair in enumerate(x.registers.flat):
            offset = n % 2 * 8 * pitch(tile) + n // 2 * LANES * threads.itemsize(tile)
            for term, word in enumerate(threads.words(pair)):
                run(f"st.shared.b32 [$0 + {offset + term * CHUNK}], $1;", own, word)

    inline(store, (MATRIX, REF))(x.astype(tile.dtype), tile)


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
            choose, half = threads.chooser(thread, distance), len(own) // 2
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

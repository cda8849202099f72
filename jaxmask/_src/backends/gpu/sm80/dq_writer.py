"""dQ from a block of backward dKV that has all the keys: whole after one step, and written at once.

The anchors are then in shared memory too, so the drift comes out on the way.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jaxtyping import Array

from jaxmask._src.backends.gpu.common.fragments import LANES, WARPS, Ref
from jaxmask._src.backends.gpu.common.intrinsics import REF, inline, run, scalar, thread_in_block
from jaxmask._src.backends.gpu.common.query_stats import STATS
from jaxmask._src.backends.gpu.common.tile import Tile
from jaxmask._src.backends.gpu.sm80 import mma, stores, threads
from jaxmask._src.backends.gpu.sm80.threads import NUMBER, Memory, Number, address, value
from jaxmask._src.core.arrays import round_up

# Two more statistics, in 16 bits. An anchor is a key's index as a float, or negative for none.
ANCHOR, TRUE_SUM = range(len(STATS), len(STATS) + 2)
_SIDE = 16  # Of an MMA.


class DqWriter(NamedTuple):
    dq: Ref  # `(batch, T, heads, dim)`. It holds zeros where a block list skips queries.
    kv_len: int

    def write(self, tile: Tile, d_scores: Ref, keys: Ref, stats: Ref, scale: Array | float) -> None:
        """For a transposed tile. Each warp takes 16 of its queries, and a share of the dims."""
        (sequence, head), down, dim = tile.where, tile.width // _SIDE, keys.shape[1]
        width = dim * down // (WARPS * lax.axis_size("warpgroup"))

        def finish(
            _: Any, d_scores: Memory, keys: Memory, stats: Memory, dq: Memory, *numbers: Number
        ) -> None:
            (first_query, scale), thread = numbers, thread_in_block()
            row, column = (
                (thread >> 5 & down - 1) * _SIDE,
                (thread >> 4 + down.bit_length()) * width,
            )
            total, row_sums = mma.transposed_dots(d_scores, keys, row, column, width)
            row += thread >> 2 & 7
            if threads.itemsize(keys) == 2:
                for half, pairs in enumerate(total.registers.reshape(-1, 2).T):
                    own = row + 8 * half, column + (thread & 3) * 2
                    _take_drift_out(pairs, row_sums[half], keys, stats, *own)
            rounded = (total * scale).astype(dq.type.element_type)
            stores.write(rounded, dq, first_query + row, column, dim)

        used = pl.ds(0, round_up(self.kv_len, _SIDE))
        refs = d_scores.at[used], keys, stats, self.dq.at[sequence, :, head]
        inline(finish, (*[REF] * 4, NUMBER, NUMBER))(*refs, tile.first_column, jnp.float32(scale))


def _take_drift_out(
    pairs: Any, row_sum: Any, keys: Memory, stats: Memory, row: Number, column: Number
) -> None:
    """From the thread's `pairs` of one row of dQ, in place."""
    f32, word = ir.F32Type.get(), threads.word()
    anchor, true_sum = (
        run("ld.shared.f32 $0, [$1];", address(stats, n, row * 4), result_types=f32)
        for n in (ANCHOR, TRUE_SUM)
    )
    index = scalar(run("cvt.rzi.s32.f32 $0, $1;", anchor, result_types=word))
    drift = vector.broadcast(pairs[0].type, arith.subf(row_sum, true_sum))
    own, two = address(keys, index, column * 2), ir.VectorType.get((2,), keys.type.element_type)
    for n, pair in enumerate(pairs):
        load = f"@$2 ld.shared.b32 n, [$1 + {2 * LANES * n}];"
        ptx = f"{{ .reg .b32 n; mov.b32 n, 0; {load} mov.b32 $0, n; }}"
        key = mgpu_utils.bitcast(run(ptx, own, value(index >= 0), result_types=word), two)
        pairs[n] = arith.subf(pair, arith.mulf(drift, arith.extf(pair.type, key)))

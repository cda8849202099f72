"""dQ from a block of backward dKV that has all the keys: whole after one step, and written at once.

The anchors are then in shared memory too, so the drift comes out on the way.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jaxtyping import Array

from jaxmask._src.backends.gpu.common import global_rows, threads
from jaxmask._src.backends.gpu.common.fragments import LANES, ROWS, WARP, Ref, matrix_of
from jaxmask._src.backends.gpu.common.intrinsics import REF, inline, run, scalar
from jaxmask._src.backends.gpu.common.threads import NUMBER, Memory, Number, address, value
from jaxmask._src.backends.gpu.common.tile import Tile
from jaxmask._src.backends.gpu.common.tile_scheduler import Item
from jaxmask._src.backends.gpu.sm80 import mma
from jaxmask._src.backends.gpu.sm80.stats import ANCHOR, TRUE_SUM
from jaxmask._src.backends.gpu.sm80.teams import bands_of
from jaxmask._src.backends.gpu.sm80.tiles import Tiling
from jaxmask._src.core.arrays import round_up, tile_count
from jaxmask._src.core.pytree import pytree, static
from jaxmask._src.planning.block_list import BlockList, Cursor, column_tile


@pytree
class DqWriter:
    dq: Ref  # `(batch, T, heads, dim)`.
    kv_len: int = static()

    def zero_skipped(self, block_list: BlockList, item: Item, heads: int, tiling: Tiling) -> None:
        """The tiles of queries that the block lists of an item's `heads` leave out."""
        (_, q_len, _, dim), width = self.dq.shape, block_list.shape.columns
        zeros, tiles = matrix_of(0, round_up(dim, 32)), jnp.int32(tile_count(q_len, width))
        first = bands_of(item, tiling)[1][0].first_row if tiling.by_warp else 0

        @pl.loop(item.head * heads, (item.head + 1) * heads)
        def _(head: Array) -> None:
            row, dq = ((item.sequence, head), item.tile), self.dq.at[item.sequence, :, head]
            steps = block_list.steps(*row)

            def up_to(step: Array, state: tuple[Array, Cursor]) -> tuple[Array, Cursor]:
                done, cursor = state
                stop = jnp.where(step < steps, column_tile(cursor.entry), tiles)
                zero = functools.partial(global_rows.store, zeros, dq, stop=stop * width)
                bands = (stop - done) * width + ROWS - 1 >> 6
                pl.loop(0, bands)(lambda band: zero(first + done * width + band * ROWS))
                return stop + 1, block_list.advance(*row, cursor)

            turns = jnp.where(steps < tiles, steps + 1, 0)
            lax.fori_loop(0, turns, up_to, (jnp.int32(0), block_list.start(*row)))

    def write(self, tile: Tile, d_scores: Ref, keys: Ref, stats: Ref, scale: Array | float) -> None:
        """For a transposed tile. Each warp takes 16 of its queries, and a share of the dims."""
        (sequence, head), down, dim = tile.where, tile.width // mma.SIDE, keys.shape[1]
        width = dim * down * WARP // threads.in_team(tile.by_warp)

        def finish(
            _: Any, d_scores: Memory, keys: Memory, stats: Memory, dq: Memory, *numbers: Number
        ) -> None:
            (first_query, scale), thread = numbers, threads.thread_in_team(tile.by_warp)
            row, column = (
                (thread >> 5 & down - 1) * mma.SIDE,
                (thread >> 4 + down.bit_length()) * width,
            )
            total, row_sums = mma.transposed_dots(d_scores, keys, row, column, width)
            row += thread >> 2 & 7
            if threads.itemsize(keys) == 2:
                for half, pairs in enumerate(total.registers.reshape(-1, 2).T):
                    own = row + 8 * half, column + (thread & 3) * 2
                    _take_drift_out(pairs, row_sums[half], keys, stats, *own)
            rounded = (total * scale).astype(dq.type.element_type)
            global_rows.write(rounded, dq, (first_query + row, dq.type.shape[0]), column, dim)

        used = pl.ds(0, round_up(self.kv_len, mma.SIDE))
        refs = d_scores.at[used], keys, stats, self.dq.at[sequence, :, head]
        inline(finish, (*[REF] * 4, NUMBER, NUMBER))(*refs, tile.first_column, jnp.float32(scale))


def _take_drift_out(
    pairs: Any, row_sum: Any, keys: Memory, stats: Memory, row: Number, column: Number
) -> None:
    """From the thread's `pairs` of one row of dQ, in place."""
    f32, word = ir.F32Type.get(), threads.word()

    def stat(place: int) -> Any:
        return run("ld.shared.f32 $0, [$1];", address(stats, place, row * 4), result_types=f32)

    index = scalar(run("cvt.rzi.s32.f32 $0, $1;", stat(ANCHOR), result_types=word))
    drift = arith.subf(row_sum, stat(TRUE_SUM)) if stats.type.shape[0] > TRUE_SUM else row_sum
    drift = vector.broadcast(pairs[0].type, drift)
    own, two = address(keys, index, column * 2), ir.VectorType.get((2,), keys.type.element_type)
    for n, pair in enumerate(pairs):
        load = f"@$2 ld.shared.b32 n, [$1 + {2 * LANES * n}];"
        ptx = f"{{ .reg .b32 n; mov.b32 n, 0; {load} mov.b32 $0, n; }}"
        key = mgpu_utils.bitcast(run(ptx, own, value(index >= 0), result_types=word), two)
        pairs[n] = arith.subf(pair, arith.mulf(drift, arith.extf(pair.type, key)))

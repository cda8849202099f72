"""Tiles of tokens, on their way between global and shared memory.

TMA moves whole groups of 8 tokens, and heads that fill their buffers. An array of any other shape is
*ragged*. Threads then load it with cp.async and store it from registers, so it needs no padded copy.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxmask._src.backends.gpu.common import global_rows, threads
from jaxmask._src.backends.gpu.common.fragments import Ref
from jaxmask._src.backends.gpu.common.intrinsics import INPUT, inline, run, thread_in_block
from jaxmask._src.backends.gpu.common.threads import CHUNK, NUMBER, Memory, Number, address, pitch
from jaxmask._src.backends.gpu.sm90 import barriers
from jaxmask._src.backends.gpu.sm90.halves import own_dims


def is_ragged(x: Float[Any, "batch tokens heads dim"], rows: int, width: int) -> bool:
    return x.shape[1] % 8 != 0 or x.shape[1] < rows or x.shape[3] % width != 0


class Tokens(NamedTuple):
    """Some tokens of one head. Past the array's edges they read as zeros, and are not written."""

    array: Ref
    sequence: Array
    rows: Any
    head: Array

    def is_ragged(self, width: int) -> bool:
        return is_ragged(self.array, self.rows.size, width)

    def for_tma(self, width: int) -> Ref:
        return self.array.at[self.sequence, self.rows, self.head, own_dims(self.array, width)]

    def prefetch(self, width: int) -> None:
        """Into L2."""
        if not self.is_ragged(width):
            plgpu.async_prefetch(self.for_tma(width))

    def copy(self, buffer: Ref, transforms: Any, filled: Ref, slot: Any, copiers: int) -> None:
        """So many threads start copying into `matrices`, and count as one writer of the slot."""
        whole = self._whole(buffer.shape[1])
        start_copy(whole, self.rows.start, buffer, transforms, filled, slot, copiers)
        plgpu.barrier_arrive(filled.at[slot])

    def store(self, x: Float[Array, "rows columns"]) -> None:
        """From registers."""
        global_rows.store(x, self._whole(x.shape[1]), self.rows.start)

    def _whole(self, width: int) -> Ref:
        return self.array.at[self.sequence, :, self.head, own_dims(self.array, width)]


def start_copy(
    source: Ref, first: Array, buffer: Ref, transforms: Any, filled: Ref, slot: Any, copiers: int
) -> None:
    """The slot is not filled before the copy has landed. Tests put a stand-in here."""
    (length, dim), (rows, width), size = source.shape, buffer.shape, source.dtype.itemsize
    swizzle, chunk = transforms[1].swizzle, math.gcd(CHUNK, dim * size)
    in_row = min(swizzle // chunk, copiers // 8)  # Threads. Each keeps to one row of every 8.
    kind, step = "cg" if chunk == CHUNK else "ca", copiers // in_row

    def copy(_: Any, source: Memory, tile: Memory, first: Number, barrier: Number) -> None:
        thread = thread_in_block() & copiers - 1
        row, byte = thread >> in_row.bit_length() - 1, (thread & in_row - 1) * chunk
        swizzled = byte ^ ((row & 7) * swizzle >> 3 & swizzle - CHUNK)
        own, start = (
            (row >> 3) * 8 * width * size + (row & 7) * swizzle,
            address(source, first + row, byte),
        )
        for down in range(0, rows, step):
            for across in range(0, width * size, in_row * chunk):
                to = address(tile, 0, own + (swizzled ^ across % swizzle))
                ahead = down * width * size + across // swizzle * 8 * swizzle
                is_absent = (first + row >= length - down) | (byte >= dim * size - across)
                ptx = f"cp.async.{kind}.shared.global [$0 + {ahead}], [$1 + {down * pitch(source) + across}], {chunk}, $2;"
                threads.run_if(
                    row < rows if step > rows else None, ptx, to, start, threads.value(is_absent)
                )
        run("cp.async.mbarrier.arrive.shared.b64 [$0];", threads.value(barrier))

    types = INPUT, plgpu.RefType(transforms), NUMBER, NUMBER
    inline(copy, types)(source, buffer, jnp.int32(first), barriers.address(filled, slot))


def show_to_mma() -> None:
    """Once a copy has landed: unlike TMA, it went through another proxy than the MMAs read by."""
    threads.emit("fence.proxy.async.shared::cta;")

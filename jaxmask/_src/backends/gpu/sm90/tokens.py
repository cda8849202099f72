"""Tiles of tokens, on their way between global and shared memory.

Pallas's TMA moves whole groups of 8 tokens, and heads that fill their buffers. Any other array is
*ragged*. It needs no padded copy: inline TMA loads what it can, threads load the rest with
cp.async, and results are stored from registers.
"""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu.launch_context import Rounding
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith
from jaxtyping import Array, Float

from jaxmask._src.backends.gpu.common import global_rows, threads
from jaxmask._src.backends.gpu.common.fragments import Ref
from jaxmask._src.backends.gpu.common.intrinsics import INPUT, inline, run, thread_in_block
from jaxmask._src.backends.gpu.common.threads import (
    CHUNK,
    NUMBER,
    Memory,
    Number,
    address,
    pitch,
    value,
)
from jaxmask._src.backends.gpu.sm90 import barriers
from jaxmask._src.backends.gpu.sm90.halves import own_dims


def is_ragged(x: Float[Any, "batch tokens heads dim"], rows: int, width: int) -> bool:
    return x.shape[1] % 8 != 0 or x.shape[1] < rows or x.shape[3] % width != 0


def needs_threads(x: Float[Any, "batch tokens heads dim"], buffer: Any, transforms: Any) -> bool:
    """Whether TMA cannot load some of its tiles."""
    is_flat = _is_one_panel(buffer, transforms) and x.shape[3] * x.dtype.itemsize % CHUNK == 0
    return is_ragged(x, *buffer.shape[-2:]) and not is_flat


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
        (rows, width), (_, length, _, dim) = buffer.shape, self.array.shape
        by_tma, by_threads = (
            functools.partial(start, self, buffer, transforms, filled, slot, copiers)
            for start in (start_tma, start_cp_async)
        )
        if not needs_threads(self.array, buffer, transforms):
            by_tma()
        elif dim % width == 0 and length >= rows:
            lax.cond(self.rows.start + rows <= length, by_tma, by_threads)
        else:
            by_threads()
        plgpu.barrier_arrive(filled.at[slot])

    def store(self, x: Float[Array, "rows columns"]) -> None:
        """From registers."""
        global_rows.store(x, self.of_sequence(x.shape[1]), self.rows.start)

    def of_sequence(self, width: int) -> Ref:
        return self.array.at[self.sequence, :, self.head, own_dims(self.array, width)]


def _is_one_panel(buffer: Ref, transforms: Any) -> bool:
    """Then its rows simply follow each other, and TMA need not count them in eights."""
    return buffer.shape[-1] == transforms[0].tiling[1]


def start_tma(
    tokens: Tokens, buffer: Ref, transforms: Any, filled: Ref, slot: Any, copiers: int
) -> None:
    """The slot is not filled before the copy has landed. Tests put a stand-in here."""
    (rows, width), is_flat = buffer.shape, _is_one_panel(buffer, transforms)
    in_eights = mgpu.TileTransform(transforms[0].tiling, Rounding.DOWN)

    def copy(context: Any, source: Memory, tile: Memory, barrier: Number, *place: Number) -> None:
        sequence, row, head, dim = (arith.index_cast(ir.IndexType.get(), value(x)) for x in place)
        is_first = thread_in_block() & copiers - 1 == 0
        expect = f"mbarrier.expect_tx.shared.b64 [$0], {rows * width * threads.itemsize(tile)};"
        threads.run_if(is_first, expect, value(barrier))
        shared, zero = ir.Type.parse("!llvm.ptr<3>"), value(barrier * 0)
        pointer = run("mov.b32 $0, $1;", value(barrier), result_types=shared)
        context.async_copy(
            src_ref=source,
            dst_ref=mgpu.memref_reshape(tile, (rows, width)) if is_flat else tile,
            gmem_slice=(sequence, mgpu.ds(row, rows), head, mgpu.ds(dim, width)),
            gmem_transform=() if is_flat else in_eights,
            swizzle=transforms[1].swizzle,
            barrier=mgpu.BarrierRef(pointer, zero, zero, 1),
            arrive=False,
            predicate=value(is_first),
        )

    first_dim = own_dims(tokens.array, width).start if tokens.array.shape[3] > width else 0
    place = map(jnp.int32, (tokens.sequence, tokens.rows.start, tokens.head, first_dim))
    types = INPUT, plgpu.RefType(transforms), *[NUMBER] * 5
    inline(copy, types)(tokens.array, buffer, barriers.address(filled, slot), *place)


def start_cp_async(
    tokens: Tokens, buffer: Ref, transforms: Any, filled: Ref, slot: Any, copiers: int
) -> None:
    """As `start_tma`."""
    source, first = tokens.of_sequence(buffer.shape[1]), tokens.rows.start
    (length, dim), (rows, width), size = source.shape, buffer.shape, source.dtype.itemsize
    swizzle, chunk = transforms[1].swizzle, math.gcd(CHUNK, dim * size)
    in_row = min(swizzle // chunk, copiers // 8)  # Threads. Each keeps to one row of every 8.
    kind, step = "cg" if chunk == CHUNK else "ca", copiers // in_row

    def copy(_: Any, source: Memory, tile: Memory, first: Number, barrier: Number) -> None:
        thread = thread_in_block() & copiers - 1
        row, byte = thread >> in_row.bit_length() - 1, (thread & in_row - 1) * chunk
        swizzled = byte ^ ((row & 7) * swizzle >> 3 & swizzle - CHUNK)
        own = (row >> 3) * 8 * width * size + (row & 7) * swizzle
        start = address(source, first + row, byte)
        for down in range(0, rows, step):
            for across in range(0, width * size, in_row * chunk):
                to = address(tile, 0, own + (swizzled ^ across % swizzle))
                ahead = down * width * size + across // swizzle * 8 * swizzle
                is_absent = (first + row >= length - down) | (byte >= dim * size - across)
                ends = f"[$0 + {ahead}], [$1 + {down * pitch(source) + across}]"
                ptx = f"cp.async.{kind}.shared.global {ends}, {chunk}, $2;"
                threads.run_if(
                    row < rows if step > rows else None, ptx, to, start, value(is_absent)
                )
        run("cp.async.mbarrier.arrive.shared.b64 [$0];", value(barrier))

    types = INPUT, plgpu.RefType(transforms), NUMBER, NUMBER
    inline(copy, types)(source, buffer, jnp.int32(first), barriers.address(filled, slot))


def show_to_mma() -> None:
    """Once a copy has landed: unlike TMA, it went through another proxy than the MMAs read by."""
    threads.emit("fence.proxy.async.shared::cta;")

"""cp.async: tiles of tokens, from global into shared memory.

The tensor cores take float32 as two bfloat16 *terms*. Those replace the numbers where they have
landed: every 8 numbers become their 8 leading terms, and then their 8 trailing ones.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from operator import or_
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxmask._src.backends.gpu.common.fragments import Ref
from jaxmask._src.backends.gpu.common.intrinsics import (
    INPUT,
    REF,
    inline,
    run,
    scalar,
    thread_in_block,
)
from jaxmask._src.backends.gpu.sm80 import threads
from jaxmask._src.backends.gpu.sm80.threads import (
    CHUNK,
    NUMBER,
    Memory,
    Number,
    address,
    pitch,
    terms,
    value,
)


def buffer(*shape: int, dtype: DTypeLike) -> Any:
    """A spare chunk in each row puts the same columns of 8 rows into different banks."""
    return plgpu.SMEM((*shape[:-1], shape[-1] + CHUNK // jnp.dtype(dtype).itemsize), dtype)


def contents(buffer: Ref) -> Ref:
    """Without the spare chunks."""
    return buffer.at[:, pl.ds(0, buffer.shape[1] - CHUNK // buffer.dtype.itemsize)]


class Copy(NamedTuple):
    """What lies past the source's edges arrives as zeros, and so does padding, whatever it is."""

    source: Ref  # `(tokens, dim)`. A row is whole chunks.
    first_row: Array | int
    destination: Ref  # The `contents` of a buffer.
    real: Ref | None = None  # Zero for the tokens that are padding, in whole tiles.
    may_have_padding: Array | bool = True
    is_operand: bool = True  # Of an MMA.

    def start(self, warpgroups: int) -> None:
        share, length = _Share.of(self.destination, warpgroups), self.source.shape[0]
        is_ragged, width = (
            length % share.rows != 0,
            self.source.shape[1] * self.source.dtype.itemsize,
        )

        def copy(_: Any, source: Memory, destination: Memory, first: Number, *flags: Any) -> None:
            with share.place() as (row, byte):
                pointers = address(destination, row, byte), address(source, first + row, byte)
                for down in share.downs:
                    token = first + row + down
                    is_absent = [token >= length] if is_ragged else []
                    is_absent += [_is_padding(token, *flags)] if flags else []
                    for across in share.acrosses:
                        is_beyond = [byte >= width - across] * (
                            across + share.acrosses.step > width
                        )
                        reasons = is_absent + is_beyond
                        zeroing = [value(functools.reduce(or_, reasons))] if reasons else []
                        to, of = (down * pitch(x) + across for x in (destination, source))
                        ptx = f"cp.async.cg.shared.global [$0 + {to}], [$1 + {of}], {CHUNK}"
                        run(ptx + (", $2;" if zeroing else ";"), *pointers, *zeroing)

        flags = () if self.real is None else (self.real, jnp.int32(self.may_have_padding))
        types = INPUT, REF, NUMBER, *(INPUT, NUMBER)[: len(flags)]
        inline(copy, types)(self.source, self.destination, jnp.int32(self.first_row), *flags)

    def settle(self, warpgroups: int) -> None:
        """Makes the terms. It needs only the thread's own copies to have landed."""
        if self.destination.dtype != jnp.float32 or not self.is_operand:
            return
        share = _Share.of(self.destination, warpgroups)

        def split(_: Any, tile: Memory) -> None:
            with share.place() as (row, byte):
                for down in share.downs:
                    _split(tile, row, byte, [down * pitch(tile) + n for n in share.acrosses])

        inline(split, (REF,))(self.destination)


class _Share(NamedTuple):
    """How threads share out a tile's chunks. Neighbours take a cache line, if a row has one."""

    rows: int
    in_row: int  # Threads.
    downs: range  # From a thread's first row and byte to each of its others.
    acrosses: range

    @classmethod
    def of(cls, tile: Ref, warpgroups: int) -> "_Share":
        rows, chunks = tile.shape[0], tile.shape[1] * tile.dtype.itemsize // CHUNK
        count = 128 * warpgroups
        in_row = math.gcd(chunks, pl.next_power_of_2(max(8, count // rows)))
        downs, acrosses = range(0, rows, count // in_row), range(0, chunks * CHUNK, in_row * CHUNK)
        return cls(rows, in_row, downs, acrosses)

    @contextlib.contextmanager
    def place(self) -> Iterator[tuple[Number, Number]]:
        """A thread's first row and byte. In a small tile some threads have none, and stay out."""
        thread, is_small = thread_in_block(), self.downs.step > self.rows
        row, byte = thread >> self.in_row.bit_length() - 1, (thread & self.in_row - 1) * CHUNK
        with mgpu.when(value(row < self.rows)) if is_small else contextlib.nullcontext():
            yield row, byte


def _is_padding(token: Number, real: Memory, may_be: Number) -> Number:
    """Most tiles have none, and wait for no load."""
    ptx = "{ .reg .b32 n; mov.b32 n, 1; @$2 ld.global.nc.b32 n, [$1]; mov.b32 $0, n; }"
    flag = run(ptx, address(real, 0, token * 4), value(may_be != 0), result_types=threads.word())
    return scalar(flag) == 0


def _split(tile: Memory, row: Number, byte: Number, offsets: list[int]) -> None:
    """Two neighbouring threads hold the 8 numbers, and write over each other's."""
    own, halves = address(tile, row, byte), address(tile, row, byte - ((byte & CHUNK) >> 1))
    load, floats = "ld.shared.v4.f32 {$0, $1, $2, $3}", [ir.F32Type.get()] * 4
    chunks = [run(f"{load}, [$4 + {offset}];", own, result_types=floats) for offset in offsets]
    mgpu_utils.warp_barrier()
    for offset, x in zip(offsets, chunks, strict=True):
        for term, words in enumerate(zip(terms(*x[:2]), terms(*x[2:]), strict=True)):
            run(f"st.shared.v2.b32 [$0 + {offset + term * CHUNK}], {{$1, $2}};", halves, *words)


def commit() -> None:
    """Ends a group of copies."""
    threads.emit("cp.async.commit_group;")


def wait(pending: int) -> None:
    """Until the thread's groups have landed, but for the latest few."""
    threads.emit(f"cp.async.wait_group {pending};")

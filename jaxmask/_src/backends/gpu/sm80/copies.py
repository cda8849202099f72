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

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxmask._src.backends.gpu.common import threads
from jaxmask._src.backends.gpu.common.fragments import WARP, Ref
from jaxmask._src.backends.gpu.common.intrinsics import (
    INPUT,
    REF,
    inline,
    run,
    scalar,
)
from jaxmask._src.backends.gpu.common.threads import (
    CHUNK,
    NUMBER,
    Memory,
    Number,
    Register,
    address,
    pitch,
    terms,
    value,
)
from jaxmask._src.backends.gpu.sm80.pages import Pages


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
    scales: Ref | None = None  # `(tokens, 1)`, for 8 bits. They go into the spare chunks.
    pages: Pages | None = None  # Then the source's rows are the slots of a pool.
    page_size: int = 0
    chunk: int = CHUNK

    def start(self, copiers: int) -> None:
        """So many threads share it out."""
        self._start(self.share(copiers))
        if self.scales is not None:
            of_scales = self._replace(source=self.scales, chunk=4)
            share = _Share.of(self.destination.shape[0], 4, 4, copiers)
            of_scales._start(share, ahead=self.destination.shape[1])

    def _start(self, share: "_Share", ahead: int = 0) -> None:
        """Each row lands so many bytes `ahead`."""
        slots, dim = self.source.shape
        length = self.pages.table.shape[0] * self.page_size if self.pages else slots
        width = dim * self.source.dtype.itemsize
        hint = "" if self.scales is None else ".L2::128B"  # 8 bits are read 4% faster with it.

        def copy(_: Any, own: Any, tile: Memory, first: Number, may_have_padding: Number) -> None:
            source, real, pages = own
            with share.place() as (row, byte):
                tokens = [first + row + down for down in share.downs]
                found = [pages and pages.find(x, self.page_size, slots) for x in tokens]
                target, start = address(tile, row, byte), address(source, first + row, byte)
                for down, token, slot in zip(share.downs, tokens, found, strict=True):
                    is_absent = [token >= length] * (length % share.rows != 0)
                    is_absent += [_is_padding(token, real, may_have_padding)] if real else []
                    of = (slot.address(source, byte), 0) if slot else (start, down * pitch(source))
                    for across in share.acrosses:
                        may_end = across + share.acrosses.step > width
                        is_beyond = [byte >= width - across] * may_end
                        to = target, down * pitch(tile) + across + ahead
                        ends = to, (of[0], of[1] + across)
                        _start_chunk(*ends, self.chunk, is_absent + is_beyond, hint)

        inputs = self.source, self.real, self.pages
        types = jax.tree.map(lambda _: INPUT, inputs, is_leaf=_is_ref), REF, NUMBER, NUMBER
        numbers = jnp.int32(self.first_row), jnp.int32(self.may_have_padding)
        inline(copy, types)(inputs, self.destination, *numbers)

    def settle(self, copiers: int) -> None:
        """Makes the terms. It needs only the warp's own copies to have landed."""
        share = self.share(copiers)

        def settle(_: Any, tile: Memory) -> None:
            with share.place() as (row, byte):
                for down in share.downs:
                    _split(tile, row, byte, [down * pitch(tile) + n for n in share.acrosses])

        if self.destination.dtype == jnp.float32 and self.is_operand:
            inline(settle, (REF,))(self.destination)

    def share(self, copiers: int) -> "_Share":
        rows, dim = self.destination.shape
        return _Share.of(rows, dim * self.source.dtype.itemsize, self.chunk, copiers)


def _is_ref(x: Any) -> bool:
    return hasattr(x, "shape")


def _start_chunk(
    to: tuple[Register, int],
    of: tuple[Register, int],
    size: int,
    is_absent: list[Number],
    hint: str,
) -> None:
    """Each end is a pointer and an offset. With any reason for absence, it gives zeros."""
    zeroing = [value(functools.reduce(or_, is_absent))] if is_absent else []
    kind = "cg" if size == CHUNK else "ca"
    ptx = f"cp.async.{kind}.shared.global{hint} [$0 + {to[1]}], [$1 + {of[1]}], {size}"
    run(ptx + (", $2;" if zeroing else ";"), to[0], of[0], *zeroing)


class _Share(NamedTuple):
    """How threads share out a tile's chunks. Neighbours take a cache line, if a row has one."""

    rows: int
    in_row: int  # Threads.
    downs: range  # From a thread's first row and byte to each of its others.
    acrosses: range

    @classmethod
    def of(cls, rows: int, width: int, chunk: int, copiers: int) -> "_Share":
        in_row = math.gcd(width // chunk, pl.next_power_of_2(max(8, copiers // rows)))
        return cls(rows, in_row, range(0, rows, copiers // in_row), range(0, width, in_row * chunk))

    @contextlib.contextmanager
    def place(self) -> Iterator[tuple[Number, Number]]:
        """A thread's first row and byte. In a small tile some threads have none, and stay out."""
        thread = threads.thread_in_team(by_warp=self.downs.step * self.in_row == WARP)
        is_small = self.downs.step > self.rows
        row = thread >> self.in_row.bit_length() - 1
        byte = (thread & self.in_row - 1) * (self.acrosses.step // self.in_row)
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

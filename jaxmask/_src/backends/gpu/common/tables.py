"""The two kinds of table that a kernel reads for each pair, and their gradients in float32.

Call the four functions of inline code through the module, where tests put stand-ins.
"""

import functools
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jaxtyping import Array, Float, Int32, Shaped

from jaxmask._src.backends.gpu.common.fragments import LANES, MATRIX, ROWS, Ref
from jaxmask._src.backends.gpu.common.fusing import on_tile
from jaxmask._src.backends.gpu.common.intrinsics import (
    INPUT,
    REF,
    array_type,
    filled,
    inline,
    run,
    thread_in_block,
)
from jaxmask._src.backends.gpu.common.tile import Tile
from jaxmask._src.core.arrays import round_up, shared_index
from jaxmask._src.core.pytree import pytree, static
from jaxmask._src.tracing.program import Program

_MARGIN = 256  # No tile reaches further past the last token.
_LOOKUP_SUMS = 1 << 21  # A small table's gradient gets copies, or adds would queue at its entries.


@pytree
class ByDistance:
    """A value for each `j - i`, from `1 - T` on, between two margins."""

    values: Float[Array, "#batch #heads distances"]
    q_len: int = static()
    kv_len: int = static()

    @classmethod
    def of(cls, values: Float[Array, "#batch #heads T+S-1"], q_len: int) -> Self:
        padded = jnp.pad(values, [(0, 0), (0, 0), (_MARGIN, _MARGIN)])
        return cls(padded, q_len, values.shape[2] + 1 - q_len)

    def load(self, tile: Tile, _: Sequence[Array] = ()) -> Float[Array, "rows columns"]:
        ahead, own = tile.first_column - tile.first_row, shared_index(self.values, tile.where)
        least = 1 - tile.width - ahead if tile.by_key else 1 - ROWS + ahead
        window = pl.ds(least + (_MARGIN + self.q_len - 1), ROWS + tile.width - 1)
        return load_diagonals(self.values.at[*own, window], tile.by_key)

    def zero_sums(self) -> Float[Array, "#batch #heads strips 64"]:
        """For a transposed tile: a strip has 8 distances from each of 8 keys."""
        strips = (self._keys + round_up(self.q_len, _MARGIN)) // LANES
        return jnp.zeros((*self.values.shape[:2], strips, LANES**2), jnp.float32)

    def add(self, sums: Ref, gradient: Array, tile: Tile, _: Sequence[Array]) -> None:
        first = tile.first_column - tile.first_row + (self._keys + LANES - ROWS)
        own = pl.ds(first >> 3, (tile.width + ROWS) // LANES - 1)
        add_diagonals(sums.at[*shared_index(sums, tile.where), own], gradient)

    def collect(self, sums: Array) -> Float[Array, "#batch #heads T+S-1"]:
        lead, count = sums.shape[:2], self.q_len + self.kv_len - 1
        by_key = sums.reshape(*lead, -1, 2, 8, 4).transpose(0, 1, 4, 2, 5, 3).reshape(*lead, 8, -1)
        by_key = jnp.pad(by_key, [(0, 0), (0, 0), (0, 0), (0, 8)])
        first = self._keys + 1 - self.kv_len
        return jnp.stack([by_key[:, :, n, first + n :][..., :count] for n in range(8)]).sum(0)[
            ..., ::-1
        ]

    @property
    def _keys(self) -> int:
        return round_up(self.kv_len, _MARGIN)


@pytree
class Lookup:
    """A flat table, and how a pair finds its entry from `i`, `j` and the operands before it."""

    values: Shaped[Array, "#batch entries"]  # Float32 or int32.
    index: Program = static()

    def load(self, tile: Tile, known: Sequence[Array]) -> Shaped[Array, "rows columns"]:
        own = self.values.at[shared_index(self.values, tile.where[:1])]
        return gather(own, self._entries(tile, known))

    def zero_sums(self) -> Float[Array, "#batch groups 8 entries"]:
        batch, entries = self.values.shape
        groups = min(128, max(1, _LOOKUP_SUMS // (8 * self.values.size)))
        return jnp.zeros((batch, groups, 8 if groups > 1 else 1, entries), jnp.float32)

    def add(self, sums: Ref, gradient: Array, tile: Tile, known: Sequence[Array]) -> None:
        group = lax.rem(jnp.int32(lax.axis_index("block")), jnp.int32(sums.shape[1]))
        own = sums.at[*shared_index(sums, tile.where[:1]), group]
        scatter_add(own, self._entries(tile, known), gradient)

    def collect(self, sums: Array) -> Float[Array, "#batch entries"]:
        return sums.sum((1, 2))

    def _entries(self, tile: Tile, known: Sequence[Array]) -> Int32[Array, "rows columns"]:
        def find(*scalars: Array) -> Array:
            typed = (x.astype(own.dtype) for x, own in zip(scalars, self.index.inputs, strict=True))
            return self.index(*typed)[0]

        entries = on_tile(find, *known[: len(self.index.inputs)])
        return entries if entries.ndim else tile.spread(entries)


Table = ByDistance | Lookup


def load_diagonals(window: Ref, is_reversed: bool) -> Float[Array, "rows columns"]:
    """A pair gets `window[63 + column - row]`, counted from the end if it `is_reversed`."""
    shape, f32 = (ROWS, window.shape[0] + 1 - ROWS), jnp.float32

    def load(_: Any, window: Any) -> Any:
        thread, sign = thread_in_block(), -1 if is_reversed else 1
        ahead = (thread & 3) * 2 - (thread >> 5 & 3) * 16 - (thread >> 2 & 7)
        own = _pointer(window, ahead * sign + (shape[1] if is_reversed else ROWS) - 1)

        @functools.cache  # A thread's second row has the first one's values, a strip later.
        def at(distance: int) -> Any:
            ptx = f"ld.global.nc.f32 $0, [$1 + {4 * sign * distance}];"
            return run(ptx, own, result_types=ir.F32Type.get())

        places = np.ndindex(shape[1] // LANES, 2)
        pairs = [[at(LANES * (strip - half) + n) for n in range(2)] for strip, half in places]
        return filled(ir.F32Type.get(), shape, MATRIX, pairs)

    return inline(load, (INPUT,), array_type(shape, f32, MATRIX))(window)


def add_diagonals(sums: Ref, x: Float[Array, "rows columns"]) -> None:
    """Adds each group of 8 rows atomically, a strip earlier than the one before. See `collect`."""

    def add(_: Any, sums: Any, x: Any) -> None:
        thread, (upper, lower) = thread_in_block(), x.registers.reshape(-1, 2).T
        own = _pointer(sums, (3 - (thread >> 5 & 3)) * 128 + (thread & 31))
        strips = [lower[0], *map(arith.addf, upper[:-1], lower[1:]), upper[-1]]
        for n, number in enumerate(_numbers(strips)):
            run(f"red.global.add.f32 [$0 + {128 * n}], $1;", own, number)

    inline(add, (REF, MATRIX))(sums, x)


def gather(table: Ref, entries: Int32[Array, "rows columns"]) -> Shaped[Array, "rows columns"]:
    def load(_: Any, table: Any, entries: Any) -> Any:
        dtype, start = table.type.element_type, mgpu_utils.memref_ptr(table)
        ptx = "{ .reg .b64 place; mad.wide.s32 place, $2, 4, $1; ld.global.nc.b32 $0, [place]; }"
        places = _numbers(entries.registers.flat)
        found = [mgpu_utils.inline_ptx(ptx, start, n, result_types=dtype) for n in places]
        return filled(
            dtype, entries.shape, MATRIX, [found[n : n + 2] for n in range(0, len(found), 2)]
        )

    return inline(load, (INPUT, MATRIX), array_type(entries.shape, table.dtype, MATRIX))(
        table, entries
    )


def scatter_add(copies: Ref, entries: Int32[Array, "rows columns"], x: Array) -> None:
    """Adds atomically, to one of the copies. A thread first sums its run of equal entries."""
    ptx = (
        "{ .reg .pred ends, adds; .reg .b64 place; .reg .f32 kept; setp.ne.s32 ends, $2, $3; "
        "setp.neu.and.f32 adds, $4, 0f00000000, ends; mad.wide.s32 place, $2, 4, $1; "
        "@adds red.global.add.f32 [place], $4; selp.f32 kept, 0f00000000, $4, ends; "
        "add.f32 $0, kept, $5; }"
    )

    def add(_: Any, copies: Any, entries: Any, x: Any) -> None:
        count, size = copies.type.shape
        own = _pointer(copies, (thread_in_block() >> 2 & count - 1) * size)
        places, values = (_numbers(n.registers.reshape(-1, 2).T.flat) for n in (entries, x))
        total, later = values[0], [*places[1:], mgpu.c(-1, entries.mlir_dtype)]
        for step in zip(places, later, [*values[1:], total], strict=True):
            total = run(ptx, own, *step[:2], total, step[2], result_types=x.mlir_dtype)

    inline(add, (REF, MATRIX, MATRIX))(copies, entries, x)


def _numbers(pairs: Any) -> list[Any]:
    return [vector.extract(pair, [], [n]) for pair in pairs for n in range(2)]


def _pointer(ref: Any, offset: Any) -> Any:
    start = mgpu_utils.memref_ptr(ref)
    return mgpu_utils.getelementptr(start, [offset.registers.item()], ref.type.element_type)

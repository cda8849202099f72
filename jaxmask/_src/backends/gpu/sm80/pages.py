"""Finds a sequence's tokens in a pool of pages."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.mlir.dialects import arith
from jaxtyping import Array, Int32

from jaxmask._src.backends.gpu.common import threads
from jaxmask._src.backends.gpu.common.fragments import Ref
from jaxmask._src.backends.gpu.common.intrinsics import run, scalar
from jaxmask._src.backends.gpu.common.threads import Memory, Number, Register, address, value


def nans(size: int) -> Int32[Array, "words"]:
    """So many bytes that are NaN in every float dtype."""
    return jnp.full(size // 4, -1, jnp.int32)


class Pages(NamedTuple):
    table: Ref  # One sequence's.
    nans: Ref  # What a page that has been freed holds.

    def find(self, token: Number, page_size: int, pool: int) -> "Slot":
        """In inline code. `pool` is the number of slots."""
        size = value(token * 0 + page_size)
        column, within = (scalar(x(value(token), size)) for x in (arith.divui, arith.remui))
        entry = address(self.table, 0, column.min(self.table.type.shape[0] - 1) * 4)
        page = scalar(run("ld.global.nc.b32 $0, [$1];", entry, result_types=threads.word()))
        return Slot(page.min(pool // page_size - 1) * page_size + within, page < 0, self.nans)


class Slot(NamedTuple):
    row: Number
    is_freed: Number
    nans: Memory

    def address(self, matrix: Memory, byte: Number) -> Register:
        own = address(matrix, self.row, byte)
        return arith.select(value(self.is_freed), address(self.nans, 0, byte), own)

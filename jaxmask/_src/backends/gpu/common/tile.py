"""One warpgroup's tile of scores: where it lies, and what is stored for it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int32, Shaped

from jaxmask._src.backends.gpu.common import fragments, thread_order
from jaxmask._src.backends.gpu.common.fragments import LANES, MATRIX, ROWS, Ref
from jaxmask._src.core.arrays import Where, shared_index
from jaxmask._src.core.sizes import INT_MAX
from jaxmask._src.terms.terms import Term, band

# A thread holds two neighbours of every 8 columns. These bits of a column say which two; without
# them a column is a constant, and needs no register.
_THREAD_BITS = 0b110


def load_rows(values: Ref, where: Where, first_row: Array) -> Shaped[Array, "rows"]:
    return fragments.load_per_row(values.at[*shared_index(values, where), pl.ds(first_row, ROWS)])


class Tile(NamedTuple):
    where: Where
    first_row: Array
    first_column: Array
    width: int
    by_key: bool = False
    rows_per_query: int = 1  # More if heads are packed into the rows.
    by_warp: bool = False  # Whether each warp has its own, in which its rows are the first.

    @property
    def rows(self) -> Any:
        return pl.ds(self.first_row, ROWS)

    @property
    def columns(self) -> Any:
        return pl.ds(self.first_column, self.width)

    def is_in_band(self, term: Term) -> Array:
        """Whether it meets the term's static bounds on `column - row`."""
        low, high = (int(min(max(x, -INT_MAX), INT_MAX)) for x in band(term))
        ahead = self.first_column - self.first_row
        return (ahead + self.width > low) & (ahead - ROWS < high)

    def spread(self, x: Array, *axes: int) -> Shaped[Array, "rows columns"]:
        return plgpu.layout_cast(lax.broadcast_in_dim(x, (ROWS, self.width), axes), MATRIX)

    def pairs(self, values: Ref) -> Shaped[Array, "rows columns"]:
        """Loads from an array that `laid_out` gave, unless that has been done."""
        if values.ndim == 2:
            return values
        if values.ndim == 5:
            return thread_order.load(self.strips(values), self.by_warp)
        lead = shared_index(values, self.where)
        match values.shape[2:]:
            case (1, 1):
                return self.spread(values[*lead, 0, 0])
            case (_, 1):
                return self.spread(fragments.load_per_row(values.at[*lead, self.rows, 0]), 0)
            case (1, _):
                return self.spread(fragments.load_per_column(values.at[*lead, 0, self.columns]), 1)
        own = values.at[*lead, self.rows, self.columns]
        return plgpu.load(own, layout=MATRIX, optimized=False)

    def strips(self, values: Ref) -> Ref:
        """The tile's part of an array in `thread_order`."""
        band = 0 if self.by_warp else self.first_row >> 6
        own = band, pl.ds(self.first_column >> 3, self.width // LANES)
        return values.at[*shared_index(values, self.where), *own]

    def split_columns(self) -> tuple[Int32[Array, "rows columns"], Int32[Array, "rows columns"]]:
        """Each column's place in the tile, as the thread's part and a constant part."""
        column = plgpu.broadcasted_iota(jnp.int32, (ROWS, self.width), 1, layout=MATRIX)
        return column & _THREAD_BITS, column & ~_THREAD_BITS

    def moved(self, queries: Array, keys: Array) -> "Tile":
        down, across = (keys, queries) if self.by_key else (queries * self.rows_per_query, keys)
        return self._replace(
            first_row=self.first_row + down, first_column=self.first_column + across
        )

    def indices(self) -> tuple[Int32[Array, "rows columns"], Int32[Array, "rows columns"]]:
        """The query's and the key's index of each pair."""
        row = plgpu.broadcasted_iota(jnp.int32, (ROWS, self.width), 0, layout=MATRIX)
        of_thread, constant = self.split_columns()
        # The zero keeps the sums in this order, so that no table of them is hoisted and spilled.
        zero = fragments.opaque_zero(self.first_column >> 1)
        row = ((self.first_row + (row & ~8)) ^ zero) + (row & 8)  # A thread's rows are 8 apart.
        column = ((self.first_column + of_thread) ^ zero) + constant
        if self.rows_per_query > 1:
            row = lax.div(row, jnp.full_like(row, self.rows_per_query))
        return (column, row) if self.by_key else (row, column)

"""One warpgroup's tile of scores: where it lies, what is stored for it, and its mask."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int32, Shaped

from jaxmask._arrays import Where, pad_pairs, shared_index
from jaxmask._backends.hopper.fragments import MATRIX, ROWS, Ref, load_per_column, load_per_row
from jaxmask._masks import bits
from jaxmask._masks.terms import Term
from jaxmask._planning.tile_shapes import TileShape
from jaxmask._planning.walk import Walk, must_check
from jaxmask._scores.scoring import Scoring

# A thread holds two neighbours of every 8 columns. These bits of a column say which two; without
# them a column is a constant, and needs no register.
_THREAD_BITS = 0b110


def laid_out(scoring: Scoring, shape: TileShape) -> Scoring:
    """`scoring` with its arrays turned and padded as `Tile.pairs` reads them."""

    def lay_out(x: Array) -> Array:
        x = x.astype(jnp.int32) if x.dtype == bool else x
        return pad_pairs(x.swapaxes(2, 3) if shape.by_key else x, shape.rows, shape.columns)

    return scoring.map_pairs(lay_out)


def load_rows(values: Ref, where: Where, first_row: Array) -> Shaped[Array, "rows"]:
    return load_per_row(values.at[*shared_index(values, where), pl.ds(first_row, ROWS)])


class Tile(NamedTuple):
    where: Where
    first_row: Array
    first_column: Array
    width: int
    by_key: bool = False
    rows_per_query: int = 1  # More if heads are packed into the rows.

    @property
    def rows(self) -> Any:
        return pl.ds(self.first_row, ROWS)

    @property
    def columns(self) -> Any:
        return pl.ds(self.first_column, self.width)

    def spread(self, x: Array, *axes: int) -> Shaped[Array, "rows columns"]:
        return plgpu.layout_cast(lax.broadcast_in_dim(x, (ROWS, self.width), axes), MATRIX)

    def pairs(self, values: Ref) -> Shaped[Array, "rows columns"]:
        """Loads from an array that broadcasts to `(batch, heads, rows, columns)`."""
        lead = shared_index(values, self.where)
        match values.shape[2:]:
            case (1, 1):
                return self.spread(values[*lead, 0, 0])
            case (_, 1):
                return self.spread(load_per_row(values.at[*lead, self.rows, 0]), 0)
            case (1, _):
                return self.spread(load_per_column(values.at[*lead, 0, self.columns]), 1)
        own = values.at[*lead, self.rows, self.columns]
        return plgpu.load(own, layout=MATRIX, optimized=False)

    def split_columns(self) -> tuple[Int32[Array, "rows columns"], Int32[Array, "rows columns"]]:
        """Each column's place in the tile, as the thread's part and a constant part."""
        column = plgpu.broadcasted_iota(jnp.int32, (ROWS, self.width), 1, layout=MATRIX)
        return column & _THREAD_BITS, column & ~_THREAD_BITS

    def indices(self) -> tuple[Int32[Array, "rows columns"], Int32[Array, "rows columns"]]:
        """The query's and the key's index of each pair."""
        row = plgpu.broadcasted_iota(jnp.int32, (ROWS, self.width), 0, layout=MATRIX)
        of_thread, constant = self.split_columns()
        row, column = self.first_row + row, (self.first_column + of_thread) + constant
        if self.rows_per_query > 1:
            row = lax.div(row, jnp.full_like(row, self.rows_per_query))
        return (column, row) if self.by_key else (row, column)


class TileMask:
    """The mask of one tile. Make it before waiting for the scores: it starts loading its bits."""

    def __init__(self, walk: Walk, tile: Tile, ticket: Array, span: Term | None = None) -> None:
        """`span` is the walk's first clause, if its rows are in registers already."""
        self._tile, self._ticket, self._span = tile, ticket, span
        self._clauses = [clause.map(bits=self._load_words) for clause in walk.clauses]

    def apply(self, scores: Float[Array, "rows columns"], fill: float = -jnp.inf) -> Array:
        for clause in range(len(self._clauses)):
            hide = functools.partial(self._hide, clause, fill)
            scores = lax.cond(must_check(self._ticket, clause), hide, lambda same: same, scores)
        return scores

    def _hide(self, clause: int, fill: float, scores: Array) -> Array:
        tile, term = self._tile, self._span
        if clause or term is None:
            term = self._clauses[clause].map(
                rows=lambda x: load_rows(x, tile.where, tile.first_row)
            )

        def columns(values: Ref) -> Array:
            own = values.at[*shared_index(values, tile.where), tile.columns]
            return tile.spread(load_per_column(own), 1)

        term = term.map(rows=lambda x: tile.spread(x, 0), columns=columns, bits=self._unpack)
        of_thread, constant = tile.split_columns()
        return jnp.where(term.visible(tile.first_column + of_thread, constant), scores, fill)

    def _load_words(self, words: Ref) -> list[Int32[Array, "rows"]]:
        tile, layout = self._tile, bits.layout(words.shape[2] * bits.WORD)
        _, first = layout.coordinates(tile.first_column)
        lead = shared_index(words, tile.where)
        count = tile.width // bits.WORD
        return [load_per_row(words.at[*lead, first + n, tile.rows]) for n in range(count)]

    def _unpack(self, words: list[Int32[Array, "rows"]]) -> Bool[Array, "rows columns"]:
        narrow = self._tile._replace(width=bits.WORD)
        of_thread, constant = narrow.split_columns()
        pieces = jax.tree.map(lambda x: (narrow.spread(x, 0) >> of_thread) & (1 << constant), words)
        return jnp.concatenate(pieces, axis=1) != 0

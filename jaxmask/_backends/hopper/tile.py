"""One warpgroup's tile of scores: where it lies, what is stored for it, and its mask."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int32, Shaped

from jaxmask._arrays import Where, pad_pairs, shared_index
from jaxmask._backends.hopper import intrinsics
from jaxmask._backends.hopper.fragments import (
    LANES,
    MATRIX,
    ROWS,
    Ref,
    load_per_column,
    load_per_row,
    opaque_zero,
)
from jaxmask._masks import bits
from jaxmask._masks.terms import AllOf, AnyOf, Term, only_spans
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
        zero = opaque_zero(self.first_column >> 1)
        row = ((self.first_row + (row & ~8)) ^ zero) + (row & 8)  # A thread's rows are 8 apart.
        column = ((self.first_column + of_thread) ^ zero) + constant
        if self.rows_per_query > 1:
            row = lax.div(row, jnp.full_like(row, self.rows_per_query))
        return (column, row) if self.by_key else (row, column)


class ThreadSpan(NamedTuple):
    """For each row, the part of a span that a thread holds, counting only the thread's columns."""

    start: Int32[Array, "rows lanes"]
    stop: Int32[Array, "rows lanes"]

    def word(self, tile: Tile) -> Int32[Array, "rows lanes"]:
        """A bit for each of the thread's columns in `tile`."""

        def from_on(edge: Array) -> Array:
            ahead = jnp.maximum(edge - (tile.first_column >> 2), 0)
            return jnp.where(ahead < bits.WORD, -1 << ahead, 0)

        return from_on(self.start) & ~from_on(self.stop)


def load_span(span: Any, where: Where, first_row: Array) -> ThreadSpan:
    narrow = Tile(where, first_row, jnp.int32(0), LANES)

    def count_before(column: Array) -> Array:
        ahead = narrow.spread(column, 0) - intrinsics.column_of_thread(LANES)
        return 2 * (ahead >> 3) + jnp.minimum(ahead & 7, 2)

    first, last = (load_rows(x, where, first_row) for x in (span.first, span.last))
    return ThreadSpan(count_before(first), count_before(last + 1))


class TileMask:
    """The mask of one tile. Make it before waiting for the scores: it starts loading its bits."""

    def __init__(
        self, walk: Walk, tile: Tile, ticket: Array, span: ThreadSpan | None = None
    ) -> None:
        """`span` is the walk's first clause, if it is in registers already."""
        self._tile, self._ticket, self._span = tile, ticket, span
        self._clauses = [clause.map(bits=self._load_words) for clause in walk.clauses]

    def apply(self, scores: Float[Array, "rows columns"], fill: float = -jnp.inf) -> Array:
        for clause in range(len(self._clauses)):
            hide = functools.partial(self._hide, clause, fill)
            scores = lax.cond(must_check(self._ticket, clause), hide, lambda same: same, scores)
        return scores

    def _hide(self, clause: int, fill: float, scores: Array) -> Array:
        tile, term = self._tile, self._clauses[clause]
        of_thread, constant = tile.split_columns()
        if only_spans(term):  # As one word a row, they cost half as much as compared pair by pair.
            word = self._word(term) if clause or self._span is None else self._span.word(tile)
            words = jnp.concatenate([word] * (tile.width // LANES), axis=1)
            return jnp.where(words & (1 << ((constant >> 2) | (constant & 1))) != 0, scores, fill)

        def rows(values: Ref) -> Array:
            return tile.spread(load_rows(values, tile.where, tile.first_row), 0)

        def columns(values: Ref) -> Array:
            own = values.at[*shared_index(values, tile.where), tile.columns]
            return tile.spread(load_per_column(own), 1)

        term = term.map(rows=rows, columns=columns, bits=self._unpack)
        return jnp.where(term.visible(tile.first_column + of_thread, constant), scores, fill)

    def _word(self, spans: Term) -> Int32[Array, "rows lanes"]:
        if isinstance(spans, AllOf | AnyOf):
            join = operator.and_ if isinstance(spans, AllOf) else operator.or_
            return functools.reduce(join, map(self._word, spans.terms))
        return load_span(spans, self._tile.where, self._tile.first_row).word(self._tile)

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

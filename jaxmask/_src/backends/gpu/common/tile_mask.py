"""Hides the pairs of a tile that the clauses in its block list entry may hide."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxmask._src.backends.gpu.common import intrinsics
from jaxmask._src.backends.gpu.common.fragments import LANES, Ref, load_per_column, load_per_row
from jaxmask._src.backends.gpu.common.fusing import on_tile
from jaxmask._src.backends.gpu.common.tile import Tile, load_rows
from jaxmask._src.core.arrays import Where, shared_index, tile_count
from jaxmask._src.core.sizes import INT_MAX
from jaxmask._src.planning.block_list import BlockList, must_check
from jaxmask._src.terms import bits
from jaxmask._src.terms.terms import AllOf, AnyOf, Term, only_spans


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
    strip = Tile(where, first_row, jnp.int32(0), LANES)

    def count_before(column: Array) -> Array:
        ahead = strip.spread(column, 0) - intrinsics.column_of_thread(LANES)
        return 2 * (ahead >> 3) + jnp.minimum(ahead & 7, 2)

    first, last = (load_rows(x, where, first_row) for x in (span.first, span.last))
    return ThreadSpan(count_before(first), count_before(last + 1))


class _Lists:
    """Stands for a tile's lists, and loads the entries that are asked for."""

    def __init__(self, load: Callable[[Ref], Array], lists: Ref) -> None:
        self._load, self._lists, self.shape = load, lists, lists.shape

    def __getitem__(self, index: Any) -> Int32[Array, "rows columns"]:
        return self._load(self._lists.at[index])


class TileMask:
    """The mask of one tile. Make it before waiting for the scores: it starts loading its bits."""

    def __init__(
        self, block_list: BlockList, tile: Tile, entry: Array, span: ThreadSpan | None = None
    ) -> None:
        """`span` is the block list's first clause, if it is in registers already."""
        self._tile, self._entry, self._span = tile, entry, span
        loads = {"bits": self._load_words, "band": functools.partial(self._load_words, wraps=True)}
        self._clauses = [clause.map(**loads) for clause in block_list.clauses]

    def apply(self, scores: Float[Array, "rows columns"], fill: float = -jnp.inf) -> Array:
        for clause in range(len(self._clauses)):
            hide = functools.partial(self._hide, clause, fill)
            scores = lax.cond(must_check(self._entry, clause), hide, lambda same: same, scores)
        return scores

    def _hide(self, clause: int, fill: float, scores: Array) -> Array:
        tile, term = self._tile, self._clauses[clause]
        of_thread, constant = tile.split_columns()
        if only_spans(term):  # One word a row is cheaper than comparing pair by pair.
            word = self._word(term) if clause or self._span is None else self._span.word(tile)
            words = jnp.concatenate([word] * (tile.width // LANES), axis=1)
            return jnp.where(words & (1 << ((constant >> 2) | (constant & 1))) != 0, scores, fill)

        def rows(values: Ref) -> Array:
            return tile.spread(load_rows(values, tile.where, tile.first_row), 0)

        def columns(values: Ref) -> Array:
            own = values.at[*shared_index(values, tile.where), tile.columns]
            return tile.spread(load_per_column(own), 1)

        words = {"bits": self._unpack, "band": self._unpack}
        term = term.map(rows=rows, columns=columns, **words, lists=_Lists, apply=on_tile)
        return jnp.where(term.visible(tile.first_column + of_thread, constant), scores, fill)

    def _word(self, spans: Term) -> Int32[Array, "rows lanes"]:
        if isinstance(spans, AllOf | AnyOf):
            join = operator.and_ if isinstance(spans, AllOf) else operator.or_
            return functools.reduce(join, map(self._word, spans.terms))
        return load_span(spans, self._tile.where, self._tile.first_row).word(self._tile)

    def _load_words(self, words: Ref, wraps: bool = False) -> list[Int32[Array, "rows"]]:
        tile, lead = self._tile, shared_index(words, self._tile.where)
        _, first = bits.layout(INT_MAX if wraps else words.shape[2] * bits.WORD).coordinates(
            tile.first_column
        )

        def load(word: Array) -> Array:
            word = lax.rem(word, jnp.int32(words.shape[2])) if wraps else word
            return load_per_row(words.at[*lead, word, tile.rows])

        own = [load(first + n) for n in range(tile_count(tile.width, bits.WORD))]
        return own if tile.width >= bits.WORD else [own[0] >> (tile.first_column & bits.WORD - 1)]

    def _unpack(self, words: list[Int32[Array, "rows"]]) -> Bool[Array, "rows columns"]:
        strip = self._tile._replace(width=min(self._tile.width, bits.WORD))
        of_thread, constant = strip.split_columns()
        unpacked = [(strip.spread(x, 0) >> of_thread) & (1 << constant) for x in words]
        return jnp.concatenate(unpacked, axis=1) != 0

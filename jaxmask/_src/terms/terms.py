"""Terms: the small language that every mask is translated to once its lengths are known.

A term describes a matrix of rows and columns by arrays that, except for `Bits`, are linear in
the tokens. Rows are queries and columns keys, or the reverse for a kernel that goes key by key.
The planner and the backends know these few classes and nothing of particular masks.

Every array leads with a batch and a head dim, each of size 1 where all share the array.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxmask._src.core.pytree import pytree, static
from jaxmask._src.terms import bits

Transform = Callable[..., Any]
_T = TypeVar("_T")


class Term:
    """Says which pairs of a row and a column are visible."""

    # For each field that holds an array: whether it runs along the rows, the columns or both.
    _axes: ClassVar[dict[str, str]] = {}

    def map(self, **transforms: Transform) -> Self:
        """The same term with its arrays transformed, by kind: rows, columns, bits and band."""
        changed = {
            name: transforms[axis](getattr(self, name))
            for name, axis in self._axes.items()
            if axis in transforms
        }
        return replace(self, **changed)  # pyright: ignore[reportArgumentType]

    def visible(self, origin: Array | int, offset: Array) -> Bool[Array, "..."]:
        """Evaluates a term whose arrays were mapped to shapes that broadcast as a tile.

        A pair's column is `origin + offset`. The two come apart so that a kernel can keep
        `offset` a compile-time constant.
        """
        raise NotImplementedError


@pytree
class Span(Term):
    """Each row sees the columns from `first` to `last`, and none if `last < first`."""

    _axes: ClassVar = {"first": "rows", "last": "rows"}
    first: Int32[Array, "#batch #heads rows"]
    last: Int32[Array, "#batch #heads rows"]
    # Bounds on `column - row`, where known at trace time. They keep planning linear.
    band: tuple[float, float] = static(default=(-float("inf"), float("inf")))
    # Whether an empty row is padding, whose query, key or value may hold anything.
    marks_padding: bool = static(default=False)
    # The ends of the row, "first" and "last", that every row is known to reach unless it is empty.
    anchors: frozenset[str] = static(default=frozenset())

    def visible(self, origin: Array | int, offset: Array) -> Bool[Array, "..."]:
        return (offset >= self.first - origin) & (offset <= self.last - origin)

    def live_rows(self) -> Bool[Array, "#batch #heads rows"]:
        """False for the rows that see nothing."""
        return self.first <= self.last

    def intersect(self, other: "Span") -> "Span":
        return Span(
            jnp.maximum(self.first, other.first),
            jnp.minimum(self.last, other.last),
            (max(self.band[0], other.band[0]), min(self.band[1], other.band[1])),
            self.marks_padding or other.marks_padding,
            self.anchors & other.anchors,
        )

    def unite(self, other: "Span") -> "Span":
        """The union, which is a span only if the two share an anchor."""
        mine, theirs = self.live_rows(), other.live_rows()
        first = jnp.where(mine & (~theirs | (self.first < other.first)), self.first, other.first)
        last = jnp.where(mine & (~theirs | (self.last > other.last)), self.last, other.last)
        band = min(self.band[0], other.band[0]), max(self.band[1], other.band[1])
        marks_padding = self.marks_padding and other.marks_padding
        return Span(first, last, band, marks_padding, self.anchors & other.anchors)


@pytree
class Between(Term):
    """Each row sees the columns whose value is from `low` to `high`. `low` is never negative."""

    _axes: ClassVar = {"low": "rows", "high": "rows", "values": "columns"}
    low: Int32[Array, "#batch #heads rows"]
    high: Int32[Array, "#batch #heads rows"]
    values: Int32[Array, "#batch #heads columns"]

    def visible(self, origin: Array | int, offset: Array) -> Bool[Array, "..."]:
        return (self.values >= self.low) & (self.values <= self.high)


@pytree
class Equal(Term):
    """Each row sees the columns that have its id."""

    _axes: ClassVar = {"row_ids": "rows", "column_ids": "columns"}
    row_ids: Int32[Array, "#batch #heads rows"]
    column_ids: Int32[Array, "#batch #heads columns"]

    def visible(self, origin: Array | int, offset: Array) -> Bool[Array, "..."]:
        return self.row_ids == self.column_ids


@pytree
class Present(Term):
    """Every row sees the columns whose flag is not zero."""

    _axes: ClassVar = {"flags": "columns"}
    flags: Int32[Array, "#batch #heads columns"]

    def visible(self, origin: Array | int, offset: Array) -> Bool[Array, "..."]:
        return self.flags != 0


@pytree
class Bits(Term):
    """One bit for each pair. It is evaluated once `words` are mapped to a tile of bools."""

    _axes: ClassVar = {"words": "bits"}
    words: bits.Words
    marks_padding: bool = static(default=True)  # As for a span.

    def live_rows(self) -> Bool[Array, "#batch #heads rows"]:
        return (self.words != 0).any(2)

    def visible(self, origin: Array | int, offset: Array) -> Bool[Array, "..."]:
        return self.words


@pytree
class BandBits(Bits):
    """Bits for a band of each row, which wrap round its words. Another term hides the rest."""

    _axes: ClassVar = {"words": "band"}
    marks_padding: bool = static(default=False)


@pytree
class Listed(Term):
    """Each query sees the keys whose block is in its list. The queries are the rows or columns."""

    lists: Int32[Array, "#batch #heads n queries"]  # Without repeats, but for -1.
    ids: Int32[Array, "#batch 1 keys"]
    height: int = static()  # So many neighbouring queries have one list.
    width: int | None = static()  # The most keys in a block, if the ids are in order.
    by_key: bool = static()

    def map(self, **transforms: Transform) -> Self:
        """`lists=` takes the queries' transform and the lists, where `vmap` cannot do that."""
        queries, keys = ("columns", "rows") if self.by_key else ("rows", "columns")
        lists, each = self.lists, transforms.get("lists", lambda f, x: jax.vmap(f, 2, 2)(x))
        lists = each(transforms[queries], lists) if queries in transforms else lists
        return replace(self, lists=lists, ids=transforms.get(keys, lambda x: x)(self.ids))

    def visible(self, origin: Array | int, offset: Array) -> Bool[Array, "..."]:
        def differs(n: Array | int) -> Array:
            return self.lists[:, :, n] ^ self.ids

        def closer(n: Array, least: Array) -> Array:
            return jnp.where(least == 0, least, differs(n))

        return lax.fori_loop(1, self.lists.shape[2], closer, differs(0)) == 0


@pytree
class _Combination(Term):
    terms: tuple[Term, ...]

    def map(self, **transforms: Transform) -> Self:
        return replace(self, terms=tuple(term.map(**transforms) for term in self.terms))


@pytree
class AllOf(_Combination):
    """Visible where every one of `terms` is."""

    def visible(self, origin: Array | int, offset: Array) -> Bool[Array, "..."]:
        return functools.reduce(operator.and_, (t.visible(origin, offset) for t in self.terms))


@pytree
class AnyOf(_Combination):
    """Visible where one of `terms` is."""

    def visible(self, origin: Array | int, offset: Array) -> Bool[Array, "..."]:
        return functools.reduce(operator.or_, (t.visible(origin, offset) for t in self.terms))


@pytree
class NoneOf(_Combination):
    """Visible where none of `terms` is."""

    def visible(self, origin: Array | int, offset: Array) -> Bool[Array, "..."]:
        return AnyOf(self.terms).visible(origin, offset) ^ True  # Mosaic GPU cannot lower `~`.


def conjuncts(term: Term) -> tuple[Term, ...]:
    return term.terms if isinstance(term, AllOf) else (term,)


def all_of(terms: Iterable[Term]) -> Term:
    """The intersection, flattened, with all its spans merged into one that comes first."""
    flat = [part for term in terms for part in conjuncts(term)]
    spans = [term for term in flat if isinstance(term, Span)]
    merged: list[Term] = [functools.reduce(Span.intersect, spans)] if spans else []
    merged += [term for term in flat if not isinstance(term, Span)]
    return merged[0] if len(merged) == 1 else AllOf(tuple(merged))


def either(a: Term, b: Term) -> Term:
    """The union; one span where that is certain, as for a prefix language model."""
    if isinstance(a, Span) and isinstance(b, Span) and a.anchors & b.anchors:
        return a.unite(b)
    return AnyOf((a, b))


def real_rows(term: Term) -> Bool[Array, "#batch #heads rows"] | None:
    """False for the rows that `term` marks as padding, or None if it marks none."""
    if isinstance(term, Span | Bits) and term.marks_padding:
        return term.live_rows()
    if isinstance(term, AllOf | AnyOf):
        marked = [real for part in term.terms if (real := real_rows(part)) is not None]
        if isinstance(term, AllOf) and marked:
            return functools.reduce(operator.and_, marked)
        if len(marked) == len(term.terms):
            return functools.reduce(operator.or_, marked)
    return None


def band(term: Term) -> tuple[float, float]:
    """Bounds on `column - row` for the visible pairs, as far as they are known at trace time."""
    if isinstance(term, AllOf | AnyOf):
        lows, highs = zip(*map(band, term.terms), strict=True)
        return (max(lows), min(highs)) if isinstance(term, AllOf) else (min(lows), max(highs))
    return term.band if isinstance(term, Span) else (-float("inf"), float("inf"))


def has_edges(term: Term) -> bool:
    """Whether its `band` hides anything."""
    return band(term) != (-float("inf"), float("inf"))


def is_regular(term: Term) -> bool:
    """Whether the term is a conjunction of comparisons: no union, inverse, bits or lists."""
    return all(isinstance(part, Span | Between | Equal | Present) for part in conjuncts(term))


def only_spans(term: Term) -> bool:
    """Whether the term is made of spans by intersections and unions alone."""
    return (
        all(map(only_spans, term.terms)) if isinstance(term, AllOf | AnyOf) else type(term) is Span
    )


def parts_of(term: Term, *kinds: type[_T]) -> list[_T]:
    parts = jax.tree.leaves(term, is_leaf=lambda part: isinstance(part, kinds))
    return [part for part in parts if isinstance(part, kinds)]


def has_bits(term: Term) -> bool:
    return any(type(part) is Bits for part in parts_of(term, Bits))


def dense(term: Term, rows: int, columns: int) -> Bool[Array, "#batch #heads rows columns"]:
    spread = term.map(
        rows=lambda x: x[..., None],
        columns=lambda x: x[..., None, :],
        bits=lambda words: bits.unpack(words, columns),
        band=lambda words: bits.unpack(bits.wrapped(words, 0, columns), columns),
    )
    visible = spread.visible(0, jnp.arange(columns, dtype=jnp.int32))
    return jnp.broadcast_to(visible, (*visible.shape[:2], rows, columns))


def packed(term: Term, rows: int, columns: int) -> bits.Words:
    def visible_at(column: Array) -> Array:
        spread = term.map(
            rows=lambda x: x[..., None, :],
            columns=lambda x: x[..., column, None],
            bits=lambda words: bits.read(words, column),
            band=lambda words: bits.read(words, column % (words.shape[2] * bits.WORD)),
        )
        visible = spread.visible(0, column[:, None])
        return jnp.broadcast_to(visible, (*visible.shape[:2], column.shape[0], rows))

    return term.words if type(term) is Bits else bits.pack(visible_at, columns)

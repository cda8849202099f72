"""Terms: the small language that every mask is translated to once its lengths are known.

A term describes a matrix of rows and columns by arrays that are linear in the tokens. Rows are
queries and columns keys, or the reverse for a kernel that walks key by key. The planner and the
backends know these few classes and nothing of particular masks.

Every array has a leading batch dim, of size 1 where the whole batch shares it.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from jaxmask._pytree import pytree, static

Transform = Callable[[Any], Any]


def _unchanged(x: Any) -> Any:
    return x


class Term:
    """Says which pairs of a row and a column are visible."""

    def map(self, *, rows: Transform = _unchanged, columns: Transform = _unchanged) -> Self:
        """The same term with its per-row and per-column arrays transformed."""
        raise NotImplementedError

    def visible(self, origin: Array | int, offset: Array) -> Bool[Array, "..."]:
        """Evaluates a term whose arrays were mapped to shapes that broadcast as a tile.

        A pair's column is `origin + offset`. The two come apart so that a kernel can keep
        `offset` a compile-time constant.
        """
        raise NotImplementedError


@pytree
class Span(Term):
    """Each row sees the columns from `first` to `last`, and none if `last < first`."""

    first: Int32[Array, "#batch rows"]
    last: Int32[Array, "#batch rows"]
    # Bounds on `column - row`, where known at trace time. They keep planning linear.
    band: tuple[float, float] = static(default=(-float("inf"), float("inf")))
    # Whether an empty row is padding, whose query, key or value may hold anything.
    marks_padding: bool = static(default=False)

    def map(self, *, rows: Transform = _unchanged, columns: Transform = _unchanged) -> Self:
        return replace(self, first=rows(self.first), last=rows(self.last))

    def visible(self, origin: Array | int, offset: Array) -> Bool[Array, "..."]:
        return (offset >= self.first - origin) & (offset <= self.last - origin)

    def intersect(self, other: "Span") -> "Span":
        return Span(
            jnp.maximum(self.first, other.first),
            jnp.minimum(self.last, other.last),
            (max(self.band[0], other.band[0]), min(self.band[1], other.band[1])),
            self.marks_padding or other.marks_padding,
        )


@pytree
class Between(Term):
    """Each row sees the columns whose value is from `low` to `high`. `low` is never negative."""

    low: Int32[Array, "#batch rows"]
    high: Int32[Array, "#batch rows"]
    values: Int32[Array, "#batch columns"]

    def map(self, *, rows: Transform = _unchanged, columns: Transform = _unchanged) -> Self:
        return replace(self, low=rows(self.low), high=rows(self.high), values=columns(self.values))

    def visible(self, origin: Array | int, offset: Array) -> Bool[Array, "..."]:
        return (self.values >= self.low) & (self.values <= self.high)


@pytree
class Equal(Term):
    """Each row sees the columns that have its id."""

    row_ids: Int32[Array, "#batch rows"]
    column_ids: Int32[Array, "#batch columns"]

    def map(self, *, rows: Transform = _unchanged, columns: Transform = _unchanged) -> Self:
        return replace(self, row_ids=rows(self.row_ids), column_ids=columns(self.column_ids))

    def visible(self, origin: Array | int, offset: Array) -> Bool[Array, "..."]:
        return self.row_ids == self.column_ids


@pytree
class Present(Term):
    """Every row sees the columns whose flag is not zero."""

    flags: Int32[Array, "#batch columns"]

    def map(self, *, rows: Transform = _unchanged, columns: Transform = _unchanged) -> Self:
        return replace(self, flags=columns(self.flags))

    def visible(self, origin: Array | int, offset: Array) -> Bool[Array, "..."]:
        return self.flags != 0


@pytree
class _Combination(Term):
    terms: tuple[Term, ...]

    def map(self, *, rows: Transform = _unchanged, columns: Transform = _unchanged) -> Self:
        return replace(self, terms=tuple(t.map(rows=rows, columns=columns) for t in self.terms))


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


def real_rows(term: Term) -> Bool[Array, "#batch rows"] | None:
    """False for the rows that `term` marks as padding, or None if it marks none."""
    if isinstance(term, Span) and term.marks_padding:
        return term.first <= term.last
    if isinstance(term, AllOf | AnyOf):
        marked = [real for part in term.terms if (real := real_rows(part)) is not None]
        if isinstance(term, AllOf) and marked:
            return functools.reduce(operator.and_, marked)
        if len(marked) == len(term.terms):
            return functools.reduce(operator.or_, marked)
    return None

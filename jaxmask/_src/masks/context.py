"""The sizes and positions against which a mask becomes a term."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxmask._src.core.arrays import is_traced
from jaxmask._src.core.sizes import INT_MAX, INT_MIN, Sizes, saturating_add
from jaxmask._src.core.symbolic import is_symbolic
from jaxmask._src.terms.terms import Between, Present, Span, Term


def _unfused(x: Array) -> Array:
    """Hides how a user made some integers: ptxas can drop a minus from the planner's minima."""
    return lax.optimization_barrier(x) if x.dtype == jnp.int32 and is_traced(x) else x


@dataclass(frozen=True, eq=False)
class Tokens:
    """The queries or the keys. Token `i` has position `i + offset` unless positions are given."""

    name: str
    count: int
    offset: int = 0
    given_positions: Int32[Array, "#batch #heads count"] | None = None
    least: int = 0  # A given position below this marks an absent token.
    skips_padding: bool = False  # Whether a cache or `valid` may keep positions below indices.
    slots: Int32[Array, "#batch 1 count"] | None = None  # Their indices in the whole sequence.
    moved_by: str | None = None  # What has put them elsewhere for other parts of the mask.

    @property
    def indices(self) -> Int32[Array, "1 1 count"]:
        return jnp.arange(self.count, dtype=jnp.int32)[None, None]

    @property
    def positions(self) -> Int32[Array, "#batch #heads count"]:
        return self.indices + self.offset if self.given_positions is None else self.given_positions

    def positions_of(self, indices: Int32[Array, "m n"]) -> Int32[Array, "#batch #heads m n"]:
        """An index out of range stands for the nearest token."""
        indices = indices.clip(0, self.count - 1)
        if self.given_positions is None:
            return indices[None, None] + self.offset
        return self.given_positions[..., indices]


@dataclass(frozen=True, eq=False)
class MaskContext:
    """One call's batch, heads, queries and keys, seen by query or, if `by_key`, transposed."""

    batch_shape: tuple[int, ...]
    heads: int
    queries: Tokens
    keys: Tokens
    by_key: bool
    # Bounds on `column - row` outside which an enclosing mask hides all. None while looking for
    # them, when functions need not be evaluated.
    band: tuple[float, float] | None = (-math.inf, math.inf)
    is_confined: bool = False  # Whether an enclosing mask `_is_local`.

    @classmethod
    def of(cls, sizes: Sizes, *, by_key: bool = False) -> "MaskContext":
        batch_shape, heads, q_len, kv_len = sizes
        queries = Tokens("queries", q_len, offset=kv_len - q_len)
        return cls(batch_shape, heads, queries, Tokens("keys", kv_len), by_key)

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.batch_shape, self.heads, self.queries.count, self.keys.count)

    @property
    def rows(self) -> Tokens:
        return self.keys if self.by_key else self.queries

    @property
    def columns(self) -> Tokens:
        return self.queries if self.by_key else self.keys

    def top_left(self) -> "MaskContext":
        return replace(self, queries=replace(self.queries, offset=0, moved_by=None))

    def require_placed(self, part: object) -> None:
        """For a part of a mask that goes by the queries' positions."""
        if means := self.queries.moved_by:
            raise ValueError(
                f"mask joins {part!r}, which lines the last of {self.queries.count} queries up "
                f"with the last of {self.keys.count} keys, to {means}, which puts them elsewhere: "
                "expected one place for each query. Give all parts the same positions, as in "
                "(a & b).with_positions(q=...), or each its own."
            )

    def in_the_sequence(self) -> "MaskContext":
        """The context in which every token's position is its index in the whole sequence."""
        queries = replace(self.queries, given_positions=self.queries.slots, skips_padding=False)
        return replace(self, queries=queries, keys=Tokens("keys", self.keys.count))

    def by_index(self) -> "MaskContext":
        """The context in which every token's position is its index."""
        queries, keys = (Tokens(side.name, side.count) for side in (self.queries, self.keys))
        return replace(self, queries=queries, keys=keys)

    def per_token(self, name: str, values: Array, tokens: Tokens) -> Array:
        """Checks a `(*batch, tokens)` array against this call, and flattens its batch dims."""
        if values.shape[-1] != tokens.count:
            raise ValueError(
                f"{name} has shape {values.shape}, but there are {tokens.count} {tokens.name}: "
                f"expected (*batch, {tokens.count})."
            )
        return self.sizes.flatten_batch(name, _unfused(values)[..., None, :], 2, values.shape)

    def per_sequence(self, name: str, value: Array) -> Int32[Array, "#batch 1 1"]:
        """Checks a scalar or `(*batch,)` array against this call, and flattens its batch dims."""
        return self.sizes.flatten_batch(name, _unfused(value)[..., None, None], 2, value.shape)

    def everything(self) -> Span:
        first = jnp.zeros((1, 1, self.rows.count), jnp.int32)
        return Span(first, first + (self.columns.count - 1))

    def between(
        self,
        low: Array | None,
        high: Array | None,
        reach: tuple[float, float] = (math.inf, math.inf),
    ) -> Term:
        """Each row sees the columns whose position is from `low` to `high`. None is no limit.

        `reach` promises how far before and after the row's own position those can lie.
        """
        rows, columns = self.rows, self.columns
        anchors = frozenset(end for end, x in (("first", low), ("last", high)) if x is None)
        low = jnp.int32(INT_MIN) if low is None else low
        high = jnp.int32(INT_MAX) if high is None else high
        low, high, positions = jnp.broadcast_arrays(low, high, rows.positions)
        if rows.given_positions is not None:
            # Absent rows are hidden anyway; emptied here, they cannot widen their tile's bounds.
            high = jnp.where(positions < rows.least, INT_MIN, high)
            reach = (math.inf, math.inf)
        if columns.given_positions is not None:
            values = columns.given_positions
            if columns.least != 0:
                low, high, values = (saturating_add(x, -columns.least) for x in (low, high, values))
            return Between(jnp.maximum(low, 0), high, values)
        first = jnp.clip(saturating_add(low, -columns.offset), 0, columns.count)
        last = jnp.clip(saturating_add(high, -columns.offset), -1, columns.count - 1)
        if is_symbolic(diagonal := rows.offset - columns.offset):
            return Span(first, last, anchors=anchors)
        return Span(first, last, band=(diagonal - reach[0], diagonal + reach[1]), anchors=anchors)

    def only(
        self, tokens: Tokens, kept: Bool[Array, "#batch #heads count"], *, padding: bool
    ) -> Term:
        """Hides the queries or keys that are not `kept`. `padding` says that they are no tokens."""
        if tokens is not self.rows:
            return Present(kept.astype(jnp.int32))
        last = jnp.where(kept, jnp.int32(self.columns.count - 1), jnp.int32(-1))
        return Span(
            jnp.zeros_like(last), last, marks_padding=padding, anchors=frozenset(("first", "last"))
        )

    def below(self, tokens: Tokens, limit: Int32[Array, "#batch 1 1"], *, padding: bool) -> Term:
        """Hides the queries or keys whose position is not below `limit`."""
        if tokens is self.rows:
            return self.only(tokens, tokens.positions < limit, padding=padding)
        return self.between(None, saturating_add(limit, -1))


class Placing(NamedTuple):
    """A part that does not line the last query up with the last key."""

    means: str  # How it says so.
    # The queries' places among the keys. They hold for the other parts too; nothing else does.
    slots: Int32[Array, "*batch T"] | None = None


def placed(context: MaskContext, placings: Iterable[Placing]) -> tuple[MaskContext, list[Term]]:
    """The context for the parts of a combination, and terms that hide the queries it lacks."""
    queries, placings = context.queries, list(placings)
    slots = [placing.slots for placing in placings if placing.slots is not None]
    if len(slots) == 1:
        at = context.per_token("cache_positions", slots[0], queries)
        queries = replace(queries, slots=at, moved_by=None)
        if queries.given_positions is not None:
            return replace(context, queries=queries), []
        context = replace(context, queries=replace(queries, given_positions=at))
        return context, [context.only(context.queries, at >= 0, padding=True)]
    # With as many queries as keys, nothing has to be lined up: a token's index is its position.
    is_in_doubt = slots or (placings and queries.count != context.keys.count)
    if is_in_doubt and queries.given_positions is None:
        means = "several from_attention_mask" if slots else placings[0].means
        context = replace(context, queries=replace(queries, moved_by=means))
    return context, []

"""The sizes and positions against which a mask becomes a term."""

import math
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from jaxmask._masks.terms import Between, Present, Span, Term

INT_MIN, INT_MAX = -(2**31), 2**31 - 1


def saturating_add(a: Array, b: Array | int) -> Int32[Array, "..."]:
    """`a + b`, clipped to int32 where it would wrap."""
    b = jnp.asarray(b, jnp.int32)
    return jnp.clip(a, INT_MIN - jnp.minimum(b, 0), INT_MAX - jnp.maximum(b, 0)) + b


@dataclass(frozen=True, eq=False)
class Tokens:
    """The queries or the keys. Token `i` has position `i + offset` unless positions are given."""

    name: str
    count: int
    offset: int = 0
    given_positions: Int32[Array, "#batch count"] | None = None

    @property
    def indices(self) -> Int32[Array, "1 count"]:
        return jnp.arange(self.count, dtype=jnp.int32)[None]

    @property
    def positions(self) -> Int32[Array, "#batch count"]:
        return self.indices + self.offset if self.given_positions is None else self.given_positions


@dataclass(frozen=True, eq=False)
class Frame:
    """One call's batch shape, queries and keys, seen by query or, if `by_key`, transposed."""

    batch_shape: tuple[int, ...]
    queries: Tokens
    keys: Tokens
    by_key: bool

    @classmethod
    def of(cls, batch_shape: tuple[int, ...], q_len: int, kv_len: int, *, by_key: bool) -> "Frame":
        queries = Tokens("queries", q_len, offset=kv_len - q_len)
        return cls(batch_shape, queries, Tokens("keys", kv_len), by_key)

    @property
    def rows(self) -> Tokens:
        return self.keys if self.by_key else self.queries

    @property
    def columns(self) -> Tokens:
        return self.queries if self.by_key else self.keys

    def top_left(self) -> "Frame":
        return replace(self, queries=replace(self.queries, offset=0))

    def by_index(self) -> "Frame":
        """The frame in which every token's position is its index."""
        queries, keys = (Tokens(side.name, side.count) for side in (self.queries, self.keys))
        return replace(self, queries=queries, keys=keys)

    def per_token(self, name: str, values: Array, tokens: Tokens) -> Array:
        """Checks a `(*batch, tokens)` array against this call, and flattens its batch dims."""
        if values.shape[-1] != tokens.count:
            raise ValueError(
                f"{name} has shape {values.shape}, but there are {tokens.count} {tokens.name}: "
                f"expected (*batch, {tokens.count})."
            )
        return self._flatten_batch(name, values, values.shape)

    def per_sequence(self, name: str, value: Array) -> Int32[Array, "#batch 1"]:
        """Checks a scalar or `(*batch,)` array against this call, and flattens its batch dims."""
        return self._flatten_batch(name, value[..., None], value.shape)

    def _flatten_batch(self, name: str, x: Array, shown: tuple[int, ...]) -> Array:
        *batch, width = x.shape
        if math.prod(batch) == 1:
            return x.reshape(1, width)
        aligned = zip(reversed(batch), reversed(self.batch_shape), strict=False)
        if len(batch) > len(self.batch_shape) or any(n not in (1, size) for n, size in aligned):
            raise ValueError(
                f"{name} has shape {shown}: expected its batch dims {tuple(batch)} to broadcast "
                f"to the batch shape {self.batch_shape}."
            )
        full = jnp.broadcast_to(x, (*self.batch_shape, width))
        return full.reshape(math.prod(self.batch_shape), width)

    def everything(self) -> Span:
        first = jnp.zeros((1, self.rows.count), jnp.int32)
        return Span(first, first + (self.columns.count - 1))

    def between(
        self, low: Array, high: Array, reach: tuple[float, float] = (math.inf, math.inf)
    ) -> Term:
        """Each row sees the columns whose position is from `low` to `high`.

        `reach` promises how far before and after the row's own position those can lie.
        """
        rows, columns = self.rows, self.columns
        low, high, positions = jnp.broadcast_arrays(low, high, rows.positions)
        if rows.given_positions is not None:
            # Absent rows are hidden anyway; emptied here, they cannot widen their tile's bounds.
            high = jnp.where(positions < 0, INT_MIN, high)
            reach = (math.inf, math.inf)
        if columns.given_positions is not None:
            return Between(jnp.maximum(low, 0), high, columns.given_positions)
        first = jnp.clip(saturating_add(low, -columns.offset), 0, columns.count)
        last = jnp.clip(saturating_add(high, -columns.offset), -1, columns.count - 1)
        diagonal = rows.offset - columns.offset
        return Span(first, last, band=(diagonal - reach[0], diagonal + reach[1]))

    def only(self, tokens: Tokens, kept: Bool[Array, "#batch count"], *, padding: bool) -> Term:
        """Hides the queries or keys that are not `kept`. `padding` says that they are no tokens."""
        if tokens is not self.rows:
            return Present(kept.astype(jnp.int32))
        last = jnp.where(kept, jnp.int32(self.columns.count - 1), jnp.int32(-1))
        return Span(jnp.zeros_like(last), last, marks_padding=padding)

    def below(self, tokens: Tokens, limit: Int32[Array, "#batch 1"], *, padding: bool) -> Term:
        """Hides the queries or keys whose position is not below `limit`."""
        if tokens is self.rows:
            return self.only(tokens, tokens.positions < limit, padding=padding)
        return self.between(jnp.int32(INT_MIN), saturating_add(limit, -1))

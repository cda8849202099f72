"""What every backend takes and gives."""

from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxmask._arrays import by_group
from jaxmask._masks.terms import Term, real_rows
from jaxmask._planning.plan import Visibility
from jaxmask._scores.scoring import Scoring

Query: TypeAlias = Float[Array, "batch T heads dim"]
Key: TypeAlias = Float[Array, "batch S kv_heads dim"]
Value: TypeAlias = Float[Array, "batch S kv_heads value_dim"]
Output: TypeAlias = Float[Array, "batch T heads value_dim"]
PerQuery: TypeAlias = Float[Array, "batch T heads"]
Scores: TypeAlias = Float[Array, "batch heads T S"]

# Gives the scaled and capped scores, with the number that comes first where they are hidden.
Score: TypeAlias = Callable[[float, Query, Key, Visibility, Scoring], Scores]


def headroom(kv_len: int, dtype: DTypeLike) -> float:
    """A power of two for the weights, so that their sum with the largest values cannot overflow."""
    return 1.0 if dtype == jnp.float16 else 0.5 ** (kv_len.bit_length() + 1)


def real_tokens(term: Term, heads: int) -> Bool[Array, "#batch #heads rows"] | None:
    """False for the rows that `term` marks as padding for every query head of one of `heads`."""
    real = real_rows(term)
    return None if real is None else by_group(real, real.shape[1] // heads).any(2)


def without_padding(tokens: Float[Array, "batch rows heads dim"], term: Term) -> Array:
    """Zeroes the rows that `term` marks as padding: a weight of zero would not silence a NaN."""
    if not tokens.size or (real := real_tokens(term, tokens.shape[2])) is None:
        return tokens
    return jnp.where(real.swapaxes(1, 2)[..., None], tokens, 0)


def without_padding_tokens(
    query: Query, key: Key, value: Value, visibility: Visibility
) -> tuple[Query, Key, Value]:
    key, value = (without_padding(x, visibility.by_key) for x in (key, value))
    return without_padding(query, visibility.by_query), key, value

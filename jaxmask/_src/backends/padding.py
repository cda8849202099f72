"""Keeps what padding holds out of every product."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmask._src.backends.protocol import Key, Query, Value
from jaxmask._src.core.arrays import by_group
from jaxmask._src.planning.visibility import Visibility
from jaxmask._src.terms.terms import Term, real_rows


def real_tokens(term: Term, heads: int) -> Bool[Array, "#batch #heads rows"] | None:
    """False for the rows that `term` marks as padding for every query head of one of `heads`."""
    real = real_rows(term)
    return None if real is None else by_group(real, real.shape[1] // heads).any(2)


def without_padding(tokens: Float[Array, "batch rows heads dim"], term: Term) -> Array:
    """Zeroes the rows that `term` marks as padding: a weight of zero would not silence a NaN."""
    if 0 in tokens.shape or (real := real_tokens(term, tokens.shape[2])) is None:
        return tokens
    return jnp.where(real.swapaxes(1, 2)[..., None], tokens, 0)


def without_padding_tokens(
    query: Query, key: Key, value: Value, visibility: Visibility
) -> tuple[Query, Key, Value]:
    key, value = (without_padding(x, visibility.by_key) for x in (key, value))
    return without_padding(query, visibility.by_query), key, value

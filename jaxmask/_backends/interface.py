"""What every backend takes and gives."""

from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmask._masks.terms import Term, real_rows
from jaxmask._planning.plan import Visibility
from jaxmask._scores.scoring import Scoring

Query: TypeAlias = Float[Array, "batch T heads dim"]
Key: TypeAlias = Float[Array, "batch S kv_heads dim"]
Value: TypeAlias = Float[Array, "batch S kv_heads value_dim"]
Output: TypeAlias = Float[Array, "batch T heads value_dim"]
PerQuery: TypeAlias = Float[Array, "batch T heads"]
Scores: TypeAlias = Float[Array, "batch heads T S"]

# Gives the output, and the natural log of each query's sum of exponentials.
Attend: TypeAlias = Callable[[Query, Key, Value, Visibility, Scoring], tuple[Output, PerQuery]]
# Gives the scaled and capped scores, with the number that comes first where they are hidden.
Score: TypeAlias = Callable[[float, Query, Key, Visibility, Scoring], Scores]


def without_padding(tokens: Float[Array, "batch rows heads dim"], term: Term) -> Array:
    """Zeroes the rows that `term` marks as padding: a weight of zero would not silence a NaN."""
    if (real := real_rows(term)) is None:
        return tokens
    batch, heads, rows = real.shape
    real = real.reshape(batch, min(heads, tokens.shape[2]), -1 if real.size else 1, rows).any(2)
    return jnp.where(real.swapaxes(1, 2)[..., None], tokens, 0)

"""What every backend takes and gives."""

from typing import Protocol, TypeAlias

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmask._masks.terms import Term, real_rows
from jaxmask._planning.plan import Visibility
from jaxmask._pytree import pytree, static

Query: TypeAlias = Float[Array, "batch T heads dim"]
Key: TypeAlias = Float[Array, "batch S kv_heads dim"]
Value: TypeAlias = Float[Array, "batch S kv_heads value_dim"]
Output: TypeAlias = Float[Array, "batch T heads value_dim"]
PerQuery: TypeAlias = Float[Array, "batch T heads"]


@pytree
class Scoring:
    """How a product of a query and a key becomes a score."""

    # The scale is positive, and the product of a part known at trace time and an optional rest.
    fixed_scale: float = static()
    traced_scale: Float[Array, "#batch"] | None
    softcap: float | None = static()

    def scale(self, rank: int) -> Array | float:
        """The scale, shaped to multiply an array of `rank` dims that leads with the batch."""
        if self.traced_scale is None:
            return self.fixed_scale
        return self.fixed_scale * self.traced_scale.reshape(-1, *[1] * (rank - 1))


class Backend(Protocol):
    def __call__(
        self, query: Query, key: Key, value: Value, visibility: Visibility, scoring: Scoring, /
    ) -> tuple[Output, PerQuery]:
        """Gives the output, and the natural log of each query's sum of exponentials."""
        ...


def accumulator_dtype(dtype: DTypeLike) -> jnp.dtype:
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


def without_padding(tokens: Float[Array, "batch rows heads dim"], term: Term) -> Array:
    """Zeroes the rows that `term` marks as padding: a weight of zero would not silence a NaN."""
    real = real_rows(term)
    return tokens if real is None else jnp.where(real[:, :, None, None], tokens, 0)

"""`Scoring`: all that a backend knows of the options that act on scores and weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxmask._pytree import pytree, static
from jaxmask._scores.change import Change
from jaxmask._scores.dropout import Dropout


@pytree
class Scoring:
    """The options in the order in which they act. Every array leads with the batch, or 1."""

    # The scale is positive, and the product of a part known at trace time and an optional rest.
    fixed_scale: float = static()
    traced_scale: Float[Array, "#batch"] | None
    softcap: float | None = static()
    change: Change | None
    sinks: Float[Array, "#batch heads"] | None
    dropout: Dropout | None

    @property
    def is_plain(self) -> bool:
        """Whether a pair's weight needs nothing but its product and a few constants."""
        return self.change is None and self.dropout is None

    def scale(self, rank: int) -> Array | float:
        """The scale, shaped to multiply an array of `rank` dims that leads with the batch."""
        if self.traced_scale is None:
            return self.fixed_scale
        return self.fixed_scale * self.traced_scale.reshape(-1, *[1] * (rank - 1))

    def map_pairs(self, transform: Callable[[Array], Array]) -> Self:
        """Transforms the arrays that broadcast to `(batch, heads, T, S)`."""
        change = self.change
        if change is not None:
            change = replace(change, operands=tuple(map(transform, change.operands)))
        return replace(self, change=change, dropout=jax.tree.map(transform, self.dropout))

    def scores(
        self,
        scaled: Float[Array, "batch heads rows columns"],
        visible: Bool[Array, "#batch #heads rows columns"],
        i: Int32[Array, "rows"],
        j: Int32[Array, "columns"],
        fill: float = -jnp.inf,
    ) -> Float[Array, "batch heads rows columns"]:
        """Caps, changes and masks the scaled products of the queries `i` and the keys `j`."""
        if self.softcap is not None:
            scaled = self.softcap * jnp.tanh(scaled / self.softcap)
        if self.change is not None:
            scaled = self.change.apply(scaled, visible, i, j)
        return jnp.where(visible, scaled, fill)

    def drop(self, weights: Array) -> Array:
        return weights if self.dropout is None else self.dropout.apply(weights)

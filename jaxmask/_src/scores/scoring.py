"""`Scoring`: all that a backend knows of the options that act on scores and weights."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxmask._src.core.pytree import pytree, static
from jaxmask._src.scores.dropout import Dropout
from jaxmask._src.scores.score_mod import ScoreMod


@pytree
class Scoring:
    """The options in the order in which they act. Every array leads with the batch, or 1."""

    # The scale is positive, and the product of a part known at trace time and an optional rest.
    fixed_scale: float = static()
    traced_scale: Float[Array, "#batch"] | None
    softcap: float | None = static()
    score_mod: ScoreMod | None
    sinks: Float[Array, "#batch heads"] | None
    dropout: Dropout | None
    # Whether the forward pass is to give a `Correction`, for the gradients of 16-bit operands.
    wants_correction: bool = static(default=False)
    wants_max: bool = static(default=False)  # Whether row maxes must be exact, and not just near.

    @property
    def gain(self) -> float:
        """What a weight that survives dropout is multiplied by."""
        return 1.0 if self.dropout is None else self.dropout.gain

    @property
    def is_plain(self) -> bool:
        """Whether a pair's weight needs nothing but its product and a few constants."""
        return self.score_mod is None and self.dropout is None

    def scale(self, rank: int) -> Array | float:
        """The scale, shaped to multiply an array of `rank` dims that leads with the batch."""
        if self.traced_scale is None:
            return self.fixed_scale
        return self.fixed_scale * self.traced_scale.reshape(-1, *[1] * (rank - 1))

    def scaled(self, multiply: Callable[[Array], Array], query: Array) -> Array:
        """`multiply(query) * scale`, for arrays of four dims, without overflow in between."""
        scale = self.scale(4)
        if query.dtype == jnp.float16:  # Its products always fit.
            return multiply(query) * scale
        # The query takes the scale's power of two, which loses no bits.
        if isinstance(scale, float):
            power = min(1.0, math.ldexp(0.5, math.frexp(scale)[1]))
        else:
            power = jnp.ldexp(jnp.full_like(scale, 0.5), jnp.frexp(scale)[1].clip(max=1))
        return multiply(query * jnp.asarray(power, query.dtype)) * (scale / power)

    def map_pairs(self, transform: Callable[[Array], Array]) -> Self:
        """Transforms the arrays that broadcast to `(batch, heads, T, S)`."""
        score_mod = self.score_mod
        if score_mod is not None:
            score_mod = replace(score_mod, operands=tuple(map(transform, score_mod.operands)))
        return replace(self, score_mod=score_mod, dropout=jax.tree.map(transform, self.dropout))

    def without_pairs(self) -> Self:
        """For a kernel that needs only the scale, the cap, the sinks and dropout's gain."""
        score_mod = self.score_mod and self.score_mod.with_arrays(())
        dropout = jax.tree.map(lambda _: None, self.dropout)
        return replace(self, score_mod=score_mod, dropout=dropout)

    def scores(
        self,
        scaled: Float[Array, "batch heads rows columns"],
        visible: Bool[Array, "#batch #heads rows columns"],
        i: Int32[Array, "rows"],
        j: Int32[Array, "columns"],
        fill: float = -jnp.inf,
    ) -> Float[Array, "batch heads rows columns"]:
        """Caps, modifies and masks the scaled products of the queries `i` and the keys `j`."""
        if self.softcap is not None:  # The choice keeps a hidden NaN out of the derivative.
            scaled = self.softcap * jnp.tanh(jnp.where(visible, scaled, 0) / self.softcap)
        if self.score_mod is not None:
            scaled = self.score_mod.apply(scaled, visible, i, j)
        return jnp.where(visible, scaled, fill)

    def drop(self, weights: Array) -> Array:
        return weights if self.dropout is None else self.dropout.apply(weights)

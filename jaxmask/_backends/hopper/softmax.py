"""From products to weights, in base 2, which the hardware exponentiates in one instruction."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmask._backends.hopper.fragments import by_row, per_row_of
from jaxmask._backends.interface import Scoring
from jaxmask._planning.walk import of_sequence

LOG2_E = math.log2(math.e)


class Scorer:
    """One sequence's `Scoring`. A score in base 2 is `capped(product) * self.to_log2`.

    The last factor is left to the caller, who gets it for free in a multiply-add.
    """

    def __init__(self, scoring: Scoring, sequence: Array) -> None:
        self.scale: Array | float = scoring.fixed_scale
        if (traced := scoring.traced_scale) is not None:
            self.scale *= traced[of_sequence(traced, sequence)]
        self._softcap = scoring.softcap
        self.to_log2 = (self._softcap or self.scale) * LOG2_E

    def capped(self, products: Array) -> Array:
        if self._softcap is None:
            return products
        return jnp.tanh(products * (self.scale / self._softcap))

    def times_slope(self, x: Array, capped: Array) -> Array:
        """`x` times the cap's derivative, or zero where `capped` was masked to `-inf`."""
        if self._softcap is None:
            return x
        return x * jnp.maximum(1 - capped * capped, 0)


class OnlineSoftmax(NamedTuple):
    """Each row's greatest score so far, and its sum of exponentials relative to that."""

    peak: Float[Array, "rows"]
    total: Float[Array, "rows"]

    @classmethod
    def empty(cls) -> "OnlineSoftmax":
        # A finite peak keeps a row that has seen nothing yet from computing inf - inf.
        return cls(per_row_of(float(jnp.finfo(jnp.float32).min)), per_row_of(0))

    def add(
        self, scores: Float[Array, "rows columns"], to_log2: Array | float
    ) -> tuple["OnlineSoftmax", Float[Array, "rows columns"], Float[Array, "rows"]]:
        """Gives the new state, the tile's weights, and the factor by which earlier ones fade."""
        peak = jnp.maximum(self.peak, scores.max(axis=1) * to_log2)
        fade = jnp.exp2(self.peak - peak)
        weights = jnp.exp2(scores * to_log2 - by_row(peak, scores))
        return OnlineSoftmax(peak, self.total * fade + weights.sum(axis=1)), weights, fade

    def normalise(self, out: Float[Array, "rows dim"]) -> Float[Array, "rows dim"]:
        return out * by_row(1 / jnp.where(self.total == 0, 1, self.total), out)

    def lse(self) -> Float[Array, "rows"]:
        return (self.peak + jnp.log2(self.total)) * math.log(2)

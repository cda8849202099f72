"""A softmax that takes its scores a tile at a time."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmask._backends.hopper.fragments import by_row, per_row_of
from jaxmask._backends.hopper.scorer import LOG2_E, Scorer


class OnlineSoftmax(NamedTuple):
    """Each row's greatest level so far, and its sum of exponentials relative to that."""

    peak: Float[Array, "rows"]
    total: Float[Array, "rows"]

    @classmethod
    def start(cls, scorer: Scorer, sink: Array | None) -> "OnlineSoftmax":
        # A finite peak keeps a row that has seen nothing yet from computing inf - inf.
        lowest = per_row_of(float(jnp.finfo(jnp.float32).min))
        if sink is None:
            return cls(lowest, per_row_of(0))
        level = per_row_of(sink * (LOG2_E / scorer.factor))
        return cls(jnp.maximum(level, lowest), jnp.where(level < lowest, 0, per_row_of(1)))

    def add(
        self, scores: Float[Array, "rows columns"], scorer: Scorer
    ) -> tuple["OnlineSoftmax", Float[Array, "rows columns"], Float[Array, "rows"]]:
        """Gives the new state, the tile's weights, and the factor by which earlier ones fade."""
        peak = jnp.maximum(self.peak, scores.max(axis=1) * scorer.to_level)
        fade = scorer.exponential(self.peak - peak)
        weights = scorer.exponential(scores * scorer.to_level - by_row(peak, scores))
        return OnlineSoftmax(peak, self.total * fade + weights.sum(axis=1)), weights, fade

    def normalise(self, out: Float[Array, "rows dim"]) -> Float[Array, "rows dim"]:
        return out * by_row(1 / jnp.where(self.total == 0, 1, self.total), out)

    def lse_parts(self, scorer: Scorer) -> tuple[Float[Array, "rows"], Float[Array, "rows"]]:
        return self.peak * (scorer.factor / LOG2_E), jnp.log2(self.total) * math.log(2)

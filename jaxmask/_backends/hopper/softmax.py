"""A softmax that takes its scores a tile at a time."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmask._backends.hopper.fragments import LANES, by_row, lane_sums, matrix_of, per_row_of
from jaxmask._backends.hopper.scorer import LOG2_E, Scorer


class OnlineSoftmax(NamedTuple):
    """Each row's greatest level so far, and its sum of exponentials relative to that."""

    peak: Float[Array, "rows"]
    totals: Float[Array, "rows lanes"]  # Threads add up their shares once, at the end: 3% faster.

    @classmethod
    def start(cls, scorer: Scorer, sink: Array | None) -> "OnlineSoftmax":
        # A finite peak keeps a row that has seen nothing yet from computing inf - inf.
        lowest, zeros = per_row_of(float(jnp.finfo(jnp.float32).min)), matrix_of(0, LANES)
        if sink is None:
            return cls(lowest, zeros)
        level = per_row_of(sink * (LOG2_E / scorer.factor))
        share = jnp.where(level < lowest, 0, per_row_of(1 / LANES))
        return cls(jnp.maximum(level, lowest), zeros + by_row(share, zeros))

    def rise(
        self, scores: Float[Array, "rows columns"], scorer: Scorer
    ) -> tuple["OnlineSoftmax", Float[Array, "rows"]]:
        """Raises the peak to a tile's. Also gives the factor by which earlier weights fade."""
        peak = jnp.maximum(self.peak, scores.max(axis=1) * scorer.to_level)
        fade = scorer.exponential(self.peak - peak)
        return OnlineSoftmax(peak, self.totals * by_row(fade, self.totals)), fade

    def add(
        self, scores: Float[Array, "rows columns"], scorer: Scorer
    ) -> tuple["OnlineSoftmax", Float[Array, "rows columns"]]:
        """Counts a tile that the peak has risen to. Also gives its weights."""
        weights = scorer.exponential(scores * scorer.to_level - by_row(self.peak, scores))
        return self._replace(totals=self.totals + lane_sums(weights)), weights

    def finish(
        self, out: Float[Array, "rows dim"], scorer: Scorer
    ) -> tuple[Float[Array, "rows dim"], tuple[Float[Array, "rows"], Float[Array, "rows"]]]:
        """Normalises the sum of weighted values. Also gives the lse: the peak, and the rest."""
        total = self.totals.sum(axis=1)
        lse = self.peak * (scorer.factor / LOG2_E), jnp.log2(total) * math.log(2)
        return out * by_row(1 / jnp.where(total == 0, 1, total), out), lse

"""A softmax that takes its scores a tile at a time."""

import math
from dataclasses import replace
from typing import TypeAlias

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxmask._backends.hopper import intrinsics
from jaxmask._backends.hopper.fragments import LANES, by_row, lane_sums, matrix_of, per_row_of
from jaxmask._backends.hopper.scorer import FAR, LOWEST, SLACK, Scorer
from jaxmask._backends.interface import headroom
from jaxmask._pytree import pytree, static

Pairs: TypeAlias = Float[Array, "rows columns"]
PerRow: TypeAlias = Float[Array, "rows"]
Sums: TypeAlias = Float[Array, "rows value_dim"]


def weight_of_peak(kv_len: int, dtype: DTypeLike) -> float:
    return headroom(kv_len << SLACK, dtype)


@pytree
class OnlineSoftmax:
    """Each row's peak, at most `SLACK` levels below its greatest score, and its sum of weights."""

    peak: PerRow
    totals: Float[Array, "rows lanes"]  # Threads add up their shares once, at the end: 3% faster.
    peak_weight: float = static()

    @classmethod
    def start(cls, scorer: Scorer, sink: Array | None, peak_weight: float) -> "OnlineSoftmax":
        # A finite peak keeps a row that has seen nothing yet from computing inf - inf.
        lowest, zeros = per_row_of(LOWEST), matrix_of(0, LANES)
        if sink is None:
            return cls(lowest, zeros, peak_weight)
        score = per_row_of(scorer.of_sink(sink))
        share = jnp.where(score < lowest, 0, per_row_of(peak_weight / LANES))
        return cls(jnp.maximum(score, lowest), zeros + by_row(share, zeros), peak_weight)

    def rise(
        self, scores: Pairs, greatest: PerRow, sums: Sums | None, scorer: Scorer
    ) -> tuple["OnlineSoftmax", Pairs, Sums | None]:
        """Follows a tile's `greatest` scores. Gives the scores for `add`, and the sums faded."""

        def climb(scores: Pairs, sums: Sums | None) -> tuple["OnlineSoftmax", Pairs, Sums | None]:
            peak = jnp.maximum(self.peak, greatest)
            fade = jnp.exp2((self.peak - peak) * scorer.to_level)
            risen = replace(self, peak=peak, totals=self.totals * by_row(fade, self.totals))
            scores = risen._moved(scores, scorer)
            return risen, scores, None if sums is None else sums * by_row(fade, sums)

        if sums is None:
            return climb(scores, sums)
        # Most tiles need none of that, which saves up to 7%.
        must_climb = (greatest - self.peak) * scorer.to_level > SLACK
        if scorer.may_be_far:
            must_climb |= self._must_move(scorer)
        is_needed = intrinsics.any_in_warp(must_climb)
        return lax.cond(is_needed, climb, lambda *same: (self, *same), scores, sums)

    def add(self, scores: Pairs, scorer: Scorer) -> tuple["OnlineSoftmax", Pairs]:
        """Counts the scores that `rise` gave. Also gives their weights."""
        level = self.peak * scorer.to_level
        if scorer.may_be_far:
            level = jnp.where(jnp.abs(level) > FAR, 0, level)
        else:
            level = jnp.maximum(level, LOWEST)
        level -= math.log2(self.peak_weight)
        weights = jnp.exp2(scores * scorer.to_level - by_row(level, scores))
        return replace(self, totals=self.totals + lane_sums(weights)), weights

    def finish(self, sums: Sums) -> tuple[Sums, tuple[PerRow, PerRow]]:
        """Normalises the sums of weighted values. Also gives the parts of a `Normaliser`."""
        total = self.totals.sum(axis=1)
        rest = jnp.log2(total * (1 / self.peak_weight)) * math.log(2)
        return sums * by_row(1 / jnp.where(total == 0, 1, total), sums), (self.peak, rest)

    def _must_move(self, scorer: Scorer) -> Bool[Array, "rows"]:
        is_far = jnp.abs(self.peak * scorer.to_level) > FAR
        # Rows that have seen nothing are common, and need no move. But a bias may be `LOWEST` too.
        return is_far if scorer.is_changed else is_far & (self.peak > LOWEST)

    def _moved(self, scores: Pairs, scorer: Scorer) -> Pairs:
        """The scores, less their peak where that is `FAR`."""
        if not scorer.may_be_far:
            return scores
        moves = self._must_move(scorer)

        def move(scores: Pairs) -> Pairs:
            return scores - by_row(jnp.where(moves, self.peak, 0), scores)

        return lax.cond(intrinsics.any_in_warp(moves), move, lambda same: same, scores)

"""A softmax that takes its scores a tile at a time."""

import math
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int32

from jaxmask._backends.hopper import intrinsics, tile_intrinsics
from jaxmask._backends.hopper.fragments import (
    LANES,
    MATRIX,
    ROWS,
    by_row,
    lane_sums,
    matrix_of,
    per_row_of,
)
from jaxmask._backends.hopper.scorer import FAR, LOWEST, SLACK, Scorer
from jaxmask._backends.hopper.tile import Tile
from jaxmask._backends.interface import headroom
from jaxmask._pytree import pytree, static

Pairs: TypeAlias = Float[Array, "rows columns"]
PerRow: TypeAlias = Float[Array, "rows"]
Sums: TypeAlias = Float[Array, "rows value_dim"]


def weight_of_peak(kv_len: int, dtype: DTypeLike) -> float:
    return headroom(kv_len << SLACK, dtype)


class Finished(NamedTuple):
    out: Sums
    normaliser: tuple[PerRow, PerRow]
    # For a `Correction`: the factor by which rounding grew the tallied sum, and the anchors.
    growth: PerRow | None
    anchors: Int32[Array, "rows"] | None


@pytree
class OnlineSoftmax:
    """Each row's peak, at most `SLACK` levels below its greatest score, and its sum of weights."""

    peak: PerRow
    totals: Float[Array, "rows lanes"]  # Threads add up their shares once, at the end: 3% faster.
    # For a `Correction`. The tally is like `totals`, of rounded weights and times dropout's gain.
    anchors: Int32[Array, "rows"] | None
    tally: Float[Array, "rows lanes"] | None
    peak_weight: float = static()

    @classmethod
    def start(cls, scorer: Scorer, peak_weight: float) -> "OnlineSoftmax":
        zeros = matrix_of(0, LANES)
        anchors = per_row_of(-1, jnp.int32) if scorer.wants_correction else None
        # It takes a tenth longer, and where the sums are known the anchors do most of its work.
        tally = zeros if scorer.wants_correction and not scorer.has_known_sums else None
        # A finite peak keeps a row that has seen nothing yet from computing inf - inf.
        return cls(per_row_of(LOWEST), zeros, anchors, tally, peak_weight)

    def rise(
        self, scores: Pairs, greatest: PerRow, sums: Sums | None, scorer: Scorer, tile: Tile
    ) -> tuple["OnlineSoftmax", Pairs, Sums | None]:
        """Follows a tile's `greatest` scores. Gives the scores for `add`, and the sums faded."""
        # Each row by its own scores, so that keys which only its neighbours see change no bit.
        rises = (greatest - self.peak) * scorer.to_level > (0 if sums is None else SLACK)

        def climb(scores: Pairs, sums: Sums | None) -> tuple["OnlineSoftmax", Pairs, Sums | None]:
            peak, anchors = jnp.where(rises, greatest, self.peak), self.anchors
            fade = jnp.exp2((self.peak - peak) * scorer.to_level)
            if anchors is not None:
                at_peak = tile.first_column + _column_of(greatest, scores)
                anchors = jnp.where(rises, at_peak, anchors)
            totals, tally = jax.tree.map(lambda x: x * by_row(fade, x), (self.totals, self.tally))
            risen = replace(self, peak=peak, totals=totals, anchors=anchors, tally=tally)
            scores = risen._moved(scores, scorer)
            return risen, scores, None if sums is None else sums * by_row(fade, sums)

        if sums is None:
            return climb(scores, sums)
        # Most tiles need none of that, which saves up to 7%.
        must_climb = rises | self._must_move(scorer) if scorer.may_be_far else rises
        is_needed = intrinsics.any_in_warp(must_climb)
        return lax.cond(is_needed, climb, lambda *same: (self, *same), scores, sums)

    def add(self, scores: Pairs, scorer: Scorer, tile: Tile) -> tuple["OnlineSoftmax", Pairs]:
        """Counts the scores that `rise` gave. Also gives their weights after dropout."""
        level = self.peak * scorer.to_level
        if scorer.may_be_far:
            level = jnp.where(jnp.abs(level) > FAR, 0, level)
        else:
            level = jnp.maximum(level, LOWEST)
        level -= math.log2(self.peak_weight)
        weights = jnp.exp2(scores * scorer.to_level - by_row(level, scores))
        added = replace(self, totals=self.totals + lane_sums(weights))
        kept = scorer.dropper(tile)(weights)
        # The weights that are dropped are never rounded, and count as they are.
        if scorer.drops and self.tally is not None:
            added = replace(added, tally=self.tally + lane_sums(weights * scorer.gain - kept))
        return added, kept

    def count(self, rounded: Pairs) -> "OnlineSoftmax":
        """Tallies the weights that `add` gave, once they are rounded and before the next `rise`."""
        if self.tally is None:
            return self
        return replace(self, tally=self.tally + lane_sums(tile_intrinsics.widened(rounded)))

    def finish(self, sums: Sums, scorer: Scorer, sink: Array | None = None) -> Finished:
        """Normalises the sums of weighted values."""
        peak, total, fade = self.peak, self.totals.sum(axis=1), 1.0
        excess = None if self.tally is None else self.tally.sum(axis=1) * (1 / scorer.gain) - total
        if sink is not None:
            score = per_row_of(scorer.of_sink(sink))
            peak = jnp.maximum(peak, score)
            fade, share = (jnp.exp2((x - peak) * scorer.to_level) for x in (self.peak, score))
            total = total * fade + share * self.peak_weight
        rest = jnp.log2(total * (1 / self.peak_weight)) * math.log(2)
        factor = fade / jnp.where(total == 0, 1, total)
        growth = None if excess is None else 1 + excess * factor
        return Finished(sums * by_row(factor, sums), (peak, rest), growth, self.anchors)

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


def _column_of(greatest: PerRow, scores: Pairs) -> Int32[Array, "rows"]:
    """Where each row has its greatest score. Threads search their own columns first."""
    lane = plgpu.broadcasted_iota(jnp.int32, (ROWS, LANES), 1, layout=MATRIX)
    found, wanted = jnp.full_like(lane, -LANES), by_row(greatest, lane)
    for strip in range(0, scores.shape[1], LANES):
        found = jnp.where(scores[:, strip : strip + LANES] == wanted, strip, found)
    return (found + lane).max(axis=1)

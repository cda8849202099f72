"""A softmax that takes its scores a tile at a time."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Self, TypeAlias

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int8, Int32

from jaxmask._src.backends.correction import leading_bits
from jaxmask._src.backends.gpu.common import fragments, intrinsics
from jaxmask._src.backends.gpu.common.fragments import LANES, MATRIX, ROWS, by_row, lane_sums
from jaxmask._src.backends.gpu.common.scorer import FAR, LOWEST, SLACK, Scorer, Sink
from jaxmask._src.backends.gpu.common.tile import Tile
from jaxmask._src.backends.protocol import Normaliser, headroom, with_sink
from jaxmask._src.core.pytree import pytree, static

Pairs: TypeAlias = Float[Array, "rows columns"]
PerRow: TypeAlias = Float[Array, "rows"]
Sums: TypeAlias = Float[Array, "rows value_dim"]
AddSums: TypeAlias = Callable[[Float[Array, "rows lanes"], Pairs], Float[Array, "rows lanes"]]


def _add_lane_sums(totals: Float[Array, "rows lanes"], rounded: Pairs) -> Array:
    return totals + lane_sums(intrinsics.widened(rounded))


def weight_of_max(kv_len: int, dtype: DTypeLike) -> float:
    return headroom(kv_len << SLACK, dtype)


class Finished(NamedTuple):
    out: Sums
    normaliser: Normaliser
    # For a `Correction`: the factor by which rounding grew the tallied sum, and the anchors.
    growth: PerRow | None
    anchors: Int32[Array, "rows"] | None

    def remainder(self, dtype: DTypeLike) -> Int8[Array, "rows value_dim"]:
        precise = self.out if self.growth is None else self.out * by_row(1 / self.growth, self.out)
        return intrinsics.low_bytes(leading_bits(precise, dtype))


@pytree
class OnlineSoftmax:
    """Each row's max, at most `SLACK` levels below its greatest score, and its sum of weights."""

    row_max: PerRow
    totals: Float[Array, "rows lanes"]  # Threads add up their shares once, at the end.
    # For a `Correction`. The tally is like `totals`, of rounded weights.
    anchors: Int32[Array, "rows"] | None
    tally: Float[Array, "rows lanes"] | None
    max_weight: float = static()

    @classmethod
    def start(cls, scorer: Scorer, max_weight: float, *, always_tallies: bool = False) -> Self:
        zeros = fragments.matrix_of(0, LANES)
        anchors = fragments.per_row_of(-1, jnp.int32) if scorer.wants_correction else None
        # The tally takes time, and where the sums are known the anchors do most of its work.
        tallies = scorer.wants_correction and (always_tallies or not scorer.has_known_sums)
        tally = zeros if tallies else None
        # A finite max keeps a row that has seen nothing yet from computing inf - inf.
        return cls(fragments.per_row_of(LOWEST), zeros, anchors, tally, max_weight)

    def update_max(
        self,
        scores: Pairs,
        greatest: PerRow,
        sums: Sums | None,
        scorer: Scorer,
        tile: Tile,
        *,
        is_partial: bool = False,
    ) -> tuple[Self, Pairs, Sums | None]:
        """Follows a tile's `greatest` scores. Gives the scores for `add`, and the rescaled sums.

        If it `is_partial`, each thread has the greatest of its own columns, which takes no shuffle.
        """

        def rises_to(x: PerRow) -> Bool[Array, "rows"]:
            # Each row by its own scores, so that keys which only its neighbours see change no bit.
            return (x - self.row_max) * scorer.to_level > (0 if sums is None else scorer.slack)

        known = greatest, rises_to(greatest)

        def rescaled(scores: Pairs, sums: Sums | None) -> tuple[Self, Pairs, Sums | None]:
            greatest, rises = (x := scores.max(axis=1), rises_to(x)) if is_partial else known
            row_max, anchors = jnp.where(rises, greatest, self.row_max), self.anchors
            rescale = jnp.exp2((self.row_max - row_max) * scorer.to_level)
            if anchors is not None:
                at_max = tile.first_column + _column_of(greatest, scores)
                anchors = jnp.where(rises, at_max, anchors)
            totals = self.totals * by_row(rescale, self.totals)
            tally = None if self.tally is None else self.tally * by_row(rescale, self.tally)
            risen = replace(self, row_max=row_max, totals=totals, anchors=anchors, tally=tally)
            scores = risen._moved(scores, scorer)
            return risen, scores, None if sums is None else sums * by_row(rescale, sums)

        if sums is None:
            return rescaled(scores, sums)
        # Most tiles need none of that.
        must_rescale = known[1] | self._must_move(scorer) if scorer.may_be_far else known[1]
        is_needed = intrinsics.any_in_warp(must_rescale)
        return lax.cond(is_needed, rescaled, lambda *same: (self, *same), scores, sums)

    def add(self, scores: Pairs, scorer: Scorer, tile: Tile) -> tuple[Self, Pairs]:
        """Counts the scores that `update_max` gave. Also gives their weights after dropout."""
        level = self.row_max * scorer.to_level
        if scorer.may_be_far:
            level = jnp.where(jnp.abs(level) > FAR, 0, level)
        else:
            level = jnp.maximum(level, LOWEST)
        level -= math.log2(self.max_weight)
        weights = jnp.exp2(scores * scorer.to_level - by_row(level, scores))
        added = replace(self, totals=self.totals + lane_sums(weights))
        kept = scorer.drop(weights, tile)
        # The weights that are dropped are never rounded, and count as they are.
        if scorer.drops and self.tally is not None:
            added = replace(added, tally=self.tally + (lane_sums(weights) - lane_sums(kept)))
        return added, kept

    def count(self, rounded: Pairs, add_sums: AddSums = _add_lane_sums) -> Self:
        """Tallies the weights that `add` gave, once rounded and before the next `update_max`."""
        if self.tally is None:
            return self
        return replace(self, tally=add_sums(self.tally, rounded))

    def finish(self, sums: Sums, scorer: Scorer, sink: Sink | None = None) -> Finished:
        """Normalises the sums of weighted values."""
        row_max, total, rescale = self.row_max, self.totals.sum(axis=1), 1.0
        excess = None if self.tally is None else self.tally.sum(axis=1) - total
        if sink is not None:
            score, exp = fragments.per_row_of(sink()), lambda x: jnp.exp2(x * scorer.to_level)
            row_max, total, rescale = with_sink(row_max, total, score, exp, self.max_weight)
        normaliser = Normaliser(row_max, jnp.log2(total * (1 / self.max_weight)) * math.log(2))
        factor = rescale / jnp.where(total == 0, 1, total)
        growth = None if excess is None else 1 + excess * factor
        factor = factor * scorer.gain if scorer.drops else factor
        return Finished(sums * by_row(factor, sums), normaliser, growth, self.anchors)

    def _must_move(self, scorer: Scorer) -> Bool[Array, "rows"]:
        is_far = jnp.abs(self.row_max * scorer.to_level) > FAR
        # Rows that have seen nothing are common, and need no move. But a bias may be `LOWEST` too.
        return is_far if scorer.has_score_mod else is_far & (self.row_max > LOWEST)

    def _moved(self, scores: Pairs, scorer: Scorer) -> Pairs:
        """The scores, less their row max where that is `FAR`."""
        if not scorer.may_be_far:
            return scores
        moves = self._must_move(scorer)

        def move(scores: Pairs) -> Pairs:
            return scores - by_row(jnp.where(moves, self.row_max, 0), scores)

        return lax.cond(intrinsics.any_in_warp(moves), move, lambda same: same, scores)


def _column_of(greatest: PerRow, scores: Pairs) -> Int32[Array, "rows"]:
    """Where each row has its greatest score. Threads search their own columns first."""
    lane = plgpu.broadcasted_iota(jnp.int32, (ROWS, LANES), 1, layout=MATRIX)
    found, wanted = jnp.full_like(lane, -LANES), by_row(greatest, lane)
    for strip in range(0, scores.shape[1], LANES):
        found = jnp.where(scores[:, strip : strip + LANES] == wanted, strip, found)
    return (found + lane).max(axis=1)

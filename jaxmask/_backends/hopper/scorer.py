"""`Scoring` inside a kernel: from a tile's products to its weights, and back."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmask._arrays import shared_index
from jaxmask._backends.hopper.fusing import on_tile, with_slopes
from jaxmask._backends.hopper.tile import Tile, TileMask
from jaxmask._scores.scoring import Scoring

LOG2_E = math.log2(math.e)

# From the gradient of the scores to those of the scaled products and of the wanted operands.
PullBack = Callable[[Array], Sequence[Array]]


def exponent_factor(scoring: Scoring) -> float:
    """What a difference of levels is multiplied by, before 2 is raised to it.

    Usually 1: a level is a score in base 2, and its last factor joins the subtraction in one
    multiply-add. That leaves a level's rounding error in the exponent, and a bias can be large
    enough to make that overflow. So with a bias or a `score_fn`, a level is the score itself.
    """
    return 1.0 if scoring.change is None else LOG2_E


def _whole(x: Array, tile: Tile) -> Array:
    return x if x.ndim else tile.spread(x)


class Scorer:
    """One sequence's `Scoring`. A level is `scores(...) * to_level`."""

    def __init__(self, scoring: Scoring, sequence: Array) -> None:
        self._scoring, self._cap = scoring, scoring.softcap
        self.scale: Array | float = scoring.fixed_scale
        if (traced := scoring.traced_scale) is not None:
            self.scale *= traced[shared_index(traced, (sequence,))]
        self.to_natural = (self._cap or self.scale) if scoring.change is None else 1.0
        self.is_bare = scoring.is_plain and self._cap is None  # A weight is its own slope.
        self.drops = scoring.dropout is not None
        self.factor = exponent_factor(scoring)
        self.to_level = self.to_natural * (LOG2_E / self.factor)

    def exponential(self, difference: Array) -> Array:
        return jnp.exp2(difference if self.factor == 1 else difference * self.factor)

    def scores(self, products: Array, tile: Tile) -> Array:
        if self._scoring.change is not None:
            return _whole(on_tile(self._of_pair, *self._arguments(products, tile)), tile)
        return products if self._cap is None else jnp.tanh(products * (self.scale / self._cap))

    def masked_scores_and_pull_back(
        self, products: Array, tile: Tile, mask: TileMask, wanted: Sequence[int]
    ) -> tuple[Array, PullBack]:
        if self._scoring.change is None:
            scores = mask.apply(self.scores(products, tile))
            if self._cap is None:
                return scores, lambda d_scores: [d_scores]
            # The maximum turns the slope of a hidden score, which is -inf, into zero.
            return scores, lambda d_scores: [d_scores * jnp.maximum(1 - scores * scores, 0)]

        differentiated = functools.partial(
            with_slopes, self._of_pair, [0, *(3 + n for n in wanted)]
        )
        scores, slopes = on_tile(differentiated, *self._arguments(products, tile))
        scores = mask.apply(_whole(scores, tile))

        def times(d_scores: Array, slope: Array) -> Array:
            # Unless it is a constant, a slope may be NaN on a hidden pair.
            product = d_scores * slope
            return jnp.where(scores == -jnp.inf, 0, product) if slope.ndim else product

        return scores, lambda d_scores: [times(d_scores, slope) for slope in slopes]

    def dropper(self, tile: Tile) -> Callable[[Array], Array]:
        dropout = jax.tree.map(tile.pairs, self._scoring.dropout)
        return (lambda weights: weights) if dropout is None else dropout.apply

    def _arguments(self, products: Array, tile: Tile) -> tuple[Array, ...]:
        assert self._scoring.change is not None
        operands = map(tile.pairs, self._scoring.change.operands)
        return products * self.scale, *tile.indices(), *operands

    def _of_pair(self, scaled: Array, *rest: Array) -> Array:
        assert self._scoring.change is not None
        capped = scaled if self._cap is None else self._cap * jnp.tanh(scaled * (1 / self._cap))
        return self._scoring.change.of_pair(capped, *rest)

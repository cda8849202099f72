"""`Scoring` inside a kernel: from a tile's products to its weights, and back."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmask._arrays import shared_index
from jaxmask._backends.correction import has_known_sums
from jaxmask._backends.hopper.fusing import on_tile, with_slopes
from jaxmask._backends.hopper.tile import Tile, TileMask
from jaxmask._scores.scoring import Scoring

LOG2_E = math.log2(math.e)
LOWEST, HIGHEST = float(jnp.finfo(jnp.float32).min), float(jnp.finfo(jnp.float32).max)
# A weight is `exp2(score * to_level - level)`, one multiply-add, which leaves the rounding error of
# the peak's level in the exponent. Beyond this level that matters, so the peak is subtracted first.
FAR = 1024.0
SLACK = 8  # The levels by which a score may exceed its peak.

# From the weights to their slopes by the scaled products and by the wanted operands.
PullBack = Callable[[Array], Sequence[Array]]


def unit(scoring: Scoring, scale: Array | float) -> Array | float:
    """The kernels leave a score's last factor for later. This is that factor."""
    return (scoring.softcap or scale) if scoring.change is None else 1.0


def _bounded(x: Array | float) -> Array | float:
    return min(x, HIGHEST) if isinstance(x, float) else jnp.minimum(x, HIGHEST)


def _whole(x: Array, tile: Tile) -> Array:
    return x if x.ndim else tile.spread(x)


class Scorer:
    """One sequence's `Scoring`. A level is a score in base 2: `scores(...) * to_level`."""

    def __init__(self, scoring: Scoring, sequence: Array) -> None:
        self._scoring, self._cap = scoring, scoring.softcap
        self.scale: Array | float = scoring.fixed_scale
        if (traced := scoring.traced_scale) is not None:
            self.scale *= traced[shared_index(traced, (sequence,))]
        self.is_bare = scoring.is_plain and self._cap is None  # A weight is its own slope.
        self.drops, self.is_changed = scoring.dropout is not None, scoring.change is not None
        self.gain, self.wants_correction = scoring.gain, scoring.wants_correction
        self.has_known_sums = has_known_sums(scoring)
        self.unit = unit(scoring, self.scale)
        self.to_level = _bounded(self.unit * LOG2_E)
        self.may_be_far = self.is_changed or (self._cap or math.inf) * LOG2_E > FAR

    def of_sink(self, sink: Array) -> Array:
        """A sink as a score. One that is too low for that is -inf."""
        return jnp.minimum(sink * (1 / self.unit), HIGHEST)

    def scores(self, products: Array, tile: Tile) -> Array:
        if self._scoring.change is not None:
            return _whole(on_tile(self._of_pair, *self._arguments(products, tile)), tile)
        if self._cap is None:
            return products
        return jnp.tanh(products * _bounded(self.scale / self._cap))

    def masked_scores_and_pull_back(
        self, products: Array, tile: Tile, mask: TileMask, wanted: Sequence[int]
    ) -> tuple[Array, PullBack]:
        if self._scoring.change is None:
            scores = mask.apply(self.scores(products, tile))
            if self._cap is None:
                return scores, lambda weights: [weights]
            # The maximum turns the slope of a hidden score, which is -inf, into zero.
            return scores, lambda weights: [weights * jnp.maximum(1 - scores * scores, 0)]

        differentiated = functools.partial(
            with_slopes, self._of_pair, [0, *(3 + n for n in wanted)]
        )
        scores, slopes = on_tile(differentiated, *self._arguments(products, tile))
        scores = mask.apply(_whole(scores, tile))

        def times(weights: Array, slope: Array) -> Array:
            # Unless it is a constant, a slope may be NaN on a hidden pair.
            return jnp.where(weights == 0, 0, weights * slope) if slope.ndim else weights * slope

        return scores, lambda weights: [times(weights, slope) for slope in slopes]

    def dropper(self, tile: Tile) -> Callable[[Array], Array]:
        dropout = jax.tree.map(tile.pairs, self._scoring.dropout)
        return (lambda weights: weights) if dropout is None else dropout.apply

    def _arguments(self, products: Array, tile: Tile) -> tuple[Array, ...]:
        change, in_sequence = self._scoring.change, tile
        assert change is not None
        if change.origin is not None:
            in_sequence = tile.moved(*(x[shared_index(x, tile.where[:1])] for x in change.origin))
        return products * self.scale, *in_sequence.indices(), *map(tile.pairs, change.operands)

    def _of_pair(self, scaled: Array, *rest: Array) -> Array:
        assert self._scoring.change is not None
        capped = scaled if self._cap is None else self._cap * jnp.tanh(scaled * (1 / self._cap))
        return self._scoring.change.of_pair(capped, *rest)

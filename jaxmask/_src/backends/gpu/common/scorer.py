"""`Scoring` inside a kernel: from a tile's products to its weights, and back."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxmask._src.backends.correction import has_known_sums
from jaxmask._src.backends.gpu.common.fragments import LANES
from jaxmask._src.backends.gpu.common.fusing import on_tile, with_slopes
from jaxmask._src.backends.gpu.common.tables import ByDistance, Lookup, Table
from jaxmask._src.backends.gpu.common.tile import Tile
from jaxmask._src.backends.gpu.common.tile_mask import TileMask
from jaxmask._src.core.arrays import shared_index
from jaxmask._src.scores.scoring import Scoring
from jaxmask._src.scores.untabling import rounds_to_integers

LOG2_E = math.log2(math.e)
LOWEST, HIGHEST = float(jnp.finfo(jnp.float32).min), float(jnp.finfo(jnp.float32).max)
# A weight is `exp2(score * to_level - level)`, one multiply-add, which leaves the rounding error of
# the row max's level in the exponent. Beyond this level that matters, so the max comes off first.
FAR = 1024.0
SLACK = 8  # The levels by which a score may exceed its row max.
_FIRST_OPERAND = 3  # A score mod takes the score, the two indices, and then its operands.

# From the weights to their slopes by the scaled products and by the wanted operands.
PullBack = Callable[[Array], Sequence[Array]]
# Gives a sink as a score, or -inf if it is too low for that.
Sink = Callable[[], Array]


def _unit(scoring: Scoring, scale: Array | float) -> Array | float:
    """The kernels leave a score's last factor for later. This is that factor."""
    return (scoring.softcap or scale) if scoring.score_mod is None else 1.0


def unit_of_maxes(scoring: Scoring) -> Array:
    return jnp.full_like(scoring.scale(3), _unit(scoring, scoring.scale(3)), jnp.float32)


def needs_exact_math(scoring: Scoring, dtype: DTypeLike) -> bool:
    """The hardware's exponential is good enough for float32, but its tanh has only 11 bits."""
    mod = scoring.score_mod
    if mod is None or mod.per_pair is None:
        return dtype == jnp.float32 and scoring.softcap is not None
    programs = mod.per_pair, *(x.index for x in mod.tables if isinstance(x, Lookup))
    return dtype == jnp.float32 or any(rounds_to_integers(n) for x in programs for n in x.steps)


def _bounded(x: Array | float) -> Array | float:
    return min(x, HIGHEST) if isinstance(x, float) else jnp.minimum(x, HIGHEST)


def _whole(x: Array, tile: Tile) -> Array:
    return x if x.ndim else tile.spread(x)


class Scorer:
    """One sequence's `Scoring`. A level is a score in base 2: `scores(...) * to_level`."""

    def __init__(self, scoring: Scoring, sequence: Array) -> None:
        self._scoring, self._sequence, self._cap = scoring, sequence, scoring.softcap
        self.scale: Array | float = scoring.fixed_scale
        if (traced := scoring.traced_scale) is not None:
            self.scale *= traced[shared_index(traced, (sequence,))]
        self.is_bare = scoring.is_plain and self._cap is None  # A weight is its own slope.
        self.drops, self.has_score_mod = scoring.dropout is not None, scoring.score_mod is not None
        self.gain, self.wants_correction = scoring.gain, scoring.wants_correction
        self.slack = 0 if scoring.wants_max else SLACK
        self.has_known_sums = has_known_sums(scoring)
        self.unit = _unit(scoring, self.scale)
        self.to_level = _bounded(self.unit * LOG2_E)
        self.may_be_far = self.has_score_mod or (self._cap or math.inf) * LOG2_E > FAR

    def load_sink(self, head: Array) -> Sink | None:
        """Starts loading a head's sink."""
        if (sinks := self._scoring.sinks) is None:
            return None
        sink = sinks[shared_index(sinks, (self._sequence, head))]
        return lambda: jnp.minimum(sink * (1 / self.unit), HIGHEST)

    def preload_bias(self, tile: Tile) -> Array | None:
        """Starts loading a bias for `loading`, if it is in `thread_order` and has 16 bits.

        Within a step, ptxas would put the load just before its use. The tile may lie outside.
        """
        mod = self._scoring.score_mod
        bias = mod.arrays[0] if mod is not None and mod.has_bias else None
        if bias is None or bias.ndim < 5 or bias.dtype.itemsize > 2:
            return None
        first = jnp.clip(tile.first_column, 0, bias.shape[3] * LANES - tile.width)
        return tile._replace(first_column=first).pairs(bias)

    def loading(self, tile: Tile, bias: Array | None = None) -> "Scorer":
        """For one tile. Make it before waiting for the products: it starts loading the options."""
        score_mod, dropout = self._scoring.score_mod, self._scoring.dropout
        if score_mod is not None:
            arrays: Any = [
                x.load(tile) if isinstance(x, ByDistance) else x for x in score_mod.arrays
            ]
            if score_mod.has_bias:
                arrays[0] = tile.pairs(arrays[0]) if bias is None else bias
            score_mod = score_mod.with_arrays(arrays)
        loading, dropout = copy.copy(self), jax.tree.map(tile.pairs, dropout)
        loading._scoring = replace(self._scoring, score_mod=score_mod, dropout=dropout)
        return loading

    def scores(self, products: Array, tile: Tile) -> Array:
        if self._scoring.score_mod is not None:
            return _whole(on_tile(self._of_pair, *self._arguments(products, tile)), tile)
        if self._cap is None:
            return products
        return jnp.tanh(products * _bounded(self.scale / self._cap))

    def masked_scores_and_pull_back(
        self, products: Array, tile: Tile, mask: TileMask, wanted: Sequence[int]
    ) -> tuple[Array, PullBack]:
        if self._scoring.score_mod is None:
            scores = mask.apply(self.scores(products, tile))
            if self._cap is None:
                return scores, lambda weights: [weights]
            # The maximum turns the slope of a hidden score, which is -inf, into zero.
            return scores, lambda weights: [weights * jnp.maximum(1 - scores * scores, 0)]

        places = [0, *(_FIRST_OPERAND + n for n in wanted)]
        differentiated = functools.partial(with_slopes, self._of_pair, places)
        scores, slopes = on_tile(differentiated, *self._arguments(products, tile))
        scores = mask.apply(_whole(scores, tile))

        def times(weights: Array, slope: Array) -> Array:
            # Unless it is a constant, a slope may be NaN on a hidden pair.
            return jnp.where(weights == 0, 0, weights * slope) if slope.ndim else weights * slope

        return scores, lambda weights: [times(weights, slope) for slope in slopes]

    def drop(self, x: Array, tile: Tile, fill: Array | float = 0) -> Array:
        """Dropout without its gain, which is cheaper to apply once a row."""
        if (dropout := jax.tree.map(tile.pairs, self._scoring.dropout)) is None:
            return x
        # Without the barrier LLVM would choose after rounding, and so unpack and pack each pair.
        return lax.optimization_barrier(jnp.where(dropout.kept(), x, fill))

    def known(self, tile: Tile, count: int) -> list[Array]:
        """What a table's index may read: `i`, `j`, and the first arrays' values but the bias's."""
        score_mod = self._scoring.score_mod
        assert score_mod is not None
        origin = [x[shared_index(x, (self._sequence,))] for x in score_mod.origin or ()]
        values = [*(tile.moved(*origin) if origin else tile).indices()]
        for x in score_mod.arrays[score_mod.has_bias : count]:
            values.append(x.load(tile, values) if isinstance(x, Table) else tile.pairs(x))
        return values

    def _arguments(self, products: Array, tile: Tile) -> tuple[Array, ...]:
        score_mod = self._scoring.score_mod
        assert score_mod is not None
        i, j, *values = self.known(tile, len(score_mod.arrays))
        bias = map(tile.pairs, score_mod.operands[: score_mod.has_bias])
        return products * self.scale, i, j, *bias, *values

    def _of_pair(self, scaled: Array, *arguments: Array) -> Array:
        assert self._scoring.score_mod is not None
        capped = scaled if self._cap is None else self._cap * jnp.tanh(scaled * (1 / self._cap))
        return self._scoring.score_mod.of_pair(capped, *arguments)

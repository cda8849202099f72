"""Which kernels make Hopper's backward pass, and how much backward dKV keeps on chip."""

import enum
from typing import NamedTuple

from jaxtyping import Array

from jaxmask._src.backends.gpu.sm90 import tiles
from jaxmask._src.backends.gpu.sm90.tiles import SHORT_TILE, Options
from jaxmask._src.backends.protocol import Inputs, Key, Query, Value
from jaxmask._src.core.arrays import tile_count
from jaxmask._src.terms.terms import band, real_rows

FEW_KEYS = 384
_FEWEST_SHARING = 8  # Sequences. Fewer would not repay the second pass.
_ROOM = 219 << 10  # A block's shared memory, less the statistics and the barriers.


class Strategy(enum.Enum):
    # Backward dKV makes dQ too, with five MMAs a tile. Its blocks add into dQ in no fixed order.
    SINGLE_PASS = enum.auto()
    # Backward dQ repeats two of the MMAs, and sums along the keys in a fixed order.
    TWO_PASS = enum.auto()
    # Two passes, as a query has so few keys that two MMAs cost less than summing dQ in memory.
    # Backward dQ also preprocesses, and backward dKV skips what a band hides from a consumer.
    SHORT = enum.auto()
    # As for short rows, since dQ and a bias's gradient would both wait for L2's atomic adds. The
    # room that dQ leaves goes to `BiasSums`.
    SHARED_BIAS = enum.auto()
    # Two passes, as dK and dV of such heads leave no registers for dQ.
    WIDE = enum.auto()

    @classmethod
    def of(cls, call: Inputs, dim: int, by_query: bool, d_bias: Array | None) -> "Strategy":
        """`by_query` if dQ must be reproducible, or another sum along the keys is wanted.

        `d_bias` has the shape of a bias's gradient, if that may be summed in any order.
        """
        _, key, _, visibility, scoring = call
        if tiles.is_wide(dim):
            return cls.WIDE
        if d_bias is not None and dim <= 64 and _repays_sums(call, d_bias):
            return cls.SHARED_BIAS
        # Two passes compute the options twice, and under padding no consumer skips a tile.
        has_few_keys = key.shape[1] <= (FEW_KEYS if scoring.is_plain else FEW_KEYS // 3)
        is_whole = all(real_rows(term) is None for term in (visibility.by_query, visibility.by_key))
        low, high = band(visibility.by_query)
        if has_few_keys or (high - low <= 3 * dim and scoring.is_plain and is_whole):
            return cls.SHORT
        return cls.TWO_PASS if by_query else cls.SINGLE_PASS

    @property
    def has_short_tiles(self) -> bool:
        return self in (Strategy.SHORT, Strategy.SHARED_BIAS)


class Buffers(NamedTuple):
    """For how many tiles backward dKV has room."""

    queries: int
    keys: int
    bias_sums: int = 0  # These are one consumer's tiles.

    @classmethod
    def of(cls, strategy: Strategy, q: Query, k: Key, v: Value) -> "Buffers":
        dims = tiles.width_by_key(k.shape[3]) + tiles.width_by_key(v.shape[3])
        if strategy is Strategy.SINGLE_PASS:
            return cls(2, 1)
        if strategy is not Strategy.SHARED_BIAS:  # With four, neither consumer waits for the other.
            return cls(4, 2 if dims <= 128 else 1)
        keys, queries = SHORT_TILE[:2]
        room = _ROOM - 2 * (queries + keys) * dims * k.dtype.itemsize
        return cls(2, 2, min(room // (4 * 64 * queries), _bias_tiles(q, k)))


def _repays_sums(call: Inputs, d_bias: Array) -> bool:
    q, k, v, _, scoring = call
    is_shared = len(d_bias) == 1 and 1 not in d_bias.shape[2:] and len(q) >= _FEWEST_SHARING
    fits = 3 * Buffers.of(Strategy.SHARED_BIAS, q, k, v).bias_sums >= _bias_tiles(q, k)
    # With dropout, hashing twice costs more than the adds do.
    return is_shared and fits and Options.of(scoring) is not Options.MORE


def _bias_tiles(q: Query, k: Key) -> int:
    """All that a block's consumers add to."""
    keys, queries = SHORT_TILE[:2]
    return keys // 64 * tile_count(q.shape[1], queries) * q.shape[2] // k.shape[2]

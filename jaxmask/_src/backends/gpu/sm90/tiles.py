"""The one table of Hopper's tile shapes and backward strategies, each with its reason."""

import enum
import math
from typing import NamedTuple

from jaxtyping import Array

from jaxmask._src.backends.gpu.common.support import (
    MOST_SHORT_KEYS,
    is_decoding,
    is_halved,
    needs_small_tiles,
)
from jaxmask._src.backends.protocol import Inputs, Request
from jaxmask._src.core.arrays import round_up
from jaxmask._src.core.symbolic import least
from jaxmask._src.planning.block_list import TileShape
from jaxmask._src.planning.visibility import Visibility
from jaxmask._src.terms.terms import Span, band, is_regular, real_rows


class Kind(NamedTuple):
    """What the choice of a forward tile knows of a call."""

    group: int  # How many query heads share their keys and their mask.
    is_long: bool  # Whether the mask is one span that may be `LONG`, so that edges hardly count.
    is_light: bool  # Whether the mask and the options need few registers.

    @classmethod
    def of(cls, visibility: Visibility, group: int, plain: bool) -> "Kind":
        """For a call with `group` query heads to a key head, and perhaps `plain` scores."""
        term, group = visibility.by_query, group if visibility.is_same_for_all_heads else 1
        low, high = term.band if isinstance(term, Span) else (0, 0)
        is_long = min(high - low + 1, least(visibility.kv_len, LONG)) >= LONG
        return cls(group, is_long, plain and is_regular(term))


LONG = 4096
_FEW_KEYS = 384
# Each consumer skips the tiles that its 64 keys lie outside of, so short ones leave more to skip.
BANDED_TILE = TileShape(128, 64, by_key=True)


def why_slower(request: Request) -> str | None:
    """Than the portable kernels."""
    dim, decodes = max(request.dim, request.value_dim), is_decoding(request.q_len, request.kv_len)
    if request.is_stored:
        return "Hopper's kernels would copy a cache of pages or of 8 bits"
    if is_halved(dim):  # They have no such heads, so this leaves the call to blockwise.
        is_padded = any(n % 64 or not is_halved(n) for n in (request.dim, request.value_dim))
        is_copied = is_padded and decodes and request.kv_len > MOST_SHORT_KEYS
        return "Hopper's kernels would copy the cache at every step" if is_copied else None
    if any(needs_small_tiles(side) for size in request.block_sizes for side in size[decodes:]):
        return "Hopper's tiles are larger than the mask's blocks"
    # The most keys up to which the portable kernels win. Here a head has 64 dims or more, and a
    # tile 128 queries.
    is_half_empty = dim <= 32 or request.q_len <= 64
    most_keys = MOST_SHORT_KEYS if is_half_empty else 128 if dim <= 64 else 64
    if not decodes and request.kv_len <= most_keys:
        return "Hopper's tiles are larger than the heads or the sequence"
    return None


def forward_tile(dim: int, kind: Kind) -> tuple[TileShape, int]:
    """The tile for the larger head dim, and the number of heads that go through it side by side.

    A consumer has 64 queries of one head. Given heads to share out rather than tokens, consumers
    have the same edges, so fewer tiles are partial.
    """
    if dim > 128:  # Two stages of 64 keys and values fill shared memory.
        consumers, keys = 2, 64
    elif dim > 64 or not kind.is_light:  # The scores and the output need 240 registers.
        consumers, keys = 2, 128
    # At 64 dims the softmax takes longer than the MMAs, and more consumers hide it.
    elif kind.group % 4 == 0 and not kind.is_long:  # Small tiles fit a window's edges.
        consumers, keys = 4, 64
    elif kind.group % 3 == 0 or kind.is_long:  # A third adds no edges, or none that count.
        consumers, keys = 3, 128
    else:  # Taller tiles would lose more at the edges than they gain.
        consumers, keys = 2, 128
    return _side_by_side(consumers, keys, kind)


def backward_tile(dim: int, loads_pairs: bool = False, is_halved: bool = False) -> TileShape:
    if dim > 128:  # dK and dV of 64 keys need the registers of both consumers.
        return TileShape(64, 32 if is_halved else 64, by_key=True)  # `Halves` needs room too.
    # dK and dV, the scores and their gradient take 192 registers either way.
    # A bias or a table, which `loads_pairs`, needs more.
    return TileShape(128, 64 if dim > 64 or loads_pairs else 128, by_key=True)


def scores_tile(dim: int) -> TileShape:
    return TileShape(128, 64 if dim > 128 else 128)


def backward_dq_tile(kind: Kind, is_halved: bool = False) -> tuple[TileShape, int]:
    # dQ, the scores and their gradient take 192 registers at most. Wider tiles are no faster.
    return _side_by_side(2, 32 if is_halved else 64, kind)


def tangent_tile(dim: int, kind: Kind) -> tuple[TileShape, int]:
    # Every operand has a tangent, so two stages of these fill shared memory.
    return _side_by_side(2, 64 if dim <= 128 else 32 if dim <= 192 else 16, kind)


def _side_by_side(consumers: int, keys: int, kind: Kind) -> tuple[TileShape, int]:
    heads = math.gcd(consumers, kind.group)
    return TileShape(64 * consumers // heads, keys), heads


def decode_tile(q_len: int, group: int, dim: int, value_dim: int) -> TileShape:
    # About 32 KB of keys and values a step: enough to hide its fixed cost, and little to overread.
    is_slim = round_up(dim, 16) + round_up(value_dim, 16) <= 128
    return TileShape(q_len, 128 if is_slim else 64, heads=group)


class Strategy(enum.Enum):
    # Backward dKV makes dQ too, with five MMAs a tile. Its blocks add into dQ in no fixed order.
    SINGLE_PASS = enum.auto()
    # Backward dQ repeats two of the MMAs, and sums along the keys in a fixed order.
    TWO_PASS = enum.auto()
    # Two passes, as a query has so few keys that two MMAs cost less than summing dQ in memory.
    # Backward dQ also preprocesses, and backward dKV skips what the band hides from a consumer.
    BANDED = enum.auto()
    # Two passes, as dK and dV of heads above 128 dims leave no registers for dQ.
    WIDE = enum.auto()

    @classmethod
    def of(cls, call: Inputs, dim: int, by_query: bool) -> "Strategy":
        """`by_query` if dQ must be reproducible, or another sum along the keys is wanted."""
        # Padding would cost passes of its own, and options would be computed twice.
        sides = call.visibility.by_query, call.visibility.by_key
        is_simple = call.scoring.is_plain and all(real_rows(term) is None for term in sides)
        low, high = band(call.visibility.by_query)
        if dim > 128:
            return cls.WIDE
        # With more queries, so few tiles of keys need the splits that a single pass has.
        is_short = call.key.shape[1] <= _FEW_KEYS and _queries_for_a_key(*call[:2]) <= LONG
        if is_simple and (high - low <= 3 * dim or is_short):
            return cls.BANDED
        return cls.TWO_PASS if by_query else cls.SINGLE_PASS


def stays_resident(q: Array, k: Array, shape: TileShape, strategy: Strategy, learns: bool) -> bool:
    """Whether a block of backward dKV takes one tile of keys after another, to hide their starts.

    It takes the next as it begins one. If they are long and uneven, neighbours then run far apart
    in time, and share nothing in L2. If a call `learns` a bias, resident blocks take an eighth
    longer.
    """
    is_even = strategy is Strategy.BANDED or _queries_for_a_key(q, k) <= 16 * shape.columns
    return is_even and not learns


def _queries_for_a_key(q: Array, k: Array) -> int:
    return q.shape[1] * q.shape[2] // k.shape[2]

"""The one table of Hopper's tile shapes, each with its reason."""

import enum
import math
from typing import NamedTuple

from jaxmask._src.backends.gpu.common.support import (
    MOST_SHORT_KEYS,
    is_decoding,
    is_halved,
    needs_small_tiles,
    width,
)
from jaxmask._src.backends.protocol import Request
from jaxmask._src.core.arrays import round_up
from jaxmask._src.core.symbolic import is_symbolic, least
from jaxmask._src.planning.block_list import TileShape
from jaxmask._src.planning.visibility import Visibility
from jaxmask._src.scores.scoring import Scoring
from jaxmask._src.terms.terms import Present, Span, conjuncts, has_edges, is_regular


class Options(enum.IntEnum):
    """By the registers that they take."""

    NONE = enum.auto()
    BIAS = enum.auto()  # Of 16 bits, and nothing else.
    FLOAT32_BIAS = enum.auto()
    MORE = enum.auto()

    @classmethod
    def of(cls, scoring: Scoring) -> "Options":
        if (mod := scoring.score_mod) is None or scoring.dropout is not None:
            return cls.NONE if scoring.is_plain else cls.MORE
        if mod.per_pair is not None or scoring.softcap is not None:
            return cls.MORE
        return cls.BIAS if mod.arrays[0].dtype.itemsize == 2 else cls.FLOAT32_BIAS


class Kind(NamedTuple):
    """What the choice of a tile of queries knows of a call."""

    group: int  # How many query heads share their keys and their mask.
    is_long: bool  # Whether the mask is one span that may be `LONG`, so that edges hardly count.
    is_light: bool  # Whether the mask and the options need few registers.
    # For a mask that is little more than padding, and options that are little more than a bias:
    # whether such tiles would reach no further than smaller ones.
    fits_192_queries: bool
    fits_128_keys: bool

    @classmethod
    def of(cls, visibility: Visibility, group: int, options: Options) -> "Kind":
        """For a call with `group` query heads to a key head."""
        term, group = visibility.by_query, group if visibility.is_same_for_all_heads else 1
        low, high = term.band if isinstance(term, Span) else (0, 0)
        queries, keys = visibility.q_len, visibility.kv_len
        is_long = min(high - low + 1, least(keys, LONG)) >= LONG
        is_simple = all(isinstance(part, Span | Present) for part in conjuncts(term))
        is_flat = is_simple and not has_edges(term)
        is_dense = is_flat and options <= Options.BIAS and not is_symbolic(queries, keys)
        return cls(
            group,
            is_long,
            is_light=options is Options.NONE and is_regular(term),
            fits_192_queries=is_dense and round_up(queries, 192) <= round_up(queries, 128),
            fits_128_keys=is_dense and 128 < round_up(keys, 128) == round_up(keys, 64),
        )


LONG = 4096
# Each consumer skips the tiles that its 64 keys lie outside of, so short ones leave more to skip.
SHORT_TILE = TileShape(128, 64, by_key=True)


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
    # The most keys up to which the portable kernels win, with small tiles and one backward kernel.
    # With many queries memory's rate counts more, and TMA comes nearer to it.
    is_slim = dim <= 32 or (dim <= 64 and request.q_len < 1024)
    most_keys = MOST_SHORT_KEYS if request.q_len <= 64 else 128 if is_slim else 64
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
    elif dim <= 32 and kind.fits_192_queries:  # As below, and a bias has room too.
        consumers, keys = 3, 128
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


def is_wide(dim: int) -> bool:
    return dim > 128


def width_by_key(dim: int) -> int:
    """In backward dKV, shorter MMAs gain more than their narrow swizzle loses."""
    return round_up(dim, 16) if 64 < dim <= 128 else width(dim)


def backward_tile(dim: int, loads_pairs: bool = False, is_halved: bool = False) -> TileShape:
    if is_wide(dim):  # dK and dV of 64 keys need the registers of both consumers.
        return TileShape(64, 32 if is_halved else 64, by_key=True)  # `Halves` needs room too.
    # dK and dV, the scores and their gradient take 192 registers either way.
    # A bias or a table, which `loads_pairs`, needs more.
    return TileShape(128, 64 if dim > 64 or loads_pairs else 128, by_key=True)


def scores_tile(dim: int) -> TileShape:
    return TileShape(128, 64 if dim > 128 else 128)


def backward_dq_tile(dim: int, kind: Kind, is_halved: bool = False) -> tuple[TileShape, int]:
    # With small heads a step is mostly waits. A third consumer hides them, or longer steps.
    if dim <= 32 and kind.fits_192_queries:
        return _side_by_side(3, 64, kind)
    if dim <= 64 and kind.fits_128_keys:
        return _side_by_side(2, 128, kind)
    # dQ, the scores and their gradient take 192 registers at most.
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

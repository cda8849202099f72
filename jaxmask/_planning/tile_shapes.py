"""The one table of tile shapes, each with its reason."""

import math
from typing import NamedTuple

from jaxmask._arrays import round_up, tile_count
from jaxmask._masks.bits import WORD


class TileShape(NamedTuple):
    """A tile has `rows` queries and `columns` keys or, if `by_key`, the reverse."""

    rows: int
    columns: int
    by_key: bool = False
    # So many neighbouring heads go together, through every tile that one needs. 0 is all.
    heads: int = 1


class Kind(NamedTuple):
    """What the choice of a forward tile knows of a call."""

    group: int  # How many query heads share their keys and their mask.
    is_long: bool  # Whether the mask is one span that may be `LONG`, so that edges hardly count.
    is_light: bool  # Whether the mask and the options need few registers.


LONG = 4096
WIDEST_HEAD = 256
LONGEST_TILE = 128  # Every side of a backward tile divides this, so one padding serves them all.


def forward_tile(dim: int, kind: Kind) -> tuple[TileShape, int]:
    """The tile for the larger head dim, and the number of heads that go through it side by side.

    A consumer has 64 queries of one head. Given heads to share out rather than tokens, consumers
    have the same edges, so fewer tiles are partial.
    """
    if dim > 128:  # Two stages of 64 keys and values fill shared memory.
        consumers, keys = 2, 64
    elif dim > 64 or not kind.is_light:  # The scores and the output need 240 registers.
        consumers, keys = 2, 128
    # At 64 dims the softmax takes longer than the products, and more consumers hide it.
    elif kind.group % 4 == 0 and not kind.is_long:  # Small tiles fit edges: 25% at a window of 128.
        consumers, keys = 4, 64
    elif kind.group % 3 == 0 or kind.is_long:  # 8% on long causal rows.
        consumers, keys = 3, 128
    else:  # Taller tiles would lose more at the edges than they gain.
        consumers, keys = 2, 128
    return _side_by_side(consumers, keys, kind)


def is_narrow(dim: int, band: tuple[float, float]) -> bool:
    """Whether a query has so few keys that two more products cost less than summing dQ in memory.

    That gains 5 to 20%. At a band of four times the head dim, it gains nothing or loses.
    """
    return dim <= 128 and band[1] - band[0] <= 3 * dim


def backward_tile(dim: int, narrow: bool = False) -> TileShape:
    if dim > 128:  # dK and dV of 64 keys need the registers of both consumers.
        return TileShape(64, 64, by_key=True)
    if narrow:  # Each consumer skips the tiles that its 64 keys lie outside of: 15% at 64 dims.
        return TileShape(128, 64, by_key=True)
    # dK and dV, the scores and their gradient take 192 registers either way.
    return TileShape(128, 64 if dim > 64 else 128, by_key=True)


def scores_tile(dim: int) -> TileShape:
    return TileShape(128, 64 if dim > 128 else 128)


def query_gradient_tile(kind: Kind) -> tuple[TileShape, int]:
    # dQ, the scores and their gradient take 192 registers at most. Wider tiles are no faster.
    return _side_by_side(2, 64, kind)


def _side_by_side(consumers: int, keys: int, kind: Kind) -> tuple[TileShape, int]:
    heads = math.gcd(consumers, kind.group)
    return TileShape(64 * consumers // heads, keys), heads


# Up to this many queries, the forward pass is the decode kernel's.
MOST_DECODED_QUERIES = 32


def decode_tile(q_len: int, group: int, dim: int, value_dim: int) -> TileShape:
    # About 32 KB of keys and values a step: enough to hide its fixed cost, and little to overread.
    is_slim = round_up(dim, 16) + round_up(value_dim, 16) <= 128
    return TileShape(q_len, 128 if is_slim else 64, heads=group)


def blockwise_tile(platform: str, q_len: int, kv_len: int) -> TileShape:
    # A CPU wants a tile's scores in its cache. An accelerator launches several kernels for each
    # tile, and wants enough work in each to hide that.
    most = 256 if platform == "cpu" else 1024

    def even_share(length: int) -> int:
        return tile_count(length, tile_count(length, most) or 1) or 1

    return TileShape(even_share(q_len), round_up(even_share(kv_len), WORD), heads=0)


def shapes_for(platform: str, q_len: int, kv_len: int, kinds: list[Kind]) -> set[TileShape]:
    """The shapes that a backend on `platform` may ask for, except those for decoding and scores."""
    kernels = {query_gradient_tile(kind)[0] for kind in kinds}
    for dim in (64, 128, 256):
        kernels |= {backward_tile(dim), *(forward_tile(dim, kind)[0] for kind in kinds)}
    return {blockwise_tile(platform, q_len, kv_len), *(kernels if platform == "gpu" else ())}

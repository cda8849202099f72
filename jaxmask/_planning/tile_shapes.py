"""The one table of tile shapes, each with its reason."""

from typing import NamedTuple

from jaxmask._arrays import round_up, tile_count
from jaxmask._masks.bits import WORD


class TileShape(NamedTuple):
    """A tile has `rows` queries and `columns` keys or, if `by_key`, the reverse."""

    rows: int
    columns: int
    by_key: bool = False
    # So many neighbouring heads go together, through every tile that one needs. None is all.
    heads: int | None = 1


class HopperTiles(NamedTuple):
    forward: TileShape
    backward: TileShape


# For dQ on its own: its 256 columns at most, the scores and their gradient take 192 registers.
HOPPER_QUERY_GRADIENT = TileShape(128, 64)


# By the larger of the two head dims. A warpgroup computes 64 rows in at most 240 registers.
HOPPER = {
    # Backward: dK and dV are small enough to leave room for the scores of 128 queries.
    64: HopperTiles(TileShape(128, 128), TileShape(128, 128, by_key=True)),
    # Backward: dK and dV take 128 registers, and the scores and their gradient 64.
    128: HopperTiles(TileShape(128, 128), TileShape(128, 64, by_key=True)),
    # Forward: two stages of 64 keys and values fill shared memory.
    # Backward: dK and dV of 64 keys need the registers of both warpgroups.
    256: HopperTiles(TileShape(128, 64), TileShape(64, 64, by_key=True)),
}


def hopper_tiles(dim: int, value_dim: int) -> HopperTiles:
    return HOPPER[min(size for size in HOPPER if size >= max(dim, value_dim))]


# Up to this many queries, the forward pass is the decode kernel's.
MOST_DECODED_QUERIES = 32


def decode_tile(q_len: int, group: int, dim: int, value_dim: int) -> TileShape:
    # About 32 KB of keys and values a step: enough to hide its fixed cost, and little to overread.
    return TileShape(q_len, 128 if dim + value_dim <= 128 else 64, heads=group)


def blockwise_tile(platform: str, q_len: int, kv_len: int) -> TileShape:
    # A CPU wants a tile's scores in its cache. An accelerator launches several kernels for each
    # tile, and wants enough work in each to hide that.
    most = 256 if platform == "cpu" else 1024

    def even_share(length: int) -> int:
        return tile_count(length, tile_count(length, most) or 1) or 1

    return TileShape(even_share(q_len), round_up(even_share(kv_len), WORD), heads=None)


def shapes_for(platform: str, q_len: int, kv_len: int) -> set[TileShape]:
    """Every shape that a backend on `platform` may ask for."""
    kernels = {HOPPER_QUERY_GRADIENT, *(shape for tiles in HOPPER.values() for shape in tiles)}
    return {blockwise_tile(platform, q_len, kv_len), *(kernels if platform == "gpu" else ())}

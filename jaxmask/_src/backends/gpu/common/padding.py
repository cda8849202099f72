"""Zeroes padding tokens in shared memory, as a weight of zero would not silence a NaN in them."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Int32

from jaxmask._src.backends.gpu.common.fragments import Ref, by_row
from jaxmask._src.backends.padding import real_tokens
from jaxmask._src.core.arrays import Where, pad_axis, round_up, shared_index
from jaxmask._src.terms.terms import Term


def real_flags(term: Term, heads: int, tile: int) -> Int32[Array, "#batch #heads tokens"] | None:
    """Zero for padding, in whole tiles."""
    if (real := real_tokens(term, heads)) is None:
        return None
    return pad_axis(real.astype(jnp.int32), 2, round_up(real.shape[2], tile), "edge")


class Padding(NamedTuple):
    """The padding among the queries, or among the keys."""

    real: Ref  # `(#batch, #heads, tokens)`, zero for padding.
    in_tile: Ref  # `(#batch, #heads, tiles)`, zero if a tile has none.

    @classmethod
    def of(cls, term: Term, heads: int, tile: int) -> "Padding | None":
        if (real := real_flags(term, heads, tile)) is None:
            return None
        return cls(real, 1 - real.reshape(*real.shape[:2], -1, tile).min(3))

    @property
    def tile(self) -> int:
        return self.real.shape[2] // self.in_tile.shape[2]

    def is_in(self, where: Where, tile: Array) -> Array:
        return self.in_tile[*shared_index(self.in_tile, where), tile] != 0


def clear(real: Int32[Array, "rows"], *bands: Ref) -> None:
    """Zeroes the rows that are not `real`, in buffers of 64 tokens."""
    for band in bands:
        width = math.gcd(band.shape[1], 64)
        for column in range(0, band.shape[1], width):
            part = band.at[:, pl.ds(column, width)]
            part[...] = jnp.where(by_row(real, part) != 0, part[...], 0)

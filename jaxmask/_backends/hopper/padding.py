"""Zeroes padding tokens in shared memory, as a weight of zero would not silence a NaN in them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._arrays import Where, pad_axis, round_up, shared_index
from jaxmask._backends.hopper.buffers import meet
from jaxmask._backends.hopper.fragments import ROWS, Ref, by_row
from jaxmask._backends.hopper.tile import load_rows
from jaxmask._backends.interface import real_tokens
from jaxmask._masks.terms import Term


class Padding(NamedTuple):
    """The padding among the queries, or among the keys."""

    real: Ref  # `(#batch, #heads, tokens)`, zero for padding.
    in_tile: Ref  # `(#batch, #heads, tiles)`, zero if a tile has none.

    @classmethod
    def of(cls, term: Term, heads: int, tile: int) -> "Padding | None":
        if (real := real_tokens(term, heads)) is None:
            return None
        real = pad_axis(real.astype(jnp.int32), 2, round_up(real.shape[2], tile), "edge")
        return cls(real, 1 - real.reshape(*real.shape[:2], -1, tile).min(3))


def clear(real: Ref, where: Where, tile: Array, *buffers: Ref) -> None:
    """Zeroes the rows that are not real, in buffers that hold one tile of tokens."""
    for buffer in buffers:
        (tokens, dim), width = buffer.shape, math.gcd(buffer.shape[1], 64)
        for row in range(0, tokens, ROWS):
            kept = load_rows(real, where, tile * tokens + row)
            for column in range(0, dim, width):
                part = buffer.at[pl.ds(row, ROWS), pl.ds(column, width)]
                part[...] = jnp.where(by_row(kept, part) != 0, part[...], 0)
    plgpu.commit_smem()


def clearing(
    padding: Padding | None, where: Where, tile: Array, consumer: Array, meeting: Ref
) -> Callable[..., None]:
    """A function that clears buffers which all consumers read. All must call it.

    Make it early: it starts loading whether the tile has any padding.
    """
    if padding is None:
        return lambda *buffers: None
    has_padding = padding.in_tile[*shared_index(padding.in_tile, where), tile] != 0

    def together(buffers: tuple[Ref, ...]) -> None:
        meet(meeting)
        pl.when(consumer == 0)(lambda: clear(padding.real, where, tile, *buffers))
        meet(meeting)

    return lambda *buffers: pl.when(has_padding)(lambda: together(buffers))

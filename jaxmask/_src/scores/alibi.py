"""Attention with linear biases."""

import numbers
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmask._src.masks import arguments
from jaxmask._src.scores.function import current_call


def alibi(heads: int, *, offset: int | None = None) -> "Alibi":
    """A `score_fn` that subtracts `slope[h] * |i + offset - j|`, with the ALiBi paper's slopes.

    The offset defaults to `S - T`, which lines up the last query and key as masks do, and outside
    attention to 0. A `score_fn` of your own may call it. If that changes `i` or `j` first, and
    `T != S`, it must give the offset.

    >>> print(alibi(8)(0.0, 0, 1, 5, 3))
    -0.5
    """
    if arguments.length("alibi: heads", heads) == 0:
        raise ValueError("alibi: heads must be at least 1, got 0.")
    if offset is not None and not isinstance(offset, numbers.Integral):
        raise TypeError(f"alibi: offset must be a Python int or None, got {offset!r}.")
    return Alibi(heads, offset)


@dataclass(frozen=True)
class Alibi:
    heads: int
    offset: int | None

    def __call__(self, score: Array, b: Array, h: Array, i: Array, j: Array) -> Array:
        offset, call = self.offset, current_call()
        if call and call.gave(h=h) and call.heads != self.heads:
            raise ValueError(
                f"score_fn is alibi({self.heads}): expected the query's {call.heads} heads."
            )
        if call and offset is None:
            offset = call.offset
            if offset != 0 and not call.gave(i=i, j=j):
                raise ValueError(
                    f"alibi: offset must be given, got None: S - T is {offset}, and the i and j "
                    "that it gets are not the score_fn's own arguments. Pass offset=0 if they are "
                    f"lined up already, and offset={offset} if not."
                )
        position = i if offset in (None, 0) else i + offset
        distance = jnp.abs(jnp.asarray(position - j).astype(jnp.float32))
        return score - jnp.asarray(_slopes(self.heads))[h] * distance


def _slopes(heads: int) -> np.ndarray:
    """A geometric series down to 2**-8. Heads beyond a power of two fall between its terms."""
    whole = 1 << (int(heads).bit_length() - 1)
    steps = np.concatenate([np.arange(whole) + 1, np.arange(heads - whole) + 0.5])
    return np.exp2(-8 * steps / whole).astype(np.float32)

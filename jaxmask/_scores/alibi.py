"""Attention with linear biases."""

import numbers
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmask._masks import arguments


def alibi(heads: int, *, offset: int | None = None) -> "Alibi":
    """A `score_fn` that subtracts `slope[h] * |i + offset - j|`, with the ALiBi paper's slopes.

    Passed straight to `attention`, the offset defaults to `S - T`, which lines up the last query
    and key as masks do. Called from a function of your own, it defaults to 0.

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
        position = i + self.offset if self.offset else i
        distance = jnp.abs(jnp.asarray(position - j).astype(jnp.float32))
        return score - jnp.asarray(_slopes(self.heads))[h] * distance

    def for_call(self, heads: int, q_len: int, kv_len: int) -> "Alibi":
        if heads != self.heads:
            raise ValueError(
                f"score_fn is alibi({self.heads}): expected the query's {heads} heads."
            )
        return replace(self, offset=kv_len - q_len) if self.offset is None else self


def _slopes(heads: int) -> np.ndarray:
    """A geometric series down to 2**-8. Heads beyond a power of two fall between its terms."""
    whole = 1 << (int(heads).bit_length() - 1)
    steps = np.concatenate([np.arange(whole) + 1, np.arange(heads - whole) + 0.5])
    return np.exp2(-8 * steps / whole).astype(np.float32)

"""A search in a sorted array that takes few launches on a GPU."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from jaxmask._src.core.symbolic import is_symbolic

_DIGIT = 5  # The bits that a step of a search finds. XLA compiles and launches a kernel for each.


@jax.jit
def first_above(ordered: Int32[Array, "n"], values: Array) -> Array:
    """`searchsorted` on the right, but without a loop, and for symbolic sizes too."""
    size = ordered.shape[0]
    bits = 30 if is_symbolic(size) else size.bit_length()

    def with_digit(count: Array, bit: int) -> Array:
        more = count[..., None] + (
            jnp.arange(1, 1 << min(_DIGIT, bits - bit), dtype=jnp.int32) << bit
        )
        is_below = (more <= size) & (ordered[jnp.minimum(more, size) - 1] <= values[..., None])
        return count + (is_below.sum(-1, dtype=jnp.int32) << bit)

    return functools.reduce(with_digit, reversed(range(0, bits, _DIGIT)), jnp.zeros_like(values))

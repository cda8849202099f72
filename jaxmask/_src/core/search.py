"""A search in a sorted array that takes few launches on a GPU."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from jaxmask._src.core.limits import MOST_TOKENS
from jaxmask._src.core.symbolic import is_symbolic, least


@functools.partial(jax.jit, static_argnames="probes")
def first_above(ordered: Int32[Array, "n"], values: Array, probes: int = 0) -> Array:
    """`searchsorted` on the right, for symbolic sizes too.

    A step finds a digit of the result: five bits, or more within so many `probes` for all values.
    """
    size = ordered.shape[0]
    bits = (MOST_TOKENS if is_symbolic(size) else size).bit_length()
    digit = max(5, (probes // max(least(values.size, probes), 1)).bit_length() - 1)

    if digit >= bits:
        return (ordered <= values[..., None]).sum(-1, dtype=jnp.int32)

    def with_digit(count: Array, bit: int) -> Array:
        steps = jnp.arange(1, 1 << min(digit, bits - bit), dtype=jnp.int32)
        more = count[..., None] + (steps << bit)
        is_below = (more <= size) & (ordered[jnp.minimum(more, size) - 1] <= values[..., None])
        return count + (is_below.sum(-1, dtype=jnp.int32) << bit)

    return functools.reduce(with_digit, reversed(range(0, bits, digit)), jnp.zeros_like(values))

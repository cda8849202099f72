"""Functions of floats that a `score_fn` may use, from operations that the kernels have."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array

# Pi in parts of five bits and a rest, so that a multiple of each is exact up to 2**19.
_PI = 3.125, 17 * 2.0**-10, -9 * 2.0**-20
_PI = *_PI, math.pi - sum(_PI)
# Abramowitz and Stegun, 7.1.26: within 1.5e-7.
_ERF = 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429


def power(x: Array, y: Array) -> Array:
    y = y.astype(x.dtype)
    odd = jnp.abs(y - 2 * jnp.round(y / 2))  # 0 for an even y, 1 for an odd one.
    sign = jnp.where((x >= 0) | (odd == 0), 1, jnp.where(odd == 1, -1, jnp.full_like(x, jnp.nan)))
    return jnp.where(y == 0, 1, sign * jnp.exp(y * jnp.log(jnp.abs(x))))


def sin(x: Array) -> Array:
    return _wave(x, 0.0)


def cos(x: Array) -> Array:
    return _wave(x, 0.5)


def _wave(x: Array, half_turns: float) -> Array:
    """`sin(x + half_turns * pi)`, within 1e-6 up to a million, and then within a step of `x`."""
    rest = x.astype(jnp.float32)
    count = jnp.round(rest * (1 / math.pi) + half_turns)
    for part in _PI:
        rest -= (count - half_turns) * part
    rest = jnp.clip(rest, -2, 2)
    series = _polynomial([(-1) ** n / math.factorial(2 * n + 1) for n in range(7)], rest * rest)
    return (jnp.where(count == 2 * jnp.round(count / 2), rest, -rest) * series).astype(x.dtype)


def erf(x: Array) -> Array:
    size = jnp.abs(x.astype(jnp.float32))
    t = 1 / (1 + 0.3275911 * size)
    above = 1 - t * _polynomial(_ERF, t) * jnp.exp(-size * size)
    return jnp.where(x < 0, -above, above).astype(x.dtype)


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    *lower, highest = coefficients
    return functools.reduce(lambda y, c: y * x + c, reversed(lower), jnp.full_like(x, highest))

"""Bounds a `Formula` on a tile by interval arithmetic, from its values' least and greatest.

The ends are float32: that shows an overflow, and ptxas can drop a minus from minima of integers.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

from jaxmask._src.tracing.program import Program, Step

Interval: TypeAlias = Float32[Array, "2 ..."]  # A bool is 0 or 1.
_EXACT = 2.0**24  # From here on float32 may round, and so an interval holds every int32.
_ANY = -(2.0**31), 2.0**31


def bounds(program: Program, *inputs: Interval) -> Interval:
    """Of a program's result. The inputs have one shape."""

    def run(step: Step, *args: Any) -> Sequence[Interval]:
        intervals = (jnp.broadcast_to(jnp.asarray(x, jnp.float32), inputs[0].shape) for x in args)
        return [_of_step(step, *map(_checked, intervals))]

    return program(*inputs, run=run)[0]


def _checked(x: Interval) -> Interval:
    return _where((jnp.abs(x) < _EXACT).all(0), x, _ANY)


def _where(condition: Array, x: Any, otherwise: Any) -> Interval:
    return jnp.stack([jnp.where(condition, x[end], otherwise[end]) for end in (0, 1)])


def _flags(surely: Array, possibly: Array) -> Interval:
    return jnp.stack([surely, possibly]).astype(jnp.float32)


def _hull(*points: Array) -> Interval:
    return jnp.stack([functools.reduce(pick, points) for pick in (jnp.minimum, jnp.maximum)])


def _is_point(x: Interval) -> Array:
    return x[0] == x[1]


def _absolute(x: Interval) -> Interval:
    return jnp.stack([jnp.maximum(x[0], -x[1]).clip(0), jnp.maximum(-x[0], x[1])])


def _product(x: Interval, y: Interval) -> Interval:
    return _hull(*(a * b for a in x for b in y))


def _equal(x: Interval, y: Interval) -> Interval:
    overlap = (x[0] <= y[1]) & (y[0] <= x[1])
    return _flags(overlap & _is_point(x) & _is_point(y), overlap)


def _select(which: Interval, *cases: Interval) -> Interval:
    is_possible = ((which[0] <= n) & (n <= which[1]) for n in range(len(cases)))
    ends = jnp.stack([*map(_where, is_possible, cases, [_ANY[::-1]] * len(cases))])
    return jnp.stack([ends[:, 0].min(0), ends[:, 1].max(0)])


def _quotient(x: Interval, y: Interval) -> Interval:
    ends = lax.div(x.astype(jnp.int32), jnp.maximum(y, 1).astype(jnp.int32)).astype(jnp.float32)
    return _where(_is_point(y) & (y[0] > 0) & (x[1] < _EXACT), ends, _ANY)


def _remainder(x: Interval, y: Interval) -> Interval:
    """It has the sign of `x`."""
    quotient, most = _quotient(x, y), y[1] - 1
    wrapped = jnp.where(x[0] < 0, -most, 0), jnp.where(x[1] > 0, most, 0)
    return _where(_is_point(quotient), x - quotient * y, _where(y[0] > 0, wrapped, _ANY))


_OF_ANY_TYPE: dict[str, Callable[..., Interval]] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y[::-1],
    "neg": lambda x: -x[::-1],
    "mul": _product,
    "div": _quotient,
    "rem": _remainder,
    "abs": _absolute,
    "sign": jnp.sign,
    "min": jnp.minimum,
    "max": jnp.maximum,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(low, x), high),
    "square": lambda x: _absolute(x) ** 2,
    "copy": lambda x: x,
    "select_n": _select,
    "eq": _equal,
    "ne": lambda x, y: 1 - _equal(x, y)[::-1],
    "lt": lambda x, y: _flags(x[1] < y[0], x[0] < y[1]),
    "le": lambda x, y: _flags(x[1] <= y[0], x[0] <= y[1]),
    "gt": lambda x, y: _flags(x[0] > y[1], x[1] > y[0]),
    "ge": lambda x, y: _flags(x[0] >= y[1], x[1] >= y[0]),
}
_OF_BOOLS: dict[str, Callable[..., Interval]] = {
    "and": jnp.minimum,
    "or": jnp.maximum,
    "xor": _OF_ANY_TYPE["ne"],
    "not": lambda x: 1 - x[::-1],
}


def _of_step(step: Step, *args: Interval) -> Interval:
    name, gives_bool = step.primitive.name, step.outputs[0].dtype == jnp.bool_
    if rule := _OF_ANY_TYPE.get(name) or (gives_bool and _OF_BOOLS.get(name)):
        return rule(*args)
    if name == "convert_element_type":
        return _OF_ANY_TYPE["ne"](args[0], 0 * args[0]) if gives_bool else args[0]
    if name == "integer_pow" and dict(step.params)["y"] == 2:
        return _OF_ANY_TYPE["square"](*args)
    # Of the rest, only this is bounded: tracing mixes a zero into what may become a minimum.
    return _where((name == "xor") & (args[-1] == 0).all(0), args[0], _ANY)

"""A formula's bounds hold for every pair of values in its intervals."""

import itertools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxmask._src.planning import intervals
from jaxmask._src.terms.formula import for_each_pair
from jaxmask._src.tracing.functions import trace
from tests.support.compiling import quick_jit

STARTS = -(2**31), -(2**24) - 1, -4100, -9, -3, -1, 0, 1, 2, 7, 4095, 2**24 - 2, 2**31 - 4
RANGES = np.array([(x, x + n) for x in STARTS for n in (0, 1, 3)], np.int32)
PAIRS = np.array([*itertools.product(RANGES, RANGES)])  # For each, the ends of x and of y.
FUNCTIONS = {
    **{f.__name__: f for f in (operator.add, operator.sub, operator.mul, operator.xor)},
    **{f.__name__: f for f in (operator.and_, operator.or_, operator.mod, operator.floordiv)},
    **{f.__name__: f for f in (lax.lt, lax.le, lax.gt, lax.ge, lax.eq, lax.ne, lax.rem, lax.div)},
    "extremes": lambda x, y: jnp.minimum(x, -y) + jnp.maximum(x, y),
    "unary": lambda x, y: -abs(x - y) * jnp.sign(x + y),
    "clamp": lambda x, y: lax.clamp(y, jnp.array(jnp.square(x - y)), x + 5),
    "invert": lambda x, y: ~(x + y),
    "powers": lambda x, y: (x - y) ** 2 + 0 * (x + y) ** 3,
    "bools": lambda x, y: ~(x < y) & (x + y > 0) | ((x == y) ^ (x - y).astype(bool)),
    "choice": lambda x, y: jnp.where(x > y, x + y, (x < y) * 5),
    "large_constant": lambda x, y: jnp.maximum(x, y) - (2**24 + 1),
}


def ends_and_values(function):
    program, captured, _ = trace("fn", function, dict.fromkeys("xy", jnp.int32))
    per_pair, _ = for_each_pair(program, 0, 1)
    points = np.minimum(PAIRS[..., :1] + np.arange(4), PAIRS[..., 1:]).astype(np.int32)
    x, y = np.broadcast_arrays(points[:, 0, :, None], points[:, 1, None, :])

    def run(x, y):
        def of_pairs(part):
            return jax.vmap(lambda *xy: part(*xy, *captured)[0])(x, y).reshape(len(PAIRS), -1)

        inputs = (jnp.float32(of_pairs(program.part_for(n))) for n in per_pair.inputs)
        hulls = (jnp.stack([n.min(1), n.max(1)]) for n in inputs)
        return intervals.bounds(per_pair, *hulls), of_pairs(program)

    return (np.float64(result) for result in quick_jit(run)(x.ravel(), y.ravel()))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_value_is_within_its_bounds(name):
    (low, high), values = ends_and_values(FUNCTIONS[name])
    is_known = (abs(low) < 2**24) & (abs(high) < 2**24)
    assert (low <= values.min(1))[is_known].all() and (values.max(1) <= high)[is_known].all()
    assert is_known.any() != (name in ("and_", "or_", "invert", "large_constant"))


@pytest.mark.parametrize(
    "function",
    [lambda x, y: x * 0.5 < y, lambda x, y: jnp.arange(9)[x - y] > 0, lambda x, y: x << y > 0],
    ids=["floats", "table", "shift"],
)
def test_only_arithmetic_on_integers_is_a_formula(function):
    assert for_each_pair(trace("fn", function, dict.fromkeys("xy", jnp.int32))[0], 0, 1) is None

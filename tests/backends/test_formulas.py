"""A function under a local mask, which on a long sequence is evaluated tile by tile."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxmask._src.api import plan
from jaxmask._src.core.sizes import Sizes
from jaxmask._src.terms.formula import Formula
from jaxmask._src.terms.terms import parts_of
from tests.support import rules
from tests.support.checks import for_a_gpu, not_interpreted, tiled_only
from tests.support.data import block_indices, documents, holes

pytestmark = [tiled_only, pytest.mark.slow_without_kernels]
S = 200


def every_step(b, h, p, r, periods, flags):
    """Each operation that a formula may hold, and values by sequence, head, query and key."""
    numpy = np if isinstance(p, np.ndarray) else jnp
    ahead = numpy.array(p - r)
    clamp = np.clip if numpy is np else lambda x, low, high: lax.clamp(low, x, high)
    ring = (ahead % periods[h] + abs(-ahead) // 7 + numpy.sign(ahead) + ahead**2) % 3
    ring = clamp(numpy.square(ring), 0, 2)
    near = numpy.maximum(numpy.minimum(p * r, 900), ahead) >= (p ^ r) + (p & r) + (~ahead | 5)
    chosen = numpy.where(ring == 1, flags[b, (r + h) % 50], ahead > 3)
    return (chosen ^ ~near) | ((ring != (ahead < 0)) & (ahead <= 40) & (ahead % 4).astype(bool))


FUNCTION = rules.from_fn(every_step, np.array([5, 64]), holes(2, 50))
LOCAL = {
    "documents": lambda T: rules.segments(documents(90, 110)[-T:], documents(90, 110)),
    "blocks": lambda T: rules.blocks(block_indices(2, 1, T, S, size=64, n=2), 64),
    "first_and_window": lambda _: rules.sliding_window(70) | (rules.causal() & rules.prefix(4)),
}


@pytest.mark.parametrize(
    ("local", "T", "dim"),
    [
        ("documents", 130, 64),
        pytest.param("first_and_window", 3, 64, marks=not_interpreted),
        for_a_gpu("blocks", S, 128),
        for_a_gpu("first_and_window", S, 256),
    ],
)
def test_output_and_gradients(backend, local, T, dim):
    rule = FUNCTION & LOCAL[local](T)
    assert parts_of(plan.bind(rule.mask(), Sizes((2,), 2, T, S)).by_key, Formula)
    backend.check(rule, backend.inputs(T, S, batch=(2,), heads=2, dim=dim))


@not_interpreted
def test_inverted_and_at_given_positions(backend):
    positions = np.where(real := holes(2, S), real.cumsum(-1) - 1, -1)
    rule = ~(FUNCTION & rules.sliding_window(70)).with_positions(positions, positions)
    backend.check(rule, backend.inputs(S, batch=(2,), heads=2))

"""A bidirectional prefix must come in one call, as its first tokens see its last."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support.compiling import quick_jit

pytestmark = pytest.mark.usefixtures("on_cpu")


def two_calls(mask):
    """The values 0 and 1, and then 2 and 3."""
    cache, zeros = jm.KVCache.empty(2, 4, 1, 1, jnp.float32), np.zeros((2, 2, 1, 1), np.float32)
    for first in 0, 2:
        values = zeros + np.float32([first, first + 1])[:, None, None]
        out, cache = cache.attend(zeros, zeros, values, mask, implementation="reference")
    return out[..., 0, 0], cache.overflowed


@pytest.mark.slow
def test_a_prefix_in_two_calls_raises():
    with pytest.raises(ValueError, match=r"prefix of \[3\] real tokens.*only \[2 2\]"):
        two_calls(jm.causal() | jm.prefix(3))


def test_under_jit_it_spoils_that_row():
    mask = (jm.causal() | jm.prefix(np.array([3, 2]))) & jm.padding(np.ones(4, bool))
    out, overflowed = quick_jit(two_calls)(mask)
    np.testing.assert_allclose(out, [[np.nan, np.nan], [1, 1.5]], rtol=1e-6)
    assert overflowed.tolist() == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    "mask", [jm.sliding_window(1) | jm.prefix(3), jm.causal() & (jm.chunked(1) | jm.prefix(3))]
)
def test_sink_tokens_may_come_in_any_calls(mask):
    np.testing.assert_allclose(quick_jit(two_calls)(mask)[0], [[1, 1.5]] * 2, rtol=1e-6)

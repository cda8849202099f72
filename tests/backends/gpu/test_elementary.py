"""The kernels' own sine, cosine and error function."""

import math

import jax
import numpy as np
import pytest

from jaxmask._src.backends.gpu.common import elementary


@pytest.mark.parametrize("name", ["sin", "cos", "erf"])
def test_within_a_millionth_up_to_a_million(name):
    rng = np.random.default_rng(0)
    x = np.float32(rng.uniform(-1, 1, 20_000) * 10 ** rng.uniform(-3, 6, 20_000))
    right = np.vectorize(getattr(math, name))(np.float64(x))
    np.testing.assert_allclose(jax.jit(getattr(elementary, name))(x), right, rtol=0, atol=1e-6)

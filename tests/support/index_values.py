"""With `q = 0` and `v[j] = j`, an output is the mean of the key indices that its query sees."""

import jax
import numpy as np
import pytest

import jaxmask as jm
from tests.support.compiling import quick_jit

slow = pytest.mark.slow
MODES = {"eager": lambda function: function, "jit": quick_jit}
in_both_modes = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
# For tests that run attention, and so compile.
in_both_modes_if_slow = pytest.mark.parametrize(
    "mode", [pytest.param(MODES["eager"], marks=slow), MODES["jit"]], ids=MODES
)
# For refusals, which need no compiling.
eager_and_traced = pytest.mark.parametrize(
    "mode",
    [MODES["eager"], lambda function: lambda *args: jax.eval_shape(function, *args)],
    ids=["eager", "traced"],
)


def operands(dtype, T, S, batch=1, heads=1):
    q, k = (np.zeros((batch, n, heads, 64), dtype) for n in (T, S))
    return q, k, k + np.arange(S).astype(dtype)[:, None, None]


def means(weights):
    """What the outputs must be, from weights or bools over `(*batch, heads, T, S)`."""
    weights = np.asarray(weights, float)
    return weights @ np.arange(weights.shape[-1]) / np.maximum(weights.sum(-1), 1e-300)


def assert_means(out, expected):
    """`expected` broadcasts to `(*batch, heads, T)`."""
    tolerance = 0.01 if out.dtype.itemsize == 2 else 1e-5
    got = np.asarray(out, float)[..., 0].swapaxes(-1, -2)
    np.testing.assert_allclose(got, np.broadcast_to(expected, got.shape), tolerance, tolerance)


def through_a_cache(x, valid, mask, *, prompt, ring=False, **options):
    """The outputs of a prompt, and of one more call with the other tokens."""
    batch, tokens, heads, dim = x[1].shape
    cache, outs = jm.KVCache.empty(batch, tokens, heads, dim, x[1].dtype, ring), []
    for part in (np.s_[:, :prompt], np.s_[:, prompt:]):
        out, cache = cache.attend(*(a[part] for a in x), mask, valid[part], **options)
        outs.append(out)
    return jax.numpy.concatenate(outs, 1)

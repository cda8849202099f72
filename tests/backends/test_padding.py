"""Padding gives exact zeros, whatever it holds and whatever was in memory before.

`Backend.assert_accurate` demands those zeros of every token that sees nothing or is never seen.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.checks import not_interpreted
from tests.support.compiling import quick_jit
from tests.support.data import documents, holes
from tests.support.rules import causal, padding, prefix, segments, sliding_window

TOKENS = 270
REAL = holes(TOKENS) & (np.arange(TOKENS) < 200)
POSITIONS = np.where(REAL, np.cumsum(REAL) - 1, -1)


def spoiled(tokens, real, garbage=np.nan):
    return np.where(real[..., None, None], tokens, garbage).astype(tokens.dtype)


def test_queries_that_see_only_padding(backend):
    backend.check(causal() & padding(np.arange(8) >= 3), backend.inputs(8))


@not_interpreted
@pytest.mark.parametrize(("S", "lengths"), [(128, [32, 64, 96, 48]), (600, [0, 128, 301, 599])])
def test_garbage_in_keys_and_values_beyond_their_lengths(backend, S, lengths):
    x, rule = backend.inputs(128, S, batch=(4,)), padding(kv_lengths=np.array(lengths))
    real = np.arange(S) < np.array(lengths)[:, None]
    for garbage in (np.nan, np.inf):
        dirty = x._replace(k=spoiled(x.k, real, garbage), v=spoiled(x.v, real, garbage))
        backend.assert_accurate(backend.run(dirty, rule.mask()), rule, x)


@pytest.mark.parametrize(
    "rule",
    [
        pytest.param((sliding_window(50) | prefix(2)) & padding(REAL, q_valid=REAL), id="holes"),
        pytest.param(segments(np.where(REAL, documents(140, 130), -1), pad_id=-1), id="pad_id"),
        pytest.param(
            causal().with_positions(POSITIONS, POSITIONS), id="absent", marks=not_interpreted
        ),
    ],
)
def test_nan_in_every_operand_of_padding_tokens(backend, rule):
    x = backend.inputs(TOKENS)
    dirty = x._replace(q=spoiled(x.q, REAL), k=spoiled(x.k, REAL), v=spoiled(x.v, REAL))
    backend.assert_accurate(backend.run(dirty, rule.mask()), rule, x)


@not_interpreted
@pytest.mark.parametrize("tokens", [256, 700])
@pytest.mark.slow_without_kernels
def test_results_are_written_where_no_tile_is_visited(backend, tokens):
    x, rule = backend.inputs(tokens), segments(documents(100, 60, tokens - 160), pad_id=2)
    backend.run(x, rule.mask())  # Compiles, so that nothing comes between the NaNs and the run.
    for dtype in (backend.dtype, jnp.float32):
        for buffer in [jnp.full(x.q.shape, jnp.nan, dtype) for _ in range(16)]:
            buffer.block_until_ready().delete()
    backend.check(rule, x)


@not_interpreted
def test_nan_in_padding_queries_spares_the_gradient_of_the_scale(backend):
    x, mask = backend.inputs(TOKENS), padding(q_valid=REAL).mask()

    @quick_jit
    @jax.grad
    def d_scale(scale, q):
        out, _ = backend.attend(mask, scale=scale)(q, x.k, x.v)
        return (out.astype(jnp.float32) * x.d_out).sum()

    clean, dirty = (d_scale(jnp.float32(0.1), q) for q in (x.q, spoiled(x.q, REAL)))
    assert clean != 0
    np.testing.assert_allclose(dirty, clean, rtol=0.02, equal_nan=False)

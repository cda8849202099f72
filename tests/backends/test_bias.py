"""`bias` and `sinks`, with their gradients."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.checks import kernels_only, large, not_interpreted
from tests.support.data import holes, normal, patches
from tests.support.decoding import slow_without_kernels
from tests.support.rules import EVERYTHING, causal, from_array, padding

T, S = 257, 260  # So that sums over queries, too, span tiles on every backend.
RULE = causal() & padding(np.arange(S) >= S - T + 3)  # The first three queries see nothing.


def inputs(backend, **sizes):
    return backend.inputs(T, S, **{"batch": (2,), "heads": 2, "d_lse": True} | sizes)


@pytest.mark.parametrize(
    ("shape", "bias_dtype", "dim"),
    [
        large((2, 2, T, S), "float32", 128),
        ((T, S), "bfloat16", 64),
        large((1, 2, T, S), "float16", 256),
        large((2, 1, 1, S), "float32", 64),
        large((1, 2, T, 1), "float32", 64),
        large((), "float32", 64),
    ],
    ids=str,
)
def test_shapes_and_dtypes_of_bias(backend, pytestconfig, shape, bias_dtype, dim):
    if shape not in [(T, S), (2, 1, 1, S), (1, 2, T, 1)]:
        slow_without_kernels(backend, pytestconfig)
    bias = normal(*shape, dtype=jnp.dtype(bias_dtype))
    backend.check(causal(), inputs(backend, dim=dim), bias=bias)


@kernels_only
@not_interpreted
@pytest.mark.parametrize(("mask_heads", "dim"), [(1, 32), (4, 128)])
def test_a_bias_is_loaded_ahead_over_heads_and_skipped_tiles(backend, mask_heads, dim):
    visible = patches(2, mask_heads, T, S, size=64) & (np.arange(S) // 128 != 1)
    x, bias = inputs(backend, heads=4, kv_heads=2, dim=dim), normal(1, 4, T, S, dtype=jnp.bfloat16)
    backend.check(from_array(visible), x, bias=bias)


@not_interpreted
@pytest.mark.slow_without_kernels
def test_a_bias_that_broadcasts_over_one_of_two_batch_dims(backend):
    x = backend.inputs(20, 33, batch=(2, 3), heads=4, kv_heads=2, d_lse=True)
    backend.check(EVERYTHING, x, bias=normal(2, 1, 1, 20, 33))


@not_interpreted
def test_bias_of_hidden_pairs_is_not_read_and_gets_no_gradient(backend):
    x, bias, visible = inputs(backend, dim=128), normal(2, 2, T, S), causal().visible(T, S)
    got = backend.run(x, causal().mask(), bias=np.where(visible, bias, np.float32("nan")))
    backend.assert_accurate(got, causal(), x, bias=bias)
    assert not np.where(visible, 0, got.dbias).any()


@not_interpreted
@pytest.mark.parametrize("lowest", [-np.inf, np.finfo(np.float32).min])
def test_a_bias_that_hides_pairs_and_whole_tiles(backend, lowest):
    shown = holes(2, 2, T, S) & (np.arange(S) >= 256 * (np.arange(T)[:, None] >= T - 3))
    shown[..., -3:, 256] = True
    bias = np.where(shown, normal(2, 2, T, S), np.float32(lowest))
    backend.check(causal(), inputs(backend, dim=128), bias=bias)


@not_interpreted
def test_a_row_of_minus_infinity_sees_nothing(backend):
    x, bias = inputs(backend, dim=128), normal(2, 2, T, S)
    bias[:, :, 7] = -np.inf
    got = backend.run(x, causal().mask(), bias=bias)
    backend.assert_accurate(got, causal() & padding(q_valid=np.arange(T) != 7), x, bias=bias)


@not_interpreted
def test_a_row_of_the_lowest_finite_value_weighs_its_keys_alike(backend):
    x, bias = inputs(backend, dim=128), normal(2, 2, T, S)
    bias[:, :, 7] = bias[:, :, 200] = np.finfo(np.float32).min
    backend.check(causal(), x, bias=bias)


@pytest.mark.parametrize(
    "sinks", [(0.5, 4.0), large((-np.inf, 3.0)), large((-200.0, 2.0))], ids=str
)
def test_sinks(backend, sinks):
    backend.check(RULE, inputs(backend, batch=(1,)), sinks=np.float32(sinks))


@not_interpreted
def test_a_sink_is_the_lse_of_a_query_that_sees_nothing_or_is_outweighed(backend):
    got = backend.run(inputs(backend, batch=(1,)), RULE.mask(), sinks=np.float32([-1.5, 200]))
    np.testing.assert_allclose(got.lse[0, :3, 0], -1.5, rtol=1e-6)
    np.testing.assert_allclose(got.lse[0, :, 1], 200, rtol=1e-6)
    np.testing.assert_allclose(got.out[0, :, 1].astype(float), 0, atol=1e-30)
    assert all(np.isfinite(x.astype(float)).all() for x in (got.dq, got.dk, got.dv, got.dsinks))

"""The pass for `jvp` along queries, keys and values, against differences of the oracle."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import data, rules, score_mods
from tests.support.checks import directions, for_a_gpu, kernels_only, not_interpreted, tiled_only

pytestmark = [tiled_only, pytest.mark.slow_without_kernels]
CAUSAL = rules.causal()


@pytest.mark.parametrize(
    ("T", "S", "dim", "value_dim"),
    [
        for_a_gpu(520, 520, 128, 128),
        for_a_gpu(3, 130, 40, 24),
        for_a_gpu(131, 77, 96, 192),
        for_a_gpu(70, 90, 256, 256),
    ],
)
def test_shapes(backend, T, S, dim, value_dim):
    x = backend.inputs(T, S, heads=3, dim=dim, value_dim=value_dim)
    backend.check_tangents(rules.window(300, 2), x)


def test_padding_may_hold_nan_and_offsets_cancel(backend):
    x, real = backend.inputs(140, heads=2, dim=128), data.holes(140) & (np.arange(140) < 120)
    rule, x = CAUSAL & rules.padding(real, q_valid=real), data.with_offsets(x, k=32, v=4)
    backend.check_tangents(rule, x, real=real, float32_bound=1e-3)


@not_interpreted
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_keys_without_weight_may_move_far(backend, softcap):
    x, is_first = data.with_offsets(backend.inputs(40, 200), k=4), np.arange(200) < 64
    dq, dk, dv = directions(x)
    along = dq, (dk + np.where(is_first, 1000, 16)[:, None, None]).astype(dk.dtype), dv
    options = {"bias": np.float32(-40 * is_first)} | ({"softcap": softcap} if softcap else {})
    backend.check_tangents(rules.EVERYTHING, x, along, float32_bound=1e-3, **options)


@kernels_only
@not_interpreted
def test_small_tangents_on_long_rows_in_float16(backend):
    x = data.inputs(jnp.float16, 40, 2048, dim=16)
    backend.check_tangents(rules.EVERYTHING, x, tuple(d / 4096 for d in directions(x)))


OPTIONS = {
    "all": score_mods.every_option(2, 2, 100, 100),
    "dropout": {"dropout_rate": 0.2, "dropout_rng": jax.random.key(0)},
    "tables": {"score_fn": score_mods.both_tables(heads=2)},
    "large_scores": {"bias": np.float32(3000) + data.normal(100, 100)},
}


@not_interpreted
@pytest.mark.parametrize("name", OPTIONS)
def test_options(backend, name):
    x, rule = (
        backend.inputs(100, batch=(2,), heads=2),
        rules.from_array(data.patches(2, 2, 100, 100, size=30)),
    )
    backend.check_tangents(
        rule, x, float32_bound=3e-4 if name == "large_scores" else 0, **OPTIONS[name]
    )


@pytest.mark.parametrize("dtype_name", [for_a_gpu("float16")])
def test_more_items_than_multiprocessors(backend, dtype_name):
    backend = dataclasses.replace(backend, dtype=jnp.dtype(dtype_name))
    x = backend.inputs(300, batch=(9,), heads=8, kv_heads=2)
    backend.check_tangents(CAUSAL & rules.segments(data.documents(100, 7, 193)), x)

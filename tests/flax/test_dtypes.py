"""The dtype of an NNX module's cache follows its keys, and never lowers their precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.support import rules
from tests.support.checkpoints import through_orbax
from tests.support.layers import (
    FEATURES,
    Nnx,
    T,
    X,
    assert_close,
)

pytestmark = pytest.mark.usefixtures("full_precision")
slow, CAUSAL = pytest.mark.slow, rules.causal().visible(T, T)


def in_bfloat16(**options):
    return Nnx(param_dtype=jnp.bfloat16, decode=True, **options)


def with_cache(*dtype, **options):
    ours = in_bfloat16(**options)
    module = ours.holding(jax.tree.map(jnp.asarray, ours.params))
    module.init_cache((2, T, FEATURES), *dtype)
    return module


def dtype_after_a_step(module, dtype):
    def step(module):
        module(X.astype(dtype))
        return module.cache.get_value().key

    graph, state = nnx.split(module)
    return jax.eval_shape(lambda state: step(nnx.merge(graph, state)), state).dtype


@pytest.mark.parametrize(
    ("prompt", "name"),
    [(1, "reference"), pytest.param(5, "blockwise", marks=slow)],
    ids=["scan_from_empty", "prompt"],
)
def test_bfloat16_parameters_decode_float32_inputs_in_float32(prompt, name):
    ours = in_bfloat16(implementation=name)
    assert_close(ours.decode(X, prompt), ours.expected(X, CAUSAL))


@slow
def test_outside_jit_and_in_a_view():
    ours = in_bfloat16()
    view = nnx.view(with_cache(), batch_size=1, max_length=T)
    outs = [view(X[:1, :5]), view(X[:1, 5:])]
    assert_close(np.concatenate(outs, 1), ours.expected(X[:1], CAUSAL))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_the_cache_is_no_wider_than_its_keys(dtype):
    module = with_cache()
    assert module.cache.get_value().key.dtype == jnp.bfloat16
    assert dtype_after_a_step(module, dtype) == dtype


@slow
def test_bfloat16_inputs_decode_under_scan():
    ours, x = in_bfloat16(), X.astype(jnp.bfloat16)
    out = ours.decode(x)
    assert out.dtype == jnp.bfloat16
    assert_close(out, ours.expected(x.astype(float), CAUSAL), tolerance=0.03)


def test_a_dtype_that_was_asked_for_is_kept():
    with pytest.raises(TypeError, match=r"bfloat16, got float32.*dtype=float32"):
        dtype_after_a_step(with_cache(jnp.bfloat16), jnp.float32)


@slow
def test_a_cache_that_orbax_has_rounded_takes_no_wider_keys(tmp_path):
    source, target = with_cache(), with_cache()
    source(X[:, :2])
    nnx.update(target, through_orbax(nnx.state(source), nnx.state(target), tmp_path))
    with pytest.raises(TypeError, match="restored into, with dtype=float32"):
        target(X[:, 2:])

"""The modules against Flax's, argument by argument: in values, dtypes and warnings."""

import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jaxmask as jm
from tests.support import data

pytestmark = pytest.mark.usefixtures("full_precision")
HALF, X = jnp.bfloat16, data.normal(2, 5, 8)


def assert_alike(got, right):
    assert jax.tree.structure(got) == jax.tree.structure(right)
    for ours, theirs in zip(*map(jax.tree.leaves, (got, right)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(np.float32(ours), np.float32(theirs), atol=0.04)


SHARED = [
    {"dtype": HALF},
    {"param_dtype": HALF},
    {"qkv_features": 4, "out_features": 3, "use_bias": False, "normalize_qk": True},
    {"out_kernel_init": nn.initializers.ones, "out_bias_init": nn.initializers.ones},
    {"bias_init": nn.initializers.ones, "dropout_rate": 0.5, "deterministic": True},
]
FORCED = [options | {"force_fp32_for_softmax": True} for options in SHARED[:2]]


def each(cases):
    marked = [pytest.param(x, marks=[pytest.mark.slow] * (x not in FORCED)) for x in cases]
    return pytest.mark.parametrize("options", marked, ids=lambda x: "-".join(x))


@each(SHARED + FORCED)
def test_linen(options):
    def run(kind, **more):
        layer, x = kind.MultiHeadDotProductAttention(2, **options, **more), X.astype(HALF)
        variables = layer.init(jax.random.key(0), x)
        return variables, layer.apply(variables, x, sow_weights=True, mutable="intermediates")

    right = jax.jit(lambda: run(nn))()
    assert_alike(jax.jit(lambda: run(jm.linen))(), right)
    assert_alike(jax.jit(lambda: run(nn, attention_fn=jm.attention_fn()))(), right)


def rounded(arrays, dtype):
    return tuple(jnp.round(2 * x) / 2 for x in arrays)


@each([*SHARED, {"in_kv_features": 8, "num_kv_heads": 1}, {"qkv_promote_dtype": rounded}])
def test_nnx(options):
    def run(kind):
        layer = kind.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0), **options)
        out = layer(X.astype(HALF), is_causal=True, sow_weights=True)
        return out, nnx.to_pure_dict(nnx.state(layer, (nnx.Param, nnx.Intermediate)))

    assert_alike(*(jax.jit(run, static_argnums=0)(kind) for kind in (jm.nnx, nnx)))


@pytest.mark.parametrize(
    ("given", "count"),
    [({}, 0), ({"inputs_kv": X}, 1), (dict.fromkeys(["inputs_k", "inputs_v"], X.mT @ X), 1)],
    ids=["none", "inputs_kv", "square_values"],
)
def test_linen_warns_where_flax_does(given, count):
    for kind in (nn, jm.linen):
        with warnings.catch_warnings(record=True, action="always") as caught:
            layer = kind.MultiHeadDotProductAttention(2)
            jax.eval_shape(layer.init, jax.random.key(0), X, **given)
        own = [x.category for x in caught if "inputs_" in str(x.message)]
        assert own == [DeprecationWarning] * count


@pytest.mark.parametrize(("ours", "theirs"), [(jm.nnx, nnx), (jm.linen, nn)])
def test_a_call_takes_all_of_flaxs_arguments_with_their_defaults(ours, theirs):
    ours, theirs = (
        inspect.signature(x.MultiHeadAttention.__call__).parameters for x in (ours, theirs)
    )
    for name, parameter in theirs.items():
        assert (ours[name].kind, ours[name].default) == (parameter.kind, parameter.default)

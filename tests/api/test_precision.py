"""`precision` and JAX's default for it: a product keeps at least the bits that XLA's would."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax

import jaxmask as jm
from jaxmask._src.backends import registry
from jaxmask._src.core.precision import wanted_bits
from tests.backends.toy import Toy

PRESET = lax.DotAlgorithmPreset
FLOAT32 = jnp.dtype("float32")
X = jax.ShapeDtypeStruct((1, 6, 2, 8), FLOAT32)
THREE_TERMS = lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32, 3, 3, 6)


@pytest.mark.parametrize(
    ("precision", "bits"),
    [
        *((x, 11) for x in (None, "default", "high", "tensorfloat32", PRESET.BF16_BF16_F32)),
        (PRESET.BF16_BF16_F32_X3, 16),
        ("TF32_TF32_F32_X3", 22),
        *((x, 24) for x in ("highest", "float32", lax.Precision.HIGHEST, PRESET.F32_F32_F32)),
        *((x, 24) for x in (("default", "highest"), ["highest", "high"], THREE_TERMS)),
    ],
    ids=str,
)
def test_bits(precision, bits):
    assert wanted_bits(precision, FLOAT32) == bits
    assert wanted_bits(precision, jnp.dtype("bfloat16")) == 8


def test_only_none_follows_the_default():
    with jax.default_matmul_precision("highest"):
        assert [wanted_bits(x, FLOAT32) for x in (None, "default")] == [24, 11]
    assert wanted_bits(None, FLOAT32) == 11


@pytest.mark.parametrize(
    ("precision", "message"),
    [("best", "precision must be.*got 'best'"), (PRESET.F64_F64_F64, "needs float64.*got float32")],
)
def test_what_cannot_be_kept_raises(precision, message):
    with pytest.raises(ValueError, match=message):
        jm.explain(X, X, X, precision=precision)


def in_nnx(module, **options):
    return lambda x: module(2, 8, decode=False, rngs=nnx.Rngs(0), **options)(x[:, :, 0])


def in_linen(module, **options):
    return lambda x: module(2, **options).init(jax.random.key(0), x[:, :, 0])


def cache():
    return jm.KVCache.empty(1, 8, 2, 8, FLOAT32)


CALLERS = {
    "attention": lambda **given: lambda x: jm.attention(x, x, x, **given),
    "masked_scores": lambda **given: lambda x: jm.masked_scores(x, x, **given),
    "attention_weights": lambda **given: lambda x: jm.attention_weights(x, x, **given),
    "cache": lambda **given: lambda x: cache().attend(x, x, x, jm.causal(), **given),
    "nnx": lambda **given: in_nnx(jm.nnx.MultiHeadAttention, **given),
    "linen": lambda **given: in_linen(jm.linen.MultiHeadAttention, **given),
    "in_nnx": lambda **given: in_nnx(
        nnx.MultiHeadAttention, attention_fn=jm.attention_fn(), **given
    ),
    "in_linen": lambda **given: in_linen(
        nn.MultiHeadAttention, attention_fn=jm.attention_fn(), **given
    ),
}


@pytest.mark.parametrize("name", CALLERS)
def test_it_reaches_the_backends(name, monkeypatch):
    class Asked(Exception):
        pass

    def why_not(self, request):
        raise Asked(request.bits)

    monkeypatch.setattr(Toy, "why_not", why_not)
    monkeypatch.setattr(registry, "BACKENDS", [Toy()])
    with pytest.raises(Asked, match="22"):
        jax.eval_shape(CALLERS[name](precision=PRESET.TF32_TF32_F32_X3), X)

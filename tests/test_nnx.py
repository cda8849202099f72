"""`jaxmask.nnx.MultiHeadAttention` beside Flax's own, with the same parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxmask as jm
from jaxmask.nnx import MultiHeadAttention
from tests import rules
from tests.compiling import quick_jit
from tests.data import documents

HEADS, FEATURES, T, S = 4, 32, 12, 20
X, KEYS, VALUES = (
    np.random.default_rng(seed).normal(size=(2, tokens, FEATURES)).astype(np.float32)
    for seed, tokens in enumerate((T, S, S))
)
IDS = np.stack([documents(5, 7), documents(2, 9, 1)])


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def make(module=MultiHeadAttention, **options):
    return module(HEADS, FEATURES, rngs=nnx.Rngs(0), **{"decode": False} | options)


def flax_twin(ours, **options):
    twin = make(nnx.MultiHeadAttention, **options)
    nnx.update(twin, nnx.state(ours, nnx.Param))
    return twin


def output_and_gradients(layer, *inputs, **call):
    graph, parameters, rest = nnx.split(layer, nnx.Param, ...)

    def run(parameters, inputs):
        out, pull_back = jax.vjp(
            lambda parameters, inputs: nnx.merge(graph, parameters, rest)(*inputs, **call),
            parameters,
            inputs,
        )
        return out, pull_back(jnp.sin(out))

    return quick_jit(run)(parameters, inputs)


def assert_trees_close(got, expected, tolerance=1e-4):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert ours.dtype == theirs.dtype
        ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
        np.testing.assert_allclose(ours, theirs, atol=tolerance * np.abs(theirs).max(initial=1))


@pytest.mark.parametrize(
    "options",
    [
        {"bias_init": nnx.initializers.normal(0.5)},
        {"num_kv_heads": 2, "use_bias": False},
        {"normalize_qk": True, "qkv_features": 64, "out_features": 8},
    ],
    ids=["biases", "grouped_heads", "normalized"],
)
def test_self_attention(options):
    ours, rule = make(**options), rules.causal() & rules.segments(IDS)
    assert_trees_close(
        output_and_gradients(ours, X, mask=rule.mask()),
        output_and_gradients(flax_twin(ours, **options), X, mask=rule.visible(T, T)),
    )


@pytest.mark.parametrize("inputs", [(X, KEYS), (X, KEYS, VALUES)], ids=["keys", "keys_and_values"])
def test_cross_attention_without_a_mask(inputs):
    ours = make()
    assert_trees_close(
        output_and_gradients(ours, *inputs), output_and_gradients(flax_twin(ours), *inputs)
    )


def test_bound_passed_and_causal_masks_all_apply():
    bound, passed = rules.window(3, 9, align="top_left"), rules.padding(np.arange(S) != 2)
    ours = make(mask=bound.mask())
    dense = (bound & passed & rules.causal(align="top_left")).visible(T, S)[None]
    assert_trees_close(
        output_and_gradients(ours, X, KEYS, mask=passed.mask(), is_causal=True),
        output_and_gradients(flax_twin(ours), X, KEYS, mask=dense),
    )


def test_flaxs_own_masks_of_floats():
    flags = nnx.make_attention_mask(IDS, IDS, jnp.equal)
    ours, mask = make(), nnx.combine_masks(nnx.make_causal_mask(IDS), flags)
    assert mask.dtype == jnp.float32
    assert_trees_close(
        output_and_gradients(ours, X, mask=mask),
        output_and_gradients(flax_twin(ours), X, mask=mask),
    )


def test_bfloat16_with_float32_parameters():
    ours, rule = make(dtype=jnp.bfloat16), rules.causal() & rules.segments(IDS)
    out, _ = output_and_gradients(ours, X, mask=rule.mask())
    expected, _ = output_and_gradients(flax_twin(ours), X, mask=rule.visible(T, T))
    assert_trees_close(out, expected.astype(jnp.bfloat16), tolerance=0.03)


def test_options_reach_attention():
    options = {"scale": 0.9, "softcap": 1.5, "implementation": "reference"}
    ours = make(**options)
    twin = flax_twin(ours, attention_fn=lambda q, k, v, **_: jm.attention(q, k, v, **options))
    assert_trees_close(output_and_gradients(ours, X), output_and_gradients(twin, X))
    with pytest.raises(ValueError, match="pallas"):
        make(implementation="pallas")(X)


def test_the_same_seed_gives_flaxs_parameters():
    options = {"normalize_qk": True, "num_kv_heads": 2}
    ours, theirs = make(mask=jm.segments(IDS), **options), make(nnx.MultiHeadAttention, **options)
    assert_trees_close(nnx.state(ours, nnx.Param), nnx.state(theirs, nnx.Param), tolerance=0)


def test_nnx_jit_traces_once_for_new_bound_and_passed_masks():
    traces = []

    @nnx.jit
    def apply(layer, mask):
        traces.append(mask)
        return layer(X, mask=mask)

    for size, ids in [(3, IDS), (6, IDS[::-1])]:
        bound, passed = rules.sliding_window(np.array(size)), rules.segments(ids)
        ours = make(mask=bound.mask())
        expected = flax_twin(ours)(X, mask=(bound & passed).visible(T, T))
        assert_trees_close(apply(ours, passed.mask()), expected)
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: make(attention_fn=jm.attention), TypeError, "attention_fn"),
        (lambda: make(softcap=-1.0), ValueError, "softcap.*-1.0"),
        (lambda: make()(X, decode=True), ValueError, "init_cache"),
        (lambda: make()(X, None, X), ValueError, "inputs_k"),
        (lambda: make()(X[..., :5]), ValueError, r"inputs_q.*32.*\(2, 12, 5\)"),
    ],
    ids=["attention_fn", "softcap", "decode", "values_alone", "features"],
)
def test_misuse_raises(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()

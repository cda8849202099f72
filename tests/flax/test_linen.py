"""What is particular to the Linen module. `test_modules.py` has the rest."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import serialization

import jaxmask as jm
import jaxmask.linen
from tests.support import rules
from tests.support.checkpoints import through_orbax
from tests.support.compiling import quick_jit
from tests.support.data import holes
from tests.support.layers import (
    HEADS,
    IDS,
    KEYS,
    Linen,
    T,
    X,
    assert_close,
    noise,
    rope,
)

pytestmark = pytest.mark.usefixtures("full_precision")

KEY, WINDOW = jax.random.key(0), rules.sliding_window(3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MultiHeadDotProductAttention", "MultiHeadAttention"])
def test_the_same_seed_gives_flaxs_variables_inside_a_parent(name):
    def variables(home):
        class Parent(nn.Module):
            @nn.compact
            def __call__(self, x):
                return getattr(home, name)(HEADS, normalize_qk=True)(x)

        return quick_jit(Parent().init)(KEY, X)

    assert_close(variables(jaxmask.linen), variables(nn), tolerance=0)


@pytest.mark.parametrize("from_flax", [True, False], ids=["from_flax", "to_flax"])
def test_checkpoints_load_either_way(from_flax, tmp_path):
    source, target = (Linen(flax, normalize_qk=True) for flax in (from_flax, not from_flax))
    blank = jax.tree.map(np.zeros_like, target.params)
    restored = through_orbax(source.params, blank, tmp_path)
    assert_close(restored, source.params, tolerance=0)
    assert_close(serialization.from_bytes(blank, serialization.to_bytes(source.params)), restored)


def test_init_makes_an_empty_cache_as_long_as_its_input():
    variables = quick_jit(Linen(decode=True, dtype=jnp.bfloat16).module().init)(KEY, X[:, :5])
    cache = variables["cache"]["cache"]
    assert (cache.capacity, cache.key.dtype, cache.lengths.tolist()) == (5, jnp.bfloat16, [0, 0])


@pytest.mark.parametrize(
    "lift",
    [lambda block: nn.jit(nn.remat(block)), pytest.param(lambda b: b, marks=pytest.mark.slow)],
    ids=["jit_and_remat", "plain"],
)
def test_a_stack_of_layers_decodes_under_nn_scan(lift):
    ours = Linen(mask=WINDOW.mask(), rotary=rope, decode=True, ring=True, name="attention")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return ours.module()(x), None

    axes = {"variable_axes": {"params": 0, "cache": 0}, "split_rngs": {"params": True}}
    stack = nn.scan(lift(Block), length=2, **axes)()
    params = {"attention": jax.tree.map(lambda a: np.stack([a, a]), ours.params)}
    step = quick_jit(functools.partial(stack.apply, mutable="cache"))
    cache, outs = quick_jit(lambda: stack.init(KEY, X[:, :3], None)["cache"])(), []
    for x in X[:, :4], X[:, 4:]:
        (out, _), updated = step({"params": params, "cache": cache}, x, None)
        cache, outs = updated["cache"], [*outs, out]
    once = functools.partial(ours.expected, visible=WINDOW.visible(T, T), positions=np.arange(T))
    assert_close(np.concatenate(outs, 1), once(once(X)))


def pair(make):
    return [make(n) for n in (0, 1)]


def packed(rule):
    return rules.Rule(rule.text, lambda: rule.mask().pack(T, T), rule.on)


LOOKALIKES = {
    "packed": pair(lambda n: packed(rules.from_array(holes(T, T, seed=n)))),
    "sizes": pair(lambda n: rules.sliding_window(2 + n)),
    "arrays": pair(lambda n: rules.segments(IDS[n])),
    "functions": pair(lambda n: rules.from_fn(lambda b, h, p, r: p - r < 2 + n)),
}


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("packed", True),
        ("sizes", False),
        pytest.param("arrays", False, marks=pytest.mark.slow),
        pytest.param("functions", True, marks=pytest.mark.slow),
    ],
)
def test_nn_jit_tells_bound_masks_apart(name, own):
    """It goes by their hashes alone."""
    kind = nn.jit((jaxmask.linen if own else nn).MultiHeadDotProductAttention)
    ours, modules = Linen(), []
    for rule in LOOKALIKES[name]:
        options = {"mask": rule.mask(), "implementation": "reference"}
        modules.append(
            kind(HEADS, **options if own else {"attention_fn": jm.attention_fn(**options)})
        )
    outs = quick_jit(lambda: [module.apply({"params": ours.params}, X) for module in modules])()
    assert_close(outs, [ours.expected(X, rule.visible(T, T)) for rule in LOOKALIKES[name]])


def test_a_module_as_the_hook_keeps_its_parameters():
    class Stretched(nn.Module):
        @nn.compact
        def __call__(self, x, positions):
            return rope(x, self.param("factor", noise, ()) * positions)

    plain, ours = Linen(), Linen(rotary=Stretched())
    ours.params = plain.params | {"rotary": {"factor": np.float32(2)}}
    assert_close(ours(X), plain.expected(X, True, 2 * np.arange(T)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:inputs_kv")
def test_inputs_kv_and_dropout_rng():
    ours = Linen(dropout_rate=0.5)
    assert_close(ours(X, inputs_kv=KEYS, deterministic=True), Linen(flax=True)(X, KEYS))
    first, second = (ours(X, deterministic=False, dropout_rng=KEY, seed=seed) for seed in (1, 2))
    assert (first == second).all() and (first != ours(X, deterministic=True)).any()


@pytest.mark.parametrize(
    ("options", "call", "error", "message"),
    [
        ({"qk_attn_weights_einsum_cls": dict}, {}, TypeError, "qk_attn_weights_einsum_cls"),
        ({"attn_weights_value_einsum_cls": dict}, {}, TypeError, "attn_weights_value_einsum_cls"),
        ({"qkv_features": 6}, {}, ValueError, r"qkv_features \(6\).*got 4"),
        ({"num_kv_heads": 0}, {}, ValueError, r"num_kv_heads \(0\)"),
        ({}, {"inputs_k": X, "inputs_kv": X}, ValueError, "inputs_kv must be None"),
    ],
    ids=["qk_einsum", "value_einsum", "features", "no_kv_heads", "inputs_kv"],
)
def test_misuse_raises(options, call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: Linen(**options).module().init(KEY, X, **call))

"""`attention_fn` inside Flax's own modules. `test_modules.py` tests its dropout."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax

import jaxmask as jm
from tests.support import data, oracle, rules, score_mods
from tests.support.compiling import quick_jit
from tests.support.layers import (
    HEADS,
    IDS,
    KEYS,
    Linen,
    Nnx,
    S,
    T,
    X,
    assert_close,
    both,
    both_if_slow,
    rope,
    takes_positions,
    using,
)

pytestmark = pytest.mark.usefixtures("full_precision")

WINDOW, ALIBI = rules.sliding_window(3), score_mods.alibi(4.0 ** -np.arange(1, 5), 0)


@both
def test_training_equals_flaxs_default(layer):
    passed = rules.segments(IDS).visible(T, T).astype(np.float32)
    assert_close(
        using(layer, WINDOW.mask()).with_gradients(X, mask=passed),
        layer(flax=True).with_gradients(X, mask=passed * WINDOW.visible(T, T)),
    )


@both
def test_a_passed_mask_object_and_sown_weights_in_evaluation(layer):
    rule, call = rules.causal() & rules.segments(IDS), {"sow_weights": True, "deterministic": True}
    assert_close(
        using(layer, module={"dropout_rate": 0.5})(X, mask=rule.mask(), **call),
        layer(flax=True)(X, mask=rule.visible(T, T), **call),
    )


def test_is_causal_lines_up_the_first_query_and_key_with_grouped_heads():
    grouped = {"num_kv_heads": 2}
    assert_close(
        using(Nnx, module=grouped)(X, KEYS, is_causal=True),
        Nnx(flax=True, **grouped)(X, KEYS, is_causal=True),
    )


@both
def test_decoding_with_every_option_equals_one_full_pass(layer):
    rule, options = WINDOW & rules.segments(IDS), {"softcap": 2.0, "sinks": data.normal(HEADS)}
    options["bias"] = data.normal(HEADS, T, T)
    ours = using(layer, rule.mask(), score_fn=jm.alibi(HEADS), rotary=rope, **options)
    expected = ours.expected(X, rule.visible(T, T), np.arange(T), score_fn=ALIBI, **options)
    assert_close(ours.decode(X), expected)


@both_if_slow
def test_decoding_with_padding_and_room_to_spare(layer):
    real = np.stack([np.arange(S) >= 2, np.arange(S) != 3])
    ours, call = using(layer, WINDOW.mask()), {"is_causal": True} if layer is Nnx else {}
    out = ours.decode(X, capacity=S, mask=real[:, None, None], **call)
    expected = ours.expected(X, (WINDOW & rules.padding(real[:, :T])).visible(T, T))
    assert_close(out[real[:, :T]], expected[real[:, :T]])


@takes_positions
def test_input_positions_reach_rotary():
    ours, positions = using(Nnx, rotary=rope), data.integers(50, 2, T)
    assert_close(ours(X, input_positions=positions), ours.expected(X, True, positions))
    with pytest.raises(TypeError, match="input_positions"):
        ours.decode(X, input_positions=positions[:, :1])


def test_a_direct_call_adds_both_biases_and_casts():
    q, k, v = data.inputs(np.float32, T, heads=2, dim=4)[:3]
    bound, passed = data.normal(T, T), data.normal(2, 1, T)
    attention_fn = jm.attention_fn(bias=bound, implementation="reference")
    flaxs = {"dtype": jnp.float16, "precision": "highest"}
    out = quick_jit(lambda: attention_fn(q, k, v, passed, **flaxs))()
    assert out.dtype == jnp.float16
    assert_close(out, oracle.attention(q, k, v, bias=bound + passed).out, tolerance=5e-3)


@pytest.mark.parametrize("flaxs", [nn.dot_product_attention, nnx.dot_product_attention])
def test_it_names_the_arguments_of_flaxs_function(flaxs):
    """Linen drops those that are not named. These three, no module passes."""
    missing = inspect.signature(flaxs).parameters.keys() - {"promote_dtype", "einsum"}
    missing -= {"einsum_dot_general", *inspect.signature(jm.attention_fn()).parameters}
    assert not missing


def test_equal_ones_share_a_trace_and_others_do_not():
    traces = []

    @nnx.jit
    def apply(module):
        traces.append(module)

    def make(size=3, softcap=2.0, ids=IDS):
        mask = jm.sliding_window(size) & jm.segments(ids)
        return jm.attention_fn(mask, softcap=softcap, score_fn=jm.alibi(HEADS), rotary=rope)

    assert make() == make() and hash(make()) == hash(make())
    others = [make(size=4), make(softcap=3.0), make(ids=IDS[::-1])]
    assert make() not in others
    for attention_fn in make(), make(), others[0]:
        apply(Nnx(flax=True, attention_fn=attention_fn).module())
    assert len(traces) == 2


def test_repr():
    assert repr(jm.attention_fn(jm.causal(), scale=2.0)) == "attention_fn(causal(), scale=2.0)"


def in_linen(**module):
    return using(Linen, module=module)(X)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: jm.attention_fn(dropout_rate=0.1), TypeError, "options.*got dropout_rate"),
        (lambda: jm.attention_fn(softcap=0), ValueError, "softcap.*got 0"),
        (lambda: jm.attention_fn("causal"), TypeError, "mask must be a Mask.*str"),
        (lambda: jm.attention_fn(rotary=1), TypeError, "rotary must be.*got 1"),
        (
            lambda: in_linen(precision=lax.DotAlgorithmPreset.F64_F64_F64),
            ValueError,
            "precision.*F64_F64_F64",
        ),
        (
            lambda: in_linen(
                qk_attn_weights_einsum_cls=lambda: jnp.einsum,
                attn_weights_value_einsum_cls=lambda: jnp.einsum,
            ),
            TypeError,
            "qk_attn_weights_einsum",
        ),
        (
            lambda: jm.attention_fn()(*[X[..., None]] * 3, attn_weights_value_einsum=jnp.einsum),
            TypeError,
            "attn_weights_value_einsum",
        ),
        (
            lambda: jm.attention_fn()(*[X[..., None]] * 3, input_positions=np.arange(T)),
            ValueError,
            "input_positions.*rotary",
        ),
        (
            lambda: jm.attention_fn(rotary=rope)(
                X[..., None], *[KEYS[..., None]] * 2, input_positions=np.arange(T)
            ),
            ValueError,
            "input_positions.*8 queries and 11 keys",
        ),
    ],
    ids=[
        "option",
        "softcap",
        "mask",
        "rotary",
        "precision",
        "qk_einsum",
        "value_einsum",
        "positions_alone",
        "cross_positions",
    ],
)
def test_misuse_raises(misuse, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(misuse)

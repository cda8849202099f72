"""What the NNX and the Linen module share, beside Flax's own and the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxmask as jm
from tests.support import rules, score_mods
from tests.support.data import holes, integers, normal
from tests.support.decoding import padded, positions_of
from tests.support.layers import (
    HEADS,
    IDS,
    KEYS,
    VALUES,
    Linen,
    Nnx,
    S,
    T,
    X,
    assert_close,
    both,
    both_if_slow,
    rope,
    traced,
)

pytestmark = pytest.mark.usefixtures("full_precision")
slow = pytest.mark.slow

PACKED = rules.causal() & rules.segments(IDS)
VALID = np.stack([padded(T, right=1), padded(T, left=2) & (np.arange(T) != 4)])
POSITIONS = positions_of(VALID)
SLOPES = 4.0 ** -np.arange(1, 5)


@both
@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ({"normalize_qk": True, "qkv_features": 32, "out_features": 6}, (X, KEYS, VALUES)),
        pytest.param({"use_bias": False}, (X,), marks=slow),
        pytest.param({}, (X, KEYS), marks=slow),
    ],
    ids=["normalized_cross", "self", "shared_source"],
)
def test_outputs_and_gradients_equal_flaxs(layer, options, inputs):
    keys = inputs[-1].shape[1]
    bound, passed = rules.window(3, 1), rules.padding(np.arange(keys) != 2)
    dense = (bound & passed).visible(T, keys)[None]
    assert_close(
        layer(mask=bound.mask(), **options).with_gradients(*inputs, mask=passed.mask()),
        layer(flax=True, **options).with_gradients(*inputs, mask=dense),
    )


@both
def test_grouped_heads_and_every_option(layer):
    options = {"scale": 0.9, "softcap": 1.5}
    ours = layer(num_kv_heads=2, sinks=True, score_fn=jm.alibi(HEADS), rotary=rope, **options)
    assert ours.params["key"]["kernel"].shape == (16, 2, 4)
    bias = normal(HEADS, T, T)
    options |= {"sinks": ours.params["sinks"], "score_fn": score_mods.alibi(SLOPES, 0)}
    expected = ours.expected(X, PACKED.visible(T, T), np.arange(T), bias=bias, **options)
    assert_close(ours(X, mask=PACKED.mask(), bias=bias), expected)


@both_if_slow
def test_sinks_get_their_gradient(layer):
    ours = layer(sinks=True)
    out, (gradients, _) = ours.with_gradients(X)

    def loss(sinks):
        return (ours.expected(X, True, sinks=sinks) * np.sin(out)).sum()

    sinks, steps = ours.params["sinks"].astype(float), 1e-5 * np.eye(HEADS)
    assert_close(
        gradients["sinks"], np.array([loss(sinks + h) - loss(sinks - h) for h in steps]) / 2e-5
    )


@both
def test_sown_weights_equal_flaxs_and_leave_out_dropout(layer):
    call = {"sow_weights": True, "deterministic": False, "seed": 0}
    _, ours = layer(dropout_rate=0.5)(X, mask=PACKED.mask(), **call)
    _, theirs = layer(flax=True)(X, mask=PACKED.visible(T, T), **call)
    assert_close(ours, theirs)


@both_if_slow
def test_bfloat16_with_float32_parameters(layer):
    ours = layer(dtype=jnp.bfloat16)
    out, weights = ours(X, mask=PACKED.mask(), sow_weights=True)
    assert (out.dtype, weights.dtype) == (jnp.bfloat16, jnp.bfloat16)
    assert {a.dtype.name for a in jax.tree.leaves(ours.params)} == {"float32"}
    assert_close(out, ours.expected(X, PACKED.visible(T, T)), tolerance=0.03)


def dropout_factors(layer, **call):
    """Makes the weights even and each value a one-hot of its token, so the output shows them."""
    one_hot = np.eye(4, dtype=np.float32)
    layer.params = jax.tree.map(np.zeros_like, layer.params)
    layer.params["value"]["kernel"][:4] = one_hot[:, None]
    layer.params["out"]["kernel"][:] = np.eye(16).reshape(4, 4, 16)
    keys = np.broadcast_to(np.pad(one_hot, ((0, 0), (0, 12))), (2, 4, 16))
    out = layer(np.zeros((2, 64, 16), np.float32), keys, **call)
    return 4 * np.asarray(out).reshape(2, 64, HEADS, 4)


def with_attention_fn(layer):
    attention_fn = jm.attention_fn(implementation="reference")
    return lambda **options: layer(flax=True, attention_fn=attention_fn, **options)


@pytest.mark.parametrize(
    ("layer", "broadcast"),
    [
        (Nnx, True),
        (Linen, False),
        (with_attention_fn(Nnx), False),
        pytest.param(Nnx, False, marks=slow),
        pytest.param(Linen, True, marks=slow),
        pytest.param(with_attention_fn(Linen), True, marks=slow),
    ],
)
def test_dropout(layer, broadcast):
    ours = layer(dropout_rate=0.25, broadcast_dropout=broadcast)
    factors = dropout_factors(ours, deterministic=False, seed=1)
    kept = factors > 0
    assert_close(factors, kept / 0.75)
    assert 0.65 < kept.mean() < 0.85
    assert (kept == kept[:1]).all() == (kept == kept[:, :, :1]).all() == broadcast


@slow
@both
def test_dropout_follows_its_stream_and_deterministic(layer):
    ours = layer(dropout_rate=0.25, deterministic=False)
    first, again, other = (dropout_factors(ours, seed=seed) for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any()
    assert (dropout_factors(layer(dropout_rate=0.25, deterministic=True)) == 1).all()


@both_if_slow
def test_padding_takes_no_position(layer):
    ours = layer(mask=jm.sliding_window(3), rotary=rope, score_fn=jm.alibi(HEADS))
    out = ours(np.where(VALID[..., None], X, np.nan), valid=VALID)
    for row, real in enumerate(VALID):
        n, alibi = real.sum(), score_mods.alibi(SLOPES, 0)
        visible = rules.sliding_window(3).visible(n, n)
        alone = ours.expected(X[row, real][None], visible, np.arange(n), score_fn=alibi)
        assert_close(out[row, real], alone[0])
        assert_close(out[row, ~real], np.tile(ours.params["out"]["bias"], (T - n, 1)))


def test_valid_does_not_let_an_attention_mask_see_ahead():
    ours = Nnx(mask=jm.from_attention_mask(VALID, np.arange(T)))
    visible = (rules.causal() & rules.padding(VALID, q_valid=VALID)).visible(T, T)
    assert_close(ours(X, valid=VALID), ours.expected(X, visible))


@both_if_slow
def test_input_positions_reach_rotary_and_not_the_mask(layer):
    ours, positions = layer(mask=jm.causal(), rotary=rope), integers(50, 2, T)
    expected = ours.expected(X, rules.causal().visible(T, T), positions)
    assert_close(ours(X, input_positions=positions), expected)


def test_rotary_lines_up_the_last_query_and_key():
    seen = []

    def rotary(x, positions):
        jax.debug.callback(lambda p: seen.append(p.tolist()), positions, ordered=True)
        return x

    Nnx(rotary=rotary)(X, KEYS)
    jax.effects_barrier()
    assert seen == [[list(range(S - T, S))] * 2, [list(range(S))] * 2]


@pytest.mark.skipif(not hasattr(nnx, "RoPE"), reason="needs a Flax with nnx.RoPE")
@pytest.mark.parametrize("shape", [(2, T), (1, HEADS)], ids=["batch", "as_many_tokens_as_heads"])
def test_flaxs_rope_as_the_hook(shape):
    x, positions = X[: shape[0], : shape[1]], integers(50, *shape)
    ours = Nnx(rotary=nnx.RoPE())
    assert_close(ours(x, input_positions=positions), ours.expected(x, True, positions))


@both
def test_decoding_equals_flaxs(layer):
    mask = (holes(2, T) | (np.arange(T) == 0))[:, None, None].astype(np.float32)
    assert_close(layer().decode(X, 3, mask=mask), layer(flax=True).decode(X, mask=mask))


@pytest.mark.parametrize(
    ("layer", "ring"),
    [
        (Nnx, True),
        (Linen, True),
        pytest.param(Nnx, False, marks=slow),
        pytest.param(Linen, False, marks=slow),
    ],
)
def test_decoding_a_padded_batch_equals_one_full_pass(layer, ring):
    bound, passed = rules.sliding_window(3), rules.segments(IDS)
    ours = layer(mask=bound.mask(), rotary=rope, sinks=True, num_kv_heads=2, ring=ring)
    out = ours.decode(X, 5, capacity=3 if ring else T, valid=VALID, mask=passed.mask())
    visible = (bound & passed).with_positions(POSITIONS, POSITIONS).visible(T, T)
    assert_close(out, ours.expected(X, visible, POSITIONS, sinks=ours.params["sinks"]))


MISUSES = {
    "attention_fn": (lambda L: L(attention_fn=jm.attention).module(), TypeError, "attention_fn"),
    "softcap": (lambda L: L(softcap=-1.0).module(), ValueError, "softcap.*-1.0"),
    "sinks": (lambda L: L(sinks=np.zeros(4)).module(), TypeError, "sinks must be True or False"),
    "mask": (lambda L: L(mask="causal").module(), TypeError, "mask must be a Mask.*str"),
    "rotary": (lambda L: L(rotary=True).module(), TypeError, "rotary must be.*got True"),
    "kv_heads": (lambda L: L(num_kv_heads=3).params, ValueError, r"num_kv_heads \(3\)"),
    "values_alone": (lambda L: traced(L(), X, None, X), ValueError, "inputs_k must be given"),
    "backend": (lambda L: traced(L(implementation="pallas"), X), ValueError, "pallas"),
    "valid": (lambda L: traced(L(), X, valid=VALID[:, 1:]), ValueError, r"valid.*\(2, 7\)"),
    "cross_valid": (lambda L: traced(L(), X, KEYS, valid=VALID), ValueError, "valid.*11 keys"),
    "positions_alone": (
        lambda L: traced(L(), X, input_positions=POSITIONS),
        ValueError,
        "input_positions.*rotary",
    ),
    "positions": (
        lambda L: traced(L(rotary=rope), X, input_positions=np.arange(3)),
        ValueError,
        r"input_positions.*\(2, 8\).*\(3,\)",
    ),
    "rotary_result": (
        lambda L: traced(L(rotary=lambda x, _: x[..., :2]), X),
        ValueError,
        r"rotary must keep.*\(2, 8, 4, 4\).*\(2, 8, 4, 2\)",
    ),
    "deterministic": (lambda L: traced(L(dropout_rate=0.5), X), ValueError, "deterministic"),
    "overflow": (lambda L: L().decode(X, 5, capacity=4), ValueError, "5 tokens.*capacity, 4"),
    "ring_reach": (lambda L: L(ring=True).decode(X), ValueError, "the ring keeps 8"),
    "ring_weights": (
        lambda L: L(ring=True, mask=jm.sliding_window(2)).decode(X, sow_weights=True),
        ValueError,
        "sow_weights.*ring",
    ),
}


@both
@pytest.mark.parametrize(("misuse", "error", "message"), MISUSES.values(), ids=MISUSES)
def test_misuse_raises(layer, misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(layer)

"""bfloat16 gradients stay within 1% where queries, keys or values share an offset."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from jaxmask._src.backends import correction
from jaxmask._src.backends.blockwise.backend import Blockwise
from jaxmask._src.backends.registry import Choice
from tests.support import data, rules, score_mods, trained
from tests.support.checks import Backend, not_interpreted

BOUND, TOKENS = 0.01, 200
CAUSAL, REAL = rules.causal(), data.holes(TOKENS)
slow = pytest.mark.slow


def inputs(*lengths, **sizes):
    return data.inputs(jnp.bfloat16, *lengths, **sizes)


def check(backend, rule, x, **options):
    got = backend.run(x, rule.mask(), **options)
    backend.assert_gradients_within(BOUND, got, rule, x, **options)


def check_every_offset(backend, rule, x, **options):
    for offsets in itertools.product([0, 4], repeat=3):
        check(backend, rule, data.with_offsets(x, *offsets), **options)


# One for each way through the kernels: the lengths, the head dim, the mask and the options.
WAYS = {
    "one-pass": ((TOKENS,), 128, CAUSAL, {}),
    "one-pass-64": ((TOKENS,), 64, CAUSAL & rules.padding(REAL), {}),
    "banded": ((TOKENS,), 64, rules.sliding_window(100), {}),
    "reproducible": ((TOKENS,), 96, CAUSAL, {"reproducible": True}),
    "wide": ((TOKENS,), 256, CAUSAL, {}),
    "few-queries": ((20, 1100), 64, CAUSAL, {}),
    "no-own-key": ((70, TOKENS), 80, ~rules.window(40, 40), {}),
}


@pytest.mark.parametrize(
    "way", [name if name == "one-pass" else pytest.param(name, marks=slow) for name in WAYS]
)
def test_a_large_offset_of_the_keys_costs_nothing(backend, way):
    lengths, dim, rule, options = WAYS[way]
    x = data.with_offsets(inputs(*lengths, heads=2, dim=dim), k=32, v=4)
    check(backend, rule, x, **options)


@slow
@not_interpreted
@pytest.mark.parametrize("way", WAYS)
def test_offsets_on_any_operands(backend, way):
    lengths, dim, rule, options = WAYS[way]
    check_every_offset(backend, rule, inputs(*lengths, heads=2, dim=dim), **options)


@slow
@not_interpreted
def test_512_causal_tokens_of_128_dims(backend):
    check_every_offset(backend, CAUSAL, inputs(512, dim=128))


# With some of these, a row of dS does not sum to zero, and taking its sum out would be wrong.
OPTIONS = {
    "d_lse": {},
    "sinks": {"sinks": np.float32([0, 6])},
    "bias": {"bias": data.normal(2, TOKENS, TOKENS)},
    "alibi": {"score_fn": score_mods.alibi([2**-4, 2**-8], 0)},
    "cap": {"softcap": 50.0},
    "gated": {"score_fn": score_mods.gated(1, 2, TOKENS, TOKENS)},
    "dropout": {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)},
    "cap-and-dropout": {"softcap": 50.0, "dropout_rate": 0.05, "dropout_rng": jax.random.key(0)},
}


@slow
@not_interpreted
@pytest.mark.parametrize(
    "reproducible", [False, pytest.param(True, marks=pytest.mark.kernels_only)]
)
@pytest.mark.parametrize("name", OPTIONS)
def test_offsets_with_options(backend, name, reproducible):
    x = inputs(TOKENS, heads=2, d_lse=name == "d_lse")
    check_every_offset(backend, CAUSAL, x, reproducible=reproducible, **OPTIONS[name])


@pytest.mark.parametrize("d_lse", [True, pytest.param(False, marks=[slow, not_interpreted])])
def test_a_sink_may_take_any_share_of_the_weight(backend, d_lse):
    x = data.with_offsets(inputs(TOKENS, d_lse=d_lse), k=4, v=4)
    for sink in (0, 6, 12, 30, 50):
        check(backend, CAUSAL, x, sinks=np.float32([sink]))


@slow
@pytest.mark.kernels_only
@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (64, 128), (96, 96), (128, 128)])
def test_a_cap_however_the_consumers_share_a_tile_of_dq(backend, dim, value_dim):
    x = data.with_offsets(inputs(TOKENS, dim=dim, value_dim=value_dim), k=4, v=4)
    check(backend, CAUSAL, x, softcap=5.0)


@slow
@not_interpreted
@pytest.mark.parametrize(
    ("formula", "offset"),
    [
        (lambda _, s, i, j: 0.1 * (j - i) + s - 1, 32),
        (lambda _, s, i, j: 0.1 * (j - i) - s, 4),
        (lambda _, s, i, j: s + s, 4),
        (lambda numpy, s, i, j: s + 0.5 * numpy.abs(s), 4),
    ],
    ids=["adds", "negates", "doubles", "bends"],
)
def test_only_a_score_fn_that_adds_keeps_the_sums_of_the_softmax(backend, formula, offset):
    x = data.with_offsets(inputs(TOKENS, d_lse=offset == 4), k=offset, v=4)
    check(backend, CAUSAL, x, score_fn=score_mods.ScoreMod(formula))


@slow
@not_interpreted
def test_a_key_that_has_no_weight_may_be_huge(backend):
    """A bias hides each query's own key, which a mask would show."""
    x, is_own = data.with_offsets(inputs(TOKENS), k=4, v=4), np.arange(TOKENS) % 2 == 1
    x = x._replace(k=np.where(is_own[:, None, None], 1e4, x.k).astype(x.k.dtype))
    check(backend, CAUSAL, x, bias=np.where(is_own, -1e9, 0).astype(np.float32))


@slow
@pytest.mark.parametrize("name", ["d_lse", "sinks", "cap", "cap-and-dropout"])
def test_blockwise_with_the_16_bit_products_that_it_uses_on_a_gpu(monkeypatch, name):
    monkeypatch.setattr(Choice, "passes", lambda *_: Blockwise().passes("gpu", False))
    jax.clear_caches()
    backend = Backend("blockwise", jnp.bfloat16, lambda *_: None)
    check_every_offset(
        backend, CAUSAL, inputs(TOKENS, heads=2, d_lse=name == "d_lse"), **OPTIONS[name]
    )
    jax.clear_caches()


@slow
@not_interpreted
@pytest.mark.parametrize(
    "reproducible", [False, pytest.param(True, marks=pytest.mark.kernels_only)]
)
@pytest.mark.parametrize("model", trained.MODELS)
def test_every_layer_of_a_trained_model(backend, model, reproducible):
    for layer in range(trained.LAYERS):
        check(backend, CAUSAL, trained.inputs(model, layer), reproducible=reproducible)


@pytest.mark.parametrize("T", [pytest.param(3, marks=[slow, not_interpreted]), 70])
def test_taking_gradients_changes_no_bit_of_the_results(on_cpu, backend, T):
    x, sinks = data.with_offsets(inputs(T, TOKENS), v=4), np.float32([1])
    alone = jax.jit(backend.attend(jm.causal(), sinks=sinks))(*x[:3])
    differentiated, _ = jax.jit(lambda *xs: jax.vjp(backend.attend(jm.causal(), sinks=sinks), *xs))(
        *x[:3]
    )
    for a, b in zip(alone, differentiated, strict=True):
        np.testing.assert_array_equal(np.float32(a), np.float32(b))


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("growth", [-1, 0, 1])
def test_a_remainder_gives_six_more_bits(half, growth):
    """Also where the rounded weights' sum puts it a whole step from the output."""
    step, rng = float(jnp.finfo(half).eps), np.random.default_rng(0)
    sizes = np.concatenate([2 ** rng.uniform(-12, 12, 10_000), 1 + np.arange(-64, 64) * step / 8])
    exact = np.float32([*sizes, *-sizes, 0, -0.0, np.inf, -np.inf, np.nan])
    precise = exact * np.float32(1 + growth * step / 2)
    got = correction.refined(jnp.asarray(exact, half), correction.remainder_of(precise, half))
    np.testing.assert_allclose(got, precise, rtol=step / 2**7)


@slow
def test_the_correction_keeps_the_jvp_of_a_gradient():
    x = inputs(70)

    def curvature(implementation, q, k, v, d_out):
        def dq(q):
            attend = functools.partial(jm.attention, implementation=implementation)
            return jax.vjp(lambda q: attend(q, k, v, jm.causal()), q)[1](d_out)[0]

        return jax.jvp(dq, (q,), (d_out,))[1]

    got = jax.jit(curvature, static_argnums=0)("blockwise", *x[:4])
    with jax.default_matmul_precision("highest"):
        right = curvature("reference", *map(np.float32, x[:4]))
    assert np.linalg.norm(np.float32(got) - right) < 2 * BOUND * np.linalg.norm(right)

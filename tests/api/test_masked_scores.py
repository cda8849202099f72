"""`masked_scores`, `attention_weights` and `apply_mask`, with their gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support import oracle, score_mods
from tests.support.checks import (
    assert_near,
    assert_score_gradients,
    for_the_oracle,
    large,
    not_interpreted,
    with_gradients,
)
from tests.support.compiling import quick_jit
from tests.support.data import holes, integers, normal, patches
from tests.support.decoding import slow_without_kernels
from tests.support.rules import (
    EVERYTHING,
    causal,
    from_array,
    from_fn,
    padding,
    sliding_window,
    window,
)

T, S = 150, 260
AT = np.stack([np.r_[:200, :100], np.r_[-150:150]])

# The rule, the lengths, the other sizes and the options.
CASES = {
    "causal": (causal(), (T, S), {"heads": 2}, {}),
    "array": (from_array(patches(2, S, 131, size=128)), (S, 131), {"heads": 2}, {"fill": -7.5}),
    "none": (EVERYTHING, (1, 33), {"batch": (), "dim": 19}, {"scale": -0.3}),
    "key_lengths": (
        padding(kv_lengths=np.array([0, 257, 600])),
        (T, 600),
        {"batch": (3,), "dim": 256},
        {"fill": 0.0},
    ),
    "local": (window(100, 20), (700, 700), {"heads": 4, "kv_heads": 2, "dim": 128}, {"softcap": 2}),
    "positions": (
        (sliding_window(90) & from_fn(lambda b, h, p, r: r % (2 + h) != b)).with_positions(AT, AT),
        (300, 300),
        {"batch": (2,), "heads": 2},
        {"fill": float(np.finfo(np.float32).min)},
    ),
}


def run_with_gradients(function, x, cotangent, **options):
    """As `with_gradients`, for a function of q and k that gives one array."""

    def run(x):
        return with_gradients(lambda q, k, _, **kw: (function(q, k, **kw), None), x, **options)

    return jax.device_get(quick_jit(run)(x._replace(d_out=cotangent)))


def assert_operand_gradients(got, exact, dtype):
    for name in ("dq", "dk"):
        assert getattr(got, name).dtype == dtype, name
        assert_near(name, getattr(got, name), getattr(exact, name), dtype)


@pytest.mark.parametrize("name", ["causal", "array", *map(large, [*CASES][2:])])
def test_masked_scores(backend, pytestconfig, name):
    if name in ("local", "key_lengths"):
        slow_without_kernels(backend, pytestconfig)
    rule, lengths, sizes, options = CASES[name]
    x = backend.inputs(*lengths, **sizes)
    scores = oracle.Scores(x.q, x.k, scale=options.get("scale"), softcap=options.get("softcap"))
    visible = np.broadcast_to(for_the_oracle(rule, x)["visible"], scores.values.shape)
    # A softmax or a logarithm further on may well send NaN back to the filled pairs.
    cotangent = np.where(visible, normal(*visible.shape), np.float32("nan"))

    got = run_with_gradients(
        jm.masked_scores, x, cotangent, mask=rule.mask(), implementation=backend.name, **options
    )
    assert (got.out.shape, got.out.dtype) == (visible.shape, np.float32)
    assert (got.out[~visible] == options.get("fill", -np.inf)).all()
    atol = 2e-3 if "softcap" in options and backend.dtype == jnp.bfloat16 else 2e-5
    atol *= 2.5 if backend.needs_cuda and backend.dtype == jnp.float32 else 1  # It has 16 bits.
    np.testing.assert_allclose(got.out[visible], scores.values[visible], atol=atol)
    assert_operand_gradients(got, scores.pull_back(np.where(visible, cotangent, 0)), backend.dtype)


@not_interpreted
def test_vmap_of_masked_scores_over_traced_arrays_one_of_them_additive(backend):
    x, flags = backend.inputs(20, 40), holes(20, 40)
    arrays = np.int32([flags, np.where(flags, 0, -10_000)])
    score = functools.partial(jm.masked_scores, x.q, x.k, implementation=backend.name)
    good, spoiled = quick_jit(jax.vmap(score))(arrays)
    expected = np.where(flags, oracle.Scores(x.q, x.k).values, -np.inf)
    np.testing.assert_allclose(good, expected, atol=2e-5)
    assert np.isnan(spoiled).all()


@not_interpreted
@pytest.mark.parametrize("has_options", [False, True], ids=["plain", "every_option"])
def test_attention_weights(backend, has_options):
    x, shape = backend.inputs(70, 40, batch=(2,), heads=4, kv_heads=2), (2, 4, 70, 40)
    rule, cotangent = causal() & from_array(holes(4, 1, 40)), normal(*shape, seed=5)
    options = score_mods.every_option(*shape) if has_options else {}
    got = run_with_gradients(
        jm.attention_weights, x, cotangent, mask=rule.mask(), implementation=backend.name, **options
    )

    exact = oracle.Weights(x.q, x.k, **for_the_oracle(rule, x, **options)).pull_back(cotangent)
    assert (got.out.shape, got.out.dtype) == (shape, np.float32)
    np.testing.assert_allclose(got.out, exact.out, rtol=5e-3 if backend.needs_cuda else 1e-4)
    assert not got.out[:, :, :30].any() and not got.dq[:, :30].any(), "they see nothing"
    assert_operand_gradients(got, exact, backend.dtype)
    assert_score_gradients(got, exact, backend.dtype, **options)


@pytest.mark.parametrize(
    ("rule", "float_dtype", "options"),
    [
        (causal() & padding(kv_lengths=np.array([3, 9])), "float32", {}),
        (window(1, 2).with_positions(kv=integers(9, 2, 9) - 1), "bfloat16", {"fill": -1e4}),
        (
            from_fn(lambda b, h, p, r: (p + b) % (h + 2) != r % 2),
            "float16",
            {"fill": np.float32(0)},
        ),
    ],
    ids=["lengths", "positions", "function"],
)
def test_apply_mask(rule, float_dtype, options):
    visible = rule.visible(5, 9, (2,), 3)
    scores, cotangent = normal(2, 2, 3, 5, 9, dtype=jnp.dtype(float_dtype))
    scores[~np.broadcast_to(visible, scores.shape)] = np.nan

    @quick_jit
    def run(scores, mask):
        out, pull_back = jax.vjp(lambda s: jm.apply_mask(s, mask, **options), scores)
        return out, *pull_back(cotangent)

    fill = options.get("fill", -np.inf)
    expected = np.where(visible, scores, fill), np.where(visible, cotangent, 0)
    for got, right in zip(run(scores, rule.mask()), expected, strict=True):
        np.testing.assert_array_equal(np.asarray(got), right.astype(scores.dtype), strict=True)


def test_apply_mask_reads_a_traced_array_as_flags_and_never_as_a_bias():
    scores, flags, apply_mask = normal(2, 5, 9), holes(5, 9), quick_jit(jm.apply_mask)
    masked = np.asarray(apply_mask(scores, np.int32(flags)))
    np.testing.assert_array_equal(masked, np.where(flags, scores, -np.inf), strict=True)
    assert np.isnan(apply_mask(scores, np.int32(np.where(flags, 0, -10_000)))).all()

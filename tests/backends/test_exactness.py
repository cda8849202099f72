"""Extreme but finite numbers: results stay right, and hidden pairs have no effect at all."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import data, oracle, rules
from tests.support.checks import for_a_gpu, for_the_oracle, not_interpreted
from tests.support.score_mods import ScoreMod

TOKENS = 200
SHORT_AND_LONG = pytest.mark.parametrize("T", [3, TOKENS])


def assert_finite(got):
    for name, result in got._asdict().items():
        for array in jax.tree.leaves(result if name != "lse" else None):
            assert np.isfinite(np.asarray(array, np.float64)).all(), name


def assert_weights_are_right(got, rule, x, **options):
    """By the output, the lse and dV. The other gradients are rounding noise times a huge key."""
    exact = oracle.attention(*x[:3], d_out=x.d_out, **for_the_oracle(rule, x, **options))
    assert_finite(got)
    np.testing.assert_allclose(got.lse, exact.lse, rtol=1e-5, atol=1e-4)
    for name in ("out", "dv"):
        result, right = np.asarray(getattr(got, name), np.float64), getattr(exact, name)
        np.testing.assert_allclose(result, right, atol=0.01 * np.abs(right).max(), err_msg=name)


def with_tied_scores(x, size, dtype):
    """Each score is `size**2` times a small integer, so many tie for the greatest of their row."""
    q, k = (np.zeros(a.shape, dtype) for a in x[:2])
    q[..., 0] = size * (2 * data.integers(2, *q.shape[:-1]) - 1)
    k[..., 0] = size * (data.integers(7, *k.shape[:-1], seed=1) - 3)
    return data.Inputs(q, k, x.v.astype(dtype), (x.d_out / 64).astype(dtype))


@pytest.mark.parametrize(
    ("T", "dim", "window", "options"),
    [
        (TOKENS, 64, 195, {}),
        (3, 64, 150, {}),
        for_a_gpu(TOKENS, 64, 150, {}),
        for_a_gpu(TOKENS, 128, 400, {"reproducible": True}),
        pytest.param(
            TOKENS, 160, 150, {"bias": np.zeros(TOKENS, np.float32)}, marks=not_interpreted
        ),
    ],
)
def test_scores_of_any_size(backend, T, dim, window, options):
    rule, ordinary = rules.sliding_window(window), backend.inputs(T, TOKENS, heads=2, dim=dim)
    for size in (2.0**4, 2.0**8, 2.0**13, 2.0**17, 2.0**40, 2.0**63):
        x = with_tied_scores(ordinary, size, backend.dtype)
        x.q[:, ::5] = 0  # Ordinary rows among the others.
        got = backend.run(x, rule.mask(), scale=0.3, **options)
        assert_weights_are_right(got, rule, x, scale=0.3, **options)


@not_interpreted
@SHORT_AND_LONG
@pytest.mark.slow_without_kernels
def test_the_largest_scores_in_float16(backend, T):
    x, rule = with_tied_scores(backend.inputs(T, TOKENS), 2.0**14, jnp.float16), rules.causal()
    assert_weights_are_right(backend.run(x, rule.mask()), rule, x)


def test_scores_that_fit_though_their_products_do_not(backend):
    if backend.needs_cuda:
        pytest.skip("the kernels scale a product after they have formed it")
    x, rule = with_tied_scores(backend.inputs(40), 2.0**64, backend.dtype), rules.causal()
    assert_weights_are_right(backend.run(x, rule.mask()), rule, x)


@SHORT_AND_LONG
def test_values_whose_sum_would_overflow(backend, T):
    x = backend.inputs(T, 600)
    x = x._replace(q=0 * x.q, v=np.full_like(x.v, 3e38))
    out, _ = jax.jit(backend.attend(None))(*x[:3])
    np.testing.assert_allclose(np.asarray(out, np.float64), x.v[:, :T].astype(float), rtol=1e-5)


@not_interpreted
@pytest.mark.parametrize(
    "options",
    [
        {"scale": 1e-42},
        {"scale": 1e30},
        {"softcap": 1e-40},
        {"softcap": 3e38},
        {"sinks": np.array([-3e38, 3e38, -1e4, 1e4], np.float32)},
    ],
    ids=lambda options: " ".join(f"{name}={value}" for name, value in options.items()),
)
@pytest.mark.slow_without_kernels
def test_extreme_options(backend, options):
    x, rule = backend.inputs(50, 40, heads=4, dim=8), rules.causal()  # Ten rows see nothing.
    if backend.needs_cuda:  # So large a scale would show the last bits, which two terms lack.
        x = x._replace(**{n: getattr(x, n).astype(jnp.bfloat16).astype(x.q.dtype) for n in "qk"})
    assert_weights_are_right(backend.run(x, rule.mask(), **options), rule, x, **options)


@pytest.mark.parametrize("size", [8.0, pytest.param(1e4, marks=not_interpreted)])
@pytest.mark.parametrize("window", [TOKENS, for_a_gpu(100)])
def test_keys_that_only_its_neighbours_see_change_no_bit_of_a_query(backend, size, window):
    """They make the neighbours' row maxima leap, or lie far out, and their anchors move."""
    ids = np.arange(TOKENS) % 2
    x = data.with_offsets(data.inputs(jnp.bfloat16, TOKENS), k=2, v=2)
    mask, own = (rules.sliding_window(window) & rules.segments(ids)).mask(), ids == 0
    leaps = (~own & (np.arange(TOKENS) > 130))[:, None, None]
    other = x._replace(k=np.where(leaps, size * x.k, x.k).astype(x.k.dtype))
    for a, b in zip(
        *(backend.run(y, mask, reproducible=True)[:5] for y in (x, other)), strict=True
    ):
        np.testing.assert_array_equal(np.float32(a)[:, own], np.float32(b)[:, own])


def _root(numpy, s, i, j):
    return s + numpy.sqrt(i - j + 0.5)  # NaN wherever a causal mask hides the pair.


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"softcap": 5.0, "scale": -1.0}, marks=not_interpreted),
        pytest.param(
            {"score_fn": ScoreMod(_root), "dropout_rate": 0.5, "dropout_rng": jax.random.key(0)},
            marks=not_interpreted,
        ),
    ],
    ids=["plain", "capped", "changed"],
)
def test_another_document_has_no_effect_on_any_bit(backend, options):
    ids = data.documents(70, 60, 70, ids=[0, 1, 0])
    x, mask = backend.inputs(TOKENS, heads=2), (rules.causal() & rules.segments(ids)).mask()
    own = ids == 0

    def results(x):
        got = backend.run(x, mask, reproducible=True, **options)
        return [np.asarray(array, np.float32)[:, own] for array in got[:5]]

    # Products with the first document's tokens overflow, and those with its own keys do not.
    factors = {"q": 0.0, "k": 1e37, "v": 1e15, "d_out": 1e15}
    extreme = {
        name: np.where(own[:, None, None], a, a * factors[name]).astype(a.dtype)
        for name, a in zip(factors, x, strict=False)
    }
    for ordinary, beside_extremes in zip(results(x), results(x._replace(**extreme)), strict=True):
        np.testing.assert_array_equal(beside_extremes, ordinary)
        assert np.isfinite(ordinary).all()


REAL = data.holes(TOKENS) & (np.arange(TOKENS) < 150)
PADDED = rules.causal() & rules.padding(REAL, q_valid=REAL)


@pytest.mark.parametrize(
    ("form", "dim"),
    [
        ("built in", 64),
        ("array", 64),
        pytest.param("packed", 256, marks=not_interpreted),
    ],
)
def test_padding_may_hold_nan_in_its_gradients_too(backend, form, dim):
    x, mask = backend.inputs(TOKENS, dim=dim, d_lse=True), PADDED.mask()
    forms = {
        "built in": lambda: mask,
        "array": lambda: PADDED.visible(TOKENS, TOKENS),
        "packed": lambda: mask.pack(TOKENS, TOKENS),
    }
    dirty = jax.tree.map(np.copy, x)
    for array in dirty:
        array[:, ~REAL] = np.nan
    backend.assert_accurate(backend.run(dirty, forms[form]()), PADDED, x)

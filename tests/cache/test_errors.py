"""What a `KVCache` refuses: by raising if it can know, and under `jit` with NaN for the row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support import rules
from tests.support.compiling import quick_jit
from tests.support.small_cache import VALID, N, X, assert_close, attend, empty, full_pass, tokens

pytestmark = pytest.mark.usefixtures("on_cpu")

Q, K, V = X[:3]
traced_attend = quick_jit(attend)


def assert_row_unchanged(row, after, before):
    for name in "key", "value", "indices", "lengths", "appended":
        np.testing.assert_array_equal(getattr(after, name)[row], getattr(before, name)[row], name)


def test_overflow_raises_eagerly_and_counts_only_real_tokens():
    cache = empty(4).append(K, V, VALID[1])
    with pytest.raises(ValueError, match=r"key brings a row to 5 tokens.*capacity, 4"):
        attend(cache, tokens(0, 1), None)


@pytest.mark.parametrize("valid", [None, VALID, VALID.astype(int)], ids=["all", "bools", "ints"])
def test_overflow_raises_at_trace_time(valid):
    with pytest.raises(ValueError, match=r"to 6 tokens.*capacity, 5"):
        jax.eval_shape(lambda cache: attend(cache, X[:3], None, valid), empty(5))


def test_overflow_under_jit_spoils_that_row_for_good_and_overwrites_nothing():
    _, before = traced_attend(empty(5), tokens(0, 3), jm.causal(), VALID[:, :3])
    out, after = traced_attend(before, tokens(3, 6), jm.causal(), VALID[:, 3:])
    assert after.overflowed.tolist() == [True, False]
    assert np.isnan(out[0]).all()
    assert_close(out[1], full_pass(rules.causal()).out[1, 3:])
    assert_row_unchanged(0, after, before)

    would_fit = np.array([[True, False, False]] * 2)
    out, later = traced_attend(after, tokens(3, 6), jm.causal(), would_fit)
    assert later.overflowed.tolist() == [True, False]
    assert np.isnan(out[0]).all() and np.isfinite(out[1]).all()
    assert_row_unchanged(0, later, before)


@pytest.mark.parametrize(
    ("mask", "seen"),
    [
        (None, "any number of"),
        (jm.causal(), "any number of"),
        (jm.sliding_window(5), "5"),
        (jm.window(4, 0), "5"),
        (jm.chunked(5) & jm.causal(), "5"),
        (jm.sliding_window(2) | jm.sliding_window(6), "6"),
        (jm.sliding_window(2) | jm.prefix(1), "any number of"),
        (~jm.sliding_window(2), "any number of"),
        (jm.sliding_window(2).with_positions(np.arange(N), np.arange(N)), "any number of"),
        (jm.sliding_window(np.array([2, 7])), "7"),
        (jm.sliding_window(np.array([2, -1])) & jm.causal(), "any number of"),
    ],
    ids=lambda value: repr(value).replace(" ", ""),
)
def test_a_mask_that_reaches_past_the_ring_raises_while_tracing(mask, seen):
    with pytest.raises(ValueError, match=f"may see {seen} tokens, but the ring keeps 4"):
        jax.eval_shape(lambda cache: attend(cache, X[:3], mask), empty(4, ring=True))


@pytest.mark.parametrize("size", [5, -1])
def test_a_traced_reach_past_the_ring_spoils_that_row(size):
    before = empty(4, ring=True)
    out, after = traced_attend(before, X[:3], jm.sliding_window(np.array([size, 4])), VALID)
    assert after.overflowed.tolist() == [True, False]
    assert np.isnan(out[0]).all()
    assert_close(out[1], full_pass(rules.sliding_window(4)).out[1])
    assert_row_unchanged(0, after, before)


def test_a_traced_chunk_that_shows_nothing_fits_a_ring():
    out, _ = quick_jit(lambda n: attend(empty(4, ring=True), X[:3], jm.chunked(n)))(-1)
    assert_close(out, 0)


def test_an_array_that_turns_out_too_short_under_jit_gives_nan():
    mask = jm.padding(np.ones(4, bool))
    first, cache = traced_attend(empty(), tokens(0, 3), mask)
    second, _ = traced_attend(cache, tokens(3, 6), mask)
    assert np.isfinite(first).all() and np.isnan(second).all()


def test_a_traced_valid_that_is_not_0_or_1_gives_nan_and_stores_nothing():
    out, cache = traced_attend(empty(), X[:3], None, 2 * VALID)
    assert np.isnan(out).all() and not cache.lengths.any()


def make(batch=2, capacity=4, kv_heads=1, dim=4, dtype=jnp.float32, **options):
    return jm.KVCache.empty(batch, capacity, kv_heads, dim, dtype, **options)


def call(q=Q, k=K, v=V, mask=None, valid=None, ring=False, **options):
    return attend(empty(ring=ring), (q, k, v), mask, valid, **options)


THREE = np.array([2, 2, 2])
MISUSES = {
    "capacity": (lambda: make(capacity=0), ValueError, "capacity must be at least 1, got 0"),
    "float_size": (lambda: make(dim=4.0), TypeError, "dim must be a Python int.*4.0"),
    "value_dim": (lambda: make(value_dim=-1), ValueError, "value_dim must not be negative"),
    "batch": (lambda: make(batch=-1), ValueError, "batch must not be negative, got -1"),
    "dtype": (lambda: make(dtype=jnp.int8), TypeError, "dtype must be a float dtype, got int8"),
    "ring": (lambda: make(ring=4), TypeError, "ring must be True or False, got 4"),
    "tokens": (lambda: call(q=Q[:, :1]), ValueError, "query has 1 tokens and key has 6"),
    "key_type": (lambda: empty().append([1.0], V), TypeError, "key must be an array, got list"),
    "key_shape": (lambda: call(Q, Q, Q), ValueError, r"key.*\(2, T, 1, 4\).*\(2, 6, 2, 4\)"),
    "value_shape": (
        lambda: empty().append(K, V[:, :2]),
        ValueError,
        r"value.*\(2, 6, 1, 4\).*\(2, 2, 1, 4\)",
    ),
    "key_dtype": (
        lambda: call(*(a.astype(np.float16) for a in X[:3])),
        TypeError,
        "key must have the cache's dtype float32, got float16",
    ),
    "valid_shape": (lambda: call(valid=VALID[:, :1]), ValueError, r"valid.*\(2, 6\).*\(2, 1\)"),
    "valid_values": (lambda: call(valid=3 * VALID), ValueError, "valid must hold only 0.*got 3"),
    "T": (lambda: empty().positions(1.5), TypeError, "T must be a Python int.*1.5"),
    "mask_type": (lambda: call(mask="causal"), TypeError, "mask must be a Mask.*str"),
    "option": (lambda: call(soft_cap=2.0), TypeError, "soft_cap"),
    "short_ids": (
        lambda: call(mask=jm.segments(THREE)),
        ValueError,
        r"segments: q_ids has shape \(3,\).*6 tokens so far",
    ),
    "short_bias": (lambda: call(bias=np.zeros((6, 5))), ValueError, r"bias has shape.*6 tokens"),
    "short_packed": (lambda: call(mask=jm.causal().pack(6, 5)), ValueError, "mask has.*6 tokens"),
    "bias_batch": (
        lambda: call(bias=np.zeros((3, 1, 6, 6))),
        ValueError,
        r"bias has shape \(3, 1, 6, 6\).*batch shape \(2,\)",
    ),
    "window_batch": (
        lambda: call(mask=jm.sliding_window(THREE), ring=True),
        ValueError,
        r"mask.*\(3,\).*batch shape \(2,\)",
    ),
    "lengths_batch": (
        lambda: call(mask=jm.padding(kv_lengths=THREE)),
        ValueError,
        r"mask.*\(3,\).*batch shape \(2,\)",
    ),
}


@pytest.mark.parametrize(("misuse", "error", "message"), MISUSES.values(), ids=MISUSES)
def test_misuse_raises(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()

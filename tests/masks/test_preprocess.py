"""`preprocess_causal_mask`, and `from_attention_mask`, which is the same rule as a mask."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support.checks import not_interpreted
from tests.support.compiling import quick_jit
from tests.support.data import holes
from tests.support.rules import Rule

preprocess = quick_jit(jm.preprocess_causal_mask, static_argnums=(2, 3))

# `attention_mask`, `cache_positions` and `kv_len`.
CASES = {
    "prefill": (holes(3, 9), np.arange(9), 9),
    "prefill_into_a_larger_cache": (holes(3, 5), np.arange(5), 12),
    "one_step": (holes(3, 8), np.array([7]), 12),
    "keys_beyond_the_flags": (holes(3, 4), np.array([3, 6, 11, 40]), 12),
    "unordered_and_negative": (holes(3, 7), np.array([5, -1, 0, 5]), 7),
    "no_flags": (holes(2, 0), np.array([1, 2]), 4),
    "one_flag_does_not_broadcast": (np.array([[0], [1]]), np.array([1, 2]), 4),
    "any_positive_value_is_real": (np.array([[2, 0, 1, 256]]), np.arange(4), 4),
}


def visible(attention_mask, cache_positions, kv_len):
    batch, n = attention_mask.shape
    result = np.empty((batch, 1, len(cache_positions), kv_len), bool)
    for b, i, j in itertools.product(range(batch), range(len(cache_positions)), range(kv_len)):
        result[b, 0, i, j] = not (j > cache_positions[i] or (j < n and attention_mask[b, j] == 0))
    return result


def assert_additive(got, case, dtype):
    expected = np.where(visible(*case), 0, jnp.finfo(dtype).min).astype(dtype)
    np.testing.assert_array_equal(np.asarray(got), expected, strict=True)


def test_a_case_by_hand():
    got = jm.preprocess_causal_mask(np.array([[0, 1, 1]]), np.array([1, 3]), 5)
    hidden = np.float32([[[[1, 0, 1, 1, 1], [1, 0, 0, 0, 1]]]])
    np.testing.assert_array_equal(np.asarray(got), hidden * np.finfo(np.float32).min, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_the_additive_mask(name):
    assert_additive(preprocess(*CASES[name], jnp.float32), CASES[name], jnp.float32)


@pytest.mark.parametrize(
    ("flag_dtype", "float_dtype"), [("int64", jnp.bfloat16), ("uint8", jnp.float16)]
)
def test_dtypes_never_give_minus_infinity(flag_dtype, float_dtype):
    case = np.array([[0, 1, 0]], flag_dtype), np.arange(3), 4  # Some pairs are hidden twice over.
    assert_additive(preprocess(*case, float_dtype), case, float_dtype)


@pytest.mark.parametrize("name", CASES)
def test_the_mask_has_the_same_rule(name):
    flags, positions, kv_len = CASES[name]
    mask = jm.from_attention_mask(flags, positions)
    got = quick_jit(lambda mask: mask.to_array(len(positions), kv_len))(mask)
    np.testing.assert_array_equal(np.asarray(got), visible(*CASES[name]), strict=True)


def test_the_mask_is_never_dense():
    def plan(flags, positions):
        return jm.from_attention_mask(flags, positions).plan(8192, 8192)

    planned = jax.eval_shape(plan, np.ones((1, 5000), np.int32), np.arange(8192))
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(planned)) < 8192**2 / 8


@not_interpreted
def test_attention_over_a_left_padded_cache(backend):
    flags, positions = np.arange(200) >= np.array([[0], [140]]), np.arange(130, 210)
    rule = Rule(
        "from_attention_mask",
        lambda: jm.from_attention_mask(flags, positions),
        lambda grid: visible(flags, positions, grid.S),
    )
    backend.check(rule, backend.inputs(80, 300, batch=(2,)))


@not_interpreted
def test_slots_that_are_not_written_yet_may_hold_nan(backend):
    x = backend.inputs(2, 140)
    mask = jm.from_attention_mask(np.ones((1, 3), bool), [4, 5])
    unwritten = (np.arange(140) > 5)[:, None, None]
    k, v = (np.where(unwritten, np.array(np.nan, a.dtype), a) for a in (x.k, x.v))
    dirty, clean = backend.run(x._replace(k=k, v=v), mask), backend.run(x, mask)
    for got, expected in zip(dirty[:5], clean[:5], strict=True):
        np.testing.assert_array_equal(got.astype(float), expected.astype(float))

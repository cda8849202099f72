"""Dropout has one pattern on every backend, forward and backward, and that pattern is random."""

import itertools

import jax
import numpy as np
import pytest

import jaxmask as jm
from tests.support.checks import kept_pairs, not_interpreted
from tests.support.compiling import quick_jit
from tests.support.rules import causal, padding

SHAPE = 2, 4, 256, 512


def pattern(seed=0, rate=0.5):
    return np.asarray(kept_pairs(SHAPE, rate, jax.random.key(seed)))


def assert_fair(coins, chance=0.5, axis=None):
    """Within five and a half standard deviations, which thousands of fair means all are."""
    means = coins.mean(axis)
    deviation = np.sqrt(chance * (1 - chance) * means.size / coins.size)
    assert np.abs(means - chance).max() < 5.5 * deviation


def test_output_and_gradients(backend):
    x = backend.inputs(150, 260, heads=2, dim=128, d_lse=True)
    rule = causal() & padding(q_lengths=140)
    backend.check(rule, x, dropout_rate=0.3, dropout_rng=jax.random.key(0))


@not_interpreted
def test_each_weight_is_dropped_or_scaled_up_as_attention_weights_shows(backend):
    T, S, rng = 300, 256, jax.random.key(3)
    q, k = np.zeros((2, T, 4, 64), backend.dtype), np.zeros((2, S, 2, 64), backend.dtype)
    one_hot = np.broadcast_to(np.eye(S, dtype=backend.dtype)[:, None], (2, S, 2, S))
    out, lse = quick_jit(backend.attend(None, dropout_rate=0.75, dropout_rng=rng))(q, k, one_hot)
    weights = np.asarray(out, float).swapaxes(1, 2)
    np.testing.assert_allclose(weights, 4 / S * kept_pairs((2, 4, T, S), 0.75, rng), rtol=1e-5)
    np.testing.assert_allclose(lse, np.log(S), rtol=1e-5)


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.99])
def test_the_rate(rate):
    assert_fair(~pattern(rate=rate), rate)


def test_the_rate_holds_in_each_row_and_column():
    assert_fair(pattern(), axis=-1)
    assert_fair(pattern(), axis=-2)


@pytest.mark.parametrize("axis", [-1, -2], ids=["rows", "columns"])
def test_no_two_rows_or_columns_of_any_heads_or_sequences_are_alike(axis):
    signs = np.moveaxis(2 * pattern().astype(np.float32) - 1, axis, -1).reshape(-1, SHAPE[axis])
    deviations = np.triu(signs @ signs.T, 1) / np.sqrt(SHAPE[axis])
    assert np.abs(deviations).max() < 6.5  # Of millions.


def test_neighbours_are_independent():
    kept = pattern()
    for shift in [(0, 2, 0, 0), (0, 0, 1, -1), *filter(any, itertools.product([0, 1], repeat=4))]:
        assert_fair(kept == np.roll(kept, shift, range(4)))
    for axis, distance in itertools.product([-1, -2], [2, 4, 8, 16, 32, 64]):
        assert_fair(kept == np.roll(kept, distance, axis))


def test_the_pattern_is_no_product_of_a_row_and_a_column_pattern():
    kept = pattern()
    across = kept[..., ::2] ^ kept[..., 1::2]
    assert_fair(across[..., ::2, :] ^ across[..., 1::2, :])


def test_other_keys_give_independent_patterns():
    for first, second in itertools.combinations(map(pattern, [0, 1, 2, 2**31 - 1]), 2):
        assert_fair(first == second)


def test_both_words_of_a_raw_key_count():
    first, *others = (
        np.asarray(kept_pairs(SHAPE, 0.5, np.uint32(words))) for words in ([0, 5], [1, 5], [5, 0])
    )
    np.testing.assert_array_equal(first, pattern(5))
    for other in others:
        assert_fair(first == other)


def test_a_rate_of_zero_drops_nothing_with_or_without_a_key():
    def program(**options):
        x = jax.ShapeDtypeStruct((8, 1, 8), "float32")
        attend = jax.jit(lambda x: jm.attention(x, x, x, implementation="reference", **options))
        return attend.lower(x).as_text()

    assert program(dropout_rate=0.0, dropout_rng=jax.random.key(0)) == program()

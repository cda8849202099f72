"""Reordering the tokens evens out the causal work of shards."""

import jax
import numpy as np
import pytest

import jaxmask as jm
from benchmarks.sharding import live_tiles


def test_the_busiest_of_eight_devices_is_near_the_mean():
    plain, balanced = (live_tiles(x, 8) for x in (np.arange(8192), jm.balanced_positions(8192, 8)))
    assert max(plain) > 1.8 * np.mean(plain)
    assert max(balanced) <= 1.1 * np.mean(balanced)
    assert sum(balanced) == sum(plain)  # As many tiles are skipped as before.


@pytest.mark.parametrize(("tokens", "shards"), [(24, 4), (15, 3), (5, 5), (7, 1), (0, 2)])
def test_tokens_go_to_their_positions_and_back(tokens, shards):
    x, positions = np.arange(2 * tokens).reshape(2, tokens), jm.balanced_positions(tokens, shards)
    np.testing.assert_array_equal(np.sort(positions), np.arange(tokens))
    moved = jax.jit(lambda x: jm.balance({"x": x}, shards))(x)["x"]
    np.testing.assert_array_equal(moved, x[:, positions])
    np.testing.assert_array_equal(jm.unbalance(np.asarray(moved).T, shards, axis=0), x.T)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros((1, 10)), 4), "shards must .* divide the 10 tokens, got 4"),
        ((np.zeros((1, 10)), 0), "shards must be at least 1"),
        ((np.zeros(10), 2), r"axis must .* \(10,\), got 1"),
        (([[1, 2]], 2), "arrays must hold JAX or NumPy arrays, got int"),
    ],
)
def test_errors(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jm.balance(*arguments)

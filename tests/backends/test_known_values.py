"""Results that can be worked out by hand, and so do not rest on the oracle.

With `q = 0` and `v[j] = j`, an output is the mean of the indices that its query sees.
"""

import dataclasses

import numpy as np
import pytest

import jaxmask as jm
from tests.support.checks import not_interpreted
from tests.support.compiling import quick_jit

IDS = [1, 1, 1, 2, 2, 2]
CASES = {
    "last_query_meets_last_key": (jm.causal, 2, 5, [1.5, 2]),
    "surplus_queries_are_empty": (jm.causal, 5, 2, [0, 0, 0, 0, 0.5]),
    "top_left": (lambda: jm.causal(align="top_left"), 2, 5, [0, 0.5]),
    "size_counts_the_query": (
        lambda: jm.sliding_window(4),
        8,
        8,
        [0, 0.5, 1, 1.5, 2.5, 3.5, 4.5, 5.5],
    ),
    "left_does_not_count_the_query": (lambda: jm.window(2, 0), 8, 8, [0, 0.5, 1, 2, 3, 4, 5, 6]),
    "documents_do_not_leak": (lambda: jm.causal() & jm.segments(IDS), 6, 6, [0, 0.5, 1, 3, 3.5, 4]),
    "padding_does_not_join_documents": (
        lambda: jm.causal() & jm.segments(IDS) & jm.padding([1] * 6),
        6,
        6,
        [0, 0.5, 1, 3, 3.5, 4],
    ),
}

pytestmark = not_interpreted

attention = quick_jit(jm.attention, static_argnames=("implementation", "return_lse"))


def mean_indices(backend, mask, T, S):
    q, k = np.zeros((T, 1, 8), backend.dtype), np.ones((S, 1, 8), backend.dtype)
    v = np.arange(S).astype(backend.dtype).reshape(S, 1, 1)
    out = attention(q, k, v, mask, implementation=backend.name)
    return np.asarray(out, float).ravel()


@pytest.mark.parametrize("name", CASES)
def test_mean_of_visible_indices(backend, name):
    make_mask, T, S, expected = CASES[name]
    np.testing.assert_allclose(mean_indices(backend, make_mask(), T, S), expected, rtol=1e-5)


def test_mean_of_visible_indices_across_tile_edges(backend):
    ids, p = np.repeat([1, 2], [129, 171]), np.arange(40, 300)
    mask = jm.sliding_window(100) & jm.segments(ids[40:], ids) & jm.padding(np.ones(300, int))
    first = np.maximum(p - 99, np.where(p < 129, 0, 129))
    # Unlike bfloat16, float16 holds these indices and their means exactly.
    half = dataclasses.replace(backend, dtype=np.float16)
    np.testing.assert_allclose(mean_indices(half, mask, 260, 300), (first + p) / 2, atol=0.13)


def test_one_token_steps_over_a_larger_cache(backend):
    steps = [mean_indices(backend, jm.causal().with_positions(q=[p]), 1, 8) for p in range(4)]
    np.testing.assert_allclose(np.ravel(steps), [0, 0.5, 1, 1.5], rtol=1e-5)


def test_lse_counts_the_visible_keys_across_tile_edges(backend):
    q, k, v, *_ = backend.inputs(1000)
    mask = jm.sliding_window(513)
    _, lse = attention(np.zeros_like(q), k, v, mask, return_lse=True, implementation=backend.name)
    np.testing.assert_allclose(np.exp(lse).ravel(), np.arange(1, 1001).clip(max=513), rtol=1e-4)

"""Chosen blocks, and functions under a window."""

import numpy as np
import pytest

from tests.support.checks import for_a_gpu, large, not_interpreted
from tests.support.data import block_indices
from tests.support.rules import blocks, causal, from_fn, sliding_window, window


def test_blocks_for_each_key_head_under_a_causal_mask(backend):
    indices = block_indices(1, 2, 260, 260, size=64, n=2)
    backend.check(causal() & blocks(indices, 64), backend.inputs(260, heads=4, kv_heads=2))


@pytest.mark.slow_without_kernels
@pytest.mark.parametrize("size", [(1, 16), large((50, 1)), large(100), for_a_gpu(128)], ids=str)
def test_any_size_beside_a_window(backend, size):
    indices = block_indices(2, 1, 150, 300, size=size, n=3)
    backend.check(sliding_window(9) | blocks(indices, size), backend.inputs(150, 300, batch=(2,)))


@not_interpreted
@pytest.mark.slow_without_kernels
def test_all_but_some_blocks(backend):
    rule = ~blocks(block_indices(1, 2, 300, 300, size=128, n=2), 128)
    backend.check(rule, backend.inputs(300, heads=2), reproducible=True)


@pytest.mark.slow_without_kernels
@pytest.mark.parametrize("heads", [pytest.param(1, marks=pytest.mark.not_interpreted), 4])
def test_a_few_queries_with_blocks_of_their_own(backend, heads):
    rule = blocks(block_indices(1, heads, 3, 700, size=(1, 64), n=3), (1, 64))
    backend.check(rule, backend.inputs(3, 700, heads=4, kv_heads=2))


def dilated(b, h, p, r, steps):
    return (p - r) % steps[h] == 0


DILATED = from_fn(dilated, np.array([1, 3]))


def test_a_function_under_a_window(backend):
    backend.check(DILATED & window(70, 5), backend.inputs(200, 270, heads=2))


@not_interpreted
@pytest.mark.slow_without_kernels
def test_an_inverted_function_in_a_union_under_a_window(backend):
    rule = window(300, 0, align="top_left") & (~DILATED | window(2, 2))
    backend.check(rule, backend.inputs(700, heads=2))

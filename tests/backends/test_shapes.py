"""Output, lse and gradients for awkward lengths, heads, head dims and batches."""

import numpy as np
import pytest

from tests.support.checks import for_a_gpu, kernels_only, large, not_interpreted, tiled_only
from tests.support.data import documents, integers
from tests.support.decoding import slow_without_kernels
from tests.support.rules import EVERYTHING, causal, padding, segments, sliding_window, window


@pytest.mark.parametrize("tokens", [1, for_a_gpu(127), 129, for_a_gpu(192), large(1000)])
@tiled_only
def test_ragged_last_tile(backend, tokens):
    x = backend.inputs(tokens, heads=2, kv_heads=2)
    for _ in range(2):  # The second run gets buffers that the first has dirtied.
        backend.check(EVERYTHING, x)


@pytest.mark.parametrize(
    ("T", "S", "rule"),
    [
        (70, 300, causal()),
        (300, 70, causal()),
        large(1, 600, sliding_window(300)),
        large(257, 1, EVERYTHING),
        large(260, 600, causal(align="top_left")),
        large(600, 260, window(100, 7, align="top_left")),
    ],
    ids=str,
)
def test_unequal_lengths(backend, pytestconfig, T, S, rule):
    if T * S > 100_000:
        slow_without_kernels(backend, pytestconfig)
    backend.check(rule, backend.inputs(T, S))


@pytest.mark.parametrize(
    ("heads", "kv_heads"), [for_a_gpu(3, 3), (3, 1), large(8, 2), for_a_gpu(14, 2)]
)
def test_grouped_heads(backend, heads, kv_heads):
    backend.check(causal(), backend.inputs(140, heads=heads, kv_heads=kv_heads))


@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [
        (19, 19),
        for_a_gpu(96, 96),
        pytest.param(128, 128, marks=kernels_only),
        for_a_gpu(192, 192),
        pytest.param(256, 256, marks=kernels_only),
        for_a_gpu(192, 128),
        (64, 128),
        for_a_gpu(128, 40),
        for_a_gpu(32, 256),
        pytest.param(72, 80, marks=kernels_only),
        for_a_gpu(104, 120),
        for_a_gpu(200, 136),
        for_a_gpu(32, 64),
        for_a_gpu(80, 256),
        for_a_gpu(112, 16),
    ],
)
def test_head_dims(backend, dim, value_dim):
    rule = causal() & segments(documents(200, 70))
    backend.check(rule, backend.inputs(270, dim=dim, value_dim=value_dim))


@kernels_only
@pytest.mark.parametrize(
    ("T", "S", "dim", "value_dim"),
    [
        (136, 200, 64, 64),
        for_a_gpu(264, 392, 128, 96),
        for_a_gpu(264, 392, 256, 192),
        for_a_gpu(264, 391, 128, 128),
        for_a_gpu(263, 392, 128, 128),
        for_a_gpu(264, 392, 128, 72),
        for_a_gpu(264, 392, 32, 32),
        for_a_gpu(264, 392, 80, 112),
    ],
)
def test_lengths_that_end_with_a_group_of_eight(backend, T, S, dim, value_dim):
    """TMA moves such arrays, and threads the others. Some calls have both."""
    x = backend.inputs(T, S, batch=(2,), heads=2, dim=dim, value_dim=value_dim)
    backend.check(causal() & padding(kv_lengths=np.array([S, 100])), x)


@pytest.mark.parametrize("dim", [for_a_gpu(128), for_a_gpu(256)])
def test_more_work_items_than_a_gpu_has_multiprocessors(backend, dim):
    """Even by key head there are over 132 tiles of rows, with no, one or several steps each."""
    lengths = integers(261, 48)
    rule = causal() & padding(q_lengths=lengths, kv_lengths=lengths)
    backend.check(rule, backend.inputs(260, batch=(48,), heads=2, dim=dim))


@not_interpreted
@kernels_only
def test_long_rows_of_wide_heads(backend):
    rule = sliding_window(600) | padding(kv_lengths=3)
    backend.check(rule, backend.inputs(1100, heads=2, dim=256))


@not_interpreted
def test_uneven_heads_are_refused(backend):
    with pytest.raises(ValueError, match=r"3 heads.* 2\b"):
        backend.run(backend.inputs(8, heads=3, kv_heads=2), None)


@not_interpreted
@pytest.mark.slow_without_kernels
def test_no_batch_dims(backend):
    backend.check(causal() & segments(documents(100, 40)), backend.inputs(140, batch=()))


@not_interpreted
def test_several_batch_dims_that_masks_broadcast_over(backend):
    rule = (
        segments(integers(2, 2, 3, 140))
        & sliding_window(np.array([[20], [135]]))
        & padding(kv_lengths=np.array([140, 129, 60]))
    )
    backend.check(rule, backend.inputs(140, batch=(2, 3)))


@not_interpreted
@kernels_only
@pytest.mark.not_emulated
def test_a_batch_too_large_for_one_dim_of_a_gpu_grid(backend):
    rule = padding(kv_lengths=integers(3, 70_000))
    backend.check(rule, backend.inputs(1, 2, batch=(70_000,), dim=8))


@not_interpreted
@pytest.mark.parametrize(("batch", "T", "S"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_empty_arrays(backend, batch, T, S):
    backend.check(causal(), backend.inputs(T, S, batch=(batch,)))

"""Banded masks, whose backward pass has kernels of its own, and windows just too wide for those."""

import jax
import numpy as np
import pytest

from tests.support.checks import kernels_only, large, not_interpreted
from tests.support.data import documents, normal
from tests.support.rules import prefix, segments, sliding_window, window

pytestmark = kernels_only


@pytest.mark.parametrize(
    ("left", "right"),
    [(1, 1), large(0, 0), large(64, 0), large(65, 0), large(0, 65), large(127, 0), large(129, 63)],
)
def test_bands_that_end_at_or_just_past_a_tiles_corner(backend, left, right):
    backend.check(window(left, right), backend.inputs(130 if left == 1 else 400))


@not_interpreted
@pytest.mark.parametrize(
    ("T", "S", "heads", "kv_heads", "dim", "value_dim"),
    [
        (515, 515, 8, 1, 64, 64),
        (300, 777, 6, 2, 96, 64),
        (777, 300, 4, 2, 64, 128),
        (515, 600, 2, 2, 128, 128),
    ],
)
def test_shapes(backend, T, S, heads, kv_heads, dim, value_dim):
    sizes = {"heads": heads, "kv_heads": kv_heads, "dim": dim, "value_dim": value_dim}
    x = backend.inputs(T, S, batch=(2,), d_lse=True, **sizes)
    backend.check(sliding_window(150), x, softcap=20.0 if dim == 96 else None)


@not_interpreted
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("excess", [0, 1])
def test_both_sides_of_the_widest_band(backend, dim, excess):
    rule = window(3 * dim + excess, 0) & segments(documents(450, 3, 247))
    backend.check(rule, backend.inputs(700, heads=4, kv_heads=2, dim=dim))


@not_interpreted
def test_a_union_of_bands(backend):
    rule = (window(100, 0) & prefix(200)) | window(3, 3)
    backend.check(rule, backend.inputs(400, heads=2))


def test_sinks_for_a_tile_of_queries_that_see_nothing(backend):
    """The first tile loads no output to make its delta from, and its rows do not count as empty."""
    x = backend.inputs(140, 70, heads=2, d_lse=True)
    backend.check(sliding_window(9), x, sinks=normal(2))


@not_interpreted
def test_many_work_items_after_a_run_that_left_nan_everywhere(backend):
    x, rule = backend.inputs(330, 200, batch=(40,), heads=2, d_lse=True), sliding_window(70)
    nans = jax.tree.map(lambda operand: np.full_like(operand, np.nan), x)
    backend.run(nans, rule.mask(), sinks=normal(2))
    backend.check(rule, x, sinks=normal(2))

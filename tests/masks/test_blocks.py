"""What `blocks` means, and what it refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support import data, index_values, rules
from tests.support.errors import array, assert_raises

pytestmark = pytest.mark.usefixtures("on_cpu")
ONE = np.zeros((2, 1), int)


def test_order_repeats_and_none():
    got = jm.blocks([[2, 0, 2], [-1, -1, -1], [1, -1, 1]], (2, 2)).to_array(5, 5)[0, 0]
    np.testing.assert_array_equal(got, [[1, 1, 0, 0, 1]] * 2 + [[0] * 5] * 2 + [[0, 0, 1, 1, 0]])


def test_a_traced_index_out_of_range_selects_nothing():
    indices = np.array([[-2, 2], [2**31 - 1, 1], [-(2**31), 2**30]], np.int32)
    got = jax.jit(lambda x: jm.blocks(x, (1, 2)).to_array(3, 4))(indices)[0, 0]
    np.testing.assert_array_equal(got, [[0] * 4, [0, 0, 1, 1], [0] * 4])


def test_positions_do_not_move_it_and_it_packs_and_draws():
    rule = rules.blocks(data.block_indices(3, 2, 40, 70, size=(3, 8), n=2), (3, 8))
    mask, visible = rule.mask(), rule.visible(40, 70, (3,), 2)
    moved = mask.with_positions(q=np.arange(40) + 9, kv=np.arange(70)[::-1])
    np.testing.assert_array_equal(moved.pack(40, 70).to_array(), visible)
    where = {"sequence": 2, "head": 1, "tile": (6, 32)}
    drawn, right = (str(x.show(40, 70, **where)) for x in (mask, jm.from_array(visible)))
    assert drawn.splitlines()[1:] == right.splitlines()[1:]


def attend(mask):
    return jm.explain(array(3, 8, 12, 4), *[array(3, 8, 6, 4)] * 2, mask)


REFUSED = {
    "floats": (lambda: jm.blocks(ONE * 1.0, 4), TypeError, "indices", "float64"),
    "rank": (lambda: jm.blocks([0, 1], 4), ValueError, "(2,)", "query blocks"),
    "negative": (lambda: jm.blocks(ONE - 2, 4), ValueError, "-1 for none", "got -2"),
    "too_large": (lambda: attend(jm.blocks(ONE + 2, 4)), ValueError, "holds 2", "at most 1"),
    "too_large_in_jax": (
        lambda: attend(~jm.blocks(jnp.asarray(ONE) + 2, 4) & jm.causal()),
        *(ValueError, "holds 2"),
    ),
    "size": (lambda: jm.blocks(ONE, (4, 0)), ValueError, "size", "(4, 0)"),
    "three_sides": (lambda: jm.blocks(ONE, (4, 4, 4)), TypeError, "size", "(rows, columns)"),
    "query_blocks": (lambda: attend(jm.blocks(ONE, 3)), ValueError, "(2, 1)", "3 blocks of 3"),
    "heads": (lambda: attend(jm.blocks([[ONE] * 2], 4)), ValueError, "12 heads", "key's 6"),
    "batch": (lambda: attend(jm.blocks([[ONE]] * 2, 4)), ValueError, "(2, 1, 2, 1)", "(3,)"),
    "batch_or_heads": (
        lambda: jm.blocks([ONE] * 3, 4).to_array(8, 8, batch=3),
        *(ValueError, "a[None]"),
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals(name):
    assert_raises(*REFUSED[name])


@pytest.mark.slow_without_kernels
@pytest.mark.parametrize("ring", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_in_a_cache_it_goes_by_index_padding_included(backend, ring):
    valid = data.holes(2, 70)
    indices = data.block_indices(2, 1, 70, 70, size=(4, 8), n=4)
    window = rules.sliding_window(70)
    x = index_values.operands(backend.dtype, 70, 70, batch=2)
    mask = window.mask() & jm.blocks(indices, (4, 8))
    options = {"prompt": 61, "ring": ring, "implementation": backend.name}
    out = index_values.through_a_cache(x, valid, mask, **options)
    rule = window & rules.blocks(indices, (4, 8)) & rules.padding(valid, q_valid=valid)
    index_values.assert_means(out, index_values.means(rule.visible(70, 70, (2,))))


def test_a_step_may_bring_its_own_indices_unless_they_fit_the_whole_sequence_too():
    q, k, v = index_values.operands(np.float32, 1, 9)
    cache = jm.KVCache.empty(1, 16, 1, 64, np.float32).append(k[:, :8], v[:, :8])
    out, cache = cache.attend(q, k[:, 8:], v[:, 8:], jm.blocks([[4, 1]], 2))
    index_values.assert_means(out, (2 + 3 + 8) / 3)
    x = np.zeros((1, 17, 1, 64), np.float32)
    cache = jm.KVCache.empty(1, 32, 1, 64, np.float32).append(k, v)
    assert_raises(lambda: cache.attend(x, x, x, jm.blocks(ONE, 16)), ValueError, "one reading")

"""Layouts and traversals, on Python ints, NumPy arrays and traced values."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

from jaxmask.tiling import Layout, Traversal

NESTED = Layout(((2, 3), 1, 4), ((12, 1), 7, 3), offset=5)
THREADS = Layout((4, 8, 1), (8, 1, 1))


def offsets(layout):
    return [layout(i) for i in range(layout.size)]


def operations(function):
    return [eqn.primitive.name for eqn in jax.make_jaxpr(function)(np.int32(0)).eqns]


def test_the_first_mode_is_fastest():
    assert Layout((2, (3, 4))).strides == (1, (2, 6))
    assert offsets(Layout((2, (3, 4)))) == list(range(24)) == offsets(Layout(24))


def test_an_index_and_its_coordinates_name_the_same_element():
    for i, (c, b, a) in enumerate(itertools.product(range(4), range(3), range(2))):
        want = 5 + 12 * a + b + 3 * c
        assert NESTED(i) == NESTED((a, b), 0, c) == NESTED((a + 2 * b, 0, c)) == want
        assert NESTED.coordinates(want) == ((a, b), 0, c)


@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["numpy", "traced"])
def test_arrays_give_what_ints_give(run):
    index = np.arange(NESTED.size, dtype=np.int32)
    got = run(lambda i: NESTED(i))(index)
    assert got.dtype == np.int32
    np.testing.assert_array_equal(got, offsets(NESTED))
    np.testing.assert_array_equal(run(lambda x: NESTED(NESTED.coordinates(x)))(got), got)


def test_a_thread_gets_a_contiguous_share():
    layout = Layout(((16, 4), 4), ((1, 16), 64))
    for t in range(32):
        share = layout.partition(THREADS, t, (False, True, True))
        assert offsets(share) == [8 * (t % 8) + i + 64 * j for j in range(4) for i in range(8)]


@pytest.mark.parametrize("threads", [Layout((2, 2), (2, 1)), Layout(((2, 2), 1)), Layout((8, 4))])
def test_shares_cover_a_layout_once(threads):
    layout = Layout(((4, 4), 4), ((1, 20), 100))
    shares = [offsets(layout.partition(threads, t)) for t in range(threads.size)]
    assert sorted(itertools.chain(*shares)) == sorted(offsets(layout))


def test_a_tile_with_a_projection():
    layout = Layout((16, 4, 4), (1, 16, 64))
    for i, j, k in itertools.product(range(8), range(2), range(2)):
        tile = layout.tile((2, 4, 2, 2), (i, j, k, 0), (True, True, True, False))
        start = 2 * i + 64 * j + 128 * k
        assert (tile.size, tile(0), tile(1)) == (16, start, start + 1)


def test_a_ragged_tile_reaches_past_the_end():
    assert offsets(Layout(10).tile((4,), (2,))) == [8, 9, 10, 11]
    assert Layout(1).tile((4,), (1,)).offset == 4


def test_a_share_of_a_tile_with_traced_indices():
    def last(block, thread):
        share = Layout((8, 6), (6, 1)).tile((4, 2), (1, block)).partition(Layout((2, 2)), thread)
        return share(share.size - 1)

    assert jax.jit(last)(2, 3) == last(2, 3) == 47


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_traversal_is_the_nested_loop(order):
    lengths = (2, 3, 4)
    loops = itertools.product(*(range(lengths[dim]) for dim in order))
    want = [tuple(index[order.index(dim)] for dim in range(3)) for index in loops]
    traversal = Traversal(lengths, order)
    assert list(traversal) == want == [traversal(step) for step in range(len(traversal))]
    traced = jax.jit(lambda steps: traversal[steps])(np.arange(traversal.size))
    np.testing.assert_array_equal(np.stack(traced, 1), want)


def test_both_work_in_a_loop_inside_a_kernel():
    traversal, layout = Traversal((2, 1, 3), (2, 1, 0)), Layout((2, 1, 3), (3, 1, 1))

    def kernel(out):
        @pl.loop(0, traversal.size)
        def _(step):
            out[layout(traversal[step])] = step

    got = pl.pallas_call(kernel, jax.ShapeDtypeStruct((6,), jnp.int32), interpret=True)()
    np.testing.assert_array_equal(got, [0, 2, 4, 1, 3, 5])


def test_no_needless_operation_is_traced():
    assert operations(lambda i: Layout((4, 1, 8))(i)) == []
    assert operations(lambda i: Traversal((1, 8))[i]) == []
    assert operations(lambda i: Layout((32, 4)).coordinates(i)) == ["rem", "div"]
    assert operations(lambda i: Layout((4, 8), (8, 1))(i)) == ["rem", "mul", "div", "add"]
    assert operations(lambda i: Layout(64).tile((8,), (i,)).offset) == ["mul"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Layout(()), ValueError, "shape must hold at least one"),
        (lambda: Layout((2, 0)), ValueError, "shape must hold sizes of at least 1"),
        (lambda: Layout((2, 1.5)), TypeError, "shape must hold static ints"),
        (lambda: Layout(((2, 2), 3), (1, 4)), ValueError, "strides must be nested like"),
        (lambda: Layout((2, 3))(6), IndexError, "from 0 to 5, got 6"),
        (lambda: Layout((2, 3))(-1), IndexError, "from 0 to 5, got -1"),
        (lambda: Layout((2, 3))(2, 0), IndexError, "from 0 to 1, got 2"),
        (lambda: Layout((2, 3))(0, 0, 0), ValueError, "one entry for each mode"),
        (lambda: Layout((2, 3))(np.ones(2)), TypeError, "array of integers"),
        (lambda: Layout((2, 3), (1, 4)).coordinates(0), ValueError, "compact"),
        (lambda: Layout((2, 3)).coordinates(6), IndexError, "offset must be from 0 to 5"),
        (lambda: Layout((4, 4)).tile((2,), (0,)), ValueError, "block_shape must have one dim"),
        (lambda: Layout(4).tile((2,), (0, 0)), ValueError, "block_index must have one entry"),
        (lambda: Layout(4).tile((2,), (-1,)), IndexError, r"block_index\[0\] must be at least"),
        (lambda: Layout(4).tile((2, 2), (0, 0), (True,)), ValueError, "projection must have"),
        (lambda: NESTED.tile((3, 1, 1), (0, 0, 0)), ValueError, "a divisor or a multiple of 2"),
        (lambda: Layout(6).partition(Layout(4), 0), ValueError, "4 threads for mode 6"),
        (lambda: Layout(8).partition(Layout(4), 4), IndexError, "thread_id must be from 0 to 3"),
        (lambda: Layout(8).partition((4,), 0), TypeError, "thread_layout must be a Layout"),
        (lambda: Traversal(()), ValueError, "lengths must hold one or more"),
        (lambda: Traversal((2, 3), (0, 0)), ValueError, r"permutation of \(0, 1\), got \(0, 0\)"),
        (lambda: Traversal((2, 3))[6], IndexError, "step must be from 0 to 5"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()

"""`PackedMask`: its stored format, single pairs and slices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support.compiling import quick_jit
from tests.support.data import holes, integers
from tests.support.rules import causal, from_array, from_fn, segments

pytestmark = pytest.mark.usefixtures("on_cpu")

T, S = 6, 100
FLAGS = integers(2, 2, 3, T, S) == 1


def words_of(flags):
    padded = np.pad(flags, [(0, 0)] * (flags.ndim - 1) + [(0, -flags.shape[-1] % 32)])
    return np.packbits(padded, axis=-1, bitorder="little").view("<u4")


def assert_holds(packed, flags):
    assert isinstance(packed, jm.PackedMask)
    assert packed.shape == flags.shape
    np.testing.assert_array_equal(np.asarray(packed.words), words_of(flags), strict=True)


@pytest.fixture
def packed():
    return jm.PackedMask(jnp.asarray(words_of(FLAGS)), S)


def test_the_stored_format():
    flags = np.zeros((3, 35), bool)
    flags[0, [0, 4, 33]], flags[1, 31], flags[2] = True, True, True
    words = np.uint32([[[[0x11, 0b10], [0x8000_0000, 0], [0xFFFF_FFFF, 0b111]]]])
    np.testing.assert_array_equal(jm.from_array(flags).pack(3, 35).words, words, strict=True)
    np.testing.assert_array_equal(jm.PackedMask(words, 35).to_array(), flags[None, None])


def test_sizes(packed):
    assert isinstance(packed, jm.Mask)
    assert (packed.shape, packed.nbytes, packed.packing) == ((2, 3, T, S), 2 * 3 * T * 4 * 4, 32)


def test_the_round_trip(packed):
    for array in quick_jit(lambda packed: (packed.to_array(), packed.to_array(T, S)))(packed):
        np.testing.assert_array_equal(np.asarray(array), FLAGS, strict=True)


RULES = {
    "array": from_array(FLAGS),
    "inverse_leaves_unused_bits_zero": ~from_array(FLAGS),
    "broadcast_array": from_array(FLAGS[:, :, :, :1]),
    "function": from_fn(lambda b, h, p, r: (p + r + b) % (2 + h) == 0),
    "built_in": causal() & segments(integers(2, 2, T), integers(2, 2, S)) | from_array(FLAGS[0]),
}


@pytest.mark.parametrize("name", RULES)
def test_any_mask_can_be_packed(name):
    packed = quick_jit(lambda mask: mask.pack(T, S, batch=2, heads=3))(RULES[name].mask())
    assert_holds(packed, RULES[name].visible(T, S, (2,), 3))


@pytest.mark.parametrize("lengths", [(1, 1), (3, 64), (0, 5), (5, 0), (2100, 2100)], ids=str)
def test_packing_tiny_whole_and_long_rows(lengths):
    packed = quick_jit(lambda: jm.causal().pack(*lengths))()
    assert_holds(packed, causal().visible(*lengths)[None])


def test_it_combines_with_masks_and_goes_by_index(packed):
    at = np.where(holes(S), integers(9, S), -1)
    mask = (~packed & jm.causal()).with_positions(kv=at)
    rule = (~from_array(FLAGS) & causal()).with_positions(kv=at)
    np.testing.assert_array_equal(quick_jit(lambda m: m.to_array(T, S))(mask), rule.visible(T, S))


@pytest.mark.parametrize("index", [(1, 2, 3, 31), (0, 0, 5, 32), (-1, -2, -1, -1), (..., 2, -37)])
def test_reading_a_pair(packed, index):
    np.testing.assert_array_equal(np.asarray(packed[index]), FLAGS[index], strict=True)


def test_reading_every_pair_by_traced_indices_from_either_end(packed):
    indices = np.indices(FLAGS.shape).reshape(4, -1)
    read = quick_jit(jax.vmap(lambda index: packed[*index], 1))
    np.testing.assert_array_equal(read(indices), FLAGS.ravel())
    np.testing.assert_array_equal(read(-1 - indices), FLAGS.ravel()[::-1])


@pytest.mark.parametrize(
    "index",
    [np.s_[..., 1:4, 32:96], np.s_[..., :, 64:], np.s_[..., -2:, :S], np.s_[..., :, -68:500]],
    ids=["inner", "to_the_end", "named_end", "as_python_counts"],
)
def test_slices(packed, index):
    assert_holds(packed[index], FLAGS[index])


def test_a_slice_touches_no_bits(packed):
    text = jax.jit(lambda packed: packed[..., 1:4, 32:]).lower(packed).as_text()
    assert "slice" in text
    assert "shift" not in text and "xi1>" not in text


@pytest.mark.parametrize(
    ("keys", "message"),
    [(np.s_[5:64], "32"), (np.s_[32:70], "32"), (np.s_[:-1], "32"), (np.s_[::2], "step")],
    ids=["start", "stop", "negative_stop", "step"],
)
def test_slices_that_would_split_words(packed, keys, message):
    with pytest.raises(ValueError, match=message):
        packed[..., :, keys]


@pytest.mark.parametrize("j", [S, -S - 1])
def test_a_key_beyond_the_end_is_not_read_from_unused_bits(packed, j):
    with pytest.raises(IndexError):
        packed[0, 0, 0, j]


def test_a_function_of_the_sequence_or_the_head_is_not_packed_for_just_one():
    mask = jm.causal() & ~jm.from_fn(lambda b, h, p, r: p + b == r + h)
    with pytest.raises(ValueError, match="pack needs batch="):
        mask.pack(4, 4, heads=2)
    with pytest.raises(ValueError, match="pack needs heads="):
        mask.pack(4, 4, batch=1)
    assert mask.pack(4, 4, batch=1, heads=2).shape == (1, 2, 4, 4)

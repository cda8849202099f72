"""Every mask is visible exactly where its rule says."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support.data import holes, integers
from tests.support.rules import causal, chunked, padding, prefix, segments, sliding_window, window

pytestmark = pytest.mark.usefixtures("on_cpu")

INT_MAX = 2**31 - 1
PER_ROW = np.array([1, 3, 20])

OF_ANY_LENGTH = [
    causal(),
    causal(align="top_left"),
    window(2, 1),
    window(0, 0),
    window(2, 1, align="top_left"),
    window(None, 2),
    window(1, -1),
    window(None, None),
    window(np.array([-1, 0, 2]), np.array([1, -1, 0])),
    window(np.array(-1), np.array(2), align="top_left"),
    sliding_window(1),
    sliding_window(3),
    sliding_window(None),
    sliding_window(-1),
    sliding_window(np.array([-1, 1, 4])),
    chunked(1),
    chunked(3),
    chunked(PER_ROW),
    prefix(0),
    prefix(3),
    causal() | prefix(PER_ROW),
    padding(kv_lengths=4),
    padding(q_lengths=np.array([0, 2, 20])),
    causal() & padding(q_lengths=PER_ROW, kv_lengths=PER_ROW[::-1]),
    ~(sliding_window(2) | prefix(1)),
    # Sums of these and a position do not fit in 32 bits.
    window(INT_MAX, INT_MAX),
    window(np.array([INT_MAX, 0, INT_MAX - 1]), np.array([0, INT_MAX, 1])),
    window(2**40, np.array(2**32)),
    sliding_window(INT_MAX),
    chunked(INT_MAX),
    prefix(2**32),
    padding(q_lengths=2**31, kv_lengths=np.array([INT_MAX, 2**32, 1])),
]

T, S = 5, 8
Q_IDS, KV_IDS = integers(3, 3, T), integers(4, 3, S, seed=1)
Q_AT, KV_AT = integers(9, 3, T) - 2, integers(9, 3, S, seed=1) - 2  # Some are absent.
OF_TOKENS = {
    "ids": segments(Q_IDS, KV_IDS),
    "ids_as_lists": segments(Q_IDS[0].tolist(), KV_IDS[0].tolist()),
    "ids_shared_by_one_side": segments(Q_IDS, KV_IDS[0]),
    "pad_id_zero": segments(Q_IDS, KV_IDS, pad_id=0),
    "negative_ids": segments(-Q_IDS, -KV_IDS, pad_id=-1),
    "ids_of_two_dtypes": segments(Q_IDS.astype(np.uint8), KV_IDS.astype(np.int16), pad_id=257),
    "extreme_32_bit_ids": segments(*(np.where(x, INT_MAX, -(2**31)) for x in (Q_IDS, KV_IDS))),
    "64_bit_ids": segments(Q_IDS << 32, KV_IDS << 32, pad_id=1 << 32),
    "64_bit_ids_on_one_side": segments(Q_IDS - 1, KV_IDS - 1 + (KV_IDS % 2 << 32)),
    "64_bit_pad_id": segments(Q_IDS, KV_IDS, pad_id=1 << 32),
    "unsigned_ids_are_not_negative": segments(-Q_IDS, (-KV_IDS).astype(np.uint32)),
    "holes": padding(holes(3, S)),
    "holes_as_int64": padding(holes(3, S).astype(np.int64)),
    "holes_as_float32": padding(holes(3, S).astype(np.float32)),
    "holes_in_queries": padding(q_valid=Q_IDS > 0),
    "holes_and_lengths": padding(KV_IDS > 0, q_valid=Q_IDS > 0, q_lengths=4, kv_lengths=PER_ROW),
    "query_positions": causal().with_positions(q=Q_AT),
    "key_positions": window(1, 2).with_positions(kv=KV_AT),
    "key_positions_top_left": causal(align="top_left").with_positions(kv=KV_AT),
    "positions_replace_alignment": causal(align="top_left").with_positions(Q_AT, KV_AT),
    "positions_reach_all_parts": (chunked(3) | prefix(2)).with_positions(Q_AT, KV_AT[0]),
    "absent_in_an_open_window": window(None, None).with_positions(Q_AT, KV_AT),
    "absent_in_a_document": segments(Q_IDS, KV_IDS).with_positions(Q_AT, KV_AT),
    "absent_in_an_inverse": (~causal()).with_positions(Q_AT, KV_AT),
    "inverse_of_absent": ~causal().with_positions(Q_AT, KV_AT),
    "lengths_ignore_positions": padding(q_lengths=3, kv_lengths=5).with_positions(Q_AT, KV_AT),
    "positions_stay_in_their_part": causal().with_positions(Q_AT, KV_AT)
    | window(0, 0, align="top_left"),
    "inner_positions_win": causal().with_positions(q=Q_AT).with_positions(Q_AT[::-1], KV_AT),
    "huge_positions": (window(2, 3) & ~chunked(5) | window(0, INT_MAX)).with_positions(
        INT_MAX - 6 + Q_AT, INT_MAX - 6 + KV_AT
    ),
    "several_batch_dims": segments(integers(2, 2, 1, T), KV_IDS) & sliding_window(PER_ROW),
}


def assert_matches(array, rule, T, S):
    expected = rule.visible(T, S)
    expected = expected if expected.ndim > 3 else expected[None]
    np.testing.assert_array_equal(np.asarray(array), expected, strict=True)


@pytest.mark.parametrize("rule", OF_ANY_LENGTH, ids=repr)
def test_masks_of_any_length(rule):
    for lengths in [(T, S), (S, T), (S, S)]:
        assert_matches(rule.mask().to_array(*lengths), rule, *lengths)


@pytest.mark.parametrize("name", OF_TOKENS)
def test_masks_with_a_value_for_each_token(name):
    assert_matches(OF_TOKENS[name].mask().to_array(T, S), OF_TOKENS[name], T, S)


def test_keys_have_the_query_ids_by_default():
    rule = segments(KV_IDS, pad_id=2)
    assert_matches(rule.mask().to_array(S, S), rule, S, S)


@pytest.mark.parametrize(
    ("make_rule", "values"),
    [
        (lambda n: window(n, 1), [-1, 0, 2, INT_MAX]),
        (lambda n: window(1, n, align="top_left"), [-1, 0, 2, INT_MAX]),
        (sliding_window, [-1, 1, 3, INT_MAX]),
        (chunked, [1, 3, INT_MAX]),
        (prefix, [0, 3, INT_MAX]),
        (lambda n: padding(q_lengths=n, kv_lengths=n), [0, 3, INT_MAX]),
        (lambda n: segments(Q_IDS, KV_IDS, pad_id=n), [0, 2]),
        (lambda ids: segments(Q_IDS, ids), [KV_IDS]),
        (padding, [holes(3, S).astype(np.float32)]),
        (lambda at: causal().with_positions(kv=at), [KV_AT]),
    ],
    ids=["left", "right", "size", "chunk", "prefix", "lengths", "pad_id", "ids", "valid", "at"],
)
def test_traced_arguments(make_rule, values):
    to_array = jax.jit(lambda value: make_rule(value).mask().to_array(T, S))
    for value in values:
        assert_matches(to_array(value), make_rule(value), T, S)


def test_traced_64_bit_ids():
    with jax.enable_x64():
        got = jax.jit(lambda *ids: jm.segments(*ids).to_array(T, S))(Q_IDS << 40, KV_IDS << 40)
    assert_matches(got, segments(Q_IDS, KV_IDS), T, S)


@pytest.mark.parametrize("lengths", [(0, S), (T, 0), (1, 1)])
def test_tiny_arrays(lengths):
    rule = sliding_window(2) | prefix(PER_ROW)
    assert_matches(rule.mask().to_array(*lengths), rule, *lengths)


@pytest.mark.parametrize("float_dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_bias_is_zero_or_the_lowest_finite_value(float_dtype):
    rule = OF_TOKENS["pad_id_zero"]
    expected = np.where(rule.visible(T, S), 0, jnp.finfo(float_dtype).min).astype(float_dtype)
    got = np.asarray(rule.mask().to_bias(T, S, float_dtype))
    np.testing.assert_array_equal(got, expected, strict=True)

"""`from_array` and `from_fn` are visible where their rules say, and are cheap to hold."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support.compiling import quick_jit
from tests.support.data import holes, integers
from tests.support.rules import causal, from_array, from_fn

pytestmark = pytest.mark.usefixtures("on_cpu")

BATCH, HEADS, T, S = 3, 2, 5, 40
FLAGS = holes(BATCH, HEADS, T, S)
Q_AT, KV_AT = integers(9, BATCH, T) - 2, integers(9, BATCH, S, seed=1) - 2  # Some are absent.


def of_everything(b, h, p, r):
    return (p + 2 * r + b) % (3 + h) == 0


def dense(mask):
    return jnp.broadcast_to(mask.to_array(T, S, batch=BATCH, heads=HEADS), FLAGS.shape)


def assert_matches(array, rule):
    expected = np.broadcast_to(rule.visible(T, S, (BATCH,), HEADS), FLAGS.shape)
    np.testing.assert_array_equal(np.asarray(array), expected, strict=True)


RULES = {
    "int64": from_array(FLAGS.astype(np.int64)),
    "uint8": from_array(jnp.asarray(FLAGS.astype(np.uint8))),
    "lists": from_array(FLAGS[0, 0].tolist()),
    "keys_alone": from_array(FLAGS[0, 0, 0]),
    "for_each_head": from_array(FLAGS[0]),
    "whole_heads": from_array(FLAGS[..., :1, :1]),
    "arrays_go_by_index": from_array(FLAGS).with_positions(Q_AT, KV_AT),
    "function": from_fn(of_everything),
    "function_of_queries_alone": from_fn(lambda b, h, p, r: p % 2 == 0),
    "function_with_tables": from_fn(
        lambda b, h, p, r, ids, reach: (ids[b, p] == ids[b, r]) & (p - r < reach[h]),
        *(integers(2, BATCH, S), np.array([3, 30])),
    ),
    "functions_go_by_position": from_fn(of_everything).with_positions(Q_AT, KV_AT),
    "combined": ~from_fn(of_everything) & causal() | ~from_array(FLAGS),
}


@pytest.mark.parametrize("name", RULES)
def test_visible_pairs(name):
    assert_matches(quick_jit(dense)(RULES[name].mask()), RULES[name])


def test_surplus_queries_have_negative_positions():
    visible = jm.from_fn(lambda b, h, p, r: p == r - 2).to_array(4, 2)
    np.testing.assert_array_equal(visible, [[[[1, 0], [0, 1], [0, 0], [0, 0]]]])


def test_a_function_gets_int32_and_the_index_into_the_flattened_batch():
    def function(b, h, p, r):
        assert {x.dtype for x in (b, h, p, r)} == {jnp.dtype("int32")}
        return r == b

    with jax.enable_x64():
        visible = jm.from_fn(function).to_array(1, 6, batch=(2, 3), heads=1)
    np.testing.assert_array_equal(
        visible, np.eye(6, dtype=bool).reshape(2, 3, 1, 1, 6), strict=True
    )


def test_a_function_that_was_traced_in_64_bits_divides_outside_them():
    with jax.enable_x64():
        ids = jnp.arange(6)
        mask = jm.from_fn(lambda b, h, p, r: ids[p] // 3 == ids[r] // 3)
    np.testing.assert_array_equal(mask.to_array(6, 6)[0, 0], np.kron(np.eye(2), np.ones((3, 3))))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((T, S), (1, 1)), ((1, HEADS, 1, S), (1, HEADS)), ((3, 1, T, 1), (3, 1))],
)
def test_the_dense_form_keeps_dims_of_one(shape, expected):
    mask = jm.from_array(np.ones(shape, bool))
    assert jax.eval_shape(lambda: mask.to_array(T, S)).shape == (*expected, T, S)


def test_the_bias_of_a_function():
    rule = RULES["function"]
    bias = quick_jit(lambda m: m.to_bias(T, S, jnp.float16, batch=BATCH, heads=HEADS))(rule.mask())
    expected = np.where(rule.visible(T, S, (BATCH,), HEADS), 0, -65504).astype(np.float16)
    np.testing.assert_array_equal(np.asarray(bias), expected, strict=True)


def test_a_mask_does_not_change_with_the_array_it_was_made_from():
    flags = FLAGS.copy()
    mask = jax.block_until_ready(jm.from_array(flags))
    flags[:] = False
    assert_matches(quick_jit(dense)(mask), from_array(FLAGS))


@pytest.mark.parametrize("shape", [(2, 1, 1, 4096), (1, 2, 1, 4096), (2, 1, 4096, 1)])
def test_neither_a_broadcast_array_nor_its_plan_is_expanded(shape):
    plan = jax.eval_shape(lambda a: jm.from_array(a).plan(4096, 4096), np.ones(shape, bool))
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(plan)) < 4096**2 / 8


def test_the_arrays_that_a_function_reads_are_the_leaves():
    rule = RULES["function_with_tables"]
    assert sorted(x.shape for x in jax.tree.leaves(rule.mask())) == [(HEADS,), (BATCH, S)]


def test_a_function_may_close_over_traced_values():
    def make_rule(ids):
        return from_fn(lambda b, h, p, r, ids: ids[p] == ids[r], ids)

    ids = integers(3, 2, S)
    arrays = quick_jit(jax.vmap(lambda ids: dense(make_rule(ids).mask())))(ids)
    for array, row in zip(arrays, ids, strict=True):
        assert_matches(array, make_rule(row))


def test_only_functions_that_do_the_same_share_a_trace():
    traces = []

    @quick_jit
    def run(mask):
        traces.append(mask)
        return dense(mask)

    def near(reach, seed):
        return from_fn(lambda b, h, p, r, ok: ok[r] & (p - r < reach), holes(S, seed=seed))

    far = from_fn(lambda b, h, p, r, ok: ok[r] & (p - r > 3), holes(S))
    for rule, count in [(near(3, 0), 1), (near(3, 1), 1), (near(4, 1), 2), (far, 3)]:
        assert_matches(run(rule.mask()), rule)
        assert len(traces) == count


def test_functions_that_differ_only_inside_an_inner_jit_share_no_trace():
    def below(n):
        return jm.from_fn(lambda b, h, p, r: jax.jit(lambda r: r < n)(r))

    count = quick_jit(lambda mask: mask.to_array(1, S).sum())
    assert [count(below(n)) for n in (3, 7)] == [3, 7]


def test_a_traced_additive_array_spoils_the_bias():
    to_bias = quick_jit(lambda array: jm.from_array(array).to_bias(T, S, jnp.float32))
    flags = FLAGS.astype(np.int32)
    np.testing.assert_array_equal(to_bias(flags) == 0, FLAGS)
    assert np.isnan(to_bias(np.where(FLAGS, 0, -10_000).astype(np.int32))).all()


def test_a_function_mask_survives_a_deep_copy():
    mask = copy.deepcopy(jm.from_fn(lambda b, h, p, r: r <= p))
    np.testing.assert_array_equal(mask.to_array(3, 3)[0, 0], np.tri(3))

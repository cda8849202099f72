"""Masks and plans as Python objects and as pytrees."""

import functools
from unittest.mock import Mock

import jax
import numpy as np
import pytest

import jaxmask as jm
from tests.support import rules
from tests.support.data import holes, integers

TOKENS = 8
IDS = integers(3, 2, TOKENS)
RULE = (
    (rules.sliding_window(np.array([2, 4])) | ~rules.chunked(3) & rules.prefix(1))
    & rules.segments(IDS, pad_id=0)
    & rules.padding(holes(2, TOKENS))
).with_positions(q=integers(TOKENS, 2, TOKENS, seed=1))
VISIBLE = RULE.visible(TOKENS, TOKENS)

to_array = jax.jit(lambda mask: mask.to_array(TOKENS, TOKENS))


@pytest.mark.parametrize(
    "misuse", [bool, lambda m: m and m, lambda m: m or m, lambda m: not m], ids=range(4)
)
def test_truth_value_points_to_the_operators(misuse):
    with pytest.raises(TypeError, match=r"&.*\|.*~"):
        misuse(jm.causal())


def test_a_mask_is_immutable():
    mask = jm.sliding_window(3)
    with pytest.raises(AttributeError):
        mask.size = 4


def test_a_mask_does_not_change_with_the_array_it_was_made_from():
    ids, valid = np.zeros(TOKENS, np.int32), np.ones(TOKENS, bool)
    mask = jax.block_until_ready(jm.segments(ids) & jm.padding(valid))
    ids[0], valid[1] = 1, False
    assert to_array(mask).all()


def test_a_mask_passes_into_and_out_of_jit():
    returned = jax.jit(lambda mask: mask)(RULE.mask())
    assert isinstance(returned, jm.Mask)
    np.testing.assert_array_equal(to_array(returned), VISIBLE)


def test_leaves_may_be_replaced_by_anything():
    leaves, structure = jax.tree.flatten(RULE.mask())
    assert leaves and all(isinstance(leaf, jax.Array) for leaf in leaves)
    assert jax.tree.structure(jax.tree.map(lambda _: object(), RULE.mask())) == structure


def test_stacked_masks_can_be_scanned():
    layers = [rules.sliding_window(np.array(n)) & rules.segments(IDS) for n in (2, -1)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *(rule.mask() for rule in layers))
    expected = [rule.visible(TOKENS, TOKENS) for rule in layers]
    np.testing.assert_array_equal(jax.lax.map(to_array, stacked), expected)


def test_masks_without_arrays_compare_and_hash_by_value():
    def make(size):
        return jm.sliding_window(size) | jm.prefix(2)

    assert len({make(3), make(3), make(4)}) == 2


def even(b, h, p, r):
    return (p - r) % 2 == 0


@pytest.mark.parametrize(
    "code",
    [
        "(causal() | prefix(2)) & ~chunked(4)",
        "causal() | prefix(2) & ~(chunked(4) | chunked(6))",
        "causal() & (prefix(2) & chunked(4)) & ~~prefix(1)",
        "causal() | (prefix(2) | chunked(4)) | prefix(1)",
        "causal(align='top_left') | window(3, None) | window(1, 2, align='top_left')",
        "sliding_window(None) & sliding_window(8) & padding(q_lengths=3, kv_lengths=0)",
        "~from_fn(even)",
    ],
)
def test_repr_is_the_code_that_made_the_mask(code):
    assert repr(eval(code, vars(jm) | {"even": even})) == code


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: jm.segments(IDS, pad_id=-1), "segments(<array (2, 8)>, pad_id=-1)"),
        (
            lambda: jm.segments([1], [2, 3], pad_id=-(2**40) + 2**31),
            f"segments(<array (1,)>, <array (2,)>, pad_id={-(2**40) + 2**31})",
        ),
        (lambda: jm.padding(IDS > 0, q_lengths=2), "padding(<array (2, 8)>, q_lengths=2)"),
        (
            lambda: ~jm.from_attention_mask(IDS, [7]),
            "~from_attention_mask(<array (2, 8)>, <array (1,)>)",
        ),
        (lambda: (~jm.causal()).with_positions([0]), "(~causal()).with_positions(q=<array (1,)>)"),
        (lambda: ~jm.causal().with_positions([0]), "~causal().with_positions(q=<array (1,)>)"),
        (lambda: jm.from_fn(lambda b, h, p, r: p > r), "from_fn(<lambda>)"),
        (lambda: jm.from_fn(functools.partial(even)), "from_fn(partial(even, ...))"),
    ],
)
def test_repr_gives_arrays_by_shape_and_functions_by_name(make, text):
    assert repr(make()) == text


def test_repr_needs_no_values():
    shapes = jax.eval_shape(lambda mask: mask, RULE.mask())
    assert "pad_id=<array ()>" in repr(shapes)
    assert "segments(" in repr(jax.tree.map(lambda _: object(), shapes))


def test_a_functions_name_is_no_part_of_its_mask():
    named, unnamed = jm.from_fn(even), jm.from_fn(lambda *indices: even(*indices))
    assert repr(named) != repr(unnamed)
    assert len({named, unnamed}) == len({jm.attention_fn(named), jm.attention_fn(unnamed)}) == 1
    traces = []
    count = jax.jit(traces.append)
    count(named), count(unnamed)
    assert len(traces) == 1


@pytest.fixture(scope="module")
def plan():
    return RULE.mask().plan(TOKENS, TOKENS)


def test_a_plan_is_a_mask(plan):
    assert isinstance(plan, jm.Mask)
    np.testing.assert_array_equal(to_array(plan), VISIBLE)
    np.testing.assert_array_equal(to_array(plan.plan(TOKENS, TOKENS)), VISIBLE)


def test_a_plan_combines_with_masks(plan):
    expected = (~RULE & rules.causal() | RULE).visible(TOKENS, TOKENS)
    np.testing.assert_array_equal(to_array(~plan & jm.causal() | plan), expected)


def test_a_plan_can_be_made_in_jit_from_traced_values():
    planned = jax.jit(lambda mask: mask.plan(TOKENS, TOKENS))(RULE.mask())
    np.testing.assert_array_equal(to_array(planned), VISIBLE)


def test_plans_of_new_values_have_the_same_structure(plan):
    other = jax.tree.map(lambda leaf: leaf[::-1] if leaf.ndim else leaf, RULE.mask())
    assert jax.tree.structure(other.plan(TOKENS, TOKENS)) == jax.tree.structure(plan)


def test_attention_does_not_plan_a_plan_again(plan):
    x = jax.ShapeDtypeStruct((2, TOKENS, 1, 8), "float32")

    def operations(mask):
        attend = jax.jit(jm.attention, static_argnames="implementation")
        return attend.lower(x, x, x, mask, implementation="blockwise").as_text().count("stablehlo.")

    assert operations(plan) < operations(RULE.mask()) / 2


@pytest.mark.parametrize(
    "use",
    [
        lambda plan, q, k: jm.attention(q, k, k, plan),
        lambda plan, q, k: jm.attention(q, k, k, plan & jm.causal()),
        lambda plan, q, k: jm.explain(q, k, k, plan),
        lambda plan, q, k: plan.to_array(len(q), len(k)),
        lambda plan, q, k: plan.plan(len(q), len(k)),
    ],
    ids=["attention", "combined", "explain", "to_array", "plan"],
)
def test_a_plan_refuses_other_lengths(use):
    q, k = np.zeros((4, 1, 8), np.float32), np.zeros((7, 1, 8), np.float32)
    with pytest.raises(
        ValueError, match=r"planned for 4 queries and 6 keys.* 4 queries and 7 keys"
    ):
        use(jm.causal().plan(4, 6), q, k)


def test_a_plan_for_a_gpu_whose_backends_share_a_tile(monkeypatch):
    monkeypatch.setattr("jaxmask._src.api.plan.default_device", lambda: Mock(platform="gpu"))
    assert repr(jax.eval_shape(lambda: jm.causal().plan(128, 128))) == "causal().plan(128, 128)"

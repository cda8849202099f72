"""`&`, `|`, `~` and `with_positions` on random expressions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.strategies import BATCH, HEADS, expressions

pytestmark = pytest.mark.usefixtures("on_cpu")

# Few shapes, so that JAX compiles each small operation only once.
T, S = 5, 8


def dense(mask, *lengths):
    return mask.to_array(*lengths, batch=BATCH, heads=HEADS)


def assert_same(*arrays):
    shape = BATCH, HEADS, *arrays[0].shape[-2:]
    np.testing.assert_array_equal(*(np.broadcast_to(x, shape) for x in arrays))


@pytest.mark.parametrize("lengths", [(T, S), pytest.param((S, T), marks=pytest.mark.slow)])
@settings(max_examples=30)
@given(data=st.data())
def test_an_expression_is_visible_where_its_rule_says(lengths, data):
    rule = data.draw(expressions(*lengths))
    assert_same(dense(rule.mask(), *lengths), rule.visible(*lengths, (BATCH,), HEADS))


@pytest.mark.slow
@settings(max_examples=5)
@given(st.tuples(*[expressions(T, S, max_leaves=2).filter(lambda rule: not rule.placings)] * 3))
def test_masks_obey_boolean_algebra(three_rules):
    """A part that places the queries changes what the others mean, or is refused beside them."""
    a, b, c = (rule.mask() for rule in three_rules)
    for left, right in [
        (~~a, a),
        (~(a & b), ~b | ~a),
        (a & (b | c), a & b | c & a),
        (a | a & b, a),
        (a & ~a, c & ~c),
    ]:
        assert_same(dense(left, T, S), dense(right, T, S))

"""The modules and `attention_fn` read arrays as Flax does, where `attention` would refuse them."""

import numpy as np
import pytest

import jaxmask as jm
from tests.support import oracle
from tests.support.compiling import quick_jit
from tests.support.data import holes, inputs, normal
from tests.support.layers import (
    FEATURES,
    HEADS,
    T,
    assert_close,
    both,
    both_if_slow,
    using,
)

pytestmark = pytest.mark.usefixtures("full_precision")
slow = pytest.mark.slow

# With as many sequences as heads, these would also fit as `(batch, T, S)`.
X, BIAS = normal(HEADS, T, FEATURES), normal(HEADS, T, T)
FIRST, SECOND = (holes(HEADS, T, T, seed=n) | np.eye(T, dtype=bool) for n in (0, 1))
BOUND, PASSED = FIRST.astype(np.float32), SECOND.astype(np.float32)


@both_if_slow
def test_floats_are_flags_and_dims_line_up_from_the_last(layer):
    ours = layer(mask=BOUND)
    assert_close(ours(X, mask=PASSED, bias=BIAS), ours.expected(X, FIRST & SECOND, bias=BIAS))


@slow
@both
def test_in_decoding(layer):
    ours = layer(mask=BOUND)
    expected = ours.expected(X, np.tril(FIRST & SECOND), bias=BIAS)
    assert_close(ours.decode(X, 3, mask=PASSED, bias=BIAS), expected)


@slow
@both
def test_in_attention_fn(layer):
    ours = using(layer, BOUND, bias=BIAS)
    assert_close(ours(X, mask=PASSED), ours.expected(X, FIRST & SECOND, bias=BIAS))
    assert_close(ours.decode(X), ours.expected(X, np.tril(FIRST), bias=BIAS))


@slow
def test_in_a_direct_call_with_two_biases():
    q, k, v = inputs(np.float32, T, batch=(HEADS,), heads=HEADS, dim=4)[:3]
    out = quick_jit(lambda: jm.attention_fn(bias=BIAS)(q, k, v, BIAS, PASSED))()
    assert_close(out, oracle.attention(q, k, v, SECOND, bias=2 * BIAS).out)

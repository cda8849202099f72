"""A module's decoding shows later tokens only where the mask says so."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support import rules
from tests.support.checks import not_interpreted
from tests.support.data import holes
from tests.support.decoding import slow_without_kernels
from tests.support.layers import (
    FEATURES,
    IDS,
    Nnx,
    T,
    X,
    assert_close,
    both,
    both_if_slow,
)
from tests.support.rules import causal, prefix, remade, segments

slow = pytest.mark.slow

PADDING, PAIRS = rules.padding(holes(2, T, seed=4)), rules.from_array(holes(2, 1, T, T))
FUNCTION, PLACES = rules.from_fn(lambda b, h, p, r: (p + r) % 3 != 1), np.arange(T) + 2

HIDING = {
    "padding": PADDING,
    "segments": segments(IDS),
    "plan": remade(segments(IDS), lambda mask: mask.plan(T, T)),
    "packed": remade(PAIRS, lambda mask: mask.pack(T, T)),
    "arrays": PAIRS & rules.from_array(holes(T, T, seed=1)),
    "union": segments(IDS) | PAIRS,
    "function": FUNCTION,
    "two_sided_window": rules.window(2, 2),
    "chunked": rules.chunked(3),
    "prefix_alone": prefix(5) & PADDING,
    "inverse": ~rules.sliding_window(2),
    "with_positions": PADDING.with_positions(PLACES, PLACES),
}
SAYING_SO = {
    "prefix": (causal() | prefix(4), None),
    "padded_prefix": ((causal() | prefix(np.array([4, 6]))) & PADDING, None),
    "planned_prefix": (remade(causal() | prefix(4), lambda mask: mask.plan(T, T)), None),
    "image_tokens": (causal() | segments(IDS, pad_id=0), None),
    "blocks": (rules.sliding_window(2) | rules.chunked(4), None),
    "inverted_twice": (~(~causal() & ~prefix(4)), None),
    "prefix_beside_an_array": (PAIRS | prefix(4), causal() | prefix(4)),
    "moved_prefix": (
        (PAIRS | prefix(4)).with_positions(PLACES, PLACES),
        causal() | prefix(2),
    ),
}


def prefill(layer, **call):
    return layer.decode(X, T, **call)


@not_interpreted
@both_if_slow
def test_bound_segments_and_passed_padding(layer, backend, on_backend, pytestconfig):
    if not backend.is_dense:
        slow_without_kernels(backend, pytestconfig)
    options, tolerance = on_backend
    ours = layer(mask=jm.segments(IDS), **options)
    expected = ours.expected(X, (causal() & segments(IDS) & PADDING).visible(T, T))
    assert_close(ours.decode(X, 5, mask=PADDING.mask()), expected, tolerance)


@slow
@both
@pytest.mark.usefixtures("full_precision")
@pytest.mark.parametrize("rule", HIDING.values(), ids=HIDING)
def test_a_mask_that_only_hides_is_made_causal(layer, rule):
    ours = layer()
    assert_close(prefill(ours, mask=rule.mask()), ours.expected(X, (rule & causal()).visible(T, T)))


@slow
@pytest.mark.usefixtures("full_precision")
def test_outside_jit():
    ours = Nnx(decode=True)
    module = ours.holding(ours.params)
    module.init_cache((2, T, FEATURES))
    expected = ours.expected(X, (PADDING & causal()).visible(T, T))
    assert_close(module(jnp.asarray(X), mask=PADDING.mask()), expected)


@pytest.mark.usefixtures("full_precision")
@pytest.mark.parametrize(
    "name", [name if name == "prefix" else pytest.param(name, marks=slow) for name in SAYING_SO]
)
def test_a_union_shows_later_tokens(name):
    (rule, limit), ours = SAYING_SO[name], Nnx()
    visible = (rule if limit is None else rule & limit).visible(T, T)
    assert np.triu(visible, 1).any()
    assert_close(prefill(ours, mask=rule.mask()), ours.expected(X, visible))


@slow
@pytest.mark.usefixtures("full_precision")
def test_is_causal_closes_a_prefix():
    ours = Nnx(mask=jm.causal() | jm.prefix(4))
    assert_close(ours.decode(X, 2, is_causal=True), ours.expected(X, causal().visible(T, T)))

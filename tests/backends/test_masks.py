"""Output, lse and gradients under every family of mask, and under combinations."""

import numpy as np
import pytest

from tests.support.checks import large, not_interpreted, tiled_only
from tests.support.compiling import quick_jit
from tests.support.data import documents, holes, integers
from tests.support.decoding import slow_without_kernels
from tests.support.rules import (
    EVERYTHING,
    causal,
    chunked,
    padding,
    prefix,
    segments,
    sliding_window,
    window,
)

# Just past one tile of the jnp backend on a CPU, and two of the kernels.
SHORT = 270
SHORT_RULES = {
    "none": EVERYTHING,
    "causal": causal(),
    "window": window(70, 20),
    "chunked": chunked(100),
    "prefix_lm": causal() | prefix(140),
    "documents": sliding_window(90) & segments(documents(150, 1, 100, 19), pad_id=3),
    "scattered_ids": segments(integers(4, SHORT)),
    "holes": padding(holes(SHORT), q_valid=holes(SHORT, seed=1)),
    "positions": causal().with_positions(integers(99, SHORT) - 9, integers(99, SHORT, seed=1) - 9),
    "outside_a_window": ~window(130, 130),
}

# Long enough for skipped, partial and full tiles on every backend. The two rows differ.
LONG = 700
PACKED = np.stack([documents(520, 3, 177, ids=[7, 2, 5]), documents(128, 256, 316, ids=[1, 9, 0])])
RETURNING = np.stack([documents(260, 260, 180, ids=ids) for ids in ([4, 1, 4], [4, 0, 4])])
RESTARTING = np.stack([np.r_[:400, :300], np.r_[-150:550]])
LONG_RULES = {
    "window_of_one_tile": sliding_window(128),
    "window_for_each_row": window(np.array([-1, 30]), np.array([5, 300])),
    "only_itself_and_later_keys": window(np.array([0, 0]), np.array([0, -1])),
    "chunks_for_each_row": causal() & chunked(np.array([256, 333])),
    "window_and_global_tokens": sliding_window(40) | prefix(np.array([4, 513])),
    "lengths": padding(q_lengths=np.array([700, 129]), kv_lengths=np.array([511, 0])),
    "left_padding": causal() & padding(np.arange(LONG) >= np.array([[0], [300]])),
    "documents": causal() & segments(PACKED, pad_id=0),
    "ids_that_return": causal() & segments(RETURNING, pad_id=0),
    "ids_alike_in_32_bits": segments((PACKED << 32) + 1),
    "other_documents": ~segments(PACKED) | segments(PACKED[::-1]),
    "restarting_positions": sliding_window(200).with_positions(RESTARTING, RESTARTING),
    "five_terms_of_values": (
        segments(PACKED)
        & segments(integers(2, LONG))
        & padding(holes(2, LONG))
        & causal().with_positions(kv=RESTARTING)
        & ~chunked(16)
    ),
    "nothing": padding(q_lengths=np.array([0, 700]), kv_lengths=np.array([700, 0])),
}


@pytest.mark.parametrize(
    "name",  # Other tests take spans like these through the interpreter.
    [large(name) if name in ("none", "causal", "chunked") else name for name in SHORT_RULES],
)
def test_short_rows(backend, name):
    backend.check(SHORT_RULES[name], backend.inputs(SHORT))


@not_interpreted
@pytest.mark.parametrize("name", LONG_RULES)
@tiled_only
def test_long_rows(backend, pytestconfig, name):
    if name not in ("window_of_one_tile", "lengths", "documents", "restarting_positions"):
        slow_without_kernels(backend, pytestconfig)
    backend.check(LONG_RULES[name], backend.inputs(LONG, batch=(2,), heads=2))


@tiled_only
def test_ids_that_no_key_has_see_nothing_though_some_share_a_hash(backend):
    q_ids = np.arange(260) * (np.arange(260) % 2)  # The zeros keep every tile live.
    backend.check(segments(q_ids, np.zeros(20, int)), backend.inputs(260, 20))


@not_interpreted
@pytest.mark.slow_without_kernels
def test_cross_attention_between_documents(backend):
    rule = segments(documents(100, 30, 170), documents(300, 290, 10, ids=[2, 0, 5]))
    backend.check(rule, backend.inputs(300, 600))


def planned(rule, tokens):
    return quick_jit(lambda mask: mask.plan(tokens, tokens))(rule.mask())


@not_interpreted
def test_a_plan_serves_as_its_mask(backend):
    rule, x = LONG_RULES["documents"], backend.inputs(LONG, batch=(2,), heads=2)
    backend.assert_accurate(backend.run(x, planned(rule, LONG)), rule, x)


@not_interpreted
@tiled_only
@pytest.mark.slow_without_kernels
def test_a_plan_serves_a_larger_batch_than_it_was_made_for(backend):
    rule, x = segments(integers(3, 2, SHORT)), backend.inputs(SHORT, batch=(3, 2))
    backend.assert_accurate(backend.run(x, planned(rule, SHORT)), rule, x)

"""Where the queries are in a combination: as one part says, or else it is refused."""

import jax
import numpy as np
import pytest

import jaxmask as jm
from tests.support import index_values, rules
from tests.support.compiling import quick_jit
from tests.support.index_values import eager_and_traced, in_both_modes_if_slow, slow

T, S = 6, 16
REAL = np.array([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]])
SLOTS = np.array([np.arange(T), [-1, 3, 4, 5, 6, 7]])
P, R = SLOTS[:, None, :, None], np.arange(S)
WRITTEN = (R <= P) & np.pad(REAL == 1, ((0, 0), (0, S - T)), constant_values=True)[:, None, None]


@in_both_modes_if_slow
def test_a_window_over_a_prefill_into_a_longer_cache(backend, mode):
    def attend(real, slots, *x):
        mask = jm.from_attention_mask(real, slots) & jm.sliding_window(4)
        return jm.attention(*x, mask, implementation=backend.name), mask.to_array(T, S).sum()

    out, pairs = mode(attend)(REAL[:1], SLOTS[0], *index_values.operands(backend.dtype, T, S))
    index_values.assert_means(out, [0, 0.5, 1, 1.5, 2.5, 3.5])
    assert pairs == 18


def stripes(by=None):
    return jm.from_fn(lambda b, h, p, r: (p - r) % 3 == 0, by)


JOINS = {
    "reversed": (lambda m: jm.sliding_window(2) & m, WRITTEN & (P - R < 2)),
    "chunks": (lambda m: m & jm.chunked(4), WRITTEN & (P // 4 == R // 4)),
    "causal": (lambda m: jm.causal() | m, R <= P),
    "top_left": (lambda m: m & jm.window(1, 1, align="top_left"), WRITTEN & (P - R <= 1)),
    "function": (lambda m: stripes() & m, WRITTEN & ((P - R) % 3 == 0)),
    "function_by_index": (lambda m: m & stripes("index"), WRITTEN & ((P - R) % 3 == 0)),
    "union": (lambda m: m | jm.window(0, 2), WRITTEN | (P <= R) & (R <= P + 2)),
    "sinks": (
        lambda m: (jm.sliding_window(2) | jm.prefix(1)) & m,
        WRITTEN & ((P - R < 2) | (R < 1)),
    ),
    "inverse": (lambda m: m & ~jm.sliding_window(2), WRITTEN & (P - R >= 2)),
    "inverted_itself": (lambda m: ~m & jm.window(9, 1), ~WRITTEN & (R <= P + 1)),
    "far_inside": (
        lambda m: jm.chunked(4) & (jm.prefix(7) & (m | jm.prefix(1))),
        (WRITTEN | (R < 1)) & (R < 7) & (P // 4 == R // 4),
    ),
    "one_in_each_half": (
        lambda m: (m & jm.sliding_window(1)) | (m & stripes()),
        WRITTEN & ((P - R) % 3 == 0),
    ),
    "planned": (lambda m: (m & jm.sliding_window(2)).plan(T, S), WRITTEN & (P - R < 2)),
    "plans": (lambda m: m.plan(T, S) & jm.sliding_window(2).plan(T, S), WRITTEN & (P - R < 2)),
    "packed": (lambda m: (m & jm.sliding_window(2)).pack(T, S), WRITTEN & (P - R < 2)),
}


def test_every_join_takes_the_cache_positions():
    def dense(real, slots):
        mask = jm.from_attention_mask(real, slots)
        quick = {name: join for name, (join, _) in JOINS.items() if "plan" not in name}
        return {name: join(mask).to_array(T, S) for name, join in quick.items()}

    for name, got in quick_jit(dense)(REAL, SLOTS).items():
        np.testing.assert_array_equal(got, JOINS[name][1] & (P >= 0), name)


@slow
@pytest.mark.not_interpreted
@pytest.mark.parametrize("name", JOINS)
def test_outputs_and_gradients_of_every_join(backend, name):
    join, visible = JOINS[name]
    rule = rules.Rule(
        name, lambda: join(jm.from_attention_mask(REAL, SLOTS)), lambda _: visible & (P >= 0)
    )
    backend.check(rule, backend.inputs(T, S, batch=(2,)))


@slow
def test_a_picture_has_the_same_positions():
    mask = jm.from_attention_mask(REAL[0], SLOTS[0]) & stripes()
    same = jm.from_array((WRITTEN & ((P - R) % 3 == 0))[0, 0])
    pictures = (str(m.show(T, S, tile=32)).splitlines()[1:] for m in (mask, same))
    assert next(pictures) == next(pictures)


@slow
@pytest.mark.not_interpreted
def test_a_cache_gives_the_full_pass(backend):
    mask = jm.from_attention_mask(REAL[:1], np.arange(T)) & jm.sliding_window(4)
    x, valid = index_values.operands(backend.dtype, T, T), np.ones((1, T), bool)
    out = index_values.through_a_cache(x, valid, mask, prompt=4, implementation=backend.name)
    index_values.assert_means(out, [0, 0.5, 1, 1.5, 2.5, 3.5])


def prefill():
    return jm.from_attention_mask(REAL, SLOTS)


CONTRADICTIONS = {
    "top_left": lambda: jm.causal(align="top_left") & jm.sliding_window(4),
    "top_left_in_a_union": lambda: jm.causal() | ~jm.window(1, 1, align="top_left"),
    "positions": lambda: jm.causal().with_positions(q=SLOTS) & jm.chunked(4),
    "function": lambda: stripes() & (jm.prefix(9) & jm.causal().with_positions(q=SLOTS)),
    "plan": lambda: jm.causal(align="top_left") & jm.sliding_window(4).plan(T, S),
    "several_prefills": lambda: prefill() & prefill() & jm.sliding_window(4),
    "packed_prefill": lambda: prefill().pack(T, S) & jm.sliding_window(4),
    "packed_window": lambda: prefill() & jm.sliding_window(4).pack(T, S),
}


@pytest.mark.parametrize("name", CONTRADICTIONS)
def test_parts_that_contradict_each_other_are_refused(name):
    x = index_values.operands(np.float32, T, S, batch=2)
    with pytest.raises(ValueError, match="expected one place for each query"):
        jax.eval_shape(lambda: jm.attention(*x, CONTRADICTIONS[name]()))


@eager_and_traced
def test_the_refusal_names_both_parts_and_the_remedy(mode):
    message = r"sliding_window\(4\).*6 queries.*16 keys.*top_left.*\(a & b\)\.with_positions"
    with pytest.raises(ValueError, match=message):
        mode(lambda mask: mask.to_array(T, S))(CONTRADICTIONS["top_left"]())


def test_the_remedy_and_equal_lengths_leave_no_doubt():
    mask, at = CONTRADICTIONS["top_left"](), np.arange(T)
    both = quick_jit(lambda: (mask.with_positions(q=at).to_array(T, S), mask.to_array(T, T)))()
    expected = (at[:, None] >= R) & (at[:, None] - R < 4)
    np.testing.assert_array_equal(both[0][0, 0], expected)
    np.testing.assert_array_equal(both[1][0, 0], expected[:, :T])


def test_a_window_that_is_open_on_both_sides_places_nothing():
    for mask in (
        jm.causal(align="top_left") & jm.window(-1, -1),
        jm.causal() & jm.window(None, None, align="top_left"),
    ):
        assert jax.eval_shape(lambda mask: mask.to_array(T, S), mask).shape == (1, 1, T, S)

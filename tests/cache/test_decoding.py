"""Decoding through a cache equals one full pass, on every backend."""

import jax
import numpy as np
import pytest

import jaxmask as jm
from tests.support import decoding, rules
from tests.support.checks import kernels_only, large, not_interpreted, tiled_only
from tests.support.data import documents, holes, integers, normal, patches
from tests.support.decoding import padded, positions_of, slow_without_kernels
from tests.support.rules import Rule, causal, remade, sliding_window
from tests.support.score_mods import ScoreMod

N, CALLS, RING = 76, ((60, 1), (1, 16)), 21  # The first row's steps cross key 64.
VALID = np.stack([padded(N), padded(N, left=9) & holes(N)])
IDS = np.stack([documents(30, 33, 13), documents(50, 10, 8, 8, ids=[4, 0, 7, 4])])
PAIRS = patches(2, 4, N, N, size=16)


def from_attention_mask(real):
    """Its keys go by index, as an array's do."""
    slots = np.arange(N)
    meaning = rules.from_array(slots <= slots[:, None]) & rules.padding(
        np.pad(real, ((0, 0), (0, N - real.shape[-1])), constant_values=True)
    )
    return Rule("from_attention_mask", lambda: jm.from_attention_mask(real, slots), meaning.on)


MASKS = {
    "none": rules.EVERYTHING,
    "causal": causal(),
    "top_left": causal(align="top_left"),
    "window": rules.window(11, 2),
    "sliding_window": sliding_window(RING),
    "traced_window": sliding_window(np.array([RING, 5])),
    "chunked": causal() & rules.chunked(16),
    "prefix_lm": causal() | rules.prefix(np.array([55, 20])),
    "segments": causal() & rules.segments(IDS, pad_id=0),
    "padding": causal() & rules.padding(holes(2, N, seed=1), q_valid=holes(N, seed=2)),
    "lengths": causal() & rules.padding(q_lengths=np.array([70, N]), kv_lengths=64),
    "from_array": rules.from_array(PAIRS),
    "from_fn": rules.from_fn(lambda b, h, p, r: (p - r + b) % 3 == 0),
    "from_fn_by_head": rules.from_fn(lambda b, h, p, r, far: p - r < far[h], 3 ** np.arange(1, 5)),
    "packed": remade(rules.from_array(PAIRS), lambda mask: mask.pack(N, N)),
    "plan": remade(sliding_window(9) & rules.segments(IDS), lambda mask: mask.plan(N, N)),
    "with_positions": causal().with_positions(*integers(40, 2, 2, N) - 2),
    "from_attention_mask": from_attention_mask(holes(2, N - 5, seed=3)),
    "either": sliding_window(4) | rules.window(15, 0) & rules.segments(IDS),
    "inverse": causal() & ~(rules.chunked(8) & rules.segments(IDS)),
}
WITHIN_THE_RING = "window", "sliding_window", "traced_window", "chunked", "plan", "either"
QUICK = [("prefix_lm", False), ("segments", True), ("with_positions", False)]


@not_interpreted
@pytest.mark.parametrize("ring", [False, True], ids=["flat", "ring"])
@pytest.mark.parametrize("name", MASKS)
@tiled_only
def test_every_kind_of_mask(backend, pytestconfig, name, ring):
    if (name, ring) not in QUICK:
        slow_without_kernels(backend, pytestconfig)
    rule = MASKS[name]
    if ring and name not in WITHIN_THE_RING:
        rule = sliding_window(RING) & rule if name != "none" else rules.window(RING - 1, None)
    x = backend.inputs(N, batch=(2,), heads=4, kv_heads=2)
    decoding.check(backend, rule, x, VALID, CALLS, RING if ring else N + 1, ring)


@pytest.mark.parametrize("ring", [False, True], ids=["flat", "ring"])
def test_a_prompt_and_a_few_steps(backend, ring):
    x, valid = backend.inputs(12, heads=2), padded(12, left=2)[None]
    decoding.check(backend, sliding_window(5), x, valid, ((10, 1), (1, 2)), 5 if ring else 10, ring)


@pytest.mark.parametrize(
    ("calls", "capacity", "window", "ring"),
    [
        large(((5, 8),), 40, None, False),
        large(((7, 6),), 13, 7, True),
        large(((7, 6),), 13, 8, True),
        large(((40, 4),), 160, None, False),
        large(((40, 4),), 70, 70, True),
        large(((120, 1), (1, 30)), 300, None, False),
        large(((250, 1), (1, 30)), 131, 131, True),
    ],
    ids=[
        "short_chunks",
        "chunks_that_just_fit_beside_the_window",
        "chunks_that_overwrite_the_window",
        "long_chunks",
        "long_chunks_in_a_ring",
        "steps_across_key_128",
        "steps_around_a_ring_of_two_tiles",
    ],
)
@tiled_only
def test_chunks_with_padding_on_either_side(backend, pytestconfig, calls, capacity, window, ring):
    if capacity != 13:
        slow_without_kernels(backend, pytestconfig)
    n = sum(size * count for size, count in calls)
    valid = np.stack([padded(n), padded(n, left=11), padded(n, right=17), padded(n, left=n)])
    x = backend.inputs(n, batch=(4,), heads=2)
    decoding.check(backend, sliding_window(window), x, valid, calls, capacity, ring)


@not_interpreted
@pytest.mark.parametrize("ring", [False, True], ids=["flat", "ring"])
def test_options_follow_the_tokens(backend, pytestconfig, ring):
    if backend.is_dense or not ring:
        slow_without_kernels(backend, pytestconfig)
    slopes = 4.0 ** -np.arange(1, 5).reshape(4, 1, 1)
    alibi = ScoreMod(
        lambda _, s, i, j, p, r: s - slopes * abs(p - r),
        (positions_of(VALID),) * 2,
        (lambda b, h, i, j: (b, i), lambda b, h, i, j: (b, j)),
    )
    options = {"softcap": 3.0, "sinks": normal(4), "bias": normal(4, N, N), "score_fn": jm.alibi(4)}
    x = backend.inputs(N, batch=(2,), heads=4, kv_heads=2)
    cache = RING if ring else N, ring
    meanings = {"score_fn": alibi}
    decoding.check(
        backend, sliding_window(RING), x, VALID, CALLS, *cache, meanings=meanings, **options
    )


@not_interpreted
@pytest.mark.parametrize("batch", [(), (2, 3)], ids=str)
def test_any_batch_dims_and_a_value_dim(backend, pytestconfig, batch):
    if backend.is_dense:
        slow_without_kernels(backend, pytestconfig)
    shared, slots = batch[-1:] or (1,), np.arange(12)
    real, sizes = holes(*shared, 12, seed=1), np.full(shared, 6)
    meaning = rules.from_array(slots <= slots[:, None]) & rules.padding(real)
    rule = Rule("from_attention_mask", lambda: jm.from_attention_mask(real, slots), meaning.on)
    rule &= sliding_window(sizes) & rules.padding(kv_lengths=sizes + 4)
    if not batch:  # The oracle would take the masks' dim of 1 for a batch.
        rule = Rule(rule.text, rule.mask, lambda grid, on=rule.on: on(grid)[0])
    x = backend.inputs(12, batch=batch, value_dim=32)
    decoding.check(backend, rule, x, holes(*batch, 12), ((2, 6),), 6, ring=True)


@not_interpreted
@pytest.mark.parametrize(
    ("mask", "ring", "prompt", "expected"),
    [
        (jm.causal(), False, 0, [0, 0.5, 1, 1.5]),
        (jm.sliding_window(8), True, 6, [3, 3.5, 4.5, 5.5]),
        (jm.sliding_window(8), True, 12, [8.5, 9.5, 10.5, 11.5]),
    ],
    ids=["causal", "ring", "a_prompt_longer_than_the_ring"],
)
def test_known_values(backend, pytestconfig, mask, ring, prompt, expected):
    if backend.name == "blockwise":
        slow_without_kernels(backend, pytestconfig)
    zeros = np.zeros((1, prompt + 4, 1, 64), backend.dtype)
    indices = zeros + np.arange(prompt + 4).astype(backend.dtype)[:, None, None]
    cache = jm.KVCache.empty(1, 8, 1, 64, backend.dtype, ring)
    calls, valid = ((prompt, 1), (1, 4))[not prompt :], np.ones((1, prompt + 4), bool)
    (out, _), _ = decoding.decode(
        cache, (zeros, zeros, indices), valid, mask, calls, implementation=backend.name
    )
    out = np.asarray(jax.device_get(out), float)[0, prompt:, 0, 0]
    np.testing.assert_allclose(out, expected, rtol=0.01 if backend.needs_cuda else 1e-6)


@kernels_only
@not_interpreted
@pytest.mark.parametrize("ring", [False, True], ids=["flat", "ring"])
def test_a_donated_step_makes_no_copy_of_the_cache(backend, ring):
    def step(cache, q, k):
        return cache.attend(q, k, k, jm.sliding_window(1000), implementation=backend.name)

    decoding.assert_in_place(step, backend.dtype, ring)

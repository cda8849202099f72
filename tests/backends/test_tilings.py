"""The ways in which the kernels share out a call, each at sizes that do not fill its tiles."""

import jax
import numpy as np
import pytest

from tests.support.checks import kernels_only, large, not_interpreted
from tests.support.data import documents, holes, integers, normal, spoiled
from tests.support.rules import (
    EVERYTHING,
    causal,
    from_array,
    padding,
    prefix,
    segments,
    sliding_window,
)
from tests.support.score_mods import every_option

pytestmark = kernels_only


def check_with_nan_in_padding(backend, x, **options):
    """The first sequence has holes, and the second ends early."""
    q_real, kv_real = (
        np.stack([holes(n, seed=seed), np.arange(n) < 2 * n // 3])
        for seed, n in enumerate((x.q.shape[1], x.k.shape[1]))
    )
    rule = causal() & padding(kv_real, q_valid=q_real)
    got = backend.run(spoiled(x, q_real, kv_real), rule.mask(), **options)
    backend.assert_accurate(got, rule, x, **options)


@pytest.mark.parametrize(
    ("T", "S", "heads", "kv_heads", "dim"),
    [
        pytest.param(33, 65, 4, 1, 64, id="four_heads"),
        pytest.param(129, 300, 6, 2, 64, id="three_heads", marks=not_interpreted),
        pytest.param(193, 300, 4, 2, 128, id="two_heads", marks=not_interpreted),
        pytest.param(193, 300, 4, 2, 256, id="two_wide_heads", marks=not_interpreted),
    ],
)
def test_forward_tiles_with_sinks_and_nan_in_padding(backend, T, S, heads, kv_heads, dim):
    x = backend.inputs(T, S, batch=(2,), heads=heads, kv_heads=kv_heads, dim=dim)
    check_with_nan_in_padding(backend, x, sinks=2 + normal(heads))


def test_several_groups_of_heads_with_nan_in_padding_in_two_backward_kernels(backend):
    """A group of three goes through 128 dims one head at a time, so each must find its keys."""
    x, real = backend.inputs(40, heads=6, kv_heads=2, dim=128), holes(1, 40)
    rule = causal() & padding(real, q_valid=real)
    got = backend.run(spoiled(x, real, real), rule.mask(), reproducible=True)
    backend.assert_accurate(got, rule, x)


@not_interpreted
def test_three_consumers_share_a_head_under_one_long_span(backend):
    """The second tile has one query, so two consumers' rows lie wholly past the end."""
    x = backend.inputs(193, 4100, batch=(2,), heads=2)
    q_lengths, kv_lengths = np.array([193, 70]), np.array([4100, 3001])
    rule = causal() & padding(q_lengths=q_lengths, kv_lengths=kv_lengths)
    dirty = spoiled(x, np.arange(193) < q_lengths[:, None], np.arange(4100) < kv_lengths[:, None])
    backend.assert_accurate(backend.run(dirty, rule.mask()), rule, x)


@not_interpreted
@pytest.mark.parametrize(
    ("dim", "value_dim", "reproducible"),
    [(96, 64, False), (64, 96, False), (128, 96, True), (160, 224, False), (256, 160, False)],
)
def test_unequal_head_dims_with_nan_in_padding(backend, dim, value_dim, reproducible):
    x = backend.inputs(200, 330, batch=(2,), heads=2, dim=dim, value_dim=value_dim, d_lse=True)
    check_with_nan_in_padding(backend, x, reproducible=reproducible)


@not_interpreted
@pytest.mark.parametrize("dim", [128, 192])
def test_heads_side_by_side_keep_their_own_options(backend, dim):
    x = backend.inputs(129, 200, batch=(2,), heads=4, kv_heads=2, dim=dim)
    backend.check(causal(), x, **every_option(2, 4, 129, 200))


@pytest.mark.parametrize(
    ("T", "S", "heads", "dim", "reproducible"),
    [
        pytest.param(130, 70, 1, 32, True, id="three_consumers"),
        pytest.param(70, 200, 1, 64, True, id="long_steps"),
        large(380, 500, 1, 24, False),
        large(300, 250, 3, 32, True),
        large(250, 250, 2, 16, True),
    ],
)
def test_small_heads_under_padding_alone(backend, T, S, heads, dim, reproducible):
    x, q_real, kv_real = backend.inputs(T, S, heads=heads, dim=dim), holes(1, T), holes(1, S)
    rule = padding(kv_real, q_valid=q_real)
    got = backend.run(spoiled(x, q_real, kv_real), rule.mask(), reproducible=reproducible)
    backend.assert_accurate(got, rule, x)


def test_a_block_list_longer_than_the_zeroing_warps_run_ahead(backend):
    backend.check(EVERYTHING, backend.inputs(40, heads=11))


# A block list is split if the heads of one tile of keys take over 64 steps together.
LONG_BLOCK_LISTS = {
    "first_keys": (sliding_window(100) | (causal() & prefix(4)), 600, 600, 16, 2, 128),
    "one_key_head": (padding(kv_lengths=np.array([300, 130])), 1100, 300, 8, 1, 64),
    "one_tile_of_keys": (EVERYTHING, 600, 77, 16, 2, 128),
    "for_each_head": (
        from_array(holes(16, 11, 2).repeat(64, 1).repeat(100, 2)),
        704,
        200,
        16,
        1,
        96,
    ),
}


@not_interpreted
@pytest.mark.parametrize("name", LONG_BLOCK_LISTS)
def test_long_block_lists(backend, name):
    rule, T, S, heads, kv_heads, dim = LONG_BLOCK_LISTS[name]
    batch = 1 if name == "first_keys" else 2
    x = backend.inputs(T, S, batch=(batch,), heads=heads, kv_heads=kv_heads, dim=dim)
    backend.check(rule, x)


@pytest.fixture
def one_short_list_is_split(monkeypatch):
    for name, value in {"_LEAST_STEPS": 1, "_MOST_SPLITS": 8}.items():
        monkeypatch.setattr(f"jaxmask._src.backends.gpu.common.splits.{name}", value)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("one_short_list_is_split")
def test_more_long_block_lists_than_can_be_split(backend):
    x = backend.inputs(140, 150, heads=2, dim=128)
    backend.check(causal(), x, bias=normal(150))


@pytest.mark.usefixtures("one_short_list_is_split")
def test_the_lists_of_few_keys_are_split_evenly(backend, monkeypatch):
    monkeypatch.setattr("jaxmask._src.backends.gpu.sm90.strategy.FEW_KEYS", 384)
    backend.check(padding(holes(40)), backend.inputs(70, 40, heads=2))


@not_interpreted
def test_ids_in_one_run_beside_shuffled_and_absent_ones(backend):
    # -1 and 1024 share a slot of the planner's hash table, which has 2 * 512 + 1.
    kv_ids = np.stack(
        [
            documents(150, 20, 130, 200, ids=[7, -1, 1024, 3]),
            np.concatenate([documents(140, 60, 100, ids=[5, 6, 5]), 10 + integers(3, 200)]),
        ]
    )
    q_ids = np.where(np.arange(500) % 200 == 9, 99, kv_ids)
    backend.check(segments(q_ids, kv_ids), backend.inputs(500, batch=(2,), heads=4))


@not_interpreted
@pytest.mark.parametrize(("heads", "dim"), [(4, 64), (3, 64), (2, 96)])
def test_many_work_items_after_a_run_that_left_nan_everywhere(backend, heads, dim):
    """One program runs twice, so it gets its own buffers back. Some items have no step."""
    x = backend.inputs(200, batch=(48,), heads=heads, dim=dim)
    nans = jax.tree.map(lambda operand: np.full_like(operand, np.nan), x)

    def up_to(lengths):
        return causal() & padding(q_lengths=lengths, kv_lengths=lengths)

    backend.run(nans, up_to(np.full(48, 200)).mask())
    backend.check(up_to(integers(201, 48)), x)

"""Calls with so few keys that dQ is not summed in memory. Other tests take them for long ones."""

import jax
import numpy as np
import pytest

from tests.support.checks import kernels_only, not_interpreted
from tests.support.data import holes, normal, spoiled, with_offsets
from tests.support.rules import EVERYTHING, causal, from_array, padding, window
from tests.support.score_mods import both_tables, every_option

pytestmark = [kernels_only, not_interpreted]


@pytest.fixture(autouse=True)
def short_as_for_users(implementation, monkeypatch):
    monkeypatch.setattr("jaxmask._src.backends.gpu.sm90.strategy.FEW_KEYS", 384)
    monkeypatch.setattr("jaxmask._src.backends.gpu.sm80.tiles.SHORT", 256)


@pytest.mark.parametrize(
    ("T", "S", "dim", "value_dim"),
    [(197, 197, 64, 64), (49, 49, 32, 32), (131, 77, 40, 56), (70, 256, 16, 8), (90, 101, 72, 128)],
)
def test_each_tile_with_heads_that_do_not_fill_it(backend, T, S, dim, value_dim):
    x = backend.inputs(T, S, heads=2, dim=dim, value_dim=value_dim, d_lse=True)
    backend.check(causal(), x, sinks=normal(2))


@pytest.mark.parametrize(("S", "dim"), [(199, 64), (203, 32), (99, 96)])
def test_under_a_cap_the_same_tiles_add_to_sums(backend, S, dim):
    backend.check(causal(), backend.inputs(70, S, dim=dim), softcap=3.0)


def test_queries_that_a_block_list_skips_get_no_gradient(backend):
    x = backend.inputs(203, 75, batch=(3,), heads=2, dim=24)
    q_valid, kv_valid = np.arange(203) < np.array([[203], [40], [0]]), holes(3, 75)
    q_valid[0, 30:170] = False
    nans = jax.tree.map(lambda operand: np.full_like(operand, np.nan), x)
    backend.run(nans, padding(kv_valid | True, q_valid=q_valid | True).mask(), sinks=normal(2))
    backend.check(padding(kv_valid, q_valid=q_valid), x, sinks=normal(2))


def test_a_block_list_for_each_head(backend):
    visible = holes(4, 3, 2).repeat(64, 1).repeat(45, 2)[None, :, :139]
    backend.check(from_array(visible), backend.inputs(139, 90, heads=4, kv_heads=2, dim=32))


@pytest.mark.parametrize(("tokens", "dim"), [(51, 32), (113, 64), (141, 32)])
def test_a_shared_bias_and_dropout(backend, tokens, dim):
    x = backend.inputs(tokens, batch=(3,), heads=2, kv_heads=2, dim=dim)
    options = {"dropout_rate": 0.2, "dropout_rng": jax.random.key(1), "scale": 0.11}
    backend.check(window(90, 30), x, bias=normal(1, 2, tokens, tokens), **options)


def test_many_queries_are_split_over_blocks(backend):
    backend.check(EVERYTHING, backend.inputs(1100, 79, heads=2, dim=48))


@pytest.mark.parametrize(("S", "dim"), [(77, 64), (128, 128)])
def test_many_queries_with_few_keys_that_have_padding_and_options(backend, S, dim):
    x, real = backend.inputs(1100, S, batch=(2,), heads=4, kv_heads=2, dim=dim), holes(2, S)
    options = every_option(2, 4, 1100, S)
    got = backend.run(spoiled(x, np.ones((2, 1100), bool), real), padding(real).mask(), **options)
    backend.assert_accurate(got, padding(real), x, **options)


def test_offsets_cancel(backend):
    x = with_offsets(backend.inputs(133, 167, dim=32), k=8, v=4)
    backend.assert_gradients_within(0.01, backend.run(x, None), EVERYTHING, x)


@pytest.mark.parametrize(("S", "dim"), [(197, 64), (100, 128), (257, 80)])
def test_blocks_take_several_sequences_in_turn(backend, S, dim):
    backend.check(EVERYTHING, backend.inputs(S, batch=(35,), heads=4, kv_heads=4, dim=dim))


@pytest.mark.parametrize(
    ("T", "S", "heads", "kv_heads", "dim", "value_dim"),
    [(16, 16, 4, 4, 64, 64), (9, 13, 6, 3, 40, 24), (5, 3, 1, 1, 128, 128), (1, 16, 2, 1, 16, 16)],
)
def test_a_warp_takes_a_tiny_sequence(backend, T, S, heads, kv_heads, dim, value_dim):
    sizes = {"heads": heads, "kv_heads": kv_heads, "dim": dim, "value_dim": value_dim}
    x = backend.inputs(T, S, batch=(5,), **sizes, d_lse=True)
    lengths = {"kv_lengths": np.array([S, 0, 2, S - 1, 1]), "q_lengths": np.array([T, T, 0, 1, T])}
    backend.check(causal() & padding(**lengths), x, sinks=normal(heads))


@pytest.mark.parametrize("names", [("bias", "dropout_rate", "dropout_rng"), None])
def test_tiny_sequences_with_options_and_a_mask_for_each_head(backend, names):
    visible = holes(3, 6, 15, 14) & holes(3, 6, 1, 1, seed=1)
    options = {n: x for n, x in every_option(3, 6, 15, 14).items() if not names or n in names}
    x = backend.inputs(15, 14, batch=(3,), heads=6, kv_heads=3, dim=32)
    backend.check(from_array(visible), x, **options)


def test_tiny_sequences_with_a_shared_bias_and_tables(backend):
    x = backend.inputs(12, batch=(7,), heads=2, kv_heads=2, dim=32)
    backend.check(EVERYTHING, x, bias=normal(1, 2, 12, 12), score_fn=both_tables(heads=2))


def test_nan_in_a_tiny_sequence_stays_out_of_its_neighbours(backend):
    x = backend.inputs(8, batch=(6,), heads=1, kv_heads=1, dim=32)
    is_kept = np.arange(6) % 3 != 1
    spoiled = {n: getattr(x, n).copy() for n in ("q", "k", "v", "d_out")}
    for operand in spoiled.values():
        operand[~is_kept] = np.nan
    clean, dirty = (backend.run(y, None) for y in (x, x._replace(**spoiled)))
    for name in ("out", "dq", "dk", "dv"):
        np.testing.assert_array_equal(getattr(dirty, name)[is_kept], getattr(clean, name)[is_kept])

"""Edits, pages and 8 bits on a mesh."""

import chex
import jax
import numpy as np
import pytest

import jaxmask as jm
from tests.support import data
from tests.support.compiling import quick_jit
from tests.support.meshes import KINDS, kinds_in_turn, make_mesh, needs_devices, put

pytestmark = [needs_devices, pytest.mark.slow]

X = data.inputs(np.float32, 5, batch=(4,), heads=4, kv_heads=2, dim=8)


def assert_same_on_a_mesh(kind, run):
    expected, mesh = quick_jit(run)(*X[:3]), make_mesh(kind, data=2, model=2)
    with jax.set_mesh(mesh):
        got = quick_jit(run)(*(put(mesh, x, "data", None, "model") for x in X[:3]))
    chex.assert_trees_all_close(*jax.device_get((got, expected)), atol=1e-5)
    assert not np.isnan(got[0]).any()


@kinds_in_turn(["own"], [[{"storage": "int8"}], *[[{"pages": 24, "page_size": 4}]] * 2])
def test_every_edit(kind, own):
    def run(q, k, v):
        cls = jm.PagedKVCache if "pages" in own else jm.KVCache
        cache = cls.empty(4, 20, 2, 8, "float32", **own).append(k, v)
        one = jm.KVCache.empty(4, 8, 2, 8, "float32").append(v, k).take([2, 2]).take([0])
        cache = cache.take([3, 3, 0, 1]).rewind([0, 1, 2, 3]).insert(2, one)
        tree, cache = cache.attend(q, k, v, jm.causal(), parents=[-1, -1, 1, 1, 3])
        cache = cache.keep([0, 1, 0, 1, 0]).reset(np.arange(4) == 1)
        return cache.read(q), tree, cache.lengths

    assert_same_on_a_mesh(kind, run)


@KINDS
def test_a_pool_of_ones_own(kind):
    table, lengths = np.array([[3, 0], [1, 2], [0, 0], [2, 3]]), np.array([7, 10, 5, 6])
    assert_same_on_a_mesh(kind, lambda *x: [jm.paged_attention(*x, table, lengths, jm.causal())])


def test_a_fresh_cache_follows_its_keys_where_no_mesh_is_set():
    def run(*operands):
        return jm.KVCache.empty(4, 8, 2, 8, "float32").attend(*operands, jm.causal())[0]

    mesh = make_mesh(jax.sharding.AxisType.Explicit, data=4)
    np.testing.assert_allclose(run(*(put(mesh, x, "data") for x in X[:3])), run(*X[:3]), atol=1e-5)

"""`KVCache` as a value: what it holds, how it passes through JAX's transforms, and its storage."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from jax import lax

import jaxmask as jm
import jaxmask.linen  # Lets `flax.serialization` store a cache.
from tests.support import data, oracle, rules
from tests.support.compiling import quick_jit
from tests.support.decoding import assert_in_place, padded
from tests.support.small_cache import VALID, N, X, assert_close, attend, empty, full_pass, tokens

pytestmark = pytest.mark.usefixtures("on_cpu")


def test_a_left_padded_row_equals_its_unpadded_self():
    rule = rules.causal() & (rules.chunked(3) | rules.prefix(1))
    out, _ = quick_jit(attend)(empty(), X[:3], rule.mask(), VALID)
    alone = oracle.attention(*(a[1, 2:] for a in X[:3]), rule.visible(N - 2, N - 2))
    assert_close(out[1], np.concatenate([np.zeros((2, 2, 4)), alone.out]))


def test_arrays_may_have_just_this_calls_queries():
    ids, bias, pairs = data.integers(2, 2, N), data.normal(2, N, N), data.holes(N, N)

    @quick_jit
    def last_two(cache):
        cache = cache.append(*tokens(0, 4)[1:], VALID[:, :4])
        mask = jm.causal() & jm.segments(ids[:, 4:], ids) & jm.from_array(pairs[None, None, 4:])
        return attend(cache, tokens(4, N), mask, bias=bias[None, :, 4:])[0]

    rule = rules.causal() & rules.segments(ids) & rules.from_array(pairs)
    assert_close(last_two(empty()), full_pass(rule, bias=bias).out[:, 4:])


def test_positions_count_on_over_real_tokens():
    cache = empty().append(*tokens(0, 3)[1:], VALID[:, :3])
    assert cache.positions(2).tolist() == [[3, 4], [1, 2]]
    assert cache.positions(3, [1, 0, 1]).tolist() == [[3, -1, 4], [1, -1, 2]]


@pytest.mark.parametrize("ring", [False, True])
def test_a_call_with_no_tokens_changes_nothing(ring):
    cache = empty(ring=ring).append(*tokens(0, 3)[1:], VALID[:, :3])
    out, after = quick_jit(attend)(cache, tokens(0, 0), jm.sliding_window(2))
    assert out.shape == (2, 0, 2, 4)
    chex.assert_trees_all_equal(after, cache)


def test_while_loop_under_vmap():
    def row(cache, size, *arrays):
        def step(carry):
            n, out, cache = carry
            *operands, valid = (lax.dynamic_slice_in_dim(a, n, 1) for a in arrays)
            new, cache = attend(cache, operands, jm.sliding_window(size), valid)
            return n + 1, out.at[n].set(new[0]), cache

        return lax.while_loop(lambda c: c[0] < N, step, (0, jnp.zeros((N, 2, 4)), cache))[1]

    sizes = np.array([3, 2])
    out = quick_jit(jax.vmap(row))(empty(3, ring=True), sizes, *X[:3], VALID)
    assert_close(out, full_pass(rules.sliding_window(sizes)).out)


@pytest.mark.slow
@pytest.mark.parametrize("cache", [(N, False), (3, True)], ids=["flat", "ring"])
def test_gradients_reach_the_tokens_of_earlier_calls(cache):
    def loss(operands):
        held, outs = empty(*cache), []
        for part in slice(0, 5), slice(5, N):
            new = [a[:, part] for a in operands]
            out, held = attend(held, new, jm.sliding_window(3), VALID[:, part])
            outs.append(out)
        return (jnp.concatenate(outs, 1) * X.d_out).sum()

    right = full_pass(rules.sliding_window(3))
    got = quick_jit(jax.grad(loss))(X[:3])
    chex.assert_trees_all_close(got, (right.dq, right.dk, right.dv), rtol=1e-7, atol=1e-5)


@pytest.mark.parametrize("ring", [False, True])
def test_donated_steps_trace_once_and_keep_their_buffers(ring):
    outs = []

    @functools.partial(quick_jit, donate_argnums=0)
    @chex.assert_max_traces(1)
    def step(cache, operands, valid):
        return attend(cache, operands, jm.sliding_window(3), valid)

    def addresses(cache):
        return cache.key.unsafe_buffer_pointer(), cache.value.unsafe_buffer_pointer()

    cache = empty(3 if ring else N, ring)
    before = addresses(cache)
    for n in range(N):
        out, cache = step(cache, tokens(n, n + 1), VALID[:, n : n + 1])
        outs.append(out)
    assert addresses(cache) == before
    assert_close(np.concatenate(outs, 1), full_pass(rules.sliding_window(3)).out)


@pytest.mark.parametrize("ring", [False, True])
def test_a_donated_append_makes_no_copy_of_the_cache(ring):
    assert_in_place(lambda cache, q, k: cache.append(k, k), jnp.float32, ring)


# A ring of 3 after the values 10 to 15, of which the second row's first four were padding.
def _slots(*values, fill):
    return np.pad(values, ((0, 0), (0, 5)), constant_values=fill)


KEYS = _slots([13, 14, 15], [14, 15, 0], fill=0).astype(np.float32)[..., None, None]
STORED = {
    "key": KEYS,
    "value": 2 * KEYS,
    "indices": _slots([3, 4, 5], [4, 5, -1], fill=-1).astype(np.int32),
    "lengths": np.array([6, 2], np.int32),
    "appended": np.array([6, 6], np.int32),
    "overflowed": np.array([False, False]),
}


def small_ring(capacity=3):
    return jm.KVCache.empty(2, capacity, 1, 1, jnp.float32, ring=True)


def through_msgpack(tree, target, _):
    stored = serialization.to_bytes(tree)
    return serialization.msgpack_restore(stored), serialization.from_bytes(target, stored)


def through_orbax(tree, target, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "cache", jax.device_get(tree))
        checkpointer.wait_until_finished()
        return [checkpointer.restore(folder / "cache", like) for like in (None, target)]


@pytest.mark.parametrize("through", [through_msgpack, through_orbax])
def test_the_stored_format(through, tmp_path):
    keys = np.tile(np.arange(10, 16, dtype=np.float32), (2, 1))[..., None, None]
    cache = small_ring().append(keys, 2 * keys, np.stack([padded(6), padded(6, left=4)]))
    stored, restored = through(cache, small_ring(), tmp_path)
    assert stored.keys() == STORED.keys()
    for name, expected in STORED.items():
        np.testing.assert_array_equal(np.asarray(stored[name]), expected, name, strict=True)
    zero = np.zeros((2, 1, 1, 1), np.float32)
    out, _ = quick_jit(attend)(restored, (zero, zero, zero + 2), jm.sliding_window(3))
    assert_close(out.ravel(), [20, 20])


def test_restoring_into_another_cache_raises():
    with pytest.raises(ValueError, match=r"key.*\(2, 16, 1, 1\).*\(2, 8, 1, 1\)"):
        serialization.from_state_dict(small_ring(9), STORED)
    with pytest.raises(ValueError, match=r"lengths.*got key"):
        serialization.from_state_dict(small_ring(), {"key": KEYS})


def test_repr():
    assert repr(small_ring()) == (
        "KVCache(capacity=3, ring=True, key=<float32 (2, 8, 1, 1)>, "
        "value=<float32 (2, 8, 1, 1)>, lengths=[0 0])"
    )

"""Feeds a sequence through a cache in chunks, and holds the results against one full pass."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxmask as jm
from tests.support import oracle, rules
from tests.support.compiling import quick_jit


def positions_of(valid):
    return np.where(valid, np.cumsum(valid, -1) - 1, -1)


def padded(tokens, *, left=0, right=0):
    """`valid` for one row."""
    return (np.arange(tokens) >= left) & (np.arange(tokens) < tokens - right)


def slow_without_kernels(backend, pytestconfig):
    """`pytest.mark.slow` for the jnp backends alone."""
    if not backend.needs_cuda and not pytestconfig.option.slow:
        pytest.skip("needs --slow")


def cache_of_nans(x, capacity, ring=False):
    """An empty cache for `x`, whose slots would spoil any result that read them."""
    *batch, _, kv_heads, dim = x.k.shape
    sizes = tuple(batch), capacity, kv_heads, dim
    cache = jm.KVCache.empty(*sizes, x.k.dtype, ring, value_dim=x.v.shape[-1])
    return jax.tree.map(
        lambda a: np.full(a.shape, np.nan, a.dtype) if a.dtype == x.k.dtype else a, cache
    )


@functools.partial(quick_jit, static_argnames=("calls", "implementation", "softcap", "score_fn"))
def decode(cache, operands, valid, mask, calls, **options):
    """`calls` holds pairs of a number of tokens and how many calls bring that many."""
    axis, start, results = valid.ndim - 1, 0, []

    def call(size, cache, start):
        q, k, v, real = (lax.dynamic_slice_in_dim(a, start, size, axis) for a in (*operands, valid))
        return cache.attend(q, k, v, mask, real, return_lse=True, **options)[::-1]

    def join(stacked):
        stacked = jnp.moveaxis(stacked, 0, axis)
        return lax.collapse(stacked, axis, axis + 2)

    for size, count in calls:
        starts = start + size * jnp.arange(count)
        cache, result = lax.scan(functools.partial(call, size), cache, starts)
        results.append(jax.tree.map(join, result))
        start += size * count
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis), *results), cache


def as_decoded(rule, valid, calls):
    """The rule of the full pass, in which no query sees a key that a later call brings."""
    sizes = np.repeat(*np.transpose(calls))
    call = np.repeat(np.arange(len(sizes)), sizes)
    positions = positions_of(valid)
    return rule.with_positions(positions, positions) & rules.from_array(call <= call[:, None])


def check(backend, rule, x, valid, calls, capacity, ring=False, *, meanings=None, **options):
    """Padding and empty slots hold NaN. `meanings` replace options for the oracle."""
    operands = [np.where(valid[..., None, None], a, np.nan).astype(a.dtype) for a in x[:3]]
    cache = cache_of_nans(x, capacity, ring)
    result, cache = decode(
        cache, operands, valid, rule.mask(), calls, implementation=backend.name, **options
    )
    got = oracle.Result(*jax.device_get(result))
    backend.assert_accurate(got, as_decoded(rule, valid, calls), x, **options | (meanings or {}))
    np.testing.assert_array_equal(cache.lengths, valid.sum(-1))
    assert not cache.overflowed.any()


def assert_in_place(step, dtype, ring):
    """Compiles `step(cache, q, k)` with the cache donated, and looks for a copy of it."""
    cache = jax.eval_shape(lambda: jm.KVCache.empty(2, 30001, 2, 128, dtype, ring))
    q, k = np.zeros((2, 1, 4, 128), dtype), np.zeros((2, 1, 2, 128), dtype)
    memory = quick_jit(step, donate_argnums=0).lower(cache, q, k).compile().memory_analysis()
    key_bytes = cache.key.size * cache.key.dtype.itemsize
    assert memory.alias_size_in_bytes >= 2 * key_bytes
    assert memory.temp_size_in_bytes < key_bytes / 2

"""Every backend reads pages and 8 bits, and nothing that no query sees."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support import oracle, rules
from tests.support.checks import large, not_interpreted
from tests.support.compiling import quick_jit
from tests.support.errors import assert_raises


def in_pages(x, lengths, page_size):
    """Shuffled pages, in a pool that holds NaN wherever no token is."""
    batch, tokens = x.k.shape[:2]
    table = np.random.default_rng(0).permutation(batch * tokens // page_size + 3)[3:]
    is_real = np.arange(tokens) < lengths[:, None]
    pools = [np.full((len(table) + 3, page_size, *a.shape[2:]), np.nan, a.dtype) for a in x[1:3]]
    for pool, a in zip(pools, x[1:3], strict=True):
        pool[table] = np.where(is_real[..., None, None], a, np.nan).reshape(pool[table].shape)
    return *pools, np.where(is_real[:, ::page_size], table.reshape(batch, -1), 10**6), lengths


def at_the_end(rule, lengths, T):
    positions = lengths[:, None] - T + np.arange(T)
    return rule.with_positions(q=positions) & rules.padding(kv_lengths=lengths)


@pytest.mark.parametrize(("T", "page_size"), [(2, 16), large(70, 48)])
def test_paged_attention(backend, T, page_size):
    x, lengths = backend.inputs(T, 288, batch=(3,), heads=2), np.array([288, 0, 61])
    rule, options = rules.sliding_window(100), {"return_lse": True, "implementation": backend.name}
    attend = quick_jit(lambda *args: jm.paged_attention(*args, **options))
    got = attend(x.q, *in_pages(x, lengths, page_size), rule.mask())
    backend.assert_accurate(oracle.Result(*got), at_the_end(rule, lengths, T), x)


@not_interpreted
@pytest.mark.slow_without_kernels
def test_gradients_reach_the_pages(backend):
    x, lengths = backend.inputs(5, 64, batch=(2,)), np.array([64, 30])
    keys, values, table, _ = in_pages(x, lengths, 16)

    @quick_jit
    def gradients(*arrays):
        def attend(*arrays):
            options = {"implementation": backend.name}
            return jm.paged_attention(*arrays, table, lengths, jm.causal(), **options)

        dq, *pools = jax.vjp(attend, *arrays)[1](x.d_out)
        return dq, *(d.at[table].get(fill_value=0, mode="fill").reshape(x.k.shape) for d in pools)

    got = oracle.Result(None, None, *gradients(x.q, keys, values))
    backend.assert_accurate(got, at_the_end(rules.causal(), lengths, 5), x)


POOL = np.zeros((4, 2, 1, 8), np.float32)


@pytest.mark.parametrize(
    ("table", "length", "words"),
    [([0, 4], 3, "0 to 3, or -1, got 4"), ([-2, 0], 1, "got -2"), ([0, 1], 5, "4 slots")],
)
def test_a_page_or_length_out_of_range_raises_or_spoils_its_row(on_cpu, table, length, words):
    given = POOL[:2], POOL, POOL, np.array([table, [0, 9]]), np.array([length, 2])
    assert_raises(lambda: jm.paged_attention(*given), ValueError, words)
    assert np.isnan(quick_jit(jm.paged_attention)(*given)).any((1, 2, 3)).tolist() == [True, False]


@pytest.mark.parametrize("window", [2, 3])
@not_interpreted
def test_a_freed_page_spoils_only_a_query_that_sees_it(backend, window):
    pool = POOL.astype(backend.dtype)
    given = pool[:1, :1], pool, np.ones_like(pool), np.array([[-1, 2]]), np.array([4])
    attend = quick_jit(lambda *args: jm.paged_attention(*args, implementation=backend.name))
    out = attend(*given, jm.sliding_window(np.int32(window)))
    np.testing.assert_array_equal(out.astype(np.float32), 1 if window == 2 else np.nan)


@not_interpreted
@pytest.mark.slow_without_kernels
@pytest.mark.parametrize("pools", [None, 0], ids=["one_pool", "a_pool_each"])
def test_pages_under_vmap(backend, pools):
    x, lengths = backend.inputs(1, 48, batch=(2,), dim=16), np.array([48, 21])
    keys, values, table, _ = in_pages(x, lengths, 8)
    if pools == 0:  # Each holds only its own row.
        is_own = np.stack([np.isin(np.arange(len(keys)), row) for row in table])
        keys, values = (
            np.where(is_own[..., None, None, None], a, np.nan).astype(a.dtype)
            for a in (keys, values)
        )
    attend = functools.partial(jm.paged_attention, implementation=backend.name)
    out = quick_jit(jax.vmap(attend, (0, pools, pools, 0, 0)))(x.q, keys, values, table, lengths)
    backend.assert_accurate(oracle.Result(out, None), rules.padding(kv_lengths=lengths), x)


def test_a_pool_or_table_of_another_shape_raises():
    table, lengths = np.zeros((2, 1), int), np.ones(2, int)
    for given, words in [
        ((POOL[0], POOL, table, lengths), "key_pages"),
        ((POOL, POOL[:3], table, lengths), "value_pages"),
        ((POOL, POOL, table[0], lengths), "batch (2,)"),
    ]:
        assert_raises(lambda given=given: jm.paged_attention(POOL[:2], *given), ValueError, words)
    other = POOL[:2], POOL, POOL.astype(np.float16), table, lengths
    assert_raises(lambda: jm.paged_attention(*other), TypeError, "value_pages", "float16")


IDS = np.arange(260) // 90 % 2
OUT_OF_SIGHT = {
    "window": (rules.sliding_window(4), 1),
    "documents": (rules.causal() & rules.segments(IDS), 3),
    "a_chunk_of_a_prompt": (rules.sliding_window(30), 40),
}


@pytest.mark.parametrize("name", ["window", large("documents"), large("a_chunk_of_a_prompt")])
def test_what_no_query_sees_may_be_nan(backend, name):
    (rule, T), x = OUT_OF_SIGHT[name], backend.inputs(260, heads=2)
    visible = rule.visible(260, 260)[..., -T:, :]
    k, v = (np.where(visible.any((0, 1))[:, None, None], a, np.nan).astype(a.dtype) for a in x[1:3])

    @quick_jit
    def run(q, k, v, mask):
        cache = jm.KVCache.empty(1, 300, 1, 64, q.dtype).append(k[:, :-T], v[:, :-T])
        return cache.attend(q, k[:, -T:], v[:, -T:], mask, implementation=backend.name)[0]

    last = x._replace(q=x.q[:, -T:], d_out=x.d_out[:, -T:])
    got = oracle.Result(run(last.q, k, v, rule.mask()), None)
    backend.assert_accurate(got, rules.from_array(visible), last)


@not_interpreted
@pytest.mark.parametrize(
    ("storage", "bound"),
    [("int8", 0.012), pytest.param("float8_e4m3fn", 0.045, marks=pytest.mark.slow)],
)
def test_the_error_of_8_bits(backend, record_property, storage, bound):
    x = backend.inputs(256, heads=2, dim=128)

    @quick_jit
    def run(q, k, v):
        cache = jm.KVCache.empty(1, 256, 1, 128, q.dtype, storage=storage)
        return cache.attend(q, k, v, jm.causal(), implementation=backend.name)[0]

    right = oracle.attention(*x[:3], rules.causal().visible(256, 256)).out
    error = np.linalg.norm(np.asarray(run(*x[:3]), float) - right) / np.linalg.norm(right)
    record_property(f"{storage}_error[{backend.name}]", float(error))
    assert 0.002 < error < bound


@not_interpreted
@pytest.mark.slow_without_kernels
@pytest.mark.parametrize(
    ("storage", "page_size", "T", "dim", "other_dtype"),
    [
        ("int8", 24, 2, 128, None),
        ("float8_e4m3fn", None, 1, 48, None),
        ("float8_e4m3fn", 16, 35, 32, None),
        ("int8", None, 1, 24, None),
        ("int8", None, 11, 16, "float16"),
        ("float8_e4m3fn", None, 20, 256, "float16"),
    ],
)
def test_8_bits_are_read_as_they_are_stored(backend, storage, page_size, T, dim, other_dtype):
    backend = dataclasses.replace(backend, dtype=jnp.dtype(other_dtype or backend.dtype))
    x = backend.inputs(T, 150, batch=(2,), heads=4, kv_heads=2, dim=dim)
    shape, real = (2, 336, 2, dim, x.q.dtype), np.arange(150) < np.array([[150], [77]])

    @quick_jit
    def run(q, k, v):
        plain = cache = jm.KVCache.empty(*shape, storage=storage).append(k, v, real)
        if page_size:
            empty = jm.PagedKVCache.empty(*shape, pages=42, page_size=page_size, storage=storage)
            cache = empty.append(k, v, real)
        return cache.read(q, implementation=backend.name), plain

    out, plain = jax.device_get(run(*x[:3]))
    k, v = (
        (np.float32(data) * scales[..., None])[:, :150].astype(x.q.dtype)
        for data, scales in ((plain.key, plain.key_scales), (plain.value, plain.value_scales))
    )
    backend.assert_accurate(oracle.Result(out, None), rules.padding(real), x._replace(k=k, v=v))


@pytest.mark.parametrize("storage", [jnp.int8, jnp.float8_e4m3fn])
def test_8_bits_keep_zeros_extremes_and_nan(on_cpu, storage):
    most = np.finfo(np.float32).max
    v = np.float32([[0, 0], [most, -most], [1e-30, 0], [np.nan, 1]])[:, None, None]
    cache = jm.KVCache.empty(4, 1, 1, 2, "float32", storage=storage)
    out, _ = quick_jit(jm.KVCache.attend)(cache, np.zeros_like(v), np.zeros_like(v), v, None)
    np.testing.assert_allclose(out[:3], v[:3], 1e-6)
    assert np.isnan(out[3]).all()

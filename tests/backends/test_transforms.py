"""Attention under `jit`, `vmap`, `scan` and `checkpoint`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support import oracle, rules
from tests.support.checks import kernels_only, not_interpreted, tiled_only, with_gradients
from tests.support.compiling import quick_jit
from tests.support.data import documents, holes, integers

pytestmark = not_interpreted

TOKENS = 270
IDS = np.stack([documents(270), documents(100, 170), documents(5, 260, 5)])
SIZES = np.array([300, 17, 140])
RULE = rules.sliding_window(SIZES) & rules.segments(IDS)


def make_mask(size, ids):
    return jm.sliding_window(size) & jm.segments(ids)


def repeat_first(x):
    return np.broadcast_to(x[:1], x.shape)


def test_vmap_of_grad_over_everything(backend):
    x = backend.inputs(TOKENS, batch=(3,), heads=2, d_lse=True)
    mapped = jax.vmap(lambda x, mask: with_gradients(backend.attend(mask), x))
    backend.assert_accurate(quick_jit(mapped)(x, RULE.mask()), RULE, x)


@tiled_only
@pytest.mark.slow_without_kernels
def test_grad_of_vmap_over_the_heads(backend):
    x = backend.inputs(TOKENS, batch=(3,), heads=2, kv_heads=2)

    def one_head(q, k, v):
        out, lse = backend.attend(RULE.mask())(*(a[:, :, None] for a in (q, k, v)))
        return out[:, :, 0], lse[:, :, 0]

    got = quick_jit(lambda x: with_gradients(jax.vmap(one_head, 2, 2), x))(x)
    backend.assert_accurate(got, RULE, x)


@tiled_only
@pytest.mark.slow_without_kernels
def test_vmap_over_the_queries_alone(backend):
    x, rule = backend.inputs(TOKENS, batch=(3, 2)), rules.segments(IDS[1:])
    x = x._replace(k=repeat_first(x.k), v=repeat_first(x.v))

    def run(q, d_out):
        own = x._replace(q=q, k=x.k[0], v=x.v[0], d_out=d_out)
        return with_gradients(backend.attend(rule.mask()), own)

    backend.assert_accurate(quick_jit(jax.vmap(run))(x.q, x.d_out), rule, x)


@pytest.mark.slow_without_kernels
def test_vmap_over_the_mask_alone(backend):
    x = backend.inputs(TOKENS, batch=(3, 2))
    x = jax.tree.map(repeat_first, x)
    shared = jax.tree.map(lambda a: a[0], x)

    def run(size, ids):
        return with_gradients(backend.attend(make_mask(size, ids)), shared)

    rule = rules.sliding_window(SIZES[:, None]) & rules.segments(IDS[:, None])
    backend.assert_accurate(quick_jit(jax.vmap(run))(SIZES, IDS), rule, x)


@tiled_only
@pytest.mark.slow_without_kernels
def test_vmap_over_the_scale_alone(backend):
    x, scales = backend.inputs(TOKENS), np.float32([0.2, -0.1])
    run = jax.vmap(lambda scale: with_gradients(backend.attend(jm.causal(), scale=scale), x))
    results = jax.device_get(quick_jit(run)(scales))
    for index, scale in enumerate(scales):
        got = oracle.Result(*(a[index] for a in results[:5]))
        backend.assert_accurate(got, rules.causal(), x, scale=scale)


@tiled_only
@pytest.mark.slow_without_kernels
def test_nested_vmap_of_a_plan(backend):
    x = backend.inputs(TOKENS, batch=(3, 2))

    def outer(x, size, ids):
        plan = make_mask(size, ids).plan(TOKENS, TOKENS)
        return jax.vmap(lambda x: with_gradients(backend.attend(plan), x))(x)

    rule = rules.sliding_window(SIZES[:, None]) & rules.segments(IDS[:, None])
    backend.assert_accurate(quick_jit(jax.vmap(outer))(x, SIZES, IDS), rule, x)


@pytest.mark.parametrize("wrap", [lambda step: step, jax.checkpoint], ids=["plain", "checkpoint"])
def test_grad_of_a_scan_whose_counter_makes_the_mask(backend, wrap):
    x = backend.inputs(16, 17, batch=(4, 3), heads=5, kv_heads=5, dim=19)

    def step(counter, qkv):
        mask = jm.sliding_window(3 * counter + 2) & jm.padding(jnp.arange(17) != counter)
        return counter + 1, backend.attend(mask)(*qkv)

    def layers(*qkv):
        return jax.lax.scan(wrap(step), 0, qkv)[1]

    counters = np.arange(4)[:, None]
    rule = rules.sliding_window(3 * counters + 2)
    rule &= rules.padding(np.arange(17) != counters[..., None])
    backend.assert_accurate(quick_jit(lambda x: with_gradients(layers, x))(x), rule, x)


@pytest.mark.gpu
@pytest.mark.parametrize("x64", [False, True])
def test_masks_made_from_a_scans_counter_keep_the_kernels_by_default(x64):
    def step(counter, x):
        mask = jm.sliding_window(counter + 2) & jm.from_array(jnp.eye(49) <= counter)
        return counter + 1, jm.attention(x, x, x, mask)

    gradient = jax.grad(lambda x: jax.lax.scan(step, 0, x)[1].sum())
    with jax.enable_x64(x64):
        lowered = jax.jit(gradient).lower(jax.ShapeDtypeStruct((3, 2, 49, 8, 64), jnp.bfloat16))
    assert "mosaic_gpu" in lowered.as_text()


@pytest.mark.slow
def test_grad_without_jit(backend):
    x = backend.inputs(TOKENS, batch=(3,))
    backend.assert_accurate(with_gradients(backend.attend(RULE.mask()), x), RULE, x)


def test_new_ids_lengths_and_sizes_are_traced_once(backend):
    x = backend.inputs(TOKENS, batch=(2,))

    @quick_jit
    @chex.assert_max_traces(1)
    def run(x, mask):
        return with_gradients(backend.attend(mask), x)

    for seed in range(10):
        rule = (
            (rules.sliding_window(np.array(1 + 30 * seed)) | rules.prefix(np.array(seed)))
            & rules.segments(np.sort(integers(1 + seed, 2, TOKENS, seed=seed)), pad_id=seed % 3 + 1)
            & rules.padding(holes(TOKENS, seed=seed), q_lengths=integers(TOKENS, 2, seed=seed))
        )
        backend.assert_accurate(run(x, rule.mask()), rule, x)


@kernels_only
def test_arrays_that_are_slices_from_odd_places(backend):
    """XLA hands a kernel a slice in place if its size is round, even if its start is not."""
    x, ids = backend.inputs(128, batch=(1,), heads=1, kv_heads=1, dim=64), documents(60, 68)[None]
    bias = np.linspace(-1, 1, 128, dtype=np.float32)[None]

    def run(longer):
        x, ids, bias = jax.tree.map(lambda array: array[:, 1:], longer)
        return with_gradients(backend.attend(jm.segments(ids)), x, bias=bias)

    longer = jax.tree.map(lambda array: np.concatenate([array[:, :1], array], 1), (x, ids, bias))
    backend.assert_accurate(quick_jit(run)(longer), rules.segments(ids), x, bias=bias)


@pytest.mark.parametrize("T", [1, 512])
@kernels_only
def test_operands_cut_from_a_flat_array_at_an_odd_place(backend, T):
    """Their shapes are round, and show nothing of where they start."""
    x = backend.inputs(T, 512, heads=2, kv_heads=2, dim=64)

    def run(flat):
        views = jax.tree.map(lambda a, like: a[3 : 3 + like.size].reshape(like.shape), flat, x)
        return with_gradients(backend.attend(jm.causal()), views)

    flat = jax.tree.map(lambda array: np.pad(array.ravel(), (3, 5)), x)
    backend.assert_accurate(jax.jit(run)(flat), rules.causal(), x)

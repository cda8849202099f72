"""Every option at once, and under `jit`, `vmap` and `checkpoint`."""

import operator

import chex
import jax
import numpy as np
import pytest

import jaxmask as jm
from tests.support.checks import for_a_gpu, not_interpreted, with_gradients
from tests.support.compiling import quick_jit
from tests.support.data import holes, normal, patches
from tests.support.decoding import slow_without_kernels
from tests.support.rules import causal, from_array, from_fn
from tests.support.score_mods import every_option, gated

T, S = 257, 260


def test_every_option(backend):
    rule = causal() & from_array(patches(2, T, S, size=64))
    backend.check(rule, backend.inputs(T, S, heads=2, d_lse=True), **every_option(1, 2, T, S))


@not_interpreted
@pytest.mark.parametrize("dim", [128, for_a_gpu(256)])
def test_every_option_under_checkpoint(backend, pytestconfig, dim):
    slow_without_kernels(backend, pytestconfig)
    x = backend.inputs(T, S, batch=(2,), heads=4, kv_heads=2, dim=dim, d_lse=True)
    rule, options = from_fn(lambda b, h, p, r: r <= p - 40 * h + b), every_option(2, 4, T, S)

    def attend(*qkv, **options):
        return jax.checkpoint(backend.attend(rule.mask(), **options))(*qkv)

    got = quick_jit(lambda x: with_gradients(attend, x, **options))(x)
    backend.assert_accurate(got, rule, x, **options)


@not_interpreted
@pytest.mark.slow_without_kernels
def test_vmap_of_grad_gives_each_item_its_gradient_of_a_shared_bias(backend):
    x, bias = backend.inputs(40, 70, batch=(3, 2), heads=2, d_lse=True), normal(1, 2, 40, 70)
    run = jax.vmap(lambda x: with_gradients(backend.attend(jm.causal()), x, bias=bias))
    for_each_item = np.broadcast_to(bias, (3, *bias.shape))
    got = quick_jit(run)(x)
    got = got._replace(dbias=got.dbias.reshape(for_each_item.shape))
    backend.assert_accurate(got, causal(), x, bias=for_each_item)


@not_interpreted
def test_vmap_of_grad_over_masks_and_every_option_that_is_an_array(backend, pytestconfig):
    """Each item's `b` starts at 0, and its dropout is that of a call of its own."""
    slow_without_kernels(backend, pytestconfig)
    x = backend.inputs(40, 70, batch=(2, 2), heads=2, d_lse=True)
    rules = [
        from_array(holes(40, 70, seed=n))
        & from_fn(lambda b, h, p, r, reach: p - r < reach[b], np.array([20 + n, 50 - n]))
        for n in range(2)
    ]
    options = [
        {
            "bias": normal(40, 70, seed=n),
            "sinks": normal(2, seed=n),
            "score_fn": gated(2, 2, 40, 70, seed=n),
            "dropout_rng": jax.random.PRNGKey(n),
        }
        for n in range(2)
    ]

    def run(x, mask, options):
        return with_gradients(backend.attend(mask), x, dropout_rate=0.25, **options)

    items = [(rule.mask(), own) for rule, own in zip(rules, options, strict=True)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *items)
    results = jax.device_get(quick_jit(jax.vmap(run))(x, *stacked))
    for n, rule in enumerate(rules):
        got, own_x = jax.tree.map(operator.itemgetter(n), (results, x))
        backend.assert_accurate(got, rule, own_x, dropout_rate=0.25, **options[n])


@not_interpreted
def test_new_arrays_bias_sinks_and_keys_are_traced_once(backend):
    x = backend.inputs(20, 40, batch=(2,), heads=2, d_lse=True)

    @quick_jit
    @chex.assert_max_traces(1)
    def run(x, mask, **options):
        return with_gradients(backend.attend(mask), x, dropout_rate=0.25, **options)

    for seed in range(3):
        rule = from_fn(lambda b, h, p, r, ok: ok[b, r], holes(2, 40, seed=seed))
        rule &= from_array(holes(1, 2, 20, 40, seed=seed))
        options = {
            "bias": normal(20, 40, seed=seed),
            "sinks": normal(2, seed=seed),
            "score_fn": gated(2, 2, 20, 40, seed),
            "dropout_rng": jax.random.key(seed),
        }
        got = run(x, rule.mask(), **options)
        backend.assert_accurate(got, rule, x, dropout_rate=0.25, **options)

"""A stored cache opens whole, and in another kind of cache it is right or refused.

jaxmask 0.1.0 wrote the files in `stored/`. Each cache there has had the values 0 to 4, of which
the second row's first three were padding. The layers pass values on, doubled.
"""

import functools
import itertools
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import jaxmask as jm
import jaxmask.linen
from tests.support.checkpoints import through_orbax
from tests.support.checks import not_interpreted
from tests.support.compiling import quick_jit
from tests.support.decoding import slow_without_kernels

slow = pytest.mark.slow
STORED, WINDOW = Path(__file__).parent / "stored", 3
NEXT, MEANS = np.full((2, 1, 1), 8, np.float32), np.array([5, 5])  # Of 3, 4 and 8.


def empty(capacity, ring, dtype=jnp.float32, dim=1):
    return jm.KVCache.empty(2, capacity, 1, dim, dtype, ring)


@functools.partial(quick_jit, static_argnums=(0, 1, 3, 4))
def filled(capacity, ring, tokens, dtype=jnp.float32, dim=1):
    """The first row has the values below `tokens`, and the second only 0 and 1."""
    values = jnp.broadcast_to(jnp.arange(40, dtype=dtype)[:, None, None], (2, 40, 1, dim))
    valid = jnp.arange(40) < jnp.stack([tokens, 2])[:, None]
    return empty(capacity, ring, dtype, dim).append(0 * values, values, valid)


def step(cache, value, implementation="reference", window=WINDOW):
    zeros = jnp.zeros((2, 1, *cache.key.shape[2:]), cache.key.dtype)
    mask = jm.sliding_window(window)
    out, cache = cache.attend(zeros, zeros, zeros + value, mask, implementation=implementation)
    return out[:, 0, 0, 0], cache


traced_step = quick_jit(step, static_argnums=(2, 3))


def through_leaves(cache, target, _=None):
    return jax.tree.structure(target).unflatten(jax.tree.leaves(cache))


def through_bytes(cache, target, _):
    return serialization.from_bytes(target, serialization.to_bytes(cache))


def through_nnx(cache, target, _):
    source, module = nnx.Dict(cache=nnx.Cache(cache)), nnx.Dict(cache=nnx.Cache(target))
    nnx.update(module, through_leaves(nnx.state(source), nnx.state(module)))
    return module.cache.get_value()


@pytest.mark.parametrize(("name", "like"), [("ring", (3, True)), ("plain", (6, False))])
def test_released_caches_open(name, like):
    stored = serialization.msgpack_restore((STORED / "caches.msgpack").read_bytes())
    cache = serialization.from_state_dict(empty(*like), stored[name])
    chex.assert_trees_all_equal(serialization.to_state_dict(cache), stored[name])
    assert (cache.lengths.tolist(), cache.appended.tolist()) == ([5, 2], [5, 5])
    np.testing.assert_allclose(traced_step(cache, 8)[0], MEANS, rtol=1e-6)
    with pytest.raises(ValueError, match=r"capacity=4 and ring=True.*keeps [35] of its 5 tokens"):
        serialization.from_state_dict(empty(4, True), stored[name])


@slow
def test_a_released_nnx_layer_goes_on_decoding():
    options = {"use_bias": False, "mask": jm.sliding_window(WINDOW), "decode": True}
    layer = jm.nnx.MultiHeadAttention(1, 1, rngs=nnx.Rngs(0), **options)
    layer.init_cache((2, 3, 1), ring=True)
    with ocp.StandardCheckpointer() as checkpointer:
        nnx.update(layer, checkpointer.restore(STORED / "nnx", nnx.state(layer)))
    np.testing.assert_allclose(layer(NEXT).ravel(), 2 * MEANS, rtol=1e-6)


@slow
def test_a_released_linen_layer_goes_on_decoding():
    options = {"use_bias": False, "mask": jm.sliding_window(WINDOW), "decode": True, "ring": True}
    layer = jm.linen.MultiHeadAttention(1, **options)
    target = jax.eval_shape(layer.init, jax.random.key(0), np.zeros((2, 3, 1), np.float32))
    variables = serialization.from_bytes(target, (STORED / "linen.msgpack").read_bytes())
    out, _ = layer.apply(variables, NEXT, mutable="cache")
    np.testing.assert_allclose(out.ravel(), 2 * MEANS, rtol=1e-6)


@not_interpreted
def test_a_ring_of_12_in_one_of_16_spoils_the_rows_that_have_wrapped(backend, pytestconfig):
    if not backend.is_dense:
        slow_without_kernels(backend, pytestconfig)
    sizes = backend.dtype, 64
    cache = through_leaves(filled(12, True, 20, *sizes), empty(16, True, *sizes))
    for value, second in (2, 1), (3, 2):
        out, cache = traced_step(cache, value, backend.name)
        np.testing.assert_allclose(np.asarray(out, float), [np.nan, second], rtol=0.01)
        assert cache.overflowed.tolist() == [True, False]


@slow
def test_every_pair_of_caches_is_right_or_refused():
    kinds = list(itertools.product((9, 12, 16), (False, True)))
    for source, target, tokens in itertools.product(kinds, kinds, range(8, 40)):
        if tokens > source[0] and not source[1]:
            continue
        cache = through_leaves(filled(*source, tokens), empty(*target))
        out, _ = traced_step(cache, tokens, "reference", 9)
        is_alike = source[0] == target[0] or tokens <= min(source[0], target[0])
        is_right = is_alike and (target[1] or tokens < target[0])
        expected = [tokens - 4 if is_right else np.nan, (1 + tokens) / 3]
        np.testing.assert_allclose(out, expected, rtol=1e-6, err_msg=f"{source} {target} {tokens}")


@pytest.mark.parametrize(
    "through",
    [through_leaves, through_bytes, through_nnx, pytest.param(through_orbax, marks=slow)],
)
@pytest.mark.parametrize(
    ("source", "target", "tokens"),
    [
        ((12, True), (16, True), 20),
        ((12, True), (16, False), 14),
        pytest.param((16, False), (12, True), 14, marks=slow),
    ],
    ids=["ring_to_ring", "ring_to_plain", "plain_to_ring"],
)
def test_another_layout_raises_outside_jit(through, source, target, tokens, tmp_path):
    message = f"capacity={target[0]} and ring={target[1]}.*of its {tokens} tokens"
    with pytest.raises(ValueError, match=message):
        step(through(filled(*source, tokens), empty(*target), tmp_path), 0)


@pytest.mark.parametrize("capacity", [8, 20])
def test_another_number_of_slots_raises_while_tracing(capacity):
    cache = through_leaves(filled(12, True, 20), empty(capacity, True))
    with pytest.raises(ValueError, match=f"capacity={capacity}.*16 slots in place of"):
        jax.eval_shape(lambda cache: cache.append(NEXT[..., None], NEXT[..., None]), cache)


@slow
def test_keys_of_another_dtype_than_the_restored_ones_raise():
    cache = through_bytes(filled(12, True, 20, jnp.bfloat16), empty(12, True), None)
    with pytest.raises(TypeError, match=r"bfloat16, got float32.*restored.*dtype=float32"):
        cache.append(NEXT[..., None], NEXT[..., None])

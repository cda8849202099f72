"""The modules and the training example on a mesh."""

import dataclasses
import re
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jaxmask as jm
from benchmarks.sharding import cost
from configs import read
from examples import loop, packing
from examples.config import Config, MeshConfig
from tests.support import data
from tests.support.meshes import KINDS, make_mesh, needs_devices, put

pytestmark = [needs_devices, pytest.mark.slow]

X, VALID = data.normal(2, 64, 32), data.holes(2, 64)
IDS = np.sort(data.integers(3, 2, 64), axis=1)


def assert_same_on_a_mesh(kind, run, parameters, spec=("data", "tokens")):
    expected = jax.jit(run)(parameters, X, IDS, VALID)
    mesh = make_mesh(kind, data=2, tokens=2, model=2)
    with jax.set_mesh(mesh):
        arguments = [put(mesh, array, *spec) for array in (X, IDS, VALID)]
        got = jax.jit(run)(jax.device_put(parameters, jax.NamedSharding(mesh, P())), *arguments)
    chex.assert_trees_all_close(*jax.device_get((got, expected)), rtol=1e-7, atol=2e-4)


@KINDS
def test_an_nnx_layer_trains(kind):
    options = {"num_kv_heads": 2, "sinks": True, "score_fn": jm.alibi(4), "rngs": nnx.Rngs(0)}
    graph, state = nnx.split(jm.nnx.MultiHeadAttention(4, 32, mask=jm.causal(), **options))

    def loss(state, x, ids, valid):
        shardings = {}
        if jax.sharding.get_abstract_mesh().explicit_axes:
            shardings = {
                "qkv_sharding": P("data", "tokens", "model"),
                "out_sharding": P("data", "tokens"),
            }
        return (
            nnx.merge(graph, state)(x, mask=jm.segments(ids), valid=valid, **shardings) ** 2
        ).sum()

    assert_same_on_a_mesh(kind, jax.grad(loss), state)


@KINDS
def test_a_linen_layer_trains_with_dropout(kind):
    layer = jm.linen.MultiHeadDotProductAttention(4, dropout_rate=0.2, broadcast_dropout=False)

    def loss(parameters, x, ids, _):
        options = {"deterministic": False, "dropout_rng": jax.random.key(1)}
        return (layer.apply(parameters, x, mask=jm.segments(ids), **options) ** 2).sum()

    assert_same_on_a_mesh(
        kind, jax.grad(loss), layer.init(jax.random.key(0), X, deterministic=True)
    )


@KINDS
def test_a_layer_decodes(kind):
    layer = jm.nnx.MultiHeadAttention(4, 32, decode=True, rngs=nnx.Rngs(0))
    layer.init_cache(X.shape)
    graph, state = nnx.split(layer)

    def decode(state, x, _, valid):
        layer = nnx.merge(graph, state)
        return [layer(x[:, part], valid=valid[:, part]) for part in (slice(0, 63), slice(63, 64))]

    assert_same_on_a_mesh(kind, decode, state, spec=("data",))


@KINDS
def test_a_closed_over_parameter_trains_through_a_cache_of_any_dtype(kind):
    gain = nnx.Param(data.normal(4))
    options = {"score_fn": lambda s, b, h, i, j: s * gain[...][h], "param_dtype": "bfloat16"}
    layer = jm.nnx.MultiHeadAttention(4, 32, decode=True, rngs=nnx.Rngs(0), **options)
    layer.init_cache(X.shape)
    graph, state = nnx.split(layer)

    def gradient(state, x, _, valid):
        own, rest = nnx.split_state(state, nnx.PathContains("gain"), ...)

        def loss(own):
            return nnx.merge(graph, own, rest, copy=True)(x, valid=valid).mean()

        return jax.grad(loss)(own)

    assert_same_on_a_mesh(kind, gradient, state, spec=("data",))


@KINDS
def test_a_step_of_a_cache_needs_no_communication(kind):
    mesh = make_mesh(kind, data=2)
    with jax.set_mesh(mesh):
        empty = jm.KVCache.empty(2, 12, 1, 8, "float32", ring=True)
        cache, x = jax.tree.map(lambda a: put(mesh, a, "data"), (empty, data.normal(2, 1, 1, 8)))
        step = jax.jit(lambda cache, x: cache.attend(x, x, x, jm.sliding_window(4)))
        assert not re.findall("all-(?:reduce|gather|to)", step.lower(cache, x).compile().as_text())


def test_the_example_takes_its_mesh_from_its_config():
    config = read(Config, Path(__file__).parents[2] / "configs/train-sharded.toml")
    config = dataclasses.replace(config, training=dataclasses.replace(config.training, steps=3))
    texts = [data.integers(256, n, seed=n).astype(np.uint8).tobytes() for n in range(90, 900, 70)]
    rows = packing.pack(texts, config.training.row_length, seed=0)

    def losses(mesh):
        own = dataclasses.replace(config, mesh=mesh)
        state = loop.first_state(own)
        assert len(state[0][0].devices()) == mesh.rows * mesh.tokens * mesh.heads
        return loop.train(own, rows, state, "jaxmask").losses

    on_one_device = losses(MeshConfig())
    for mesh in (MeshConfig(2, 2, 2, balance=True), MeshConfig(1, 2, 4)):
        np.testing.assert_allclose(losses(mesh), on_one_device, atol=1e-4, err_msg=str(mesh))


def test_memory_for_each_device_falls_with_their_number():
    (two, _), (eight, _) = (cost(jm.causal(), 32768, shards) for shards in (2, 8))
    assert eight < 0.4 * two

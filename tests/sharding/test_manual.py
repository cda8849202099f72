"""docs/sharding.md's recipes, as it has them, and what it says happens without them."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxmask as jm
from tests.support import index_values, pages
from tests.support.meshes import make_mesh, needs_devices, put

pytestmark = [needs_devices, pytest.mark.slow]

T, SPEC = 40, P("data", None, "model")
X = index_values.operands(np.float32, T, T, batch=2, heads=4)
DISTANCE = np.arange(T)[:, None] - np.arange(T)
ALIBI = np.exp(-(4.0 ** -np.arange(1, 5))[:, None, None] * abs(DISTANCE)) * (DISTANCE >= 0)


def in_shards(attend, x=X):
    mesh = make_mesh(jax.sharding.AxisType.Explicit, data=2, model=4)
    mapped = jax.shard_map(attend, mesh=mesh, in_specs=(*[SPEC] * 3, P()), out_specs=SPEC)
    return jax.device_get(jax.jit(mapped)(*(put(mesh, a, *SPEC) for a in x), jax.random.key(1)))


@pytest.fixture
def recipe():
    return pages.block("sharding.md", "def attend_shard", until="by_hand = ")


def test_the_recipe_counts_sequences_and_heads_as_one_device_does(recipe):
    out = in_shards(functools.partial(recipe["attend_shard"], rate=0.0))
    near = np.asarray(recipe["reach"])[..., None, None] > DISTANCE
    index_values.assert_means(out, index_values.means(ALIBI * near))


def patterns(attend):
    """How many different patterns of dropout the eight shards have near the diagonal."""
    one_hot = np.broadcast_to(np.eye(T, 64, dtype=np.float32)[:, None], X[2].shape)
    kept = in_shards(attend, (*X[:2], one_hot)).swapaxes(1, 2)[..., :T] > 0
    return len(np.unique(kept[..., (DISTANCE >= 0) & (DISTANCE < 4)].reshape(8, -1), axis=0))


def test_only_the_recipe_drops_other_pairs_in_each_shard(recipe):
    def plain(q, k, v, rng):
        return jm.attention(q, k, v, jm.causal(), dropout_rate=0.1, dropout_rng=rng)

    assert (patterns(recipe["attend_shard"]), patterns(plain)) == (8, 1)


def test_without_it_every_shard_starts_at_zero():
    mask = jm.from_fn(lambda b, h, p, r: r == b + h + 1)
    index_values.assert_means(in_shards(lambda q, k, v, _: jm.attention(q, k, v, mask)), 1)


def test_alibi_over_balanced_tokens():
    positions = jm.balanced_positions(T, 4)
    score_fn = pages.block("sharding.md", "def balanced_alibi", positions=positions)
    mask = jm.causal().with_positions(positions, positions)
    out = jm.attention(*jm.balance(X, 4), mask, score_fn=score_fn["balanced_alibi"])
    index_values.assert_means(jm.unbalance(out, 4), index_values.means(ALIBI))

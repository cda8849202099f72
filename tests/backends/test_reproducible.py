"""`reproducible=True` is as accurate as the default, and gives the same bits on every run."""

import jax
import numpy as np
import pytest

from tests.support.checks import for_a_gpu, kernels_only, not_interpreted
from tests.support.data import documents, normal
from tests.support.rules import EVERYTHING, causal, segments

T, S = 150, 260
RULE = causal() & segments(documents(100, 30, 20), documents(130, 110, 20), pad_id=2)


@pytest.mark.parametrize(
    ("dim", "bias_shape"), [(64, None), for_a_gpu(128, (2, T, S)), for_a_gpu(256, (S,))], ids=str
)
def test_accuracy(backend, dim, bias_shape):
    x = backend.inputs(T, S, heads=2, dim=dim, d_lse=True)
    options = {} if bias_shape is None else {"bias": normal(*bias_shape)}
    backend.check(RULE, x, reproducible=True, **options)


@not_interpreted
def test_every_run_gives_the_same_bits(backend):
    # Only a GPU's blocks race to add to one tile, and it takes many of them to show.
    tokens, runs = (300, 2) if jax.default_backend() == "cpu" else (2000, 10)
    x = backend.inputs(tokens, batch=(2,), heads=4, kv_heads=2, dim=128, d_lse=True)
    options = {"bias": normal(tokens), "sinks": normal(4), "reproducible": True}

    def bits():
        return [a.tobytes() for a in jax.tree.leaves(backend.run(x, causal().mask(), **options))]

    first = bits()
    assert all(bits() == first for _ in range(runs))


@pytest.mark.gpu
@kernels_only
def test_a_bias_for_each_of_few_keys_under_many_queries(backend, monkeypatch):
    """Such a call's block lists are otherwise split, and all parts add to a key's sums."""
    monkeypatch.setattr("jaxmask._src.backends.gpu.sm90.strategy.FEW_KEYS", 384)
    monkeypatch.setattr("jaxmask._src.backends.gpu.sm80.tiles.SHORT", 256)
    x, bias = backend.inputs(4096, 77, heads=2, kv_heads=2), normal(1, 2, 1, 77)
    first, *others = (backend.run(x, None, bias=bias, reproducible=True) for _ in range(10))
    backend.assert_accurate(first, EVERYTHING, x, bias=bias)
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, other, first)

"""`reproducible=True` is as accurate as the default, and gives the same bits on every run."""

import jax
import pytest

from tests.support.checks import for_a_gpu, not_interpreted
from tests.support.data import documents, normal
from tests.support.rules import causal, segments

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

"""Heads above 256 dims, which two of Hopper's blocks share."""

import numpy as np
import pytest

import jaxmask as jm
from tests.support import backends
from tests.support.checks import for_a_gpu, not_interpreted, tiled_only
from tests.support.data import documents, holes, normal, with_offsets
from tests.support.rules import causal, padding, segments
from tests.support.score_mods import both_tables, every_option

pytestmark = [tiled_only, pytest.mark.slow_without_kernels]


@pytest.fixture(autouse=True)
def served(implementation, dtype):
    if not backends.serves(implementation, dtype, 512):
        pytest.skip("the portable kernels end at 256 dims")


@pytest.mark.parametrize(
    ("tokens", "dim", "value_dim"),
    [(72, 512, 512), for_a_gpu(520, 512, 512), for_a_gpu(333, 384, 448), for_a_gpu(200, 260, 40)],
)
def test_output_and_gradients(backend, tokens, dim, value_dim):
    rule = causal() & segments(documents(tokens - 50, 50)) & padding(holes(tokens))
    backend.check(rule, backend.inputs(tokens, dim=dim, value_dim=value_dim, d_lse=True))


@pytest.mark.parametrize("reproducible", [for_a_gpu(False), True])
def test_an_option_gets_its_gradient_once(backend, reproducible):
    x = backend.inputs(40, 70, batch=(2,), heads=1, dim=320)
    backend.check(causal(), x, reproducible=reproducible, **every_option(2, 1, 40, 70))


@not_interpreted
def test_tables(backend):
    backend.check(causal(), backend.inputs(131, heads=2, dim=512), score_fn=both_tables(heads=2))


@pytest.mark.parametrize(("S", "dim"), [(200, 320), for_a_gpu(2345, 512)])
def test_a_few_queries(backend, S, dim):
    x = backend.inputs(3, S, batch=(2,), heads=4, dim=dim)
    backend.check(padding(kv_lengths=np.array([S, 70])), x, sinks=normal(4))


@not_interpreted
def test_tangents_and_scores_take_the_way_of_jnp(backend):
    x = backend.inputs(70, heads=2, dim=320)
    backend.check_tangents(causal(), x, softcap=9.0)
    scores = jm.masked_scores(x.q, x.k, causal().mask(), implementation=backend.name, fill=0.0)
    products = np.einsum("bthd,bsd->bhts", np.float64(x.q), np.float64(x.k[:, :, 0]))
    np.testing.assert_allclose(scores, np.tril(products) / 320**0.5, atol=1e-4)


@not_interpreted
def test_offsets_cancel(backend):
    x = with_offsets(backend.inputs(256, dim=512), k=4, v=4)
    backend.assert_gradients_within(0.01, backend.run(x, causal().mask()), causal(), x)

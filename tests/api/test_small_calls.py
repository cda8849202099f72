"""On a CPU, a small call is one tile."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support import data, oracle, rules
from tests.support.checks import Backend
from tests.support.errors import array

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.mark.parametrize("name", [None, "blockwise"])
@pytest.mark.parametrize(("T", "S", "loops"), [(8, 8, False), (1, 384, False), (1, 385, True)])
def test_only_larger_calls_have_loops(name, T, S, loops):
    def loss(q, k):
        return jm.attention(q, k, k, jm.causal(), implementation=name).sum()

    program = jax.jit(jax.grad(loss)).lower(array(2, T, 2, 8), array(2, S, 2, 8)).as_text()
    assert ("stablehlo.while" in program) == loops


@pytest.mark.parametrize(("names", "products"), [(["jaxmask"], 7), ([], 8)])
def test_with_its_residuals_saved_only_the_scores_are_computed_again(names, products):
    def loss(*operands):
        return (jm.attention(*operands, jm.causal()) ** 2).sum()

    saving = jax.checkpoint(loss, policy=jax.checkpoint_policies.save_only_these_names(*names))
    program = jax.make_jaxpr(jax.value_and_grad(saving, (0, 1, 2)))(*[array(2, 40, 2, 8)] * 3)
    assert str(program).count("dot_general[") == products


def test_explain_counts_one_tile_for_each_sequence():
    report = jm.explain(*[array(3, 300, 2, 8)] * 3, jm.causal())
    assert (report.implementation, report.tile_shape) == ("blockwise", (300, 300))
    assert (report.full_tiles, report.partial_tiles, report.skipped_tiles) == (0, 3, 0)


def test_gradients_under_offsets_are_as_accurate_as_in_a_long_call(record_property):
    backend, rule = Backend(None, jnp.bfloat16, record_property), rules.causal()
    x = data.with_offsets(backend.inputs(128, heads=2), q=4, k=4, v=4)
    backend.assert_gradients_within(0.01, backend.run(x, rule.mask()), rule, x)


def test_huge_scores_without_a_mask():
    """Only XLA's full effort fuses a product with a sum."""
    q, k, v = data.inputs(np.float32, 48, dim=128)[:3]
    attend = jax.jit(jm.attention, compiler_options={"xla_backend_optimization_level": 3})
    np.testing.assert_allclose(attend(q * 1e10, k, v), oracle.attention(q * 1e10, k, v).out)


def test_a_huge_gradient_does_not_overflow():
    x = data.inputs(np.float32, 300, dim=8)
    pull_back = jax.vjp(lambda *operands: jm.attention(*operands, jm.causal()), *x[:3])[1]
    for huge, usual in zip(pull_back(x.d_out * 2.0**120), pull_back(x.d_out), strict=True):
        np.testing.assert_allclose(huge * 2.0**-120, usual, atol=1e-6)

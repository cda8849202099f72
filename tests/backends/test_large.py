"""Offsets past 32 bits, and batches past a GPU grid's 16: the last sequence is as if alone."""

import jax
import pytest

import jaxmask as jm
from tests.support.checks import assert_near, kernels_only, not_interpreted, with_gradients
from tests.support.compiling import quick_jit
from tests.support.data import Inputs
from tests.support.decoding import slow_without_kernels

pytestmark = [not_interpreted, pytest.mark.not_emulated]


def assert_last_is_as_if_alone(backend, batch, tokens, heads, dim):
    """One array serves as every operand, to save memory. It never leaves the device."""

    def draw(key):
        return jax.random.normal(key, (tokens, heads, dim), backend.dtype)

    def run(x):
        attend = backend.attend(jm.causal(), scale=2 / dim)
        got = with_gradients(attend, Inputs(x, x, x, x))
        one_step, _ = attend(x[:, -1:], x, x)
        return [result[-1] for result in (*got[:5], one_step)]

    def make_operand():
        return jax.lax.map(draw, jax.random.split(jax.random.key(0), batch), batch_size=1000)

    x = quick_jit(make_operand)()
    together, alone = (jax.device_get(quick_jit(run)(part)) for part in (x, x[-1:]))
    names = "out", "lse", "dq", "dk", "dv", "one step"
    for name, result, right in zip(names, together, alone, strict=True):
        assert right.any(), name
        assert_near(name, result, right.astype(float), backend.dtype)


@kernels_only
def test_tensors_of_more_than_2_to_the_31_elements(backend):
    """Takes 30 GB."""
    if jax.devices()[0].memory_stats()["bytes_limit"] < 40e9:
        pytest.skip("needs 40 GB")
    assert_last_is_as_if_alone(backend, 2**31 // (256 * 8 * 128) + 1, 256, heads=8, dim=128)


def test_a_batch_of_70_000(backend, pytestconfig):
    slow_without_kernels(backend, pytestconfig)
    # With up to 32 queries, the main forward kernel would not run.
    assert_last_is_as_if_alone(backend, 70_000, 40 if backend.needs_cuda else 4, 1, dim=8)

"""Memory is linear in the tokens. Nothing here runs; it is only compiled."""

import jax
import jax.numpy as jnp
import pytest

import jaxmask as jm
from tests.support.compiling import quick_jit

pytestmark = pytest.mark.parametrize(
    ("name", "half"), [("blockwise", False), pytest.param("pallas", True, marks=pytest.mark.gpu)]
)


def temporary_bytes(make_mask, tokens, name, half, make_bias=lambda q: None):
    """Of planning from traced ids, and the forward and backward passes."""

    def loss(q, k, v, ids):
        return jm.attention(q, k, v, make_mask(ids), bias=make_bias(q), implementation=name).sum()

    x = jax.ShapeDtypeStruct((1, tokens, 1, 64), jnp.bfloat16 if half else jnp.float32)
    ids = jax.ShapeDtypeStruct((1, tokens), jnp.int32)
    compiled = quick_jit(jax.grad(loss, (0, 1, 2))).lower(x, x, x, ids).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def test_no_buffer_has_even_a_bit_for_each_pair(name, half):
    tokens = 32_768
    assert 0 < temporary_bytes(lambda _: jm.sliding_window(128), tokens, name, half) < tokens**2 / 8


def test_a_function_never_has_a_byte_for_each_pair(name, half):
    def make_mask(ids):
        return jm.from_fn(lambda b, h, p, r: (ids[b, p] == ids[b, r]) & ((p - r) % 3 == 0))

    assert 0 < temporary_bytes(make_mask, 8192, name, half) < 8192**2


def test_broadcast_arrays_and_biases_are_not_expanded(name, half):
    def make_mask(ids):
        return jm.from_array(ids[:, None, None, :]) & jm.from_array(ids[:, None, :, None])

    def make_bias(q):
        return q[:, None, None, :, 0, 0]  # Part of the queries, so that it needs a gradient.

    assert 0 < temporary_bytes(make_mask, 32_768, name, half, make_bias) < 32_768**2 / 8


@pytest.mark.parametrize(
    "make_mask",
    [
        lambda ids: jm.sliding_window(1024) & jm.segments(ids),
        lambda _: jm.causal(),
        lambda _: jm.from_fn(lambda b, h, p, r: (p - r) % 3 == 0) & jm.sliding_window(256),
        pytest.param(
            lambda ids: jm.causal() & jm.blocks(ids.reshape(-1, 125)[:, :16], 125),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["window_over_documents", "causal", "function_under_a_window", "blocks"],
)
def test_ten_times_the_tokens_take_at_most_eleven_times_the_memory(name, half, make_mask):
    small, large = (temporary_bytes(make_mask, n, name, half) for n in (100_000, 1_000_000))
    assert 0 < large <= 11 * small


LOCAL = {
    "blocks": lambda ids: jm.blocks(ids.reshape(-1, 128)[:, :4], 128),
    "documents": jm.segments,
    "first_and_window": lambda _: jm.sliding_window(256) | (jm.causal() & jm.prefix(4)),
    "traced_window": lambda ids: jm.sliding_window(ids[:, 0]),
    "positions": lambda ids: jm.sliding_window(256).with_positions(ids, ids),
}


@pytest.mark.slow
@pytest.mark.parametrize("local", LOCAL)
def test_a_function_under_any_local_mask_has_no_bits(name, half, local):
    def make_mask(ids):
        return jm.from_fn(lambda b, h, p, r: (p - r) % 3 == ids[b, r]) & LOCAL[local](ids)

    assert 0 < temporary_bytes(make_mask, 131_072, name, half) < 131_072**2 / 32


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["jvp", "grad_of_grad"])
def test_other_derivatives_are_linear_too(name, half, mode):
    def loss(*operands):
        return (jm.attention(*operands, jm.sliding_window(256), implementation=name) ** 2).sum()

    def penalty(*operands):
        return (jax.grad(loss)(*operands) ** 2).sum()

    run = {"jvp": lambda *x: jax.jvp(loss, x, x), "grad_of_grad": jax.grad(penalty, (0, 1, 2))}

    def temporaries(tokens):
        x = jax.ShapeDtypeStruct((1, tokens, 1, 64), jnp.bfloat16 if half else jnp.float32)
        return quick_jit(run[mode]).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert 0 < temporaries(100_000) <= 11 * temporaries(10_000)

"""A bias that a large batch shares. Hopper's kernels sum its gradient on chip, where it fits."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.checks import kernels_only, not_interpreted
from tests.support.data import holes, integers, normal, patches, spoiled
from tests.support.rules import EVERYTHING, causal, from_array, padding

pytestmark = kernels_only


def test_a_block_takes_several_sequences_and_keeps_some_tiles(backend):
    x = backend.inputs(70, 70, batch=(8,), heads=2, kv_heads=1)
    backend.check(causal(), x, bias=normal(1, 2, 70, 70, dtype=jnp.bfloat16))


@not_interpreted
@pytest.mark.not_emulated
@pytest.mark.parametrize(
    ("T", "S", "kv_heads", "bias_heads", "dim", "value_dim", "bias_dtype"),
    [
        (384, 264, 4, 4, 32, 32, "bfloat16"),
        (133, 301, 2, 4, 16, 24, "float32"),
        (517, 256, 4, 1, 64, 64, "float16"),
        (203, 197, 2, 4, 40, 32, "bfloat16"),
    ],
)
def test_blocks_with_unequal_numbers_of_sequences(
    backend, T, S, kv_heads, bias_heads, dim, value_dim, bias_dtype
):
    sizes = {"heads": 4, "kv_heads": kv_heads, "dim": dim, "value_dim": value_dim}
    x = backend.inputs(T, S, batch=(37,), d_lse=True, **sizes)
    bias = normal(1, bias_heads, T, S, dtype=jnp.dtype(bias_dtype))
    backend.check(EVERYTHING, x, bias=bias, sinks=normal(4))


@not_interpreted
@pytest.mark.not_emulated
@pytest.mark.parametrize("dim", [32, 64])
@pytest.mark.parametrize("pads_queries", [False, True])
def test_sequences_with_their_own_padding(backend, dim, pads_queries):
    x, bias = backend.inputs(330, 250, batch=(70,), heads=2, kv_heads=2, dim=dim), normal(330, 250)
    kv_real = holes(70, 250) & (np.arange(250) < integers(251, 70, 1))
    q_real = np.arange(330) < (integers(331, 70, 1) if pads_queries else np.full((70, 1), 330))
    rule, bias = padding(kv_real, q_valid=q_real if pads_queries else None), jnp.bfloat16(bias)
    got = backend.run(spoiled(x, q_real, kv_real), rule.mask(), bias=bias)
    backend.assert_accurate(got, rule, x, bias=bias)


@not_interpreted
@pytest.mark.not_emulated
def test_sequences_and_heads_that_skip_other_tiles(backend):
    x, visible = backend.inputs(200, 270, batch=(67,), heads=2), patches(67, 2, 200, 270, size=64)
    bias = np.where(visible.any(0), normal(1, 2, 200, 270), np.float32("nan"))
    got = backend.run(x, from_array(visible).mask(), bias=bias)
    backend.assert_accurate(got, from_array(visible), x, bias=np.nan_to_num(bias))

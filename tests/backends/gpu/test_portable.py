"""The portable kernels fit every card, and use nothing that Ampere lacks."""

import itertools
import re

import jax
import numpy as np
import pytest

import jaxmask as jm
from jaxmask._src.backends.gpu.sm80 import tiles
from tests.support import cards

TOKENS = 8192
IDS = np.arange(2 * TOKENS, dtype=np.int32).reshape(2, TOKENS) // 300
slow = pytest.mark.slow


@pytest.mark.parametrize("kibibytes", sorted({room for _, room in cards.CARDS.values()}))
def test_all_heads_have_tiles_to_256_dims_and_in_float32_to_128(kibibytes):
    tables = tiles.forward, tiles.decode, tiles.backward_dkv, tiles.backward_dq, tiles.tangent
    for itemsize, *rest in itertools.product((2, 4), (False, True), (1, TOKENS)):
        for dims in itertools.product(range(16, 512 // itemsize + 1, 16), repeat=2):
            heads = tiles.Heads(*dims, itemsize, *rest).for_backward()
            assert all(table(heads, kibibytes << 10) for table in tables), heads


def training(dim, dtype, make_mask, kv_heads=8, **options):
    def forward_and_backward(q, k, v, d_out, mask):
        def attend(q, k, v):
            return jm.attention(q, k, v, mask, implementation="pallas_mma", **options)

        out, pull_back = jax.vjp(attend, q, k, v)
        return out, pull_back(d_out)

    q, kv = (jax.ShapeDtypeStruct((2, TOKENS, heads, dim), dtype) for heads in (32, kv_heads))
    return forward_and_backward, q, kv, kv, q, make_mask()


def padded():
    return jm.causal() & jm.padding(**dict.fromkeys(("q_lengths", "kv_lengths"), IDS[:, -1]))


# A few addresses. For Blackwell, ptxas also pairs registers, and needs more.
KNOWN_SPILLED_BYTES = {80: 80, 86: 32, 89: 32, 90: 128, 100: 416, 120: 80}[cards.ARCHITECTURE]


@pytest.mark.compile
@pytest.mark.parametrize(
    ("dim", "dtype", "make_mask", "options"),
    [
        (128, "bfloat16", lambda: jm.causal() & jm.segments(IDS), {}),
        pytest.param(128, "bfloat16", padded, {}, marks=slow),
        pytest.param(128, "bfloat16", jm.causal, {"softcap": 50.0}, marks=slow),
        pytest.param(64, "bfloat16", jm.causal, {"kv_heads": 32}, marks=slow),
        pytest.param(256, "bfloat16", jm.causal, {"kv_heads": 32}, marks=slow),
        pytest.param(64, "float32", jm.causal, {"kv_heads": 32}, marks=slow),
    ],
    ids=["documents", "padded", "softcap", "dim-64", "dim-256", "float32"],
)
def test_no_new_spills(dim, dtype, make_mask, options):
    assembly = cards.assemble(*training(dim, dtype, make_mask, **options))
    assert len(assembly.spilled_bytes) == 2, assembly.log
    assert sum(assembly.spilled_bytes) <= KNOWN_SPILLED_BYTES, assembly.log


@pytest.mark.compile
def test_decoding_in_float32_has_no_spills_and_copies_no_cache():
    def step(q, k, v, lengths):
        return jm.attention(q, k, v, jm.padding(kv_lengths=lengths), implementation="pallas_mma")

    q, kv = (jax.ShapeDtypeStruct((2, *n, 64), "float32") for n in ((1, 8), (8 * TOKENS, 2)))
    assembly = cards.assemble(step, q, kv, kv, IDS[:, 0])
    assert assembly.spilled_bytes == [0, 0], assembly.log
    assert assembly.temporary_bytes < kv.size // 2


@slow
@pytest.mark.compile
def test_every_card_runs_amperes_instructions():
    ptx = cards.ptx(*training(64, "bfloat16", jm.causal))
    used = set(re.findall(r"wgmma|tcgen05|cp\.async\.\w+|mma\.sync|[ls][dt]matrix", ptx))
    copies = {f"cp.async.{x}" for x in ("cg", "commit_group", "wait_group")}
    assert used == {"mma.sync", "ldmatrix", *copies}

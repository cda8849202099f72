"""The kernels' main configurations compile for an H100 into code that can be fast."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxmask as jm
from benchmarks.traffic import traffic
from tests.support.cards import assemble, cards

pytestmark = pytest.mark.compile

TOKENS = 8192
IDS = np.arange(2 * TOKENS).reshape(2, TOKENS) // 300
LENGTHS = np.array([100, 2000])

MAIN_CONFIGURATIONS = {
    "causal-32": (32, jm.causal, {}),
    "causal-64": (64, jm.causal, {}),
    "causal-80": (80, jm.causal, {}),
    "causal-96": (96, jm.causal, {}),
    "causal-128": (128, jm.causal, {}),
    "causal-256": (256, jm.causal, {}),
    "documents-64": (64, lambda: jm.sliding_window(512) & jm.segments(IDS), {}),
    "documents-128": (128, lambda: jm.causal() & jm.segments(IDS, pad_id=0), {}),
    "padded-128": (128, lambda: jm.causal() & jm.padding(kv_lengths=LENGTHS), {}),
    "prefix-128": (128, lambda: jm.causal() | jm.prefix(LENGTHS), {}),
    "first-keys-128": (128, lambda: jm.sliding_window(512) | (jm.causal() & jm.prefix(4)), {}),
    "function-128": (128, lambda: jm.from_fn(lambda b, h, p, r: (p - r) % 3 == h), {}),
    "alibi-128": (128, jm.causal, {"score_fn": jm.alibi(32)}),
    "reproducible-128": (128, jm.causal, {"reproducible": True}),
    "softcap-128": (128, lambda: jm.sliding_window(512), {"softcap": 50.0}),
}


# In bytes: addresses that the compiler works out ahead of a loop. A tile reloads at most three.
KNOWN_SPILLS = {
    "causal-64": 4,
    "causal-256": 32,
    "documents-64": 36,
    "documents-128": 16,
    "alibi-128": 4,
}


def assert_fast(assembly, kernels, spilled_bytes=0):
    assert len(assembly.spilled_bytes) == kernels, assembly.log
    assert sum(assembly.spilled_bytes) <= spilled_bytes, assembly.log
    assert not assembly.serialises_wgmma, assembly.log


@pytest.mark.parametrize("name", MAIN_CONFIGURATIONS)
def test_no_new_spills_and_no_serialised_mmas(name):
    assembly = assemble_training(*MAIN_CONFIGURATIONS[name])
    assert_fast(assembly, kernels=4, spilled_bytes=KNOWN_SPILLS.get(name, 0))


@pytest.mark.usefixtures("always_tiled")
def test_no_spills_with_a_formula():
    def make_mask():
        return jm.from_fn(lambda b, h, p, r: (p - r) % 3 == 0) & jm.segments(IDS)

    assert_fast(assemble_training(128, make_mask, {}), kernels=4)


def test_no_spills_with_the_gradient_of_a_table():
    def total(x, table):
        def by_distance(score, b, h, i, j):
            return score + table[h, jnp.clip(j - i, -32, 32) + 32]

        return jm.attention(x, x, x, score_fn=by_distance, implementation="pallas").sum()

    x = jax.ShapeDtypeStruct((2, TOKENS, 8, 64), jnp.bfloat16)
    assert_fast(assemble(jax.grad(total, (0, 1)), x, np.zeros((8, 65), np.float32)), kernels=4)


def test_no_new_spills_at_64_dims_without_shared_key_heads():
    assert_fast(assemble_training(64, jm.causal, {}, kv_heads=32), kernels=4, spilled_bytes=4)


@pytest.mark.parametrize(("dim", "spilled_bytes"), [(64, 44), (128, 0)])
def test_a_banded_mask_needs_three_kernels_and_no_dq_accumulator(dim, spilled_bytes):
    assembly = assemble_training(dim, lambda: jm.sliding_window(100) & jm.segments(IDS), {})
    assert_fast(assembly, kernels=3, spilled_bytes=spilled_bytes)
    # The output's remainder takes a byte for each element, and an accumulator would take four.
    assert assembly.temporary_bytes < 1.5 * (2 * TOKENS * 32 * dim)


@pytest.mark.parametrize(("tokens", "dim"), [(384, 32), (512, 64)])
def test_a_shared_bias_needs_three_kernels_and_no_dq_accumulator(tokens, dim):
    def total(x, bias):
        return jm.attention(x, x, x, bias=bias, implementation="pallas").sum()

    x = jax.ShapeDtypeStruct((256, tokens, 4, dim), jnp.bfloat16)
    assembly = assemble(jax.grad(total, (0, 1)), x, x.update(shape=(1, 4, tokens, tokens)))
    assert_fast(assembly, kernels=3, spilled_bytes=4)


def assemble_training(dim, make_mask, options, kv_heads=8):
    def forward_and_backward(q, k, v, d_out, mask):
        def attend(q, k, v):
            return jm.attention(q, k, v, mask, implementation="pallas", **options)

        out, pull_back = jax.vjp(attend, q, k, v)
        return out, pull_back(d_out)

    q, kv = (
        jax.ShapeDtypeStruct((2, TOKENS, heads, dim), jnp.bfloat16) for heads in (32, kv_heads)
    )
    return assemble(forward_and_backward, q, kv, kv, q, make_mask())


def test_a_jvp_is_two_kernels_without_spills():
    def jvp(*operands):
        def attend(q, k, v):
            return jm.attention(q, k, v, jm.causal(), implementation="pallas")

        return jax.jvp(attend, operands[:3], operands[3:])

    x = jax.ShapeDtypeStruct((2, TOKENS, 2, 128), jnp.bfloat16)
    assert_fast(assemble(jvp, *[x] * 6), kernels=2)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_scores_are_one_kernel_without_spills(dim):
    def scores(q, k):
        return jm.masked_scores(q, k, jm.causal(), implementation="pallas")

    x = jax.ShapeDtypeStruct((2, TOKENS, 2, dim), jnp.bfloat16)
    assert_fast(assemble(scores, x, x), kernels=1)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_step_of_decoding_has_no_spills_and_copies_no_cache(dim):
    def step(q, k, v, lengths):
        return jm.attention(q, k, v, jm.padding(kv_lengths=lengths), implementation="pallas")

    q, kv = (jax.ShapeDtypeStruct((2, *n, dim), jnp.bfloat16) for n in ((1, 8), (8 * TOKENS, 2)))
    assembly = assemble(step, q, kv, kv, LENGTHS)
    assert_fast(assembly, kernels=2)
    assert assembly.temporary_bytes < kv.size // 2


def test_the_checks_notice_spills_and_serialised_mmas():
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jaxmask._src.backends.gpu.common.fragments import matrices

    def too_many_accumulators(out, tile):
        def multiply(*accumulators):
            for accumulator in accumulators:
                plgpu.wgmma(accumulator, tile.at[:, :64], tile)
            return sum(accumulator[...] * i for i, accumulator in enumerate(accumulators, 2))

        out[...] = pl.run_scoped(multiply, *[plgpu.ACC((64, 256), jnp.float32)] * 3)

    kernel = plgpu.kernel(
        too_many_accumulators,
        out_type=jax.ShapeDtypeStruct((64, 256), jnp.float32),
        scratch_types=[matrices((64, 256), jnp.bfloat16)],
    )
    assembly = assemble(lambda x: kernel() + x, jnp.float32(0))
    assert assembly.spilled_bytes[0] > 0, assembly.log
    assert assembly.serialises_wgmma, assembly.log


def test_one_gpu_of_several(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 8)
    x = jax.ShapeDtypeStruct((1, 300, 1, 64), jnp.bfloat16)
    assert_fast(assemble(lambda x: jm.attention(x, x, x, implementation="pallas"), x), kernels=1)


@pytest.mark.parametrize(
    ("kind", "tokens"), [(AxisType.Auto, None), (AxisType.Explicit, "tokens")], ids=str
)
def test_eight_gpus_exchange_nothing_but_the_rings_keys(kind, tokens):
    def gradients(q, k, v, ids):
        def total(*operands):
            mask = jm.causal() & jm.segments(ids)
            return jm.attention(*operands, mask, implementation="pallas")

        return jax.vjp(total, q, k, v)[1](q)

    devices = np.reshape(cards(8), (2, 2, 2))
    mesh = Mesh(devices, ("data", "tokens", "model"), axis_types=(kind,) * 3)
    sharding = NamedSharding(mesh, jax.P("data", tokens, "model"))
    q, kv = (
        jax.ShapeDtypeStruct((2, TOKENS, n, 128), "bfloat16", sharding=sharding) for n in (8, 2)
    )
    ids = jax.ShapeDtypeStruct(
        IDS.shape, "int32", sharding=NamedSharding(mesh, jax.P("data", tokens))
    )
    with jax.default_device(devices.flat[0]):
        program = jax.jit(gradients).lower(q, kv, kv, ids).compile()
    assert "jaxmask_backward_dkv" in program.as_text()
    assert set(traffic(program)) == ({"collective-permute"} if tokens else set())


@pytest.mark.parametrize(("queries", "implementation_name"), [(1, "pallas"), (TOKENS, None)])
def test_inside_a_users_shard_map(queries, implementation_name):
    mesh = Mesh(np.array(cards(2)), ("data",), axis_types=(AxisType.Explicit,))

    @jax.shard_map(mesh=mesh, out_specs=jax.P("data"))
    def attend(x, ids):
        options = {"score_fn": lambda s, b, h, i, j: s * x[b, 0, h, 0], "sinks": x[0, 0, :, 0]}
        mask = jm.causal() & jm.segments(ids[:, -queries:], ids)
        options["implementation"] = implementation_name
        return jm.attention(x[:, -queries:], x, x, mask, **options)

    sharding = NamedSharding(mesh, jax.P("data"))
    x = jax.ShapeDtypeStruct((2, TOKENS, 2, 64), "bfloat16", sharding=sharding)
    ids = jax.ShapeDtypeStruct(IDS.shape, "int32", sharding=sharding)
    with jax.default_device(mesh.devices[0]):
        step = jax.jit(lambda x, ids: jax.vjp(lambda x: attend(x, ids), x)[1](x[:, -queries:]))
        program = step.lower(x, ids).compile()
    assert "jaxmask_backward_dkv" in program.as_text()
    assert traffic(program) == {}

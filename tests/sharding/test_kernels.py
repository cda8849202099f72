"""The kernels on a mesh: run on one GPU, and lowered for eight."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxmask as jm
from jaxmask._src.sharding import meshes
from jaxmask._src.sharding.split import Split
from tests.support import data, rules, score_mods
from tests.support.checks import not_interpreted, tiled_only, with_gradients
from tests.support.meshes import KINDS, compiled, make_mesh, needs_devices, placed

T, SPEC = 600, ("data", "tokens", "model")
RULE = rules.causal() & rules.segments(data.documents(100, 330, 170))
ON_TOKENS = Split((), (), (), ("tokens",), ("tokens",))
pytestmark = [not_interpreted, pytest.mark.slow]


@KINDS
def test_a_mesh_of_one_device(backend, kind):
    mesh, x = make_mesh(kind, data=1, tokens=1, model=1), backend.inputs(T, heads=2)
    with jax.set_mesh(mesh):
        program, arguments = compiled(placed(mesh, x, SPEC), RULE.mask(), backend.name)
        backend.assert_accurate(jax.device_get(program(*arguments)), RULE, x)


def test_inside_a_users_shard_map(backend):
    mesh, x = make_mesh(AxisType.Explicit, data=1), backend.inputs(T, heads=2)
    attend = jax.shard_map(backend.attend(RULE.mask()), mesh=mesh, out_specs=P("data"))
    got = jax.jit(functools.partial(with_gradients, attend))(placed(mesh, x, ("data",)))
    backend.assert_accurate(jax.device_get(got), RULE, x)


def test_a_ring_of_one_device(backend, monkeypatch):
    monkeypatch.setattr(Split, "of", lambda *_: ON_TOKENS)
    mesh, x = make_mesh(AxisType.Explicit, tokens=1), backend.inputs(T + 1, heads=2)
    program, arguments = compiled(placed(mesh, x, (None, "tokens")), jm.causal(), backend.name)
    backend.assert_accurate(jax.device_get(program(*arguments)), rules.causal(), x)


def as_four_devices(passes, name, static, *arguments):
    """`shard_map` over the tokens, on one device: collectives work across `vmap` too."""
    run, given, giving = meshes._on_a_device(passes, ON_TOKENS, name, static, arguments)
    given, giving = (
        jax.tree.map(lambda spec: spec.index("tokens") if "tokens" in spec else -1, specs)
        for specs in (given, giving)
    )
    parts = jax.tree.map(
        lambda axis, x: jnp.stack([x] * 4 if axis < 0 else jnp.split(x, 4, axis)), given, arguments
    )
    results = jax.vmap(run, axis_name="tokens")(*parts)
    return jax.tree.map(
        lambda axis, x: x[0] if axis < 0 else jnp.concatenate(x, axis), giving, results
    )


@pytest.fixture
def ring_of_four(monkeypatch):
    def distribute(passes, *_):
        return meshes._replaced(
            passes, functools.partial(as_four_devices, meshes.vmap_as_batch(passes))
        )

    monkeypatch.setattr("jaxmask._src.api.call.distribute", distribute)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        (RULE, {}),
        (rules.window(200, 30) & rules.padding(data.holes(T)), {"sinks": data.normal(2)}),
        (rules.from_array(data.patches(T, T, size=90)), score_mods.every_option(1, 2, T, T)),
    ],
    ids=["documents", "window", "every_option"],
)
@tiled_only
def test_the_steps_of_a_ring_of_four(backend, ring_of_four, rule, options):
    backend.check(rule, backend.inputs(T, heads=2, d_lse=True), **options)


@tiled_only
def test_tangents_in_a_ring_of_four(backend, ring_of_four):
    backend.check_tangents(RULE, backend.inputs(T, heads=2), sinks=data.normal(2))


@tiled_only
def test_a_gradient_on_lse_in_16_bits_in_a_ring_of_four(backend, ring_of_four):
    """Each block's dQ then holds a large multiple of the anchor, which only their sum loses."""
    x = data.inputs(jnp.bfloat16, T, heads=2, d_lse=True)
    backend.check(rules.window(200, 30) & rules.padding(data.holes(T)), x, sinks=data.normal(2))


@pytest.mark.parametrize("d_lse", [False, True])
def test_offsets_in_a_ring_of_four(backend, ring_of_four, d_lse):
    x = data.with_offsets(data.inputs(jnp.bfloat16, T, heads=2, d_lse=d_lse), k=16, v=4)
    backend.assert_gradients_within(0.01, backend.run(x, RULE.mask()), RULE, x)


@needs_devices
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need jax 0.11.2")
@pytest.mark.parametrize("own_shard_map", [False, True])
def test_eight_devices_lower_for_cuda(own_shard_map):
    mesh = make_mesh(AxisType.Explicit, data=2, tokens=2, model=2)
    x = placed(mesh, data.inputs(jnp.bfloat16, T, batch=(2,), heads=4, kv_heads=2), SPEC)
    options = {"return_lse": True, "implementation": "pallas", "score_fn": jm.alibi(4)}
    attend = functools.partial(jm.attention, mask=RULE.mask(), **options)
    if own_shard_map:
        attend = jax.shard_map(
            attend, mesh=mesh, in_specs=P("data"), out_specs=P("data"), axis_names={"data"}
        )
    learned = {} if own_shard_map else {"bias": data.normal(T)}
    with jax.set_mesh(mesh):
        traced = jax.jit(functools.partial(with_gradients, attend, **learned)).trace(x)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    for part in ("jaxmask_forward", "jaxmask_backward_dkv", "collective_permute"):
        assert part in text

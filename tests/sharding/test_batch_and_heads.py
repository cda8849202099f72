"""Sequences and heads on different devices give one device's results, and exchange nothing."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmask as jm
from benchmarks.traffic import traffic
from tests.support import data, oracle, rules, score_mods
from tests.support.checks import Backend, with_gradients
from tests.support.compiling import quick_jit
from tests.support.meshes import (
    KINDS,
    compiled,
    kinds_in_turn,
    make_mesh,
    needs_devices,
    placed,
    put,
)

pytestmark = needs_devices
slow = pytest.mark.slow

B, T, H = 4, 300, 4
SPEC = "data", None, "model"
IDS = np.sort(data.integers(4, B, T), axis=1)
REAL, LENGTHS = data.holes(B, T).astype(np.int32), np.array([300, 7, 0, 120])
PAIRS = data.patches(B, H, T, T, size=70)
judge = Backend(None, np.float32, lambda *_: None)


def inputs(kv_heads=2, heads=H):
    return judge.inputs(T, batch=(B,), heads=heads, kv_heads=kv_heads, dim=16, d_lse=True)


def _by_sequence_and_head(b, h, p, r):
    return (p - r + b) % (h + 2) == 0


# Each makes a mask from `jm` or from `rules`, and from the arrays that follow it.
MASKS = {
    "documents": (lambda m, ids: m.causal() & m.segments(ids, pad_id=0), IDS),
    "padding": (lambda m, real, n: m.padding(real, q_lengths=n) & m.sliding_window(n + 1),
                REAL, LENGTHS),
    "positions": (lambda m, ids: m.causal().with_positions(ids, ids), IDS),
    "array": (lambda m, pairs: m.from_array(pairs), PAIRS),
    "function": (lambda m: m.from_fn(_by_sequence_and_head),),
}  # fmt: skip


def sharded(mesh, array):
    return put(mesh, array, *(("data", "model") if array.ndim == 4 else ("data",)))


def check(mesh, x, rule, mask, kv_spec=SPEC, meanings=None, **options):
    """Gives what the program exchanges."""
    program, arguments = compiled(placed(mesh, x, SPEC, kv_spec), mask, **options)
    got = program(*arguments)
    judge.assert_accurate(jax.device_get(got), rule, x, **(meanings or {}))
    assert got.out.sharding.is_equivalent_to(NamedSharding(mesh, P(*SPEC)), 4)
    return traffic(program)


@pytest.mark.parametrize(
    ("kind", "name", "form"),
    [
        (AxisType.Explicit, "documents", None),
        # Each mask and each form meets both kinds of mesh.
        *(
            pytest.param(kind, name, form, marks=[slow] * ((name, form) != ("documents", None)))
            for kind, (name, form) in zip(
                itertools.cycle([AxisType.Auto, AxisType.Explicit]),
                itertools.product(MASKS, [None, "plan", "pack"]),
            )
        ),
    ],
    ids=str,
)
def test_masks_follow_their_batch_and_heads(kind, name, form):
    mesh, x, (make, *arrays) = make_mesh(kind, data=4, model=2), inputs(), MASKS[name]

    def run(x, *arrays):
        mask = make(jm, *arrays)
        mask = getattr(mask, form)(T, T, batch=B, heads=H) if form else mask
        return with_gradients(jm.attention, x, mask=mask, return_lse=True)

    arguments = placed(mesh, x, SPEC), *(sharded(mesh, array) for array in arrays)
    with jax.set_mesh(mesh):
        program = quick_jit(run).lower(*arguments).compile()
        judge.assert_accurate(jax.device_get(program(*arguments)), make(rules, *arrays), x)
    assert traffic(program) == {}


@KINDS
def test_bias_and_dropout_are_those_of_one_device(kind):
    mesh, bias = make_mesh(kind, data=2, model=2), data.normal(B, H, T, T)
    options = {"dropout_rate": 0.3, "dropout_rng": jax.random.key(3), "softcap": 4.0}
    meanings = options | {"bias": bias}
    sent = check(
        mesh,
        inputs(),
        rules.causal(),
        jm.causal(),
        SPEC,
        meanings,
        bias=sharded(mesh, bias),
        **options,
    )
    assert sent == {}


@slow
@KINDS
@pytest.mark.parametrize("backend_name", ["blockwise", "reference"])
def test_gradients_of_what_shards_share_are_summed(kind, backend_name):
    mesh, options = make_mesh(kind, data=2, model=2), score_mods.every_option(B, H, T, T)
    sent = check(
        mesh,
        inputs(),
        rules.causal(),
        jm.causal(),
        SPEC,
        options,
        implementation=backend_name,
        **options,
    )
    assert "all-reduce" in sent


@kinds_in_turn(("heads", "kv_heads"), [(8, 2), (4, 1), (12, 3)])
def test_fewer_key_heads_than_shards(kind, heads, kv_heads):
    mesh, x = make_mesh(kind, data=2, model=4), inputs(kv_heads, heads)
    sent = check(mesh, x, rules.causal(), jm.causal(), kv_spec=("data",))
    assert sent == {"all-reduce": x.k.nbytes}  # dK and dV, of half the batch.


@pytest.mark.parametrize(
    ("backend_name", "name", "check_vma"),
    [
        ("blockwise", "documents", True),
        pytest.param("blockwise", "documents", False, marks=slow),
        pytest.param("reference", "documents", False, marks=slow),
        *(pytest.param("blockwise", name, True, marks=slow) for name in list(MASKS)[1:-1]),
        *(pytest.param("reference", name, True, marks=slow) for name in ("padding", "array")),
    ],
)
def test_inside_a_users_shard_map(backend_name, name, check_vma):
    mesh, x, (make, *arrays) = make_mesh(AxisType.Explicit, data=2, model=2), inputs(), MASKS[name]
    arrays_on_mesh = [sharded(mesh, array) for array in arrays]

    @functools.partial(jax.shard_map, mesh=mesh, out_specs=P(*SPEC), check_vma=check_vma)
    def attend(q, k, v, *arrays):
        mask = make(jm, *arrays) & jm.from_fn(lambda b, h, p, r: p - r < 200)
        options = {"score_fn": lambda s, b, h, i, j: s / 2, "implementation": backend_name}
        return jm.attention(q, k, v, mask, return_lse=True, **options)

    def run(x, arrays):
        return with_gradients(lambda *operands: attend(*operands, *arrays), x)

    arguments = placed(mesh, x, SPEC), arrays_on_mesh
    program = quick_jit(run).lower(*arguments).compile()
    rule = make(rules, *arrays) & rules.window(199, None)
    judge.assert_accurate(jax.device_get(program(*arguments)), rule, x, scale=16**-0.5 / 2)
    assert traffic(program) == {}


@slow
@KINDS
def test_a_shard_map_over_the_batch_leaves_the_heads_to_jaxmask(kind):
    mesh, x = make_mesh(kind, data=2, model=2), inputs()
    attend = jax.shard_map(
        functools.partial(jm.attention, mask=jm.causal(), return_lse=True),
        mesh=mesh,
        in_specs=P("data"),
        out_specs=P("data"),
        axis_names={"data"},
    )
    on_mesh = placed(mesh, x, SPEC)
    with jax.set_mesh(mesh):
        program = quick_jit(lambda x: with_gradients(attend, x)).lower(on_mesh).compile()
    judge.assert_accurate(jax.device_get(program(on_mesh)), rules.causal(), x)


@slow
@KINDS
def test_vmap_over_a_sharded_batch(kind):
    mesh, x = make_mesh(kind, data=2, model=2), inputs()

    def one(q, k, v, ids):
        return jm.attention(q, k, v, jm.segments(ids), return_lse=True)

    def run(x, ids):
        return with_gradients(lambda *operands: jax.vmap(one)(*operands, ids), x)

    arguments = placed(mesh, x, SPEC), sharded(mesh, IDS)
    with jax.set_mesh(mesh):
        program = quick_jit(run).lower(*arguments).compile()
    judge.assert_accurate(jax.device_get(program(*arguments)), rules.segments(IDS), x)
    assert traffic(program) == {}


@slow
@pytest.mark.parametrize(
    "kinds", [(AxisType.Explicit, AxisType.Auto), (AxisType.Auto, AxisType.Explicit)]
)
def test_a_mesh_with_both_kinds_of_axis(kinds):
    assert check(make_mesh(kinds, data=2, model=2), inputs(), rules.causal(), jm.causal()) == {}


@slow
def test_a_mesh_that_only_in_shardings_name():
    sharding, x = NamedSharding(make_mesh(AxisType.Auto, data=2, model=2), P(*SPEC)), inputs()

    def run(x):
        return with_gradients(jm.attention, x, mask=jm.causal(), return_lse=True)

    program = quick_jit(run, in_shardings=sharding).lower(x).compile()
    judge.assert_accurate(jax.device_get(program(x)), rules.causal(), x)
    assert traffic(program) == {}


@slow
@KINDS
def test_eager_calls_and_the_dense_functions(kind):
    mesh, x, rule = make_mesh(kind, data=2, model=2), inputs(), rules.segments(IDS)
    (q, k, v, *_), mask = placed(mesh, x, SPEC), jm.segments(sharded(mesh, IDS))
    visible, close = rule.visible(T, T), functools.partial(np.testing.assert_allclose, atol=1e-5)
    weights = oracle.Weights(x.q, x.k, visible)
    close(jm.attention(q, k, v, mask), oracle.attention(*x[:3], visible).out)
    close(jm.attention_weights(q, k, mask), weights.values)
    scores = np.where(visible, weights.scores.values, 0)
    close(jm.masked_scores(q, k, mask, fill=0), scores)
    close(jm.apply_mask(jm.masked_scores(q, k), mask, fill=0), scores)
    np.testing.assert_array_equal(mask.to_array(T, T), visible)
    np.testing.assert_array_equal(mask.to_bias(T, T) == 0, visible)


@slow
@KINDS
def test_functions_that_close_over_sharded_arrays(kind):
    mesh, x, gains = make_mesh(kind, data=2, model=2), inputs(), 1 + data.normal(H) / 4

    def run(x, ids, gains):
        try:  # Only the newest jax can index an array that is sharded on an Explicit axis.
            mask = jm.from_fn(lambda b, h, p, r: ids[b, p] == ids[b, r])
        except Exception as error:
            assert kind == AxisType.Explicit and "jax.reshard" in error.__notes__[0]
            mask = jm.from_fn(lambda b, h, p, r: whole(ids)[b, p] == whole(ids)[b, r])
        return jm.attention(*x[:3], mask, score_fn=lambda s, b, h, i, j: s * whole(gains)[h])

    def whole(array):
        return jax.reshard(array, P()) if kind == AxisType.Explicit else array

    with jax.set_mesh(mesh):
        out = quick_jit(run)(placed(mesh, x, SPEC), sharded(mesh, IDS), put(mesh, gains, "model"))
    exact = oracle.attention(x.q * gains[:, None], x.k, x.v, rules.segments(IDS).visible(T, T))
    np.testing.assert_allclose(out, exact.out, atol=1e-5)


@KINDS
@pytest.mark.parametrize("ring", [False, pytest.param(True, marks=slow)])
def test_a_cache_follows_its_batch_and_heads(kind, ring):
    mesh, x = make_mesh(kind, data=2, model=2), jax.tree.map(lambda a: a[:, :12], inputs())
    valid, rule = REAL[:, :12] == 1, rules.sliding_window(5) & rules.segments(IDS[:, ::25])
    slopes = 2.0 ** -np.arange(2, 9, 2)

    def decode(x, valid, ids):
        cache, outs = jm.KVCache.empty(B, 8 if ring else 16, 2, 16, jnp.float32, ring), []
        for part in (slice(0, 10), slice(10, 11), slice(11, 12)):
            q, k, v, real = (array[:, part] for array in (*x[:3], valid))
            mask = jm.sliding_window(5) & jm.segments(ids)
            out, cache = cache.attend(q, k, v, mask, real, score_fn=jm.alibi(H))
            outs.append(out)
        return jnp.concatenate(outs, axis=1), cache

    arguments = placed(mesh, x, SPEC), sharded(mesh, valid), sharded(mesh, IDS[:, ::25])
    with jax.set_mesh(mesh):
        program = quick_jit(decode).lower(*arguments).compile()
    out, cache = program(*arguments)
    positions = np.where(valid, valid.cumsum(1) - 1, -1)
    distances = abs(positions[:, None, :, None] - positions[:, None, None, :])
    visible = rule.with_positions(positions, positions).visible(12, 12)
    exact = oracle.attention(*x[:3], visible, bias=-slopes[:, None, None] * distances)
    np.testing.assert_allclose(out, exact.out, atol=1e-5)
    assert cache.key.sharding.is_equivalent_to(NamedSharding(mesh, P(*SPEC)), 4)
    assert traffic(program) == {}

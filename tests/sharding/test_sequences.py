"""With the tokens sharded, keys travel around a ring, and results are those of one device."""

import functools

import chex
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmask as jm
from benchmarks.traffic import traffic
from jaxmask._src.backends.blockwise.backend import Blockwise
from jaxmask._src.backends.registry import Choice
from tests.support import data, rules, score_mods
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
from tests.tools.fuzz import cases, trial

pytestmark = needs_devices
slow = pytest.mark.slow

T, TOKENS = 200, (None, "tokens")  # Shards of 50 or 25 tokens cut words of bits apart.
IDS, REAL = data.documents(30, 95, 60, 15), data.holes(2, T)
judge = Backend(None, np.float32, lambda *_: None)


def inputs(*lengths):
    return judge.inputs(*lengths or [T], batch=(2,), heads=4, kv_heads=2, dim=16, d_lse=True)


def check(mesh, x, rule, spec=TOKENS, kv_spec=None, **options):
    """Gives the program."""
    program, arguments = compiled(placed(mesh, x, spec, kv_spec), rule.mask(), **options)
    got = program(*arguments)
    judge.assert_accurate(jax.device_get(got), rule, x, **options)
    assert got.out.sharding.is_equivalent_to(NamedSharding(mesh, P(*spec)), 4)
    return program


def _striped(b, h, p, r):
    return (p - r + b) % (h + 2) == 0


DOCUMENTS = rules.causal() & rules.segments(IDS, pad_id=3)
# Windows, documents and padding have tests of their own below.
RULES = {
    "none": rules.EVERYTHING,
    "causal": rules.causal(),
    "traced-window": rules.sliding_window(np.array([3, 120])),
    "chunks": rules.chunked(70) & rules.causal(),
    "prefix": rules.causal() | rules.prefix(np.array([0, 110])),
    "first-keys": rules.sliding_window(20) | rules.prefix(4),
    "positions": rules.sliding_window(40).with_positions(*[data.integers(T + 9, 2, T) - 9] * 2),
    "array": rules.from_array(data.patches(2, 4, T, T, size=45)),
    "banded-function": rules.from_fn(_striped) & rules.window(70, 9),
    "formula": rules.from_fn(_striped) & rules.segments(IDS),
    "blocks": rules.sliding_window(9)
    | rules.blocks(data.block_indices(2, 2, T, T, size=(16, 30), n=2), (16, 30)),
    "functions": ~rules.from_fn(_striped) | rules.from_array(data.patches(T, T, size=60)),
}


@slow
@kinds_in_turn(["name"], zip(RULES))
def test_every_mask(kind, name):
    check(make_mesh(kind, tokens=8 if kind == AxisType.Auto else 4), inputs(), RULES[name])


@KINDS
def test_batch_tokens_and_heads_together(kind):
    mesh = make_mesh(kind, data=2, tokens=2, model=2)
    check(mesh, inputs(), DOCUMENTS, ("data", "tokens", "model"))


@slow
@KINDS
def test_every_option(kind):
    mesh, options = make_mesh(kind, tokens=4, model=2), score_mods.every_option(2, 4, T, T)
    rule = rules.padding(REAL, q_lengths=np.array([200, 77]))
    check(mesh, inputs(), rule, (None, "tokens", "model"), **options)


@slow
@kinds_in_turn(["order"], [[("inner", "outer")], [("outer", "inner")]])
def test_tokens_on_two_axes_of_the_mesh(kind, order):
    check(make_mesh(kind, outer=2, inner=4), inputs(), rules.window(60, 1), (None, order))


@slow
@kinds_in_turn(
    ("q_len", "kv_len", "spec", "kv_spec"),
    [(40, 200, TOKENS, TOKENS), (200, 80, TOKENS, ()), (200, 77, TOKENS, ()), (3, 200, (), TOKENS)],
)
def test_unequal_lengths_and_whole_operands(kind, q_len, kv_len, spec, kv_spec):
    options = {"sinks": data.normal(4), "bias": data.normal(q_len, kv_len)}
    x, rule = inputs(q_len, kv_len), rules.sliding_window(60)
    check(make_mesh(kind, tokens=4), x, rule, spec, kv_spec, **options)


@slow
def test_padding_may_hold_nan():
    x, rule = inputs(), rules.causal() & rules.padding(REAL, q_valid=REAL)
    dirty = jax.tree.map(np.copy, x)
    for array in dirty:
        array[~REAL] = np.nan
    program, arguments = compiled(
        placed(make_mesh(AxisType.Explicit, tokens=4), dirty, TOKENS), rule.mask()
    )
    judge.assert_accurate(jax.device_get(program(*arguments)), rule, x)


@slow
@pytest.mark.parametrize("number", range(4))
def test_random_calls(number):
    """Sizes that the mesh does not divide stay whole."""
    case, kind = (
        cases.draw(7, number, "blockwise", longest=256),
        (AxisType.Explicit, AxisType.Auto)[number % 2],
    )
    mesh, (function, (x, *rest)) = make_mesh(kind, data=2, tokens=2, model=2), trial.program(case)

    def spread(array):
        batch = ["data", *[None] * len(case.sizes.batch)][: len(case.sizes.batch)]
        sizes = zip([*batch, "tokens", "model"], np.shape(array), strict=False)
        return put(mesh, array, *(None if size % 2 else axis for axis, size in sizes))

    on_mesh = jax.tree.map(spread, x)
    if case.function != "attention":
        *batch, tokens, heads = (*on_mesh.q.sharding.spec, None, None)[: x.q.ndim - 1]
        on_mesh = on_mesh._replace(d_out=put(mesh, x.d_out, *batch, heads, tokens))
    results = jax.device_get(jax.jit(function)(on_mesh, *rest))
    worst = trial.judge(case, *results)[0]
    assert worst.ratio <= 1, f"{case}: {worst}"


@KINDS
def test_a_static_window_exchanges_only_with_its_neighbour(kind):
    mesh, x = make_mesh(kind, tokens=8), inputs()
    program = check(mesh, x, rules.sliding_window(26) & rules.padding(kv_lengths=190))
    # Keys and values come at most once for each pass, and their gradients go back.
    assert set(sent := traffic(program)) == {"collective-permute"}
    assert 4 <= sent["collective-permute"] / (x.k.nbytes / 8) < 6.5


def test_a_hidden_shard_is_not_computed(monkeypatch):
    visits, real = [], Blockwise().passes("cpu", reproducible=False)

    def counted(*arguments):
        jax.debug.callback(lambda: visits.append(1))
        return real.forward(*arguments)

    monkeypatch.setattr(Choice, "passes", lambda *_, **__: real._replace(forward=counted))
    x = placed(make_mesh(AxisType.Explicit, tokens=4), inputs(48), TOKENS)
    jax.block_until_ready(jm.attention(*x[:3], jm.causal() & jm.segments(data.documents(24, 24))))
    jax.effects_barrier()
    assert len(visits) == 2 * 3  # Of sixteen blocks.


@KINDS
@slow
def test_balanced_tokens_give_the_same_results(kind):
    mesh, x, rule = make_mesh(kind, tokens=4), inputs(), DOCUMENTS
    positions, ids = jm.balanced_positions(T, 4), jm.balance(IDS, 4, axis=0)
    mask = (jm.causal() & jm.segments(ids, pad_id=3)).with_positions(positions, positions)
    program, arguments = compiled(jm.balance(placed(mesh, x, TOKENS), 4), mask)
    judge.assert_accurate(jax.device_get(jm.unbalance(program(*arguments), 4)), rule, x)


def test_dims_that_the_compiler_splits_over_part_of_an_axis():
    """Two words of bits, and two key heads cut from sharded features, each lie over four shards."""
    mesh, x = make_mesh(AxisType.Auto, tokens=4, model=2), inputs(64)
    real = data.holes(2, 64)

    def run(x, features, real):
        pairs = real[:, None, :, None] & real[:, None, None]
        x = x._replace(k=features.reshape(x.k.shape))
        return with_gradients(judge.attend(pairs), x)

    features = put(mesh, x.k.reshape(2, 64, -1), None, None, "tokens")
    for spec in (TOKENS, (None, None, "tokens")):
        got = quick_jit(run)(placed(mesh, x, spec, ()), features, put(mesh, real, *TOKENS))
        judge.assert_accurate(jax.device_get(got), rules.padding(real, q_valid=real), x)


@slow
@kinds_in_turn(["own_shard_map"], [[False], [False], [True]])
def test_other_derivatives(kind, own_shard_map):
    x, mesh = inputs(), make_mesh(kind, data=2, tokens=2, model=2)

    def derivatives(attend, *operands):
        def penalty(*operands):
            return (
                jax.grad(lambda q: (attend(q, *operands[1:]) ** 2).sum())(operands[0]) ** 2
            ).sum()

        return jax.jvp(attend, operands, operands)[1], jax.grad(penalty, (0, 1, 2))(*operands)

    attend = functools.partial(jm.attention, mask=DOCUMENTS.mask())
    run, spec = quick_jit(derivatives, static_argnums=0), ("data", "tokens", "model")
    expected = run(attend, *x[:3])
    if own_shard_map:
        spec = "data", None, "model"
        attend = jax.shard_map(attend, mesh=mesh, in_specs=P(*spec), out_specs=P(*spec))
    with jax.set_mesh(mesh):
        got = run(attend, *placed(mesh, x, spec)[:3])
    chex.assert_trees_all_close(*jax.device_get((got, expected)), rtol=1e-3, atol=1e-3)

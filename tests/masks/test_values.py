"""Masks as ordinary values: pickled, copied, restored, joined at length, and compiled once."""

import contextlib
import copy
import functools
import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxmask as jm
from tests.support import data, rules
from tests.support.checkpoints import through_orbax
from tests.support.errors import assert_raises

pytestmark = pytest.mark.usefixtures("on_cpu")
slow = pytest.mark.slow
IDS, X = np.arange(8) // 3, data.normal(1, 8, 1, 4)


def near(b, h, p, r):
    return jnp.minimum(jnp.abs(p - r), 5) % 3 == 0


def branching(b, h, p, r):
    return lax.cond(p > 2, lambda: jax.nn.relu(p - r - 1.5) > 0, lambda: r == 0)


def every_kind(ids):
    table = jnp.asarray(ids)
    in_table = jm.from_fn(lambda b, h, p, r: table[p] <= table[r])
    arrays = jm.segments(ids, pad_id=2) & jm.padding(ids > 0) | jm.blocks(ids[:2, None], 4)
    return (jm.sliding_window(3) | ~arrays) & in_table & jm.from_attention_mask(ids >= 0, ids + 4)


MASKS = {
    "function": lambda: jm.from_fn(near),
    "branches": lambda: jm.from_fn(branching),
    "every_kind": lambda: every_kind(IDS),
    "packed": lambda: jm.causal().pack(8, 8),
    "plan": lambda: jm.from_fn(near).plan(8, 8),
}


def exported(mask):
    stored = jax.export.export(jax.jit(lambda same: same))(mask).serialize()
    return jax.export.deserialize(stored).call(mask)


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize(
    "through",
    [
        pytest.param(lambda mask: pickle.loads(pickle.dumps(mask)), id="pickle"),
        pytest.param(copy.deepcopy, marks=slow),
        pytest.param(exported, marks=slow),
    ],
)
def test_a_mask_survives(through, name):
    to_array = jax.jit(lambda mask: mask.to_array(8, 8))
    np.testing.assert_array_equal(to_array(through(MASKS[name]())), to_array(MASKS[name]()))


def test_a_loop_in_a_function_is_not_pickled():
    mask = jm.from_fn(lambda b, h, p, r: lax.while_loop(lambda n: n > 3, lambda n: n - 3, p) == r)
    assert_raises(lambda: pickle.dumps(mask), TypeError, "`while`", "pack")


@pytest.mark.parametrize("orbax", [False, pytest.param(True, marks=slow)])
def test_a_bound_mask_is_restored_and_the_old_one_is_untouched(orbax, tmp_path):
    old, new = every_kind(IDS), every_kind(IDS[::-1])
    source, target = (jm.nnx.MultiHeadAttention(1, 4, mask=x, rngs=nnx.Rngs(0)) for x in (new, old))
    state = nnx.state(source)
    nnx.update(target, through_orbax(state, nnx.state(target), tmp_path) if orbax else state)
    for got, right in (target.mask, new), (old, every_kind(IDS)):
        assert jax.tree.structure(got) == jax.tree.structure(right)
        jax.tree.map(np.testing.assert_array_equal, got, right)


def test_a_bound_masks_state_has_the_masks_own_paths():
    layer = jm.nnx.MultiHeadAttention(1, 4, mask=jm.causal() & jm.segments(IDS), rngs=nnx.Rngs(0))
    assert [path for path, _ in nnx.to_flat_state(nnx.state(layer)["mask"])] == [
        ("right", "q_ids", 0)
    ]


@slow
@pytest.mark.parametrize("on_the_left", [False, True])
def test_a_thousand_masks_joined_in_a_loop(on_the_left):
    parts = [rules.window(n % 3, 0) if n % 7 else rules.prefix(n // 500) for n in range(1000)]
    join = (lambda a, b: b | a) if on_the_left else operator.or_
    mask = functools.reduce(join, (rule.mask() for rule in parts))
    visible = np.any([rule.visible(8, 8) for rule in parts], 0)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(mask)).to_array(8, 8)[0], visible)
    assert repr(mask).count("|") == 999
    assert jax.eval_shape(jm.attention, X, X, X, mask).shape == X.shape


@contextlib.contextmanager
def nothing_compiles():
    def listener(event, *_, **__):
        assert "backend_compile" not in event, "something was compiled"

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


CALLS = {
    "lengths": lambda n: {"mask": jm.padding(kv_lengths=n) & (jm.causal() | jm.prefix(n - 2))},
    "relu": lambda n: {"score_fn": lambda s, b, h, i, j: jax.nn.relu(s)},
    "branches": lambda n: {"mask": jm.from_fn(lambda *indices: branching(*indices))},
}


@pytest.mark.parametrize("name", CALLS)
def test_an_eager_call_of_the_same_structure_is_not_compiled_again(name):
    jm.attention(X, X, X, **CALLS[name](5))
    with nothing_compiles():
        jm.attention(X, X, X, **CALLS[name](6))
    with pytest.raises(AssertionError, match="was compiled"), nothing_compiles():
        jm.attention(X[:, :7], X, X, softcap=len(name) + ord(name[0]), **CALLS[name](6))


@pytest.mark.parametrize("method", ["to_array", "to_bias", "pack", "plan"])
def test_a_method_compiles_once_for_a_structure_and_moves_nothing_unasked(method):
    def call():
        return getattr(jm.from_fn(lambda b, h, p, r: (p - r) % 3 == 0), method)(9, 11)

    with jax.transfer_guard("disallow"):
        call()
    with nothing_compiles():
        call()


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_functions_that_differ_only_in_their_derivative_are_not_taken_for_equal(kind):
    def gradient(slope):
        same = getattr(jax, f"custom_{kind}")(lambda s: s)
        if kind == "jvp":
            same.defjvps(lambda d, *_: slope * d)
        else:
            same.defvjp(lambda s: (s, None), lambda _, d: (slope * d,))
        return jax.grad(lambda q: jm.attention(q, X, X, score_fn=lambda s, *_: same(s)).sum())(X)

    np.testing.assert_allclose(gradient(2.0), 2 * gradient(1.0), atol=1e-6)

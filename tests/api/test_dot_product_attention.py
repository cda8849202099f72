"""`dot_product_attention` beside `jax.nn`'s, and the dropout pattern that Flax defaults to."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import jaxmask as jm
from tests.support import data, oracle, rules
from tests.support.checks import with_gradients
from tests.support.compiling import quick_jit
from tests.support.layers import (
    assert_close,
)

beside_jax = pytest.mark.usefixtures("full_precision")


def test_the_signature_is_jaxs():
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert parameters(jm.dot_product_attention) == parameters(jax.nn.dot_product_attention)


@st.composite
def calls(draw):
    batch = draw(st.sampled_from([(2,), (), (1,)]))
    heads, kv_heads = draw(st.sampled_from([(4, 2), (2, 2), (3, 1)]))
    T, S = draw(st.sampled_from([(5, 9), (9, 5), (7, 7), (1, 6)]))
    rows, seed = batch or (1,), draw(st.integers(0, 9))
    pairs = st.sampled_from([(heads, T, S), (*rows, 1, T, S), (T, S), (*rows, heads, 1, S)])
    side = st.integers(0, 6)

    def lengths(most):
        return st.lists(st.integers(0, most + 1), min_size=rows[0], max_size=rows[0]).map(np.int32)

    choices = {
        "bias": pairs.map(lambda shape: data.normal(*shape, seed=seed)),
        "mask": pairs.map(lambda shape: data.holes(*shape, seed=seed)),
        "scale": st.sampled_from([1.0, -0.3, 0.0]),
        "is_causal": st.just(True),
        "query_seq_lengths": lengths(T),
        "key_value_seq_lengths": lengths(S),
        "local_window_size": side | st.tuples(side, side) | st.tuples(side, st.integers(-2, -1)),
        "implementation": st.just("xla"),
    }
    options = {name: draw(values) for name, values in choices.items() if draw(st.booleans())}
    return data.inputs(
        np.float32, T, S, batch=batch, heads=heads, kv_heads=kv_heads, dim=4
    ), options


def agrees_with_jax(call, **own):
    """Compares the output, the residual and the gradients, over the queries that see a key."""
    x, options = call[0], dict(call[1])
    bias = options.pop("bias", None)

    def run(function, live):
        def attend(*arguments):
            return function(*arguments, **options, return_residual=True)

        (out, residual), pull_back = jax.vjp(attend, *x[:3], bias)
        live = residual > -1e30 if live is None else live
        gradients = pull_back((jnp.where(live[..., None], x.d_out, 0), jnp.ones_like(residual)))
        return live, out, residual, gradients

    @quick_jit
    def both():
        theirs = run(jax.nn.dot_product_attention, None)
        return theirs, run(lambda *a, **k: jm.dot_product_attention(*a, **k | own), theirs[0])

    (live, out, residual, gradients), (_, *ours) = jax.device_get(both())
    assert_close(ours[0], np.where(live[..., None], out, 0))
    np.testing.assert_allclose(ours[1], np.where(live, residual, -np.inf), atol=1e-4, strict=True)
    assert_close(ours[2], gradients)


@beside_jax
@settings(max_examples=4, phases=[Phase.generate])  # Shrinking would compile for minutes.
@given(calls())
def test_it_agrees_with_jax(call):
    agrees_with_jax(call, implementation="reference")


@pytest.mark.slow
@beside_jax
@settings(max_examples=10, phases=[Phase.generate])
@given(calls())
def test_it_agrees_with_jax_on_the_default_backend(call):
    agrees_with_jax(call)


@beside_jax
@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(3, 2, 4), (1, 5, 2, 4)], {"local_window_size": (-1, 3), "mask": True}),
        ([(2, 4), (1, 4)], {"bias": np.arange(2).reshape(2, 1, 1)}),
    ],
    ids=["mixed_ranks_and_a_negative_side", "one_token_and_an_integer_bias"],
)
def test_rare_arguments_that_jax_takes(shapes, options):
    q, k, v = (data.normal(*shape, seed=n) for n, shape in enumerate([*shapes, shapes[1]]))
    ours = functools.partial(jm.dot_product_attention, implementation="reference")
    assert_close(
        *(
            quick_jit(functools.partial(function, **options, return_residual=True))(q, k, v)
            for function in (ours, jax.nn.dot_product_attention)
        )
    )


@beside_jax
def test_traced_and_negative_window_sides_equal_jaxs():
    q, k, v = (data.normal(1, n, 2, 4, seed=seed) for seed, n in enumerate((5, 9, 9)))
    ours = quick_jit(lambda *sides: jm.dot_product_attention(q, k, v, local_window_size=sides))
    for sides in [(0, 0), (2, 1), (-1, 3), (3, -2), (10**9, 10**9), (2, -(10**9))]:
        distance = np.arange(9) - np.arange(5)[:, None]
        sees_a_key = ((-sides[0] <= distance) & (distance <= sides[1])).any(1)
        theirs = jax.nn.dot_product_attention(q, k, v, local_window_size=sides)
        assert_close(ours(*sides), np.where(sees_a_key[:, None, None], theirs, 0))


@pytest.mark.usefixtures("on_cpu")
def test_a_traced_window_takes_no_memory_for_each_pair():
    x = jax.ShapeDtypeStruct((1, 65536, 1, 8), "float32")
    attend = quick_jit(
        lambda x, size: jm.dot_product_attention(x, x, x, local_window_size=(size, 0))
    )
    assert attend.lower(x, 128).compile().memory_analysis().temp_size_in_bytes < 65536**2 / 32


@beside_jax
def test_a_query_that_sees_nothing_gives_zeros_where_jax_gives_the_mean():
    q, k, v = data.inputs(jnp.bfloat16, 2, dim=4)[:3]
    options = {"mask": np.array([[False, False], [True, False]]), "return_residual": True}
    out, residual = quick_jit(lambda: jm.dot_product_attention(q, k, v, **options))()
    theirs, their_residual = quick_jit(lambda: jax.nn.dot_product_attention(q, k, v, **options))()
    assert (out.dtype, residual.dtype) == (theirs.dtype, their_residual.dtype)
    assert not out[0, 0].any() and residual[0, 0, 0] == -np.inf
    assert_close(theirs[0, 0], v[0].astype(float).mean(0), tolerance=0.01)
    assert_close(out[0, 1], theirs[0, 1])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"local_window_size": (1, 2, 3)}, TypeError, r"local_window_size.*\(1, 2, 3\)"),
        ({"local_window_size": (1.5, 2)}, TypeError, r"local_window_size.*1.5"),
        ({"query_seq_lengths": [1.0]}, TypeError, "query_seq_lengths must hold integers"),
        ({"key_value_seq_lengths": [-1]}, ValueError, "key_value_seq_lengths.*got -1"),
        ({"query_seq_lengths": [1, 1]}, ValueError, r"query_seq_lengths has shape \(2,\).*\(1,\)"),
        ({"implementation": "flash"}, ValueError, "implementation.*flash"),
        ({"implementation": "pallas"}, ValueError, "pallas.*cannot serve"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_misuse_raises(options, error, message):
    operands = data.inputs(np.float32, 2, dim=260)[:3]  # Too wide for the kernels.
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: jm.dot_product_attention(*operands, **options))


def test_broadcast_dropout_gives_all_sequences_and_heads_one_pattern(backend):
    x, rule = backend.inputs(64, batch=(2,), heads=2), rules.causal()
    options = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(3), "broadcast_dropout": True}

    @quick_jit
    def pattern():
        zeros, one_hot = jnp.zeros((64, 1, 1)), jnp.eye(64)[:, None]
        return jm.attention(zeros, zeros, one_hot, implementation="reference", **options)[:, 0] > 0

    kept = np.asarray(pattern())
    assert 0.7 < kept.mean() < 0.8
    got = quick_jit(lambda x: with_gradients(backend.attend(rule.mask(), **options), x))(x)
    backend.assert_accurate(oracle.Result(*jax.device_get(got)), rule, x, dropout=kept / 0.75)

"""A derivative is right, or its error names the implementation that has it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from jaxmask._src.backends import registry
from jaxmask._src.backends.protocol import Functions
from tests.support import data, oracle, rules
from tests.support.checks import not_interpreted

RULE, TOKENS = rules.causal(), 40


def loss(implementation, x):
    def of_query(q):
        out = jm.attention(q, x.k, x.v, RULE.mask(), implementation=implementation)
        return (out * x.d_out).astype(jnp.float32).sum()

    return of_query


def forward(f, q, step):
    return jax.jvp(f, (q,), (step,))[1]


def forward_over_reverse(f, q, step):
    return forward(jax.grad(f), q, step)


def reverse_over_reverse(f, q, step):
    return jax.grad(lambda q: (jax.grad(f)(q) * step).astype(jnp.float32).sum())(q)


def expected(mode, x, step):
    def gradient(q):
        return oracle.attention(q, x.k, x.v, RULE.visible(TOKENS, TOKENS), d_out=x.d_out).dq

    q, step = x.q.astype(np.float64), step.astype(np.float64)
    if mode is forward:
        return (gradient(q) * step).sum()
    return (gradient(q + 1e-5 * step) - gradient(q - 1e-5 * step)) / 2e-5


@not_interpreted
@pytest.mark.parametrize("mode", [forward, forward_over_reverse, reverse_over_reverse])
def test_other_derivatives_are_right_or_name_the_reference(backend, mode):
    x = backend.inputs(TOKENS, dim=8)
    x.q[:, :5] = 0  # Scores that tie for the greatest.
    step = data.normal(*x.q.shape, dtype=backend.dtype)
    run = jax.jit(lambda q: mode(loss(backend.name, x), q, step))
    passes = registry.named(backend.name).passes(jax.default_backend(), reproducible=False)
    if isinstance(passes, Functions) or (passes.has_forward_mode and mode is forward_over_reverse):
        np.testing.assert_allclose(run(x.q), expected(mode, x, step), atol=1e-4)
    else:
        with pytest.raises(NotImplementedError, match='implementation="reference"'):
            run(x.q)


@pytest.mark.parametrize("name", ["bias", "sinks", "scale"])
def test_forward_mode_by_an_option_names_the_reference(name):
    x = data.inputs(np.float32, 4, dim=8)
    at = jnp.ones(() if name == "scale" else (1,))
    with pytest.raises(NotImplementedError, match=r'forward-mode.*implementation="reference"'):
        jax.jacfwd(lambda value: jm.attention(*x[:3], **{name: value}))(at)

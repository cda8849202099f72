"""`scale`, `softcap`, `return_lse` and dtypes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support import data, oracle
from tests.support.checks import Backend, for_a_gpu, not_interpreted, with_gradients
from tests.support.compiling import quick_jit
from tests.support.decoding import slow_without_kernels
from tests.support.rules import causal, padding

TOKENS = 270
RULE = causal() & padding(np.arange(TOKENS) >= 3)  # The first three queries see nothing.

jnp_backends = pytest.mark.parametrize("name", ["reference", "blockwise"])


@not_interpreted
@pytest.mark.parametrize("scale", [0.2, -0.1, 0.0])
def test_scale(backend, pytestconfig, scale):
    if scale > 0:
        slow_without_kernels(backend, pytestconfig)
    backend.check(RULE, backend.inputs(TOKENS), scale=scale)


@not_interpreted
def test_traced_scale_and_its_gradient(backend):
    x, options = backend.inputs(TOKENS), {"softcap": 2.0}

    @quick_jit
    def run(x, mask, scale):
        def attend(q, k, v, scale):
            return backend.attend(mask, scale=scale, **options)(q, k, v)

        out, pull_back, lse = jax.vjp(attend, *x[:3], scale, has_aux=True)
        return oracle.Result(out, lse, *pull_back(x.d_out))

    visible = RULE.visible(TOKENS, TOKENS)
    for scale in np.float32([0.2, -0.1, 0.0]):
        got = run(x, RULE.mask(), scale)
        backend.assert_accurate(got, RULE, x, scale=scale, **options)
        exact = oracle.attention(*x[:3], visible, d_out=x.d_out, scale=scale, **options)
        tolerance = 0.01 if backend.dtype == jnp.float32 else 1  # Of gradients in the tens.
        assert float(got.dscale) == pytest.approx(exact.dscale, abs=tolerance)


@pytest.mark.parametrize(("softcap", "dim"), [(1.5, 64), for_a_gpu(30.0, 256)])
def test_softcap(backend, softcap, dim):
    backend.check(RULE, backend.inputs(TOKENS, dim=dim), softcap=softcap)


def test_gradient_through_lse(backend):
    backend.check(RULE, backend.inputs(TOKENS, d_lse=True))


@not_interpreted
@pytest.mark.slow_without_kernels
def test_all_options_at_once(backend):
    x = backend.inputs(150, TOKENS, batch=(2,), heads=6, kv_heads=2, dim=128, d_lse=True)
    backend.check(RULE, x, scale=-0.1, softcap=3.0)


@not_interpreted
def test_an_eager_call_gives_the_output_alone(backend):
    x = backend.inputs(TOKENS)
    out = jm.attention(*x[:3], RULE.mask(), implementation=backend.name)
    backend.assert_accurate(oracle.Result(out, None), RULE, x)


@not_interpreted
@pytest.mark.parametrize("offset", [-200, 200])
def test_scores_beyond_the_range_of_exp(backend, offset):
    x = backend.inputs(TOKENS)
    x.q[..., 0], x.k[..., 0] = 8, offset  # Adds `offset` to every score.
    got = backend.run(x, RULE.mask())
    assert all(np.isfinite(gradient).all() for gradient in (got.dq, got.dk, got.dv))
    exact = oracle.attention(*x[:3], RULE.visible(TOKENS, TOKENS))
    np.testing.assert_allclose(got.out.astype(float), exact.out, atol=0.02)
    np.testing.assert_allclose(got.lse, exact.lse, rtol=1e-5)


@not_interpreted
@pytest.mark.parametrize(
    ("half", "dim"), [("bfloat16", 128), ("float16", 64), for_a_gpu("float16", 256)]
)
@pytest.mark.slow_without_kernels
def test_sixteen_bit_inputs(backend, half, dim):
    x = data.inputs(jnp.dtype(half), 600, heads=4, kv_heads=2, dim=dim)
    backend.check(causal(), x)


@jnp_backends
def test_float64(name, record_property):
    backend = Backend(name, np.float64, record_property)
    with jax.enable_x64():
        backend.check(RULE, backend.inputs(TOKENS, d_lse=True), softcap=2.0)


@not_interpreted
@pytest.mark.slow_without_kernels
def test_64_bit_mode_changes_no_dtype(backend):
    x = data.inputs(jnp.bfloat16, 49, batch=(2,), heads=8, kv_heads=8)
    with jax.enable_x64():
        backend.check(causal() & padding(data.holes(2, 49), q_lengths=np.array([49, 20])), x)


def test_the_reference_has_second_derivatives():
    x = data.inputs(np.float64, 6, dim=4)
    rule, direction = causal() & padding(np.arange(6) >= 2), x.d_out

    def exact_dq(step):
        return oracle.attention(x.q + step * direction, x.k, x.v, rule.visible(6, 6), d_out=x.v).dq

    def dq(q):
        attend = Backend("reference", np.float64, None).attend(rule.mask())
        return with_gradients(attend, x._replace(q=q, d_out=x.v)).dq

    with jax.enable_x64():
        _, got = quick_jit(lambda q: jax.jvp(dq, (q,), (direction,)))(x.q)
    np.testing.assert_allclose(got, (exact_dq(1e-5) - exact_dq(-1e-5)) / 2e-5, atol=1e-7)

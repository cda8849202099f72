"""The oracle judges everything else, so it is checked against things that are not jaxmask."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import oracle, score_mods


def test_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    shapes = {"q": (2, 5, 6, 4), "k": (2, 7, 2, 4), "v": (2, 7, 2, 3)}
    point = {name: rng.normal(size=shape) for name, shape in shapes.items()} | {"scale": 0.7}
    d_out, d_lse = rng.normal(size=(2, 5, 6, 3)), rng.normal(size=(2, 5, 6))
    visible = rng.random((2, 6, 5, 7)) < 0.6
    visible[:, :, 2] = False

    def loss(**change):
        out, lse, *_ = oracle.attention(**point | change, visible=visible, softcap=1.5)
        return (out * d_out).sum() + (lse * d_lse)[np.isfinite(lse)].sum()

    result = oracle.attention(**point, visible=visible, softcap=1.5, d_out=d_out, d_lse=d_lse)
    for name, x in point.items():
        step = 1e-6 * rng.normal(size=np.shape(x))
        difference = (loss(**{name: x + step}) - loss(**{name: x - step})) / 2
        assert (getattr(result, f"d{name}") * step).sum() == pytest.approx(difference, rel=1e-6)


def test_gradients_of_bias_sinks_and_tables_match_finite_differences():
    rng = np.random.default_rng(0)
    q, k, v, d_out = (rng.normal(size=(2, n, h, 3)) for n, h in [(5, 4), (7, 2), (7, 2), (5, 4)])
    d_lse, change = rng.normal(size=(2, 5, 4)), score_mods.gated(2, 4, 5, 7)
    visible, kept = rng.random((2, 2, 4, 5, 7)) < 0.6
    point = q, k, v, rng.normal(size=(4, 1, 7)), rng.normal(size=4), *change.tables

    def run(q, k, v, bias, sinks, *tables):
        options = {"bias": bias, "sinks": sinks, "softcap": 1.5, "dropout": kept / 0.6}
        options["score_fn"] = dataclasses.replace(change, tables=tables)
        return oracle.attention(q, k, v, visible, d_out=d_out, d_lse=d_lse, **options)

    def loss(n, step):
        out, lse, *_ = run(*point[:n], point[n] + step, *point[n + 1 :])
        return (out * d_out).sum() + (lse * d_lse).sum()

    result = run(*point)
    for n, gradient in enumerate([*result[2:5], result.dbias, result.dsinks, *result.dtables]):
        step = 1e-6 * rng.normal(size=point[n].shape)
        difference = (loss(n, step) - loss(n, -step)) / 2
        assert (gradient * step).sum() == pytest.approx(difference, rel=1e-5)


def test_rounding_errs_almost_as_much_as_jax_nn_and_no_more():
    rng = np.random.default_rng(0)
    q, k, v, d_out = (rng.normal(size=(1, 128, n, 64)).astype(jnp.bfloat16) for n in (4, 2, 2, 4))
    visible = np.tri(128, dtype=bool)

    @jax.jit
    def dense(q, k, v):
        out, pull_back = jax.vjp(
            lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True), q, k, v
        )
        return out, *pull_back(d_out)

    exact = oracle.attention(q, k, v, visible, d_out=d_out)
    emulated = oracle.attention(q, k, v, visible, d_out=d_out, round_to=jnp.bfloat16)
    for name, real in zip(("out", "dq", "dk", "dv"), dense(q, k, v), strict=True):
        real_error = np.linalg.norm(np.asarray(real, np.float64) - getattr(exact, name))
        emulated_error = np.linalg.norm(getattr(emulated, name) - getattr(exact, name))
        assert 0.6 < emulated_error / real_error < 1.05, name

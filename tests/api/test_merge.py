"""`merge` and `return_max`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support import data, oracle, rules
from tests.support.checks import large, not_interpreted, with_gradients
from tests.support.compiling import quick_jit
from tests.support.errors import assert_raises


@not_interpreted
def test_parts_of_the_keys_merge_to_the_whole_with_its_gradients(backend):
    x, rule = backend.inputs(40, 30, heads=2, d_lse=True), rules.causal()  # Ten see nothing.

    def in_parts(q, k, v):
        parts = jm.prefix(7), ~jm.prefix(7), jm.prefix(0)
        return jm.merge(*(backend.attend(jm.causal() & part)(q, k, v) for part in parts))

    backend.assert_accurate(quick_jit(lambda x: with_gradients(in_parts, x))(x), rule, x)


def test_an_empty_part_may_hold_anything_and_large_scores_do_not_overflow():
    outs = jnp.array([[[np.nan]], [[1.0]], [[5.0]]])
    lses = jnp.array([[-np.inf], [1000], [1000 + np.log(3)]])

    def merged(outs, lses):
        out, lse = jm.merge(*zip(outs, lses, strict=True))
        return out.sum(), lse

    (out, lse), gradients = jax.value_and_grad(merged, (0, 1), has_aux=True)(outs, lses)
    np.testing.assert_allclose([out, *lse], [4, 1000 + np.log(4)], 1e-4)
    expected = [[0, 0.25, 0.75], [0, -0.75, 0.75]]
    np.testing.assert_allclose([x.ravel() for x in gradients], expected, 1e-3)


OUT, LSE = np.zeros((3, 2, 4), np.float32), np.zeros((3, 2), np.float32)


@pytest.mark.parametrize(
    ("parts", "error", "words"),
    [
        ((), ValueError, "got none"),
        ((OUT, LSE), TypeError, "return_lse=True"),
        (((OUT, LSE), (OUT, LSE, LSE)), TypeError, "part 1"),
        (((OUT, LSE.T),), ValueError, "got (3, 2, 4) and (2, 3)"),
        (((OUT, LSE), (OUT[:1], LSE[:1])), ValueError, "(3, 2, 4)"),
        (((OUT, LSE), (OUT.astype(np.float16), LSE)), TypeError, "float16"),
    ],
)
def test_refusals(parts, error, words):
    assert_raises(lambda: jm.merge(*parts), error, words)


OPTIONS = {
    "plain": {"scale": -0.2},
    "sinks": {"sinks": np.float32([30, -1]), "softcap": 9.0},
    "bias": {"bias": data.normal(2, 1, 300)},
}


@pytest.mark.parametrize(("name", "T"), [("plain", 310), ("sinks", 3), large("bias", 70)])
def test_the_max_is_of_the_visible_scores(backend, name, T):
    x, rule, options = backend.inputs(T, 300, heads=2), rules.causal(), OPTIONS[name]
    attend = backend.attend(rule.mask(), return_max=True, **options)
    out, lse, greatest = quick_jit(attend)(*x[:3])
    backend.assert_accurate(oracle.Result(out, lse), rule, x, **options)
    scores = oracle.Scores(x.q, x.k, **{n: x for n, x in options.items() if n != "sinks"}).values
    right = np.where(rule.visible(T, 300), scores, -np.inf).max(-1).mT
    assert greatest.dtype == jnp.float32
    np.testing.assert_allclose(greatest, right, atol=1e-2 if "softcap" in options else 1e-4)


@not_interpreted
def test_the_max_comes_alone_and_has_no_gradient(backend):
    def total(*qkv):
        _, greatest = jm.attention(*qkv, return_max=True, implementation=backend.name)
        return greatest.sum()

    gradients = quick_jit(jax.grad(total, (0, 1, 2)))(*backend.inputs(8)[:3])
    assert not np.asarray(gradients).any()

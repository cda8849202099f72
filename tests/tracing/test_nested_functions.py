"""What a user's function calls, or holds in a branch or a loop, is treated as if it stood alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core

import jaxmask as jm
from tests.support import index_values
from tests.support.compiling import quick_jit
from tests.support.index_values import assert_means, in_both_modes, slow

HEADS, T, S = 2, 3, 40
ALIBI, SLOPES = jm.alibi(HEADS), np.array([2**-4, 2**-8])[:, None, None]
X = index_values.operands(np.float32, T, S, heads=HEADS)


def weights(p, r):
    return np.exp(-SLOPES * abs(np.asarray(p)[:, None] - r))


WRAPPED = {
    "lambda": lambda *xs: ALIBI(*xs),
    "partial": functools.partial(ALIBI),
    "made_inside": lambda s, b, h, i, j: jm.alibi(HEADS)(2 * s, b, h, i, j),
    "jit": jax.jit(ALIBI),
    "score_fn": jm.score_fn(ALIBI, by="position"),
    "an_offset_of_its_own": lambda s, b, h, i, j: jm.alibi(HEADS, offset=0)(s, b, h, i + S - T, j),
}


@pytest.mark.not_interpreted
@index_values.in_both_modes_if_slow
@pytest.mark.parametrize("name", [pytest.param(n, marks=[slow] * (n != "lambda")) for n in WRAPPED])
def test_alibi_inside_another_function_keeps_its_offset(backend, name, mode):
    attend = functools.partial(jm.attention, score_fn=WRAPPED[name], implementation=backend.name)
    out = mode(attend)(*index_values.operands(backend.dtype, T, S, heads=HEADS))
    assert_means(out, index_values.means(weights(range(S - T, S), np.arange(S))))


@slow
@pytest.mark.not_interpreted
@in_both_modes
@pytest.mark.parametrize("ring", [False, True], ids=["flat", "ring"])
def test_through_a_cache_it_needs_no_offset(backend, ring, mode):
    valid = np.arange(S) % 7 != 1
    options = {"score_fn": WRAPPED["lambda"], "implementation": backend.name, "ring": ring}
    run = functools.partial(index_values.through_a_cache, prompt=S - T, **options)
    x = index_values.operands(backend.dtype, S, S, heads=HEADS)
    out = mode(run)(x, valid[None], jm.sliding_window(S))
    at = valid.cumsum()
    assert_means(out, index_values.means(weights(at, at) * np.tri(S) * valid * valid[:, None]))


def attend(score_fn, keys=S):
    q, k, v = X
    jax.eval_shape(lambda: jm.attention(q, k[:, :keys], v[:, :keys], score_fn=score_fn))


@pytest.mark.parametrize(
    "change",
    [lambda i, j: (i + 37, j), lambda i, j: (i, j - 37), lambda i, j: (j, i)],
    ids=["query", "key", "swapped"],
)
def test_an_index_that_was_changed_needs_an_offset(change):
    with pytest.raises(ValueError, match=r"offset must be given.*offset=0.*offset=37"):
        attend(lambda s, b, h, i, j: ALIBI(s, b, h, *change(i, j)))


@pytest.mark.parametrize(
    "score_fn",
    [jax.checkpoint(ALIBI), lambda *xs: lax.cond(xs[2] > 0, ALIBI, ALIBI, *xs)],
    ids=["checkpoint", "cond"],
)
def test_a_trace_that_jax_kept_does_not_bring_its_offset_to_other_lengths(score_fn):
    attend(score_fn, keys=T)
    with pytest.raises(ValueError, match="offset must be given"):
        attend(score_fn)


def test_its_heads_are_checked_too():
    with pytest.raises(ValueError, match=r"alibi\(8\): expected the query's 2 heads"):
        attend(lambda *xs: jm.alibi(8)(*xs))


def chain(p, r):
    return jnp.minimum(jnp.minimum(p, -r), p - 3)


HOLDERS = {
    "cond": lambda p, r: lax.cond(p >= 0, chain, lambda p, r: p, p, r),
    "loop": lambda p, r: lax.fori_loop(0, p + 1, lambda _, x: chain(p, r), p),
    "checkpoint": jax.checkpoint(chain),
    "custom_jvp": (with_rule := jax.custom_jvp(chain)),
    "cond_in_a_checkpoint": lambda p, r: jax.checkpoint(HOLDERS["cond"])(p, r),
}
with_rule.defjvps(None, None)


def makers_of_minimums_operands(jaxpr):
    makers = {x: eqn.primitive.name for eqn in jaxpr.eqns for x in eqn.outvars}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "min":
            yield from (makers.get(x) for x in eqn.invars if not isinstance(x, core.Literal))
        for inner in core.jaxprs_in_params(eqn.params):
            yield from makers_of_minimums_operands(inner)


@pytest.mark.parametrize("name", HOLDERS)
def test_no_minus_reaches_a_minimum_inside_branches_and_loops(name):
    """tests/backends/gpu/test_assembler.py has the reason."""
    mask = jm.from_fn(lambda b, h, p, r: HOLDERS[name](p, r) == -r)
    traced = jax.make_jaxpr(lambda *xs: mask.program(*xs, *mask.captured))(*np.int32([0] * 4))
    assert list(makers_of_minimums_operands(traced.jaxpr)) == ["xor"] * 4


@slow
@pytest.mark.parametrize("name", HOLDERS)
def test_they_keep_their_values_and_gradients(name):
    p, r = np.ogrid[:6, :6]
    least = np.minimum(-r, p - 3)
    mask = jm.from_fn(lambda b, h, p, r: HOLDERS[name](p, r) == -r)
    np.testing.assert_array_equal(quick_jit(lambda m: m.to_array(6, 6))(mask)[0, 0], least == -r)

    def total(gain):
        q, k, v = index_values.operands(np.float32, 6, 6)
        out = jm.attention(q, k, v, score_fn=lambda s, b, h, i, j: s + gain * HOLDERS[name](i, j))
        return out[..., 0].sum()

    above, below = (index_values.means(np.exp(n * least)).sum() for n in (0.5001, 0.4999))
    np.testing.assert_allclose(quick_jit(jax.grad(total))(0.5), (above - below) / 2e-4, 1e-3)

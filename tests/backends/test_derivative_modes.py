"""Derivatives of every mode and order, and checkpoints: the table in docs/guarantees.md."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support import data, oracle, rules, score_mods
from tests.support.checks import assert_near, not_interpreted, tiled_only
from tests.support.compiling import quick_jit

TOKENS = 40
RULE = rules.causal() & rules.padding(q_lengths=np.array([37, 40]), kv_lengths=np.array([35, 40]))


def dot(first, second):
    products = jax.tree.map(lambda a, b: jnp.vdot(jnp.float32(a), jnp.float32(b)), first, second)
    return sum(jax.tree.leaves(products))


def along(f, x, step):
    """`f` on the line through `x`, and on a second one."""
    return lambda t: f(
        jax.tree.map(lambda x, d: x + (t[0] * d + t[1] * x).astype(x.dtype), x, step)
    )


def jvp(f, step):
    return lambda x: jax.jvp(f, (x,), (step,))[1]


def grad(f, step):
    return lambda x: dot(jax.grad(f)(x), step)


def scanned(f):
    """The second step's queries depend on the first step, and its keys and values do not."""

    def step(q, _, others):
        total = f((q, *others))
        return q * (1 + 0.1 * jnp.tanh(total / 100)).astype(q.dtype), total

    return lambda x: jax.lax.scan(functools.partial(step, others=x[1:]), x[0], length=2)[1].sum()


saving = functools.partial(
    jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names("jaxmask")
)
offloading = functools.partial(
    jax.checkpoint,
    policy=jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["jaxmask"],
        offload_src="device",
        offload_dst="pinned_host",
    ),
)
# Each takes a function with a scalar result, a point and a direction.
MODES = {
    "jvp": lambda f, x, step: jvp(f, step)(x),
    "linearize": lambda f, x, step: jax.linearize(f, x)[1](step),
    "jacfwd": lambda f, x, step: jax.jacfwd(along(f, x, step))(jnp.zeros(2)),
    "hessian": lambda f, x, step: jax.hessian(along(f, x, step))(jnp.zeros(2)),
    "jvp_of_grad": lambda f, x, step: jvp(jax.grad(f), step)(x),
    "grad_of_grad": lambda f, x, step: jax.grad(grad(f, step))(x),
    "grad_of_jvp": lambda f, x, step: jax.grad(lambda x: jvp(f, x)(x))(x),
    "jvp_of_jvp": lambda f, x, step: jvp(jvp(f, step), step)(x),
    "third_order": lambda f, x, step: jax.grad(grad(grad(f, step), step))(x),
    "grad_of_vmap": lambda f, x, step: jax.grad(
        lambda x: jax.vmap(f)(jax.tree.map(lambda *both: jnp.stack(both), x, step)).sum()
    )(x),
    "checkpoint": lambda f, x, step: jax.grad(saving(f))(x),
    "offloading": lambda f, x, step: jax.grad(offloading(f))(x),
    "grad_of_grad_of_scan": lambda f, x, step: jax.grad(grad(scanned(f), step))(x),
    "grad_of_grad_of_checkpoint": lambda f, x, step: jax.grad(grad(saving(f), step))(x),
}
ROUTINE = "jvp", "grad_of_grad"


def assert_like_the_reference(backend, mode, loss, x):
    step = jax.tree.map(lambda a: data.normal(*a.shape, seed=a.size, dtype=a.dtype), x)
    run = quick_jit(lambda name, *at: mode(functools.partial(loss, name), *at), static_argnums=0)
    got, right = run(backend.name, x, step), run("reference", *jax.tree.map(jnp.float32, (x, step)))
    for result, expected in zip(*map(jax.tree.leaves, (got, right)), strict=True):
        assert np.abs(expected).max() > 1e-3
        error = np.linalg.norm(np.float32(result) - expected) / np.linalg.norm(expected)
        assert error < (0.05 if jnp.dtype(backend.dtype).itemsize == 2 else 1e-3)


@tiled_only
@pytest.mark.parametrize(
    "mode",
    [
        pytest.param(
            x, marks=[] if x in ROUTINE else [pytest.mark.slow_without_kernels, not_interpreted]
        )
        for x in MODES
    ],
)
def test_every_mode_gives_the_references_values(backend, mode):
    x = backend.inputs(TOKENS, batch=(2,), heads=2, dim=8, d_lse=True)
    x.q[:, :5] = 0  # Scores that tie for the greatest.

    def loss(name, operands):
        out, lse = jm.attention(*operands, RULE.mask(), return_lse=True, implementation=name)
        return dot((out, out, jnp.maximum(lse, -9)), (out, x.d_out, x.d_lse / 9))

    assert_like_the_reference(backend, MODES[mode], loss, x[:3])


@tiled_only
@not_interpreted
@pytest.mark.slow_without_kernels
@pytest.mark.parametrize("mode", ["jvp", "grad_of_grad"])
def test_every_option_over_several_tiles_with_nan_in_padding(backend, mode):
    x, real = backend.inputs(300, batch=(2,), heads=2, dim=8), data.holes(2, 300)
    options = score_mods.every_option(2, 2, 300, 300)
    learned = {name: options.pop(name) for name in ("bias", "sinks", "score_fn")}
    mask = jm.sliding_window(70) & jm.padding(real, q_valid=real)

    def loss(name, at):
        operands = (jnp.where(real[..., None, None], a, jnp.nan) for a in at["operands"])
        own = at["learned"] | {"score_fn": at["learned"]["score_fn"].score_fn()}
        out = jm.attention(*operands, mask, implementation=name, **options | own)
        return dot((out, out), (out, x.d_out))

    learned["scale"] = np.float32(0.3)
    assert_like_the_reference(backend, MODES[mode], loss, {"operands": x[:3], "learned": learned})


@tiled_only
@not_interpreted
@pytest.mark.slow_without_kernels
def test_second_derivatives_of_the_weights_in_a_scan(backend):
    x = backend.inputs(TOKENS, dim=8)

    def loss(name, operands):
        return (jm.attention_weights(*operands, jm.causal(), implementation=name) ** 2).sum()

    assert_like_the_reference(backend, MODES["grad_of_grad_of_scan"], loss, x[:2])


@tiled_only
@not_interpreted
@pytest.mark.slow_without_kernels
def test_a_huge_sink_that_ties_with_the_scores(backend):
    """Their lse would round the sum's log away."""
    if backend.needs_cuda:
        pytest.skip("the kernels' change of unit rounds so large a row max")
    x, huge = backend.inputs(TOKENS, heads=2, dim=8), np.float32(-(2.0**30))

    def loss(name, at):
        options = {"bias": huge, "sinks": huge + at[1], "implementation": name}
        return dot(jm.attention(0 * x.q, x.k, at[0], jm.causal(), **options), x.d_out)

    for mode in MODES["jvp"], lambda f, x, _: jax.grad(f)(x):
        assert_like_the_reference(backend, mode, loss, (x.v, np.zeros(2, np.float32)))


def test_the_references_second_derivative_is_the_same_in_a_scan():
    x = data.inputs(np.float32, 4, dim=8)

    def loss(q):
        return (jm.attention(q, x.k, x.v, implementation="reference") ** 2).sum()

    def in_a_scan(q):
        return jax.lax.scan(lambda q, _: (q, loss(q)), q, length=1)[1].sum()

    curvatures = quick_jit(lambda q: [MODES["grad_of_grad"](f, q, q) for f in (loss, in_a_scan)])
    np.testing.assert_allclose(*curvatures(x.q), atol=1e-5)


def test_the_references_derivatives_are_the_oracles():
    x, visible = data.inputs(np.float32, TOKENS, batch=(2,), dim=8), RULE.visible(TOKENS, TOKENS)
    step = data.normal(*x.q.shape)

    def loss(q):
        return dot(jm.attention(q, x.k, x.v, RULE.mask(), implementation="reference"), x.d_out)

    def gradient(t):
        return oracle.attention(x.q + t * np.float64(step), x.k, x.v, visible, d_out=x.d_out).dq

    first, second = quick_jit(lambda q: [MODES[name](loss, q, step) for name in ROUTINE])(x.q)
    np.testing.assert_allclose(first, (gradient(0) * step).sum(), 1e-4)
    assert_near("the curvature", second, (gradient(1e-5) - gradient(-1e-5)) / 2e-5, np.float32)


@tiled_only
@not_interpreted
@pytest.mark.parametrize(
    ("wrap", "runs"),
    [(saving, 1), (offloading, 1), (jax.checkpoint, 2)],
    ids=["saved", "offloaded", "not_saved"],
)
def test_with_its_residuals_saved_the_forward_pass_runs_once(backend, wrap, runs):
    def loss(*operands):
        out, lse = backend.attend(jm.causal())(*operands)
        return dot((out, lse), (out, lse))

    x = backend.inputs(TOKENS, dim=8)
    program = str(jax.make_jaxpr(jax.value_and_grad(wrap(loss)))(*x[:3]))
    assert program.count("jaxmask_call[") == runs + 1  # The last is the backward pass.

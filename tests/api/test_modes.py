"""With each of JAX's switches on, sound calls raise no alarm, and unsound ones still do."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxmask as jm
from tests.support import backends, data

pytestmark = pytest.mark.usefixtures("on_cpu")
T = 12
REAL = np.arange(T) > 1  # The first two queries see nothing.


def attend(q, k, v):
    mask = jm.sliding_window(4) | jm.blocks([[0, -1], [1, 0], [2, 2]], 4)
    mask &= jm.segments(np.arange(T) // 5) & jm.padding(REAL * 1, q_valid=REAL)
    mask &= jm.from_fn(lambda b, h, p, r: (p - r) % 3 != 1)
    return jm.attention(q, k, v, mask, softcap=5.0, score_fn=jm.alibi(2))


def derivatives(*operands):
    out, pull_back = jax.vjp(attend, *operands)
    return pull_back(out), jax.jvp(attend, operands, operands)


def decode(q, k, v):
    cache = jm.PagedKVCache.empty(2, 24, 2, 4, "float32", pages=12, page_size=4, storage="int8")
    first, cache = cache.attend(q, k, v, jm.causal(), REAL)
    second, cache = cache.rewind(2).take([1, 1]).attend(q, k, v, None, parents=[-1] * T)
    return first, second, cache.keep(np.arange(T) == 3).read(q)


def others(q, k, v):
    mask = jm.padding(q_valid=REAL)
    return jm.attention_weights(q, k, mask), jm.dot_product_attention(q, k, v, mask=mask)


def checkified(function):
    def run(*operands):
        checkify.checkify(function, checkify.all_checks)(*operands)[0].throw()

    return run


SWITCHES = {
    "nans_and_infs": lambda: [jax.debug_nans(True), jax.debug_infs(True)],
    "without_jit": lambda: [jax.disable_jit(), jax.debug_nans(True), jax.debug_infs(True)],
    "strict": lambda: [jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise")],
    "checks": lambda: [jax.checking_leaks(), jax.enable_checks(True), jax.debug_key_reuse(True)],
    "transfer_guard": lambda: [jax.transfer_guard("disallow")],
    "x64": lambda: [jax.enable_x64(True)],
    "checkify": list,
}


def operands():
    return jax.device_put(data.inputs(np.float32, T, batch=(2,), heads=2, kv_heads=2, dim=4)[:3])


@pytest.mark.slow
@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize(
    ("function", "tiled"),
    [(derivatives, True), (derivatives, False), (decode, True), (others, False)],
)
def test_no_false_alarm(switch, function, tiled):
    given = operands()
    with contextlib.ExitStack() as stack:
        for context in SWITCHES[switch]() + [backends.always_tiled()] * tiled:
            stack.enter_context(context)
        results = (checkified(function) if switch == "checkify" else function)(*given)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(results))


@pytest.mark.parametrize("switch", [jax.debug_nans, jax.debug_infs], ids=["nans", "infs"])
def test_only_what_a_call_gives_raises_an_alarm(switch):
    (q, k, v), mask = operands(), jm.padding(q_valid=REAL)
    spoiled = jnp.full_like(v, np.nan if switch is jax.debug_nans else np.inf)
    with switch(True):
        jm.attention(q, k, v, mask)
        with pytest.raises(FloatingPointError):
            jm.attention(q, k, spoiled, mask)


@pytest.mark.slow
@pytest.mark.parametrize("tiled", [True, False])
@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, "scan"])
def test_no_residual_raises_an_alarm_on_leaving_a_transformation(wrap, tiled):
    q, k, v = operands()

    def layer(q):
        mask = jm.causal() & jm.padding(REAL)
        return jm.attention(q, k, v, mask) + jm.attention_weights(q, k, mask).std()

    def scanned(q):
        return jax.lax.scan(lambda q, _: (layer(q), None), q, length=2)[0]

    model = scanned if wrap == "scan" else wrap(layer)
    with jax.debug_infs(True), backends.always_tiled() if tiled else contextlib.nullcontext():
        got = jax.grad(lambda q: model(q).sum())(q)
    np.testing.assert_allclose(got, jax.grad(lambda q: model(q).sum())(q), atol=1e-5)

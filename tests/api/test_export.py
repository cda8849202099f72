"""`jax.export`: symbolic sizes, caches as arguments, and programs for a GPU made without one."""

import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jaxmask as jm
from tests.support import data
from tests.support.errors import array

pytestmark = pytest.mark.usefixtures("on_cpu")
slow = pytest.mark.slow


def with_gradient(make_mask, **options):
    def run(q, k, i, j):
        out, pull_back = jax.vjp(
            lambda q, k: jm.attention(q, k, k, make_mask(i, j), **options), q, k
        )
        return out, pull_back(out)

    return run


def every_option(q, k, i, j):
    options = {"score_fn": jm.alibi(2), "softcap": 4.0, "sinks": q[0, 0, :, 0]}
    options |= {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)}
    return jax.grad(lambda bias: jm.attention(q, k, k, bias=bias, **options).std())(
        jnp.float32(j[:, None, None])
    )


def through(make_cache, mask):
    return lambda q, k, i, j: make_cache(q.shape[0]).attend(q, q, q, mask, i > 0)[0]


PROGRAMS = {
    "documents": with_gradient(lambda i, j: jm.causal() & jm.segments(i, j, pad_id=0)),
    "union": with_gradient(lambda i, j: jm.sliding_window(9) | jm.prefix(j.shape[1] // 9)),
    "function": with_gradient(
        lambda i, j: jm.from_fn(lambda b, h, p, r: p % 3 == r % 2) & jm.window(40, 2)
    ),
    "array": with_gradient(lambda i, j: i[:, None, :, None] == j[:, None, None]),
    "blocks": with_gradient(lambda i, j: jm.blocks(i[:, None, :, None] + jnp.arange(2), (1, 16))),
    "rounded_up": with_gradient(
        lambda i, j: jm.blocks(jnp.zeros(((i.shape[1] + 3) // 4, 1), int), 4)
    ),
    "reference": with_gradient(lambda i, j: jm.causal(), implementation="reference"),
    "options": every_option,
    "drop_in": lambda q, k, i, j: jm.dot_product_attention(q, k, k, local_window_size=3),
    "weights": lambda q, k, i, j: jm.attention_weights(q, k, jm.causal()),
    "ring": through(lambda n: jm.KVCache.empty(n, 9, 2, 4, "float32", True), jm.sliding_window(5)),
    "pages": through(lambda n: jm.PagedKVCache.empty(n, 300, 2, 4, "float32", pages=20), None),
}


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("documents", "bts"),
        pytest.param("function", "btt", marks=slow),
        *(pytest.param(name, "bts", marks=slow) for name in [*PROGRAMS][1:]),
    ],
)
def test_a_symbolic_batch_and_symbolic_lengths(name, sizes):
    def arguments(batch, T, S):
        S = T if sizes == "btt" else S
        x = data.inputs(np.float32, T, S, batch=(batch,), heads=2, dim=4)
        return x.q, x.k, *(np.sort(np.int32(data.integers(3, batch, n))) for n in (T, S))

    b, t, s = sizes
    shapes = f"{b}, {t}, ...", f"{b}, {s}, ...", f"{b}, {t}", f"{b}, {s}"
    run = jax.jit(PROGRAMS[name])
    stored = export.export(run, platforms=["cpu"])(
        *export.symbolic_args_specs(arguments(1, 1, 1), shapes)
    ).serialize()
    for given in [arguments(3, 270, 300), arguments(1, 5, 2)][: 2 if name == "union" else 1]:
        got = export.deserialize(stored).call(*given)
        chex.assert_trees_all_close(got, run(*given), atol=1e-4, rtol=1e-4)


@slow
@pytest.mark.parametrize("kind", [{"storage": "int8"}, {"pages": 4}], ids=str)
def test_a_cache_is_an_argument_and_a_result(kind):
    cls, x = jm.PagedKVCache if "pages" in kind else jm.KVCache, data.normal(2, 3, 1, 4)
    step = jax.jit(lambda cache, mask: cache.attend(x, x, x, mask))
    given = cls.empty(2, 8, 1, 4, "float32", **kind), jm.causal()
    loaded = export.deserialize(export.export(step, platforms=["cpu"])(*given).serialize())
    chex.assert_trees_all_close(loaded.call(*given), step(*given))


def for_cuda(shape=(1, 512, 2, 64), **options):
    attend = jax.jit(lambda x: jm.attention(x, x, x, jm.causal(), **options))
    unstable = [export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
    make = export.export(attend, platforms=["cuda"], disabled_checks=unstable)
    return make(array(*shape, dtype="bfloat16")).mlir_module()


@pytest.mark.parametrize("tokens", [8, 512])
def test_an_export_for_cuda_says_why_it_has_no_kernels(tokens):
    with pytest.warns(UserWarning, match='without its Pallas kernels.*implementation="pallas"'):
        for_cuda((1, tokens, 2, 64))
    with warnings.catch_warnings(action="error", category=UserWarning):
        for_cuda((1, tokens, 2, 64), implementation="blockwise")


@slow
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need jax 0.11.2")
def test_by_name_it_has_them():
    assert "mosaic_gpu" in for_cuda(implementation="pallas")


def test_the_kernels_refuse_symbolic_sizes():
    with pytest.raises(ValueError, match=r"pallas.*symbolic"):
        for_cuda(export.symbolic_shape("b, 512, 2, 64"), implementation="pallas")

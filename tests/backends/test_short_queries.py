"""A few queries against many keys: on the kernels, packed heads and a split block list."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support.backends import is_dense
from tests.support.checks import kernels_only, not_interpreted
from tests.support.compiling import quick_jit
from tests.support.data import holes, integers, normal, patches
from tests.support.oracle import Result
from tests.support.rules import (
    causal,
    from_array,
    from_fn,
    padding,
    prefix,
    segments,
    sliding_window,
)
from tests.support.score_mods import every_option

S = 1500
LENGTHS = np.array([S, 0, 700])


def check_forward(backend, rule, x, dirty=None, **options):
    def attend(x, mask):
        given = {n: o.score_fn() if n == "score_fn" else o for n, o in options.items()}
        return backend.attend(mask, **given)(*x[:3])

    out, lse = jax.device_get(quick_jit(attend)(dirty or x, rule.mask()))
    backend.assert_accurate(Result(out, lse, *[None] * 7), rule, x, **options)


def test_ragged_lengths_with_nan_beyond_them(backend):
    x = backend.inputs(1, 650, batch=(3,), heads=4, kv_heads=2)
    lengths = np.array([650, 0, 333])
    real = (np.arange(650) < lengths[:, None])[..., None, None]
    k, v = (np.where(real, y, np.nan).astype(y.dtype) for y in x[1:3])
    check_forward(backend, padding(kv_lengths=lengths), x, x._replace(k=k, v=v))


def test_every_option_with_packed_heads(backend):
    x, rule = backend.inputs(3, 300, heads=4, kv_heads=2), causal() & padding(holes(300))
    check_forward(backend, rule, x, **every_option(1, 4, 3, 300))


@kernels_only
@pytest.mark.parametrize(
    "rule",
    [
        pytest.param(from_array(patches(3, 6, 1, S, size=200)), id="keys_for_each_head"),
        *(
            pytest.param(rule, id=name, marks=not_interpreted)
            for name, rule in {
                "window": sliding_window(np.array([300, 1, 1400])),
                "first_and_window": sliding_window(200) | (causal() & prefix(4)),
                "pairs_for_each_head": from_array(patches(3, 6, 5, S, size=200)),
                "function": from_fn(lambda b, h, p, r: (p - r < 200 * h + b) & (r % 3 > 0)),
                "ids": segments(integers(3, 3, 5), np.arange(S) // 100 % 4, pad_id=0),
                "absent_queries": causal().with_positions(q=integers(S, 3, 5) - 400),
            }.items()
        ),
    ],
)
def test_masks(backend, rule):
    check_forward(backend, rule, backend.inputs(5, S, batch=(3,), heads=6, kv_heads=2))


@kernels_only
@not_interpreted
@pytest.mark.parametrize(
    ("T", "heads", "kv_heads", "dim", "value_dim"),
    [
        (1, 32, 8, 128, 128),
        (1, 71, 1, 64, 64),
        (32, 9, 3, 64, 64),
        (2, 4, 4, 256, 256),
        (4, 8, 2, 80, 80),
        (1, 4, 2, 192, 128),
        (7, 2, 1, 96, 19),
    ],
)
def test_shapes(backend, T, heads, kv_heads, dim, value_dim):
    sizes = {"heads": heads, "kv_heads": kv_heads, "dim": dim, "value_dim": value_dim}
    x, rule = backend.inputs(T, S, batch=(3,), **sizes), causal() & padding(kv_lengths=LENGTHS)
    check_forward(backend, rule, x, score_fn=every_option(3, heads, T, S)["score_fn"])


@kernels_only
@not_interpreted
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_one_long_sequence_in_many_parts(backend, dtype):
    x = backend.inputs(1, 70_001, heads=4, kv_heads=1)
    x = x._replace(**{name: getattr(x, name).astype(dtype) for name in ("q", "k", "v", "d_out")})
    check_forward(backend, padding(kv_lengths=np.array([65_003])), x, sinks=normal(4) + 8)


@kernels_only
@not_interpreted
def test_gradients(backend):
    x = backend.inputs(4, S, batch=(3,), heads=4, kv_heads=2, d_lse=True)
    backend.check(causal() & padding(kv_lengths=LENGTHS), x, **every_option(3, 4, 4, S))


def test_explain_counts_the_tiles_that_are_read(implementation, dtype):
    q, kv = (jax.ShapeDtypeStruct((1, n, 4, 128), dtype) for n in (1, 8192))
    report = jm.explain(q, kv, kv, jm.sliding_window(1024), implementation=implementation)
    assert report.tile_shape[0] == 1
    assert report.work_saved == (0 if is_dense(implementation) else 7 / 8)

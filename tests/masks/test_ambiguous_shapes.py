"""Arrays whose dims fit in two ways, and sizes that nothing gives, are refused from shapes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support import index_values, oracle
from tests.support.data import holes, inputs, normal
from tests.support.index_values import eager_and_traced, in_both_modes, slow

N = 4  # The batch, the heads, the queries and the keys.
X = index_values.operands(np.float32, N, N, batch=N, heads=N)
SCORES = np.zeros((N,) * 4, np.float32)
READINGS = {
    (N, N): ("a[None, None] if it is (T, S)", "a[..., None, None, :]", "(batch, S)"),
    (N, 1): ("a[None, None] if it is (T, S)", "(batch, S)"),
    (N, N, N): ("a[None] if it is (heads, T, S)", "a[..., None, :, :] if it is (batch, T, S)"),
    (N, 1, N): ("(heads, T, S)", "(batch, T, S)"),
}


def cached(mask, **options):
    return jm.KVCache.empty(N, 8, N, 64, jnp.float32).attend(*X, mask, **options)


USES = {
    "attention": lambda a: jm.attention(*X, a),
    "joined": lambda a: jm.attention(*X, jm.causal() | ~jm.from_array(a).with_positions(range(N))),
    "bias": lambda a: jm.attention(*X, bias=a * 1.0),
    "masked_scores": lambda a: jm.masked_scores(*X[:2], a),
    "attention_weights": lambda a: jm.attention_weights(*X[:2], bias=a * 1.0),
    "explain": lambda a: jm.explain(*X, a),
    "apply_mask": lambda a: jm.apply_mask(SCORES, a),
    "to_array": lambda a: jm.from_array(a).to_array(N, N, batch=N, heads=N),
    "to_bias": lambda a: jm.from_array(a).to_bias(N, N, batch=N, heads=N),
    "pack": lambda a: jm.from_array(a).pack(N, N, batch=N, heads=N),
    "plan": lambda a: jm.from_array(a).plan(N, N, batch=N, heads=N),
    "the_batch_of_another_part": lambda a: (jm.from_array(a) & jm.prefix(np.ones(N, int))).to_array(
        N, N
    ),
    "packed_earlier": lambda a: jm.attention(*X, jm.from_array(a).pack(N, N, heads=N)),
    "planned_earlier": lambda a: jm.attention(*X, jm.from_array(a).plan(N, N)),
    "cache": cached,
    "bias_in_a_cache": lambda a: cached(None, bias=a * 1.0),
}
COMPILING = "packed_earlier", "planned_earlier", "cache", "bias_in_a_cache"


@eager_and_traced
@pytest.mark.parametrize("use", [pytest.param(n, marks=[slow] * (n in COMPILING)) for n in USES])
def test_the_refusal_names_both_readings(use, mode):
    for shape, readings in READINGS.items():
        with pytest.raises(ValueError, match=re.escape(f"has shape {shape}")) as raised:
            mode(USES[use])(np.ones(shape, bool))
        assert [part for part in readings if part not in str(raised.value)] == []


@slow
@pytest.mark.not_interpreted
@in_both_modes
@pytest.mark.parametrize(
    ("rank", "index"),
    [
        (2, np.s_[None, None]),
        (2, np.s_[..., None, None, :]),
        (3, np.s_[None]),
        (3, np.s_[..., None, :, :]),
    ],
    ids=["T_S", "batch_S", "heads_T_S", "batch_T_S"],
)
def test_each_remedy_gives_its_reading(backend, rank, index, mode):
    def attend(x, a):
        options = {"implementation": backend.name}
        bias = jnp.where(a, 0, -1e4)[index]
        return jm.attention(*x, a[index], **options), jm.attention(*x, bias=bias, **options)

    a = holes(*[N] * rank, seed=3) | (np.arange(N) == 1)
    for out in mode(attend)(index_values.operands(backend.dtype, N, N, N, N), a):
        index_values.assert_means(out, index_values.means(a[index]))


@pytest.mark.parametrize(
    ("batch", "heads", "T", "shape", "is_refused"),
    [
        ((1,), 1, 1, (1, 5), False),
        ((1,), 1, 3, (1, 3, 5), False),
        ((3,), 3, 3, (1, 3, 5), False),
        ((5,), 1, 3, (5,), False),
        ((), 3, 3, (3, 5), False),
        ((2,), 3, 4, (3, 4, 5), False),
        ((2, 3), 3, 4, (3, 4, 5), False),
        ((2, 3), 3, 4, (1, 3, 4, 5), False),
        ((2, 3), 2, 3, (2, 3, 5), True),
        ((2, 2), 2, 4, (2, 2, 4, 5), True),
        ((2, 2), 3, 4, (2, 1, 4, 5), True),
        ((1, 3), 3, 4, (1, 3, 4, 5), True),
    ],
)
def test_only_readings_that_differ_are_refused(batch, heads, T, shape, is_refused):
    def dense():
        return jm.from_array(np.ones(shape, bool)).to_array(T, 5, batch=batch, heads=heads)

    if is_refused:
        with pytest.raises(ValueError, match="in two ways"):
            jax.eval_shape(dense)
    else:
        assert jax.eval_shape(dense).shape[-3:] == (heads, T, 5)


@pytest.mark.parametrize("method", ["to_array", "to_bias", "pack", "show"])
def test_three_dims_need_a_batch_or_heads_to_go_by(method):
    with pytest.raises(ValueError, match=r"\(heads, T, S\).*\(batch, T, S\)"):
        getattr(jm.from_array(np.ones((2, 3, 5), bool)), method)(3, 5)


def test_stored_words_without_a_batch_dim():
    with pytest.raises(ValueError, match=r"packed mask has shape \(4, 4, 4\).*two ways"):
        jm.attention(*X, jm.PackedMask(np.ones((N, N, 1), np.uint32), N))


def test_the_first_of_three_dims_of_scores_may_be_a_batch():
    with pytest.raises(ValueError, match=r"\(T, S\).*\(batch, S\)"):
        jm.apply_mask(SCORES[0], np.ones((N, N), bool))


def test_a_step_of_decoding_with_as_many_rows_as_tokens_to_come():
    cache, x = jm.KVCache.empty(N, N, 1, 4, jnp.float32), np.zeros((N, 1, 1, 4), np.float32)
    with pytest.raises(ValueError, match=r"padding\(a\) if it is \(batch, S\)"):
        jax.eval_shape(lambda: cache.attend(x, x, x, np.ones((N, N), bool)))


@slow
@pytest.mark.parametrize("rank", [2, 3])
def test_the_drop_ins_only_broadcast(rank):
    x = inputs(np.float32, N, batch=(N,), heads=N, kv_heads=N, dim=4)[:3]
    mask, bias = holes(*[N] * rank) | np.eye(N, dtype=bool), normal(*[N] * rank)
    expected = oracle.attention(*x, mask, bias=bias).out
    np.testing.assert_allclose(jax.nn.dot_product_attention(*x, bias, mask), expected, atol=1e-5)
    for attend in (jm.dot_product_attention, jm.attention_fn()):
        np.testing.assert_allclose(attend(*x, bias, mask), expected, atol=1e-5)


@pytest.mark.parametrize("method", ["to_array", "to_bias", "pack"])
def test_a_function_of_the_sequence_or_the_head_needs_their_number(method):
    for name, reads in {
        "batch": lambda b, h, p, r: p == b,
        "heads": lambda b, h, p, r: p == h,
    }.items():
        with pytest.raises(ValueError, match=f"{method} needs {name}=, got None"):
            getattr(jm.causal() & ~jm.from_fn(reads), method)(4, 4)


@pytest.mark.parametrize(
    ("shape", "function", "message"),
    [
        ((4, 4), lambda b, h, p, r: p - r == h, "without heads.*reads h"),
        ((2, 4, 4), lambda b, h, p, r: p - r == b, "without a batch.*reads b"),
    ],
    ids=["heads", "batch"],
)
def test_scores_need_the_dims_that_a_function_reads(shape, function, message):
    with pytest.raises(ValueError, match=message):
        jm.apply_mask(np.zeros(shape, np.float32), jm.from_fn(function))

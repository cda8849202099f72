"""No batch, no queries, no keys, no heads and values of no dims, with every mask and option."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxmask as jm
from tests.support import oracle, rules
from tests.support.compiling import quick_jit
from tests.support.data import normal

pytestmark = pytest.mark.usefixtures("on_cpu")
slow = pytest.mark.slow

# The batch, T, S, the heads and the key heads.
NO_PAIRS = {
    "batch": (0, 3, 5, 2, 1),
    "queries": (2, 0, 5, 2, 1),
    "keys": (2, 3, 0, 2, 1),
    "tokens": (2, 0, 0, 2, 1),
    "query_heads": (2, 3, 5, 0, 1),
    "heads": (2, 3, 5, 0, 0),
}
without_pairs = pytest.mark.parametrize(
    "sizes",
    [
        pytest.param(sizes, id=name, marks=() if name in ("queries", "keys", "heads") else slow)
        for name, sizes in NO_PAIRS.items()
    ],
)


def ones(*shape):
    return np.ones(shape, np.int32)


def operands(B, T, S, heads, kv_heads, dtype=np.float32, value_dim=6):
    shapes = (B, T, heads, 4), (B, S, kv_heads, 4), (B, S, kv_heads, value_dim)
    return [normal(*shape, seed=n, dtype=dtype) for n, shape in enumerate(shapes)]


def every_mask(B, T, S, heads):
    table = jnp.asarray(ones(B, S))
    positional = (jm.sliding_window(ones(B)) & jm.chunked(2)) | (jm.prefix(1) & ~jm.causal())
    return (
        positional.with_positions(ones(B, T), ones(B, S))
        & jm.segments([1] * T, [1] * S, pad_id=0)
        & jm.padding(ones(B, S), q_valid=ones(B, T), q_lengths=[1] * B, kv_lengths=ones(B))
        & jm.from_array(ones(B, heads, T, S))
        & jm.from_array(ones(B, heads, T, 1))
        & jm.from_array(ones(B, heads, 1, S))
        & jm.from_fn(lambda b, h, p, r: table[b, r] + h > p, by="index")
        & jm.from_attention_mask(ones(B, S), ones(T))
        & jm.PackedMask(np.ones((B, heads, T, -(-S // 32)), np.uint32), S)
    )


def learned(B, T, S, heads):
    return {"scale": np.float32(2), "bias": normal(B, heads, T, S), "sinks": normal(heads)}


def fixed(table):
    return {
        "softcap": 2.0,
        "score_fn": lambda s, b, h, i, j: s + table[b, j] * i,
        "dropout_rate": 0.5,
        "dropout_rng": jax.random.key(0),
    }


def assert_zeros(got, like):
    for result, primal in zip(jax.tree.leaves(got), jax.tree.leaves(like), strict=True):
        np.testing.assert_array_equal(result, np.zeros_like(primal), strict=True)


@without_pairs
@pytest.mark.not_interpreted
def test_attention(backend, sizes):
    B, T, S, heads, _ = sizes
    inputs = operands(*sizes, backend.dtype), learned(B, T, S, heads), normal(B, S)

    def loss(x, options, table):
        out, lse = backend.attend(every_mask(B, T, S, heads), **options, **fixed(table))(*x)
        return out.astype(jnp.float32).sum() + lse.sum(), (out, lse)

    gradients, (out, lse) = quick_jit(jax.grad(loss, (0, 1, 2), has_aux=True))(*inputs)
    assert_zeros(out, np.empty((B, T, heads, 6), backend.dtype))
    # Without keys, a query's only score is its sink.
    np.testing.assert_allclose(lse, np.broadcast_to(inputs[1]["sinks"], (B, T, heads)), strict=True)
    np.testing.assert_allclose(gradients[1].pop("sinks"), np.full(heads, B * T), rtol=1e-6)
    del inputs[1]["sinks"]
    assert_zeros(gradients, inputs)


@pytest.mark.not_interpreted
def test_values_of_no_dims_leave_the_lse_and_its_gradients(backend):
    q, k, v = operands(2, 3, 5, 2, 1, backend.dtype, value_dim=0)
    rule, d_out, d_lse = rules.causal(), np.ones((2, 3, 2, 0), q.dtype), normal(2, 3, 2)

    def run(*x):
        results, pull_back = jax.vjp(backend.attend(rule.mask()), *x)
        return *results, *pull_back((d_out, d_lse))

    expected = oracle.attention(q, k, v, rule.visible(3, 5), d_out=d_out, d_lse=d_lse)
    for got, right in zip(quick_jit(run)(q, k, v), expected[:5], strict=True):
        tolerance = 20 * float(jnp.finfo(got.dtype).eps)
        np.testing.assert_allclose(np.float64(got), right, atol=tolerance, strict=True)


@pytest.mark.parametrize(("batch", "value_dim"), [(0, 8), (1, 0)])
def test_long_empty_arrays_take_no_quadratic_memory(batch, value_dim):
    x, v = (jax.ShapeDtypeStruct((batch, 2**15, 1, n), "float32") for n in (8, value_dim))
    attend = quick_jit(lambda *x: jm.attention(*x, jm.causal(), return_lse=True))
    assert attend.lower(x, x, v).compile().memory_analysis().temp_size_in_bytes < 2**27


@without_pairs
def test_the_functions_of_all_pairs(sizes):
    B, T, S, heads, _ = sizes
    q, k, v = operands(*sizes)
    given = {"batch": B, "heads": heads}

    def pairs(q, k):
        mask = every_mask(B, T, S, heads)
        scores = jm.masked_scores(q, k, mask.plan(T, S, **given), softcap=2.0)
        options = learned(B, T, S, heads) | fixed(k[..., 0].sum(-1))
        return [
            jm.apply_mask(scores, mask.pack(T, S, **given)),
            jm.attention_weights(q, k, mask, **options),
            mask.to_bias(T, S, **given),
        ]

    def run(q, k):
        results, pull_back = jax.vjp(pairs, q, k)
        return results, pull_back(results)

    assert_zeros(quick_jit(run)(q, k), ([np.empty((B, heads, T, S), np.float32)] * 3, q, k))
    report = jm.explain(q, k, v, jm.causal())
    assert (report.full_tiles, report.partial_tiles, report.skipped_tiles) == (0, 0, 0)


@without_pairs
def test_dot_product_attention(sizes):
    q, k, v = operands(*sizes, value_dim=4)
    options = {"is_causal": True, "local_window_size": (2, -1), "query_seq_lengths": ones(len(q))}
    out = quick_jit(lambda *x: jm.dot_product_attention(*x, **options))(q, k, v)
    assert_zeros(out, q)


@pytest.mark.parametrize("ring", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize(
    ("B", "T", "heads", "value_dim"),
    [
        (0, 3, 2, 6),
        (2, 0, 2, 6),
        pytest.param(2, 3, 0, 6, marks=slow),
        pytest.param(2, 3, 2, 0, marks=slow),
    ],
)
def test_a_cache(B, T, heads, value_dim, ring):
    def step(*x):
        cache = jm.KVCache.empty(B, 4, heads, 4, jnp.float32, ring, value_dim=value_dim)
        mask = every_mask(B, T, T, heads) & jm.sliding_window(4)
        out, cache = cache.attend(*x, mask, ones(B, T), bias=normal(B, heads, T, T))
        return out, cache.lengths

    out, lengths = quick_jit(step)(*operands(B, T, T, heads, heads, value_dim=value_dim))
    assert out.shape == (B, T, heads, value_dim)
    np.testing.assert_array_equal(lengths, [T] * B)


@pytest.mark.parametrize("kind", ["nnx", "linen", "attention_fn"])
@pytest.mark.parametrize(("B", "T", "S"), [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
@slow
def test_the_modules(kind, B, T, S):
    own = {"mask": jm.causal(), "rotary": lambda x, positions: x, "score_fn": jm.alibi(2)}

    def loss(x, y):
        mask, made = ones(B, 1, T, S), {"decode": False, "rngs": nnx.Rngs(0)}
        if kind == "linen":
            layer = jm.linen.MultiHeadAttention(2, **own)
            out = layer.init_with_output(jax.random.key(0), x, y, mask=mask)[0]
        elif kind == "nnx":
            out = jm.nnx.MultiHeadAttention(2, 8, **own, **made)(x, y, mask=mask)
        else:
            layer = nnx.MultiHeadAttention(2, 8, attention_fn=jm.attention_fn(**own), **made)
            out = layer(x, y, mask=mask)
        return out.sum(), out

    x, y = normal(B, T, 8), normal(B, S, 8)
    assert_zeros(quick_jit(jax.grad(loss, (0, 1), has_aux=True))(x, y), (x, y, x))


def test_a_function_of_an_empty_array_serves_no_pair():
    table = jnp.zeros(0, bool)
    mask = jm.from_fn(lambda b, h, p, r: table[r])
    with pytest.raises(IndexError, match=r"empty array.*\(1, 2, 3\)"):
        mask.to_array(2, 3)

"""docs/migrating.md's recipes, as it has them, against `jax.nn`, Flax and known values."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jaxmask as jm
from tests.support import index_values, oracle, pages
from tests.support.compiling import quick_jit
from tests.support.data import holes, inputs, normal
from tests.support.index_values import slow
from tests.support.pages import recipe

pytestmark = pytest.mark.usefixtures("on_cpu")

T, S = 5, 8
X = inputs(np.float32, T, S, batch=(2,), heads=2, kv_heads=2, dim=4)[:3]
REAL = np.arange(S) < np.array([[8], [5]])


def assert_close(ours, theirs):
    chex.assert_trees_all_close(ours, theirs, rtol=1e-7, atol=1e-5)


Q_LENGTHS, KV_LENGTHS = np.int32([5, 3]), np.int32([6, 8])
JAX_NN = {
    '`is_causal=True` | `causal(align="top_left")`, which': {"is_causal": True},
    "`local_window_size=": {"local_window_size": (2, 1)},
    "`query_seq_lengths": {"query_seq_lengths": Q_LENGTHS, "key_value_seq_lengths": KV_LENGTHS},
}


@slow
@pytest.mark.parametrize("row", JAX_NN, ids=lambda row: next(iter(JAX_NN[row])))
def test_jax_nns_masks(row):
    mask = recipe(row, left=2, right=1, a=Q_LENGTHS, b=KV_LENGTHS)
    assert_close(jm.attention(*X, mask), jax.nn.dot_product_attention(*X, **JAX_NN[row]))


@slow
def test_jax_nns_arrays_and_residual():
    mask, bias = holes(2, T, S), normal(2, T, S)
    said = [recipe("a `mask` or `bias`", a=a) for a in (mask, bias)]
    ours = jm.attention(*X, said[0], bias=said[1], return_lse=True)
    theirs = jax.nn.dot_product_attention(*X, bias, mask, return_residual=True)
    assert_close(ours, theirs)


@slow
@pytest.mark.filterwarnings("ignore:.*Pallas")
def test_cudnn_by_name_runs_without_the_kernels():
    ours = quick_jit(lambda: jm.dot_product_attention(*X, is_causal=True, implementation="cudnn"))
    assert_close(ours(), oracle.attention(*X, np.tri(T, S, dtype=bool)).out)


@slow
def test_flaxs_masks():
    ids = np.array([[0, 0, 0, 1, 1, 1, 2, 2]] * 2)
    causal, real = nn.make_causal_mask(ids), nn.make_attention_mask(REAL, REAL)
    names = {"real": REAL, "ids": ids, "a": jm.causal(), "b": jm.padding(REAL, q_valid=REAL)}
    for row, theirs in {
        "`make_causal_mask": causal,
        "`make_attention_mask(real": real,
        "`make_attention_mask(ids": nn.make_attention_mask(ids, ids, jnp.equal),
        "`combine_masks": nn.combine_masks(causal, real),
    }.items():
        np.testing.assert_array_equal(recipe(row, **names).to_array(S, S, batch=2), theirs, row)


def model(make_attention):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return make_attention()(x)

    return Model()


@slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("theirs", "row", "piece"),
    [
        (nn.SelfAttention, "`nn.SelfAttention", 0),
        (nn.MultiHeadDotProductAttention, "`nn.MultiHeadDotProductAttention", 0),
        (nn.MultiHeadAttention, "`nn.MultiHeadDotProductAttention", 1),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_linens_checkpoints_load_inside_a_model(theirs, row, piece):
    code = pages.row("migrating.md", row)[piece]
    code = (code if piece == 0 else f"jaxmask.linen.{code}(...)").replace("...", "2")
    old, new = model(lambda: theirs(2)), model(lambda: eval(code, {"jaxmask": jm}))
    x = normal(2, T, 8)
    checkpoint = old.init(jax.random.key(0), x)
    assert_close(new.apply(checkpoint, x), old.apply(checkpoint, x))


@slow
def test_flash_attentions_packed_and_cached_sequences():
    """FlashAttention needs a GPU to install, so these are the values that it documents."""
    x = dict(zip("qkv", index_values.operands(np.float32, 8, 8, batch=2), strict=True))
    packed = pages.block("migrating.md", "cu_seqlens = ", **x)["out"]
    index_values.assert_means(packed, [0, 0.5, 1, 3, 3.5, 4, 4.5, 5])
    cached = pages.block("migrating.md", "cache_seqlens = ", **x)["out"]
    index_values.assert_means(cached, [[[1.5, 2]], [[3, 3.5]]])


def visible(mask, tokens):
    return quick_jit(lambda mask: mask.to_array(tokens, tokens))(mask)[0, 0]


def packed(mask, position_ids):
    make = pages.block("migrating.md", "def packed", until="position_ids = ")["packed"]
    return quick_jit(make)(mask, np.array([position_ids]))


def test_documents_may_restart_above_zero():
    got = visible(packed(jm.window(None, None), [2, 3, 4, 2, 3, 7]), 6)
    ids = np.array([0, 0, 0, 1, 1, 2])
    np.testing.assert_array_equal(got, ids == ids[:, None])


def test_chunks_start_anew_with_each_document():
    got = visible(packed(jm.chunked(2), [0, 1, 2, 0, 1, 2]), 6)
    chunks = np.array([0, 0, 1, 2, 2, 3])
    np.testing.assert_array_equal(got, chunks == chunks[:, None])


def test_an_encoders_window_has_two_sides():
    got = visible(recipe("`sliding_window=n` in an encoder", n=2), 6)
    np.testing.assert_array_equal(got[3], [0, 1, 1, 1, 1, 1])


@slow
def test_other_arrays():
    pairs = np.broadcast_to(REAL[:, None], (2, T, S))
    for row, a in {
        "`(batch, S)`": REAL,
        "`(batch, 1, 1, S)`": REAL[:, None, None],
        "floats that are 1": np.float32(pairs[:, None]),
        "`(batch, T, S)`": pairs,
        "an additive mask": np.where(pairs[:, None], 0, -1e9),
        "lengths": REAL.sum(-1),
    }.items():
        assert_close(jm.attention(*X, recipe(row, a=a)), oracle.attention(*X, pairs[:, None]).out)

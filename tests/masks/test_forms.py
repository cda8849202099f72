"""Masks as people pass them give the clean form's result, or an error that names the cause."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jaxmask as jm
from tests.support import oracle, rules
from tests.support.compiling import quick_jit
from tests.support.data import inputs
from tests.support.errors import array, assert_raises

pytestmark = pytest.mark.usefixtures("on_cpu")

B, T, HEADS = 2, 5, 3
REAL = np.array([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])  # Padded on the right, and on the left.
CAUSAL, PADDED = rules.causal(), rules.padding(REAL)
FOUR_DIMS = (CAUSAL & PADDED).visible(T, T)
X = inputs(np.float32, T, batch=(B,), heads=HEADS, dim=4)


class Tensor:
    """All that jaxmask can see of a torch tensor."""

    dtype = "torch.int64"

    def __init__(self, values, error=None):
        self.values, self.error, self.shape = np.asarray(values), error, np.shape(values)

    def __array__(self, dtype=None, copy=None):
        if self.error:
            raise self.error
        return self.values


def tuples(x):
    return tuple(map(tuples, x)) if x.ndim else x.item()


CONTAINERS = {
    "numpy": np.asarray,
    "jax": jnp.asarray,
    "lists": np.ndarray.tolist,
    "tuples": tuples,
    "tensor": Tensor,
    "list_of_jax_rows": lambda x: list(map(jnp.asarray, x)),
    "reversed_in_memory": lambda x: x[..., ::-1].copy()[..., ::-1],
}


def assert_attends_as(mask, rule):
    with warnings.catch_warnings(action="error", category=UserWarning):
        out = jm.attention(*X[:3], mask, implementation="reference")
    np.testing.assert_allclose(out, oracle.attention(*X[:3], rule.visible(T, T)).out, atol=1e-5)


@pytest.mark.parametrize("container", CONTAINERS)
def test_flags_of_any_dtype_in_any_container(container):
    for dtype in (bool, np.int64, np.uint8, np.uint64, np.float32, np.float64):
        real, dense = (CONTAINERS[container](x.astype(dtype)) for x in (REAL, FOUR_DIMS))
        if not np.issubdtype(dtype, np.floating):
            assert_attends_as(dense, CAUSAL & PADDED)
        assert_attends_as(jm.padding(real), PADDED)
        assert_attends_as(jm.from_attention_mask(real, range(T)), CAUSAL & PADDED)


@pytest.mark.parametrize("container", CONTAINERS)
def test_integers_of_any_dtype_in_any_container(container):
    def make(m, ids, sizes, at):
        near = m.sliding_window(sizes) & m.padding(kv_lengths=sizes) & m.segments(ids)
        return near.with_positions(at, at)

    values = np.array([[7, 7, 7, 2, 2], [1, 2, 1, 2, 1]]), np.array([4, 3]), REAL.cumsum(-1)
    for dtype in (np.int64, np.int8, np.uint16, np.uint64):
        given = (CONTAINERS[container](x.astype(dtype)) for x in values)
        assert_attends_as(make(jm, *given), make(rules, *values))


BOTH_SIDES = rules.padding(REAL, q_valid=REAL)
SHAPES = {
    "flax_causal": (lambda: nn.make_causal_mask(REAL) != 0, CAUSAL),
    "flax_extra_batch_dim": (lambda: nn.make_causal_mask(REAL, extra_batch_dims=1) != 0, CAUSAL),
    "flax_padding": (lambda: nn.make_attention_mask(REAL, REAL, dtype=bool), BOTH_SIDES),
    "flax_combined": (
        lambda: nn.combine_masks(
            nn.make_causal_mask(REAL), None, nn.make_attention_mask(REAL, REAL), dtype=bool
        ),
        CAUSAL & BOTH_SIDES,
    ),
    "extended": (lambda: REAL[:, None, None], PADDED),
    "additive_made_bool": (lambda: np.where(FOUR_DIMS, 0, -1e9) == 0, CAUSAL & PADDED),
    "no_batch": (lambda: np.tri(T, dtype=int), CAUSAL),
    "one_row": (lambda: REAL[1], rules.padding(REAL[1])),
    "one_row_of_padding": (
        lambda: jm.from_attention_mask(REAL[1], range(T)),
        CAUSAL & rules.padding(REAL[1]),
    ),
    "hashes": (
        lambda: jm.segments([2**63 + 1, 2**63, 1, 1, 2**63]),
        rules.segments([0, 1, 2, 2, 1]),
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_the_shapes_of_other_libraries(name):
    make, rule = SHAPES[name]
    assert_attends_as(make(), rule)


def test_a_traced_additive_attention_mask_is_not_taken_for_flags():
    to_bias = quick_jit(lambda real: jm.preprocess_causal_mask(real, range(T), T))
    assert np.isnan(to_bias(np.float32(REAL - 1))).all()
    np.testing.assert_array_equal(to_bias(np.float32(REAL)) == 0, FOUR_DIMS)


def attend(mask):
    x = array(B, T, HEADS, 4)
    jax.eval_shape(lambda x: jm.attention(x, x, x, mask, implementation="reference"), x)


def prefill(mask):
    jax.eval_shape(lambda: jm.KVCache.empty(B, 8, 1, 4, jnp.float32).attend(*X[:3], mask))


ON_A_GPU = Tensor(REAL, TypeError("Use Tensor.cpu() first."))
MISTAKES = {
    "padding_as_mask": (lambda: attend(REAL), ValueError, "mask", "(2, 5)", "padding(mask)"),
    "padding_in_a_cache": (lambda: prefill(REAL), ValueError, "mask", "(2, 5)", "padding(mask)"),
    "no_heads_dim": (lambda: attend(FOUR_DIMS[:, 0]), ValueError, "(2, 5, 5)", "[..., None, :, :]"),
    "no_heads_dim_in_a_cache": (lambda: prefill(FOUR_DIMS[:, 0]), ValueError, "(2, 5, 5)", "None"),
    "extended_padding": (
        lambda: attend(jm.padding(REAL[:, None, None])),
        ValueError,
        *("kv_valid", "(2, 1, 1, 5)", "squeeze"),
    ),
    "lengths_as_flags": (lambda: jm.padding([3, 4]), ValueError, "kv_valid", "got 3", "kv_lengths"),
    "flags_as_lengths": (
        lambda: attend(jm.padding(kv_lengths=REAL)),
        ValueError,
        *("kv_lengths", "(2, 5)", "too many"),
    ),
    "dense_attention_mask": (
        lambda: jm.from_attention_mask(FOUR_DIMS, range(T)),
        ValueError,
        *("attention_mask", "(2, 1, 5, 5)", "mask="),
    ),
    "additive_attention_mask": (
        lambda: jm.from_attention_mask((REAL - 1) * 1e4, range(T)),
        ValueError,
        *("attention_mask", "-10000", "additive"),
    ),
    "not_called": (lambda: attend(jm.causal), TypeError, "mask", "function causal", "Call it"),
    "a_class": (lambda: attend(jm.PackedMask), TypeError, "mask", "class PackedMask"),
    "not_called_in_a_join": (lambda: jm.causal & jm.prefix(1), TypeError, "&", "causal", "Call it"),
    "a_rule": (lambda: attend(lambda b, h, p, r: r <= p), TypeError, "mask", "from_fn"),
    "two_arguments": (lambda: jm.from_fn(lambda q, k: k <= q), TypeError, "(b, h, p, r)", "(q, k)"),
    "a_switch": (lambda: attend(True), TypeError, "mask", "True", "causal()"),
    "several": (lambda: attend([jm.causal(), jm.prefix(1)]), TypeError, "list of masks", "&"),
    "tokenizer": (lambda: attend({"attention_mask": REAL}), TypeError, "dict", "padding("),
    "mask_as_array": (lambda: jm.padding(jm.causal()), TypeError, "kv_valid", "Mask causal()"),
    "mask_as_bias": (lambda: jm.dot_product_attention(*X[:3], jm.causal()), TypeError, "mask="),
    "unreadable": (lambda: jm.padding(ON_A_GPU), TypeError, "kv_valid", "Tensor.cpu()"),
    "foreign_query": (lambda: jm.attention(Tensor(X.q), *X[1:3]), TypeError, "query", "torch"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named(name):
    assert_raises(*MISTAKES[name])


@pytest.fixture
def strict():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


def mixed(m):
    ids = np.array([[1, 1, 1, 2, 2], [1, 2, 1, 2, 0]], np.uint32)
    near = (m.sliding_window(np.array([2, 4])) | m.prefix(1)) & m.segments(ids, pad_id=0)
    return near & m.padding(REAL) & m.from_array(FOUR_DIMS)


@pytest.mark.usefixtures("strict")
@pytest.mark.parametrize("x64", [pytest.param(False, marks=pytest.mark.slow), True])
def test_dense_forms_under_strict_promotion(x64):
    def run(q, k):
        mask = mixed(jm)
        packed = mask.pack(T, T)
        scores = jm.masked_scores(q, k, mask, implementation="reference").astype(jnp.bfloat16)
        masked = jm.apply_mask(jnp.ones_like(scores), packed, fill=jnp.float32(0))
        return mask.plan(T, T).to_bias(T, T) == 0, scores > -jnp.inf, masked == 1, packed[:, 0, 2]

    with jax.enable_x64(x64):
        *arrays, row = quick_jit(run)(X.q, X.k)
    visible = mixed(rules).visible(T, T)
    for got in arrays:
        np.testing.assert_array_equal(got, np.broadcast_to(visible, got.shape))
    np.testing.assert_array_equal(row, visible[:, 0, 2])


@pytest.mark.slow
@pytest.mark.not_interpreted
def test_attention_under_strict_promotion(backend):
    x = backend.inputs(T, batch=(B,), heads=HEADS)
    options = {"sinks": np.ones(HEADS, np.float32), "softcap": 3.0}
    on_own_device = jax.default_device(None)
    with on_own_device, jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = backend.run(x, mixed(jm), **options)
    backend.assert_accurate(got, mixed(rules), x, **options)

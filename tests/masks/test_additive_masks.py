"""An additive mask, in which 0 is visible, is never taken for flags, in which 0 is hidden."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support import index_values
from tests.support.compiling import quick_jit
from tests.support.index_values import assert_means, eager_and_traced, slow

X = index_values.operands(np.float32, 8, 8, batch=2)
REAL = np.arange(8) >= np.array([[0], [3]])

OF_PAIRS = {
    "attention": lambda a: jm.attention(*X, a),
    "masked_scores": lambda a: jm.masked_scores(*X[:2], a),
    "attention_weights": lambda a: jm.attention_weights(*X[:2], a),
    "explain": lambda a: jm.explain(*X, a),
    "apply_mask": lambda a: jm.apply_mask(np.zeros((2, 1, 8, 8), np.float32), a),
    "from_array": jm.from_array,
    "dot_product_attention": lambda a: jm.dot_product_attention(*X, mask=a),
    "cache": lambda a: jm.KVCache.empty(2, 8, 1, 64, jnp.float32).attend(*X, a),
}


@eager_and_traced
@pytest.mark.parametrize("use", OF_PAIRS)
def test_floats_over_pairs_are_refused_by_their_dtype(use, mode):
    for a in (np.zeros((2, 1, 1, 8), np.float32), np.ones((8, 8), jnp.bfloat16)):
        with pytest.raises(TypeError, match=f"got {a.dtype}.*`a != 0`.*`a == 0`.*`bias=`"):
            mode(OF_PAIRS[use])(a)


OF_TOKENS = {
    "kv_valid": jm.padding,
    "q_valid": lambda a: jm.padding(q_valid=a),
    "attention_mask": lambda a: jm.from_attention_mask(a, np.arange(8)),
}


@pytest.mark.parametrize("container", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("name", OF_TOKENS)
def test_floats_without_a_one_are_refused(name, container):
    zeros = container(np.zeros((2, 8), np.float32))
    for run in (lambda f: f(), jax.eval_shape):
        with pytest.raises(ValueError, match=f"{name} holds only 0.0.*`a == 0`"):
            run(lambda: OF_TOKENS[name](zeros))


@pytest.mark.parametrize("container", [np.asarray, jnp.asarray])
def test_negative_integers_are_refused(container):
    additive = container(np.where(REAL, 0, -10_000))
    for run in (lambda f: f(), jax.eval_shape):
        with pytest.raises(ValueError, match=r"attention_mask.*got -10000.*additive"):
            run(lambda: jm.from_attention_mask(additive, np.arange(8)))


@pytest.mark.parametrize("name", OF_TOKENS)
def test_traced_floats_without_a_one_give_nan(name):
    to_bias = quick_jit(lambda a: OF_TOKENS[name](a).to_bias(8, 8))
    assert np.isnan(to_bias(np.zeros((2, 8), np.float32))).all()
    one_empty_row = to_bias(np.float32([[0] * 8, [1] * 8]))
    assert (one_empty_row[0] < 0).all() and (one_empty_row[1, 0, -1] == 0).all()


@slow
@pytest.mark.not_interpreted
def test_traced_additive_masks_give_nan_and_flags_their_values(backend):
    x = index_values.operands(backend.dtype, 1, 8, batch=2)

    @quick_jit
    def attend(a):
        return jm.attention(*x, jm.from_attention_mask(a, [7]), implementation=backend.name)

    assert np.isnan(attend(np.where(REAL, 0, -10_000))[1].astype(float)).all()
    assert np.isnan(attend(np.zeros((2, 8), np.float32)).astype(float)).all()
    for flags in (7 * REAL, np.float32(REAL)):
        assert_means(attend(flags), [[[3.5]], [[5]]])


@slow
def test_valid_has_no_additive_reading():
    cache = jm.KVCache.empty(2, 8, 1, 64, jnp.float32)
    for mode in index_values.MODES.values():
        out, _ = mode(lambda valid: cache.attend(*X, None, valid))(np.zeros((2, 8), np.float32))
        assert_means(out, 0)


def test_bools_and_bits_show_nothing_of_a_row_that_would_be_nan():
    def evaluate(a):
        mask = ~jm.padding(a)
        return mask.to_array(1, 4), mask.pack(1, 4).words

    visible, words = quick_jit(evaluate)(np.array([[0, 1, 1, 1], [0, -9, 0, 0]]))
    np.testing.assert_array_equal(visible[:, 0, 0], [[1, 0, 0, 0], [0, 0, 0, 0]])
    np.testing.assert_array_equal(words.ravel(), [1, 0])

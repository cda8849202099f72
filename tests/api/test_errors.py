"""Errors come at trace time, and name the argument, what came and what was expected."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support.errors import array, assert_raises


def ids(*shape):
    return np.zeros(shape, np.int32)


OPERANDS = {"query": array(2, 5, 4, 8), "key": array(2, 7, 2, 8), "value": array(2, 7, 2, 8)}
RNG = np.uint32([0, 1])

# What changes in a good call, the error, and the parts of its message.
BAD_CALLS = {
    "rank": ({"query": array(5, 8)}, ValueError, "query", "(5, 8)", "T, heads, dim"),
    "integers": ({"query": array(2, 5, 4, 8, dtype="int32")}, TypeError, "query", "int32", "float"),
    "mixed_dtypes": (
        {"value": array(2, 7, 2, 8, dtype="float16")},
        TypeError,
        *("value", "float16", "float32"),
    ),
    "not_an_array": ({"key": None}, TypeError, "key", "NoneType", "array"),
    "batch": ({"key": array(3, 7, 2, 8)}, ValueError, "key", "(3, 7, 2, 8)", "(2, S, kv_heads, 8)"),
    "dim": ({"key": array(2, 7, 2, 9)}, ValueError, "key", "(2, 7, 2, 9)", "(2, S, kv_heads, 8)"),
    "values": ({"value": array(2, 6, 2, 8)}, ValueError, "value", "(2, 6, 2, 8)", "(2, 7, 2, "),
    "uneven_heads": ({"query": array(2, 5, 3, 8)}, ValueError, "3 heads", "has 2", "multiple"),
    "mask_type": ({"mask": "causal"}, TypeError, "mask", "str", "Mask"),
    "id_count": ({"mask": jm.segments(ids(2, 6))}, ValueError, "q_ids", "(2, 6)", "5 queries"),
    "no_key_ids": ({"mask": jm.segments(ids(2, 5))}, ValueError, "kv_ids", "(2, 5)", "7 keys"),
    "flag_count": ({"mask": jm.padding(ids(2, 5))}, ValueError, "kv_valid", "(2, 5)", "7 keys"),
    "position_count": (
        {"mask": jm.causal().with_positions(q=ids(7))},
        ValueError,
        *("with_positions: q", "(7,)", "5 queries"),
    ),
    "mask_batch": ({"mask": jm.padding(q_lengths=ids(3))}, ValueError, "q_lengths", "(3,)", "(2,)"),
    "mask_rank": ({"mask": jm.prefix(ids(2, 1))}, ValueError, "prefix", "(2, 1)", "(2,)"),
    "scale_shape": ({"scale": jnp.ones(4)}, ValueError, "scale", "(4,)", "scalar"),
    "scale_type": ({"scale": "big"}, TypeError, "scale", "'big'", "number"),
    "scale_nan": ({"scale": float("nan")}, ValueError, "scale", "nan", "finite"),
    "softcap_zero": ({"softcap": 0}, ValueError, "softcap", "got 0", "positive"),
    "softcap_negative": ({"softcap": -3.0}, ValueError, "softcap", "-3.0", "positive"),
    "implementation": ({"implementation": "xla"}, ValueError, "implementation", "xla", "blockwise"),
    "array_shape": ({"mask": np.ones((5, 6), bool)}, ValueError, "(5, 6)", "7"),
    "array_heads": ({"mask": np.ones((2, 2, 5, 7), bool)}, ValueError, "2", "4", "heads"),
    "array_batch": ({"mask": np.ones((3, 1, 5, 7), bool)}, ValueError, "(3,", "(2,"),
    "additive_array": ({"mask": np.full((5, 7), -99)}, ValueError, "-99", "additive", "bias"),
    "bias_shape": ({"bias": np.ones((3, 5, 7))}, ValueError, "bias", "(3, 5, 7)", "(2, 4, 5, 7)"),
    "bias_rank": ({"bias": np.ones((3, 1, 1, 1, 1))}, ValueError, "bias", "(3, 1, 1, 1, 1)"),
    "bool_bias": ({"bias": np.ones((5, 7), bool)}, TypeError, "bias", "bool", "float"),
    "sinks_shape": ({"sinks": np.ones(2)}, ValueError, "sinks", "(2,)", "(4,)"),
    "score_fn_type": ({"score_fn": "alibi"}, TypeError, "score_fn", "str"),
    "score_fn_shape": (
        {"score_fn": lambda s, b, h, i, j: s + jnp.ones(3)},
        (TypeError, ValueError),
        *("score_fn", "3"),
    ),
    "rate_of_one": ({"dropout_rate": 1.0, "dropout_rng": RNG}, ValueError, "dropout_rate", "1.0"),
    "negative_rate": ({"dropout_rate": -0.1, "dropout_rng": RNG}, ValueError, "rate", "-0.1"),
    "no_rng": ({"dropout_rate": 0.1}, ValueError, "dropout_rng"),
    "seed_as_rng": ({"dropout_rate": 0.1, "dropout_rng": 7}, TypeError, "dropout_rng", "key"),
    "unknown_option": ({"sofcap": 1.0}, TypeError, "sofcap"),
}


@pytest.mark.parametrize("function", [jm.attention, jm.explain], ids=lambda f: f.__name__)
@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_calls(function, name):
    changes, *expected = BAD_CALLS[name]
    call = {"implementation": "blockwise"} | OPERANDS | changes
    operands = [call.pop(operand) for operand in OPERANDS]
    assert_raises(lambda: jax.eval_shape(lambda *x: function(*x, **call), *operands), *expected)


def test_a_traced_softcap():
    def attend(query, key, value, softcap):
        return jm.attention(query, key, value, softcap=softcap, implementation="blockwise")

    expected = TypeError, "softcap", "traced", "Python number"
    assert_raises(lambda: jax.eval_shape(attend, **OPERANDS, softcap=array()), *expected)


WORDS = np.zeros((1, 1, 3, 2), np.uint32)
BAD_MASKS = {
    "align": (lambda: jm.causal(align="left"), ValueError, "align", "'left'", "top_left"),
    "negative_side": (lambda: jm.window(-2, 0), ValueError, "left", "-2", "at least 0"),
    "negative_in_array": (lambda: jm.window(0, [1, -5]), ValueError, "right", "-5", "at least 0"),
    "empty_window": (lambda: jm.sliding_window(0), ValueError, "size", "got 0", "at least 1"),
    "float_size": (lambda: jm.sliding_window(2.5), TypeError, "size", "2.5", "integer"),
    "bool_size": (lambda: jm.sliding_window(True), TypeError, "size", "True", "integer"),
    "empty_chunk": (lambda: jm.chunked(0), ValueError, "size", "got 0", "at least 1"),
    "open_chunk": (lambda: jm.chunked(None), TypeError, "size", "None", "integer"),
    "negative_prefix": (lambda: jm.prefix(-1), ValueError, "prefix", "-1", "at least 0"),
    "float_ids": (lambda: jm.segments([0.0, 1.0]), TypeError, "q_ids", "float", "integer"),
    "scalar_ids": (lambda: jm.segments([0], 3), ValueError, "kv_ids", "scalar", "(*batch, tokens)"),
    "ragged_ids": (lambda: jm.segments([[0], [0, 1]]), ValueError, "q_ids", "ragged"),
    "pad_ids": (lambda: jm.segments([0], pad_id=[0, 1]), ValueError, "pad_id", "(2,)", "scalar"),
    "no_padding": (jm.padding, ValueError, "kv_valid", "q_lengths"),
    "additive": (lambda: jm.padding([0, -np.inf]), ValueError, "kv_valid", "-inf", "additive"),
    "ids_as_flags": (lambda: jm.padding(q_valid=jnp.array([1, 2])), ValueError, "q_valid", "got 2"),
    "negative_length": (lambda: jm.padding(kv_lengths=[-4]), ValueError, "kv_lengths", "-4"),
    "float_positions": (lambda: jm.causal().with_positions(kv=[0.5]), TypeError, "kv", "integer"),
    "huge_positions": (lambda: jm.causal().with_positions([2**31]), ValueError, "q", "2147483648"),
    "operand": (lambda: jm.causal() & None, TypeError, "&", "NoneType", "Mask"),
    "batches": (
        lambda: (jm.prefix(ids(2)) | jm.prefix(ids(3))).to_array(1, 1),
        ValueError,
        *("(2,)", "(3,)", "broadcast"),
    ),
    "negative_tokens": (lambda: jm.causal().to_array(2, -3), ValueError, "S", "-3", "negative"),
    "traced_tokens": (lambda: jax.jit(jm.causal().plan)(2, 2), TypeError, "T", "Python int"),
    "bias_dtype": (lambda: jm.causal().to_bias(2, 2, jnp.int32), TypeError, "int32", "float"),
    "lowest": (lambda: jm.from_array(jnp.array([[0, -99]])), ValueError, "from_array", "additive"),
    "fraction": (lambda: jm.padding([[1, 0.5]]), ValueError, "kv_valid", "0.5"),
    "nan_flag": (lambda: jm.padding([[1, np.nan]]), ValueError, "kv_valid", "nan"),
    "wide_flag": (lambda: jm.from_array([[2**32 + 1]]), ValueError, "from_array", "4294967297"),
    "no_function": (lambda: jm.from_fn(np.ones(3)), TypeError, "from_fn", "ndarray"),
    "not_bool": (
        lambda: jm.from_fn(lambda b, h, p, r: p - r),
        TypeError,
        "from_fn",
        "int32",
        "bool",
    ),
    "numpy_table": (
        lambda: jm.from_fn(lambda b, h, p, r: ids(4)[r] == 0),
        TypeError,
        *("from_fn", "NumPy", "jnp"),
    ),
    "word_dtype": (lambda: jm.PackedMask(np.ones((1, 1, 2, 1)), 9), TypeError, "float", "uint32"),
    "word_count": (lambda: jm.PackedMask(WORDS, 65), ValueError, "words", "65"),
    "packed_lengths": (lambda: jm.PackedMask(WORDS, 40).to_array(3, 41), ValueError, "40", "41"),
}


@pytest.mark.parametrize("name", BAD_MASKS)
def test_bad_masks(name):
    assert_raises(*BAD_MASKS[name])


def traced(function, *operands, **options):
    return lambda: jax.eval_shape(lambda *x: function(*x, **options), *operands)


QUERY, KEY, VALUE = OPERANDS.values()
BAD_USES = {
    "alibi_heads": (
        lambda: traced(jm.attention, QUERY, KEY, VALUE, score_fn=jm.alibi(8))(),
        ValueError,
        *("alibi", "8", "4"),
    ),
    "no_heads": (lambda: jm.alibi(0), ValueError, "heads", "0"),
    "scores_dim": (traced(jm.masked_scores, QUERY, array(2, 7, 2, 9)), ValueError, "key", "9", "8"),
    "scores_fill": (traced(jm.masked_scores, QUERY, KEY, fill="low"), TypeError, "fill", "low"),
    "weights_option": (traced(jm.attention_weights, QUERY, KEY, sofcap=1), TypeError, "sofcap"),
    "weights_rng": (
        traced(jm.attention_weights, QUERY, KEY, dropout_rate=0.5),
        ValueError,
        "dropout_rng",
    ),
    "scores_rank": (
        traced(jm.apply_mask, array(7), mask=jm.causal()),
        ValueError,
        "scores",
        "(7,)",
    ),
    "scores_batch": (
        traced(jm.apply_mask, array(2, 4, 5, 7), mask=jm.prefix(ids(3))),
        ValueError,
        *("(3,)", "(2,)"),
    ),
    "flags_beyond_the_cache": (
        lambda: jm.preprocess_causal_mask(ids(2, 9), ids(3), 7),
        ValueError,
        *("attention_mask", "9", "7"),
    ),
    "flags_beyond_the_keys": (
        lambda: jm.from_attention_mask(ids(2, 9), ids(3)).to_array(3, 7),
        ValueError,
        *("attention_mask", "9", "7"),
    ),
    "float_cache_positions": (
        lambda: jm.preprocess_causal_mask(ids(2, 7), np.zeros(3), 7),
        TypeError,
        *("cache_positions", "float", "integer"),
    ),
    "integer_result": (
        lambda: jm.preprocess_causal_mask(ids(2, 7), ids(3), 7, jnp.int32),
        TypeError,
        *("int32", "float"),
    ),
}


@pytest.mark.parametrize("name", BAD_USES)
def test_bad_uses_of_the_other_functions(name):
    assert_raises(*BAD_USES[name])

"""Sizes past the limits are refused from their shapes alone, and large ones within them are not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from jaxmask._src.core import limits
from tests.support.errors import array, assert_raises

MILLION = 1_000_000


def attend(query, key=None, mask=jm.causal, function=jm.attention, **options):
    operands = array(*query), *[array(*(key or query))] * (2 if function is jm.attention else 1)
    return jax.eval_shape(lambda *x: function(*x, mask(), **options), *operands)


def traced(action):
    return lambda: jax.eval_shape(action)


def by_pair():
    return jm.causal() & jm.from_fn(lambda b, h, p, r: (p - r) % 3 == 0)


def by_head():
    return ~jm.from_fn(lambda b, h, p, r: p - r == h)


LONG = 1, 4 * MILLION, 1, 8
REFUSED = {
    "queries": (lambda: attend((2**29 + 1, 1, 8), (4, 1, 8)), "query", "536,870,913", "2**29"),
    "keys": (lambda: attend((4, 1, 8), (2**31, 1, 8)), "key", "2,147,483,648", "2**29"),
    "vectors": (lambda: attend((2**15, 2**10, 33, 8)), "query", "1,107,296,256", "2**30"),
    "plan": (lambda: jm.causal().plan(1, 2**40), "S is", "2**29"),
    "one_row": (lambda: jm.causal().to_array(2**31, 0), "T is", "2**29"),
    "explain": (lambda: jm.explain(*[array(2**30, 1, 8)] * 3), "query", "2**29"),
    "to_array": (
        traced(lambda: jm.causal().to_array(2**21, 2**21)),
        "to_array",
        "4.0 TiB",
        "itself",
    ),
    "to_bias": (traced(lambda: jm.causal().to_bias(2**20, 2**20)), "additive", "4.0 TiB", "itself"),
    "pack": (traced(lambda: jm.causal().pack(2**23, 2**23)), "pack", "8.0 TiB", "itself"),
    "bits": (lambda: attend(LONG, mask=by_pair), "from_fn", "1.8 TiB", "segments"),
    "bits_by_head": (lambda: attend((2**20, 16, 8), mask=by_head), "from_fn", "2.0 TiB"),
    "planned_bits": (traced(lambda: by_pair().plan(2**23, 2**23)), "from_fn", "8.0 TiB"),
    "scores": (lambda: attend(LONG, function=jm.masked_scores), "58.2 TiB", "attention()"),
    "weights": (lambda: attend(LONG, function=jm.attention_weights), "58.2 TiB", "attention()"),
    "reference": (lambda: attend(LONG, implementation="reference"), "reference", "58.2 TiB"),
    "capacity": (lambda: jm.KVCache.empty(1, 2**31, 1, 1, "float32"), "cache", "2**29"),
    "cache": (traced(lambda: jm.KVCache.empty(2**9, 2**20, 2, 256, "float32")), "2.0 TiB", "ring"),
}


@pytest.fixture
def one_small_device(monkeypatch):
    monkeypatch.setattr(limits, "_memory", lambda device: 2**28)
    if jax.device_count() > 1:
        pytest.skip("the limits grow with the number of devices")


@pytest.mark.usefixtures("one_small_device")
@pytest.mark.parametrize("name", REFUSED)
def test_no_program_may_pass_the_limits(name):
    action, *parts = REFUSED[name]
    assert_raises(action, ValueError, *parts, "expected at most")


X = np.zeros((2**16, 1, 1), np.float32)
TOO_LARGE_HERE = {
    "to_array": (lambda: jm.causal().to_array(2**15, 2**15), "1.0 GiB"),
    "preprocess": (lambda: jm.preprocess_causal_mask([[1]], np.arange(2**14), 2**14), "1.0 GiB"),
    "pack": (lambda: jm.causal().pack(2**16, 2**16), "0.5 GiB"),
    "bits": (lambda: jm.attention(X, X, X, by_pair(), implementation="blockwise"), "0.5 GiB"),
    "scores": (lambda: jm.masked_scores(X[:2048], X, implementation="reference"), "0.5 GiB"),
    "reference": (lambda: jm.attention(X[:2048], X, X, implementation="reference"), "0.5 GiB"),
    "cache": (lambda: jm.KVCache.empty(1, 2**20, 1, 128, jnp.float32), "1.0 GiB"),
}


@pytest.mark.usefixtures("one_small_device")
@pytest.mark.parametrize("name", TOO_LARGE_HERE)
def test_only_an_eager_call_must_fit_this_machine(name):
    action, size = TOO_LARGE_HERE[name]
    assert_raises(action, ValueError, size, "memory here")
    jax.eval_shape(action)


@pytest.mark.usefixtures("one_small_device")
def test_explain_needs_room_only_for_what_it_makes():
    x = array(*X.shape)
    assert jm.explain(x, x, x, implementation="reference").implementation == "reference"
    assert_raises(lambda: jm.explain(x, x, x, by_pair()), ValueError, "from_fn", "0.5 GiB")


def test_this_machine_says_how_much_memory_it_has():
    assert 2**29 < limits._memory(jax.devices()[0]) < 2**46


@pytest.mark.parametrize(
    ("shape", "mask", "name"),
    [
        ((4, 32_768, 32, 128), jm.causal, "reference"),
        ((1, MILLION, 32, 128), lambda: jm.sliding_window(1024), "blockwise"),  # 2**32 elements.
        ((70_000, 128, 8, 64), jm.causal, "reference"),
        ((1, 2**29, 2, 8), lambda: jm.sliding_window(8), "blockwise"),
        ((1, 2**20, 64, 8), by_pair, "blockwise"),  # All heads share the bits.
        (LONG, lambda: jm.from_fn(lambda b, h, p, r: r % 2 == 0), "blockwise"),
    ],
    ids=["dense_32k", "window_1m", "batch_70k", "both_limits", "shared_bits", "function_of_keys"],
)
def test_large_calls_within_the_limits(shape, mask, name):
    assert attend(shape, mask=mask, implementation=name).shape == shape

"""Whether a call is self-attention, or a step of decoding, never goes by lengths or contents."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxmask as jm
from tests.support import oracle, rules, score_mods
from tests.support.checks import not_interpreted
from tests.support.compiling import quick_jit
from tests.support.decoding import padded, positions_of, slow_without_kernels
from tests.support.layers import (
    FEATURES,
    HEADS,
    KEYS,
    Linen,
    Nnx,
    S,
    T,
    X,
    assert_close,
    both,
    both_if_slow,
    rope,
    takes_positions,
    traced,
    using,
)

slow, exact = pytest.mark.slow, pytest.mark.usefixtures("full_precision")
VALID = np.stack([padded(T, right=1), padded(T, left=2)])
POSITIONS, WINDOW = positions_of(VALID), rules.sliding_window(3)


@both
@pytest.mark.parametrize("keys", [T, S])
@pytest.mark.parametrize("call", [{"valid": VALID}, {"input_positions": POSITIONS}], ids=str)
def test_what_is_for_self_attention_raises_at_any_length(layer, keys, call):
    with pytest.raises(ValueError, match=f"{next(iter(call))} is for self-att.*and {keys} keys"):
        traced(layer(rotary=rope), X, KEYS[:, :keys], **call)


@both
@pytest.mark.parametrize("keys", [T, S])
def test_decoding_a_memory_raises_at_any_length(layer, keys):
    ours = layer()

    def run(params):
        cache = ours.empty_cache(params, (2, S, FEATURES))
        return ours.step(params, cache, X, inputs_k=KEYS[:, :keys])

    with pytest.raises(ValueError, match=r"decode is for self-attention.*decode=False"):
        jax.eval_shape(run, ours.params)


@takes_positions
def test_attention_fn_takes_no_positions_for_a_memory():
    with pytest.raises(ValueError, match="input_positions is for self-attention"):
        traced(using(Nnx, rotary=rope), X, KEYS[:, :T], input_positions=np.arange(T))


@slow
@exact
@both
@pytest.mark.parametrize("is_said", [False, True], ids=["the_same_array", "self_attention"])
def test_the_input_given_twice_is_self_attention(layer, is_said):
    ours = layer(mask=WINDOW.mask(), rotary=rope, self_attention=is_said)
    expected = ours.expected(
        X, WINDOW.with_positions(POSITIONS, POSITIONS).visible(T, T), POSITIONS
    )
    assert_close(ours(X, X.copy() if is_said else X, valid=VALID), expected)


@slow
@exact
def test_a_step_of_one_token_may_take_its_key_from_another_input_as_in_flax():
    def run(layer):
        cache, outs = layer.empty_cache(layer.params, (2, 3, FEATURES)), []
        for n in range(3):
            x, key = X[:, n : n + 1], KEYS[:, n : n + 1]
            cache, out = layer.step(layer.params, cache, x, inputs_k=key)
            outs.append(out)
        return outs

    assert_close(*(quick_jit(lambda flax=flax: run(Linen(flax)))() for flax in (False, True)))


def one_query(layer, visible, turned=False, **options):
    """The oracle for the first token of `X`, as the last query of `KEYS`."""
    p = jax.tree.map(lambda a: np.asarray(a, float), layer.params)
    q, k, v = (
        np.einsum("btf,fhd->bthd", x, p[name]["kernel"]) + p[name]["bias"]
        for name, x in (("query", X[:, :1]), ("key", KEYS), ("value", KEYS))
    )
    if turned:
        q, k = rope(q, np.array([S - 1]), np), rope(k, np.arange(S), np)
    out = oracle.attention(q, k, v, visible, **options).out
    return np.einsum("bthd,hdf->btf", out, p["out"]["kernel"]) + p["out"]["bias"]


REAL = np.stack([padded(S, right=2), padded(S, right=4)])[:, None, None]


@not_interpreted
@both_if_slow
def test_one_query_of_a_padded_memory_is_no_step(
    layer,
    backend,
    on_backend,
    pytestconfig,
):
    if not backend.is_dense:
        slow_without_kernels(backend, pytestconfig)
    (options, tolerance), window = on_backend, rules.sliding_window(6)
    own = {"rotary": rope, "score_fn": jm.alibi(HEADS), "implementation": backend.name}
    attention_fn = jm.attention_fn(window.mask(), **own)
    ours = layer(flax=True, attention_fn=attention_fn, dtype=options["dtype"])
    alibi = score_mods.alibi(4.0 ** -np.arange(1, 5), S - 1)
    expected = one_query(ours, REAL & window.visible(1, S), turned=True, score_fn=alibi)
    assert_close(ours(X[:, :1], KEYS, mask=REAL), expected, tolerance)


@slow
@exact
def test_is_causal_holds_for_one_query():
    ours = using(Nnx)
    assert_close(ours(X[:, :1], KEYS, mask=REAL, is_causal=True), one_query(ours, np.arange(S) < 1))


@slow
@exact
@both
def test_a_step_whose_mask_hides_its_own_slot_keeps_its_position(layer):
    ours, shown = using(layer, WINDOW.mask(), rotary=rope), ~np.isin(np.arange(T), (3, 4))
    expected = ours.expected(X, WINDOW.visible(T, T) & shown, np.arange(T))
    assert_close(ours.decode(X, mask=np.tile(shown, (2, 1, 1, 1))), expected)


@slow
@exact
@both
def test_an_overflow_of_flaxs_cache_gives_nan(layer):
    out = using(layer).decode(X, capacity=T - 2)
    assert np.isfinite(out[:, :-2]).all() and np.isnan(out[:, -2:]).all()


@slow
@exact
def test_an_overflow_of_flaxs_cache_raises_outside_jit():
    module = using(Nnx).module(decode=True)
    module.init_cache((2, 2, FEATURES))
    module.cache_index[...] = jnp.int32(2)
    with pytest.raises(ValueError, match=r"token number 3.*length, 2"):
        module(X[:, :1])


def test_one_query_with_an_array_raises_where_the_module_is_out_of_sight():
    attention_fn, message = jm.attention_fn(WINDOW.mask()), "mask needs the query's position"
    operands = X[:, :1, None], KEYS[:, :, None], KEYS[:, :, None]
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: attention_fn(*operands, mask=REAL))
    jax.eval_shape(lambda: attention_fn(*operands, mask=jm.from_array(REAL)))

    def compiled(*operands, mask, **_):
        return jax.jit(attention_fn)(*operands, mask=mask)

    with pytest.raises(ValueError, match=message):
        Nnx(flax=True, attention_fn=compiled).decode(X)


@slow
@exact
def test_a_view_decodes_through_a_wrapper():
    inner = jm.attention_fn(WINDOW.mask(), implementation="reference")
    ours = Nnx(flax=True, attention_fn=lambda *args, **kwargs: inner(*args, **kwargs))
    view = nnx.view(ours.holding(ours.params), decode=True)
    view.init_cache((2, T, FEATURES))
    step = nnx.jit(lambda view, x: view(x))
    outs = [step(view, X[:, n : n + 1]) for n in range(T)]
    assert_close(np.concatenate(outs, 1), ours.expected(X, WINDOW.visible(T, T)))

"""Both modules with each kind of cache, draft trees, edits and a kept memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxmask as jm
from examples.llama import Rotary
from tests.support import data
from tests.support.errors import assert_raises

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("full_precision")]
X, MEMORY, REAL = data.normal(2, 12, 8), data.normal(2, 7, 8, seed=1), data.holes(2, 7)
assert_close = functools.partial(np.testing.assert_allclose, atol=1e-5)


class Nnx:
    def __init__(self, kind, **options):
        self.layer = jm.nnx.MultiHeadAttention(2, 8, rngs=nnx.Rngs(0), **options)
        if kind is not None:
            self.layer.init_cache((2, 10, 8), **kind)

    def whole(self, *inputs, **given):
        return self.layer(*inputs, decode=False, **given)

    def step(self, *inputs, **given):
        return nnx.jit(lambda layer, x, y: layer(*x, decode=True, **y))(self.layer, inputs, given)

    def edit(self, edit):
        jm.nnx.edit_caches(self.layer, edit)


class Linen:
    def __init__(self, kind, **options):
        self.layer = jm.linen.MultiHeadAttention(2, decode=True, **kind or {}, **options)
        self.variables = self.layer.init(jax.random.key(0), X[:, :10], *[X] * (kind is None))

    def whole(self, *inputs, **given):
        return self.layer.clone(decode=False).apply(self.variables, *inputs, **given)

    def step(self, *inputs, **given):
        apply = jax.jit(functools.partial(self.layer.apply, mutable="cache"))
        out, changed = apply(self.variables, *inputs, **given)
        self.variables |= changed
        return out

    def edit(self, edit):
        self.variables = jm.map_caches(edit, self.variables)


both = pytest.mark.parametrize("module", [Nnx, Linen])
KINDS = [{"pages": 6, "page_size": 4}, {"ring": True, "keep_first": 1}, {"storage": jnp.int8}]


@both
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_draft_tree_and_a_change_of_rows_give_the_whole_pass(module, kind):
    mask = jm.causal() & (jm.sliding_window(4) | jm.prefix(1))
    layer = module(kind, mask=mask, rotary=Rotary(100.0))
    right, tolerance = layer.whole(X), 0.05 if "storage" in kind else 1e-5
    layer.step(X[:, :5])
    out = layer.step(X[:, [11, 5, 10, 6]], parents=np.array([-1, -1, 1, 1]))
    assert_close(out[:, [1, 3]], right[:, 5:7], atol=tolerance)
    layer.edit(lambda cache: cache.keep([0, 1, 0, 1]).take([1, 0]))
    assert_close(layer.step(X[::-1, 7:9]), right[::-1, 7:9], atol=tolerance)


@both
def test_a_memory_is_projected_once_and_moves_with_its_row(module):
    layer = module(None, keeps_memory=True, normalize_qk=True, use_bias=True)
    right = layer.whole(X, MEMORY, mask=jm.padding(REAL))
    assert_close(layer.whole(X, MEMORY, memory_valid=REAL), right)
    assert_close(layer.step(X[:, :9], MEMORY, memory_valid=REAL), right[:, :9])
    layer.edit(lambda cache: cache.take([1, 1, 0]))
    assert_close(layer.step(X[[1, 1, 0], 9:]), np.asarray(right)[[1, 1, 0], 9:])
    assert_close(layer.step(X, MEMORY[:, :3]), layer.whole(X, MEMORY[:, :3]))


@both
def test_rewind_and_keep_leave_a_memory_alone_whose_keys_go_by_index(module):
    options = {"mask": ~jm.prefix(2), "score_fn": lambda s, b, h, i, j: s + 0.3 * j}
    layer = module(None, keeps_memory=True, **options)
    layer.step(X, MEMORY, memory_valid=REAL)
    layer.edit(lambda cache: cache.rewind(2).keep([1, 0, 0]))
    assert_close(layer.step(X), layer.whole(X, MEMORY, memory_valid=REAL))


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ({"mask": jm.causal()}, "query's position"),
        ({"score_fn": jm.alibi(2)}, "query's position"),
        ({"mask": data.holes(12, 7)}, "this call's 1 queries"),
    ],
)
def test_a_kept_memory_refuses_what_needs_the_querys_place(option, words):
    layer = Nnx(None, keeps_memory=True, **option)
    assert_raises(lambda: layer.step(X[:, :1], MEMORY), ValueError, words)


def test_a_view_of_scanned_layers_has_a_cache_for_each():
    stack = nnx.vmap(lambda _: Nnx({"pages": 6, "page_size": 4}).layer)(np.arange(3))
    for capacity in (10, 20):
        cache = nnx.view(stack, decode=True, batch_size=2, max_length=capacity).cache.get_value()
        assert (cache.lengths.shape, cache.key.shape[:3]) == ((3, 2), (3, 6, 4))


def test_the_weights_over_a_kept_memory_have_a_column_for_each_token():
    layer, sown = Nnx(None, keeps_memory=True).layer, []
    for decode in (False, True):
        layer(X, MEMORY, memory_valid=REAL, decode=decode, sow_weights=True)
        sown.append(layer.attention_weights.get_value()[-1])
    assert_close(*sown)


def test_a_request_is_inserted_from_another_model():
    layer, one = Nnx({"pages": 6, "page_size": 4}, mask=jm.causal()), Nnx(None)
    one.layer.init_cache((1, 30, 8))
    one.step(X[:1, :6])
    jm.nnx.edit_caches(layer.layer, lambda cache, other: cache.insert(1, other), one.layer)
    assert_close(layer.step(X[::-1, 6:7])[1], layer.whole(X)[0, 6:7])


@both
def test_refusals(module):
    plain, keeping = module({}), module(None, keeps_memory=True)
    assert_raises(lambda: plain.whole(X, parents=np.arange(12) - 1), TypeError, "decode=True")
    assert_raises(lambda: plain.whole(X, memory_valid=REAL), TypeError, "inputs_k")
    assert_raises(lambda: keeping.whole(X), ValueError, "inputs_k must be given")
    assert_raises(lambda: keeping.step(X, MEMORY, valid=np.ones(12)), TypeError, "valid")
    assert_raises(lambda: module({"pages": 4, "ring": True}), ValueError, "pages", "ring")


def test_a_memory_must_be_given_before_it_is_read():
    assert_raises(lambda: Nnx(None, keeps_memory=True).step(X), ValueError, "first call")
    assert_raises(
        lambda: Nnx({}, keeps_memory=True).layer(X, decode=True), ValueError, "first call"
    )
    assert np.isnan(Nnx({}, keeps_memory=True).step(X)).all()


def test_a_ring_refuses_a_memory_that_it_would_cut_short():
    ring, one = Nnx({"ring": True}, keeps_memory=True), Nnx(None, keeps_memory=True)
    one.step(X[:1], X[:1])
    with pytest.raises(ValueError, match="capacity of 10"):
        jm.nnx.edit_caches(ring.layer, lambda cache, other: cache.insert(0, other), one.layer)


def test_the_model_comes_before_the_edit():
    assert_raises(lambda: jm.nnx.edit_caches(print, Nnx({}).layer), TypeError, "before edit")

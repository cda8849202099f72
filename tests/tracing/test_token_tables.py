"""Functions that look arrays up by a token: by its position, by its index, or refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxmask as jm
from tests.support import index_values
from tests.support.compiling import quick_jit
from tests.support.decoding import slow_without_kernels
from tests.support.index_values import (
    assert_means,
    eager_and_traced,
    in_both_modes,
    in_both_modes_if_slow,
    slow,
    through_a_cache,
)

pytestmark = pytest.mark.not_interpreted

IDS, VALID = np.array([[0, 0, 1, 2, 2, 2]]), np.array([[0, 0, 1, 1, 1, 1]])
X = index_values.operands(np.float32, 6, 6)
DOCUMENTS = {"index": [0, 0, 2, 3, 3.5, 4], "position": [0, 0, 2, 2.5, 4, 5]}
BY = ["index", pytest.param("position", marks=slow)]


def documents(ids, by):
    ids = jnp.asarray(ids)
    return jm.causal() & jm.from_fn(lambda b, h, p, r: ids[b, p] == ids[b, r], by=by)


def documents_by_score(ids, by):
    ids = jnp.asarray(ids)
    return jm.score_fn(lambda s, b, h, i, j: jnp.where(ids[b, i] == ids[b, j], s, -1e4), by=by)


@in_both_modes_if_slow
@pytest.mark.parametrize("ring", [False, pytest.param(True, marks=slow)], ids=["flat", "ring"])
@pytest.mark.parametrize("by", BY)
def test_a_mask_through_a_cache(backend, pytestconfig, by, ring, mode):
    if backend.name == "blockwise":
        slow_without_kernels(backend, pytestconfig)

    def run(x, ids, valid):
        mask = documents(ids, by) & jm.sliding_window(6)
        return through_a_cache(x, valid, mask, prompt=5, ring=ring, implementation=backend.name)

    assert_means(mode(run)(index_values.operands(backend.dtype, 6, 6), IDS, VALID), DOCUMENTS[by])


@slow
@in_both_modes
@pytest.mark.parametrize("ring", [False, True], ids=["flat", "ring"])
@pytest.mark.parametrize("by", BY)
def test_a_score_fn_through_a_cache(backend, by, ring, mode):
    def run(x, ids, valid):
        options = {"score_fn": documents_by_score(ids, by), "implementation": backend.name}
        return through_a_cache(x, valid, jm.sliding_window(6), prompt=5, ring=ring, **options)

    assert_means(mode(run)(index_values.operands(backend.dtype, 6, 6), IDS, VALID), DOCUMENTS[by])


def sown(valid, **options):
    """The weights of a module whose scores are all 0."""
    layer = jm.linen.MultiHeadAttention(1, **options)
    x, key = jnp.zeros((1, 6, 4)), jax.random.key(0)
    found = layer.init(key, x, valid=valid, sow_weights=True, mutable=True)
    return found["intermediates"]["attention_weights"][0]


@slow
@pytest.mark.parametrize("by", BY)
def test_a_module_with_valid(by):
    by_score = {"mask": jm.causal(), "score_fn": documents_by_score(IDS, by)}
    for options in ({"mask": documents(IDS, by)}, by_score):
        got = index_values.means(sown(VALID, **options))
        np.testing.assert_allclose(got[0, 0], DOCUMENTS[by], atol=1e-5)


@slow
def test_a_module_with_traced_valid_never_reads_past_a_table():
    short = IDS[:, :3]
    by_score = {"score_fn": documents_by_score(short, "position")}
    for options in ({"mask": documents(short, "position")}, by_score):
        assert np.isnan(jax.jit(lambda valid, options=options: sown(valid, **options))(VALID)).all()


@slow
def test_a_module_with_valid_refuses_to_guess():
    for options in ({"mask": documents(IDS, None)}, {"score_fn": documents_by_score(IDS, None)}):
        with pytest.raises(ValueError, match="may not be its index"):
            jax.eval_shape(lambda options=options: sown(VALID, **options))


@slow
def test_flaxs_own_cache_has_no_padding_to_skip():
    x = jax.random.normal(jax.random.key(0), (1, 6, 4))
    function = jm.attention_fn(documents(IDS, None), score_fn=documents_by_score(IDS, None))
    ours = nnx.MultiHeadAttention(1, 4, attention_fn=function, rngs=nnx.Rngs(0))
    theirs = nnx.MultiHeadAttention(1, 4, rngs=nnx.Rngs(0))
    ours.init_cache(x.shape)
    steps = [ours(x[:, n : n + 1], decode=True) for n in range(6)]
    visible = np.tri(6, dtype=bool) & (IDS == IDS.T)
    expected = theirs(x, mask=visible[None, None], decode=False)
    np.testing.assert_allclose(jnp.concatenate(steps, 1), expected, atol=1e-5)


def prefill(mask, valid=VALID, **options):
    return jm.KVCache.empty(1, 8, 1, 64, jnp.float32).attend(*X, mask, valid, **options)[0]


@pytest.mark.parametrize("mode", [pytest.param(lambda f: f(), marks=slow), jax.eval_shape])
def test_a_cache_refuses_to_guess(mode):
    with pytest.raises(ValueError, match=r'up by p.*by="index".*by="position"'):
        mode(lambda: prefill(documents(IDS, None)))
    with pytest.raises(ValueError, match=r'up by i.*jaxmask.score_fn\(fn, by=.*"index"'):
        mode(lambda: prefill(None, score_fn=documents_by_score(IDS, None).fn))


LOOKUPS = {
    "keys_alone": lambda t, h, p, r: t[0, r] > 0,
    "a_table_of_pairs": lambda t, h, p, r: t[p, r] > 0,
    "a_row_first": lambda t, h, p, r: t[p - r][r] > 0,
    "blocks": lambda t, h, p, r: t[0, p // 2] > r,
    "take": lambda t, h, p, r: jnp.take(t[0], r) > 0,
    "two_arrays_of_indices": lambda t, h, p, r: t[p[None], r[None]][0] > 0,
    "a_search": lambda t, h, p, r: jnp.searchsorted(t[0], p) > r,
    "a_comparison": lambda t, h, p, r: (t[0] <= r).sum() > p,
    "in_a_branch": lambda t, h, p, r: lax.cond(h > 0, lambda: t[0, r] > 0, lambda: False),
}
PATTERNS = {
    "distances": lambda t, h, p, r: t[h, jnp.clip(p - r, 0, 5)] > 0,
    "gathered_distances": lambda t, h, p, r: t[h[None], abs(p - r)[None]][0] > 0,
    "heads": lambda t, h, p, r: r < t[0, h],
    "unused": lambda t, h, p, r: (t[0, r], r <= p)[1],
}


@pytest.mark.parametrize("name", LOOKUPS | PATTERNS)
def test_what_counts_as_a_lookup_by_one_token(name):
    table, function = jnp.asarray(np.ones((6, 6), np.int32)), (LOOKUPS | PATTERNS)[name]
    mask = jm.from_fn(lambda b, h, p, r: function(table, h, p, r))
    assert bool(mask.lookups.alone) == (name in LOOKUPS)


@slow
def test_positions_of_the_users_own_leave_no_doubt():
    at = np.arange(6)
    assert_means(prefill(documents(IDS, None).with_positions(at, at)), DOCUMENTS["index"])


def test_positions_do_not_move_an_index():
    mask = jm.from_fn(lambda b, h, p, r: p == r, by="index").with_positions([7, 7], [1, 1, 1])
    got = quick_jit(lambda mask: mask.to_array(2, 3))(mask)
    np.testing.assert_array_equal(got[0, 0], [[0, 1, 0], [0, 0, 1]])


def test_a_function_by_index_inside_one_by_position_is_refused():
    inner = jm.score_fn(lambda s, b, h, i, j: s + j, by="index")
    with pytest.raises(ValueError, match="by index, inside one that goes by position"):
        jax.eval_shape(lambda: prefill(None, score_fn=lambda *xs: inner(*xs)))


@pytest.mark.parametrize("make", [jm.from_fn, jm.score_fn])
def test_an_unknown_by_is_named(make):
    with pytest.raises(ValueError, match=r"by must be None or one of.*got 'slot'"):
        make(lambda *xs: xs[0] > 0, by="slot")


@eager_and_traced
@pytest.mark.parametrize(
    ("lookup", "T", "message"),
    [
        (lambda t, b, h, p, r: t[b], 4, "2 entries by b, which runs from 0 to 2"),
        (lambda t, b, h, p, r: t[0, h], 4, "4 entries by h, which runs from 0 to 4"),
        (lambda t, b, h, p, r: t[0, p], 4, "4 entries by p, which runs from 2 to 5"),
        (lambda t, b, h, p, r: jnp.tile(t[0], 2)[p], 8, "8 entries by p, which runs from -2 to 5"),
        (lambda t, b, h, p, r: t[0][r], 4, "4 entries by r, which runs from 0 to 5"),
    ],
    ids=["b", "h", "p", "negative_p", "r"],
)
def test_a_table_that_is_too_short_is_refused(lookup, T, message, mode):
    def dense(table):
        mask = jm.from_fn(lambda *xs: lookup(jnp.asarray(table), *xs).all())
        return mask.to_array(T, 6, batch=3, heads=5)

    with pytest.raises(ValueError, match=message):
        mode(dense)(np.ones((2, 4), bool))


def test_a_score_fns_table_that_is_too_short_is_refused():
    with pytest.raises(ValueError, match=r"score_fn.*5 entries by i.*jnp.clip\(i, 0, 4\)"):
        jm.attention(*X, score_fn=documents_by_score(IDS[:, :5], None))


@slow
@pytest.mark.parametrize("kind", ["mask", "score_fn"])
@pytest.mark.parametrize(("by", "entries"), [("index", 6), ("position", 4)])
def test_a_table_needs_an_entry_for_each_token_in_a_cache(kind, by, entries):
    def run(ids, valid):
        if kind == "mask":
            return prefill(documents(ids, by), valid)
        return prefill(jm.causal(), valid, score_fn=documents_by_score(ids, by))

    assert_means(quick_jit(run)(IDS[:, :entries], VALID), DOCUMENTS[by])
    assert np.isnan(quick_jit(run)(IDS[:, : entries - 1], VALID)).all()
    with pytest.raises(ValueError, match="expected an entry for each"):
        run(IDS[:, : entries - 1], VALID)


def test_a_traced_index_past_a_packed_masks_end_is_not_visible():
    packed = jm.PackedMask(np.full((1, 1, 3, 1), 31, np.uint32), 5)
    read = quick_jit(jax.vmap(lambda i, j: packed[0, 0, i, j]))
    got = read(np.array([2, 3, 0, 0, -3]), np.array([4, 0, 5, -6, -5]))
    np.testing.assert_array_equal(got, [True, False, False, False, True])

"""The edits' refusals and corners, and their memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import jaxmask as jm
import jaxmask.linen
from jaxmask._src.cache import pages
from tests.support import data, oracle, rules
from tests.support.checkpoints import through_orbax
from tests.support.compiling import quick_jit
from tests.support.errors import assert_raises

pytestmark = pytest.mark.usefixtures("on_cpu")
slow = pytest.mark.slow
WINDOW = jm.sliding_window(3)


def values(*rows):
    return np.float32(rows)[..., None, None]


def plain(batch=2, capacity=8, **kind):
    return jm.KVCache.empty(batch, capacity, 1, 1, jnp.float32, **kind)


def paged(pages, batch=2, capacity=8, **kind):
    return jm.PagedKVCache.empty(batch, capacity, 1, 1, "float32", pages=pages, page_size=2, **kind)


def filled(cache, tokens=6):
    x = values(*[range(tokens)] * len(cache.lengths))
    return cache.append(0 * x, x)


def step(cache, *rows, mask=None, **options):
    x = values(*rows)
    out, cache = cache.attend(0 * x, 0 * x, x, jm.causal() if mask is None else mask, **options)
    return out[..., 0, 0], cache


def layers(cache):
    return jax.tree.map(lambda x: jnp.stack([x] * 3), cache)


def drafted():
    return step(plain(), [1, 2], [1, 2], parents=[-1, -1])[1]


REFUSED = {
    "take_range": (lambda: plain().take([0, 2]), ValueError, "2 rows", "[0 2]"),
    "take_bools": (lambda: plain().take([True, False]), TypeError, "integers"),
    "take_scalar": (lambda: plain().take(0), ValueError, "list of row numbers"),
    "reset_numbers": (lambda: plain().reset([0, 1]), TypeError, "bools", "jnp.isin"),
    "reset_shape": (lambda: plain().reset([True] * 3), ValueError, "(2,)", "(3,)"),
    "insert_rows": (lambda: plain().insert(0, plain()), ValueError, "one row"),
    "insert_range": (lambda: plain().insert(2, plain(1)), ValueError, "2 rows"),
    "insert_dtype": (
        lambda: plain().insert(0, jm.KVCache.empty(1, 8, 1, 1, "float16")),
        *(TypeError, "float32, got float16"),
    ),
    "rewind_all": (lambda: filled(plain()).rewind(7), ValueError, "[6 6]", "got [7 7]"),
    "rewind_negative": (lambda: filled(plain()).rewind([0, -1]), ValueError, "from 0"),
    "keep_first_without_ring": (lambda: plain(keep_first=1), ValueError, "ring=True"),
    "keep_first_all": (lambda: plain(ring=True, keep_first=8), ValueError, "below", "8"),
    "storage": (lambda: plain(storage=jnp.int4), ValueError, "jnp.int8", "int4"),
    "no_pages": (lambda: paged(0), ValueError, "pages must be at least 1"),
    "prefix_beyond_the_first": (
        lambda: step(plain(ring=True, keep_first=1), [1], [1], mask=WINDOW | jm.prefix(2)),
        *(ValueError, "sliding_window(7) | prefix(1)"),
    ),
    "no_cache": (lambda: jm.map_caches(lambda x: x, {"a": 1}), ValueError, "without one"),
    "edit_without_return": (lambda: jm.map_caches(print, [plain()]), TypeError, "edit", "NoneType"),
    "other_without_cache": (lambda: jm.map_caches(print, [plain()], [1]), ValueError, "others"),
    "keep_by_row_or_token": (lambda: layers(paged(4)).keep([True, False]), ValueError, "[:, None]"),
    "read_rows": (lambda: plain().read(values([1])), ValueError, "query", "batch (2,)"),
    "rewind_layers": (lambda: layers(paged(4)).rewind([1] * 5), ValueError, "rewind: n", "(5,)"),
    "insert_layers": (lambda: layers(paged(4)).insert(0, plain(1)), ValueError, "layers", "(3, 2)"),
}
REFUSED_AFTER_WORK = {
    "insert_too_long": (lambda: plain(capacity=4).insert(0, filled(plain(1))), ValueError, "of 4"),
    "insert_a_wrapped_ring": (
        lambda: plain().insert(0, filled(plain(1, 4, ring=True))),
        *(ValueError, "[6] tokens, and holds [4]"),
    ),
    "rewind_a_ring": (lambda: filled(plain(2, 4, ring=True)).rewind(5), ValueError, "[4 4]"),
    "window_after_a_rewind": (
        lambda: step(filled(plain(2, 3, ring=True)).rewind(2), [1], [1], mask=WINDOW),
        *(ValueError, "has dropped"),
    ),
    "window_over_an_inserted_hole": (
        lambda: step(
            plain(1, ring=True).insert(0, filled(plain(1, 4, ring=True, keep_first=2))),
            [6],
            mask=jm.sliding_window(4),
        ),
        *(ValueError, "has dropped", "last [2]"),
    ),
    "rewound_ring_in_a_plain_cache": (
        lambda: serialization.from_bytes(
            plain(capacity=16),
            serialization.to_bytes(filled(plain(2, 16, ring=True), 18).rewind(3)),
        ),
        *(ValueError, "keeps 13 of its 15"),
    ),
    "pool": (lambda: filled(paged(5)), ValueError, "5 pages of 2", "row 1"),
    "later_parent": (lambda: plain().positions(2, parents=[1, -1]), ValueError, "earlier"),
    "padding_parent": (lambda: plain().positions(2, [0, 1], parents=[-1, 0]), ValueError, "real"),
    "no_keep": (lambda: step(drafted(), [1], [1]), ValueError, "keep(accepted)"),
    "two_paths": (lambda: drafted().keep([True, True]), ValueError, "one path"),
    "other_length": (lambda: drafted().keep([True]), ValueError, "(2, 2)"),
    "gradient_of_8_bits": (
        lambda: jax.grad(lambda x: plain(storage="int8").attend(x, x, x, None)[0].sum())(
            values([1], [1])
        ),
        *(TypeError, "no derivative"),
    ),
}


@pytest.mark.parametrize(
    "name", [*REFUSED, *(pytest.param(name, marks=slow) for name in REFUSED_AFTER_WORK)]
)
def test_refusals(name):
    assert_raises(*(REFUSED | REFUSED_AFTER_WORK)[name])


def test_a_row_that_gets_no_page_is_flagged_and_a_later_one_is_served():
    @quick_jit
    def run(cache, valid):
        return step(cache, *[[1, 2, 6, 7]] * 3, valid=valid)

    out, cache = run(paged(3, batch=3), np.arange(4) < np.array([[3], [4], [2]]))
    np.testing.assert_allclose(out, [[1, 1.5, 3, 0], [np.nan] * 4, [1, 1.5, 0, 0]])
    assert (cache.overflowed.tolist(), cache.free_pages) == ([False, True, False], 0)


@pytest.mark.parametrize("most", [1, 2, 5])
def test_rows_get_pages_in_turn_and_one_that_does_not_fit_is_passed_over(most):
    needs, free = data.integers(most + 1, 300, 6), data.integers(3 * most, 300, seed=1)
    got = quick_jit(jax.vmap(lambda *row: pages._served(*row, most)))(needs, free)
    for is_served, need in zip(np.transpose(got), needs.T, strict=True):
        np.testing.assert_array_equal(is_served, need <= free)
        free = free - need * is_served


@slow
def test_beams_share_pages_until_they_write_and_the_last_keeps_the_page():
    cache = filled(paged(4, batch=1), 3).take([0, 0, 0])
    assert cache.free_pages == 2
    out, cache = step(cache, [1], [5], [9])
    np.testing.assert_allclose(out.ravel(), [1, 2, 3])
    assert cache.free_pages == 0
    assert cache.reset([True, True, False]).free_pages == 2
    assert cache.rewind(2).free_pages == 3


@slow
def test_traced_rows_out_of_range_are_flagged():
    cache = filled(plain())
    assert jax.jit(jm.KVCache.take)(cache, np.array([-1, 2])).overflowed.tolist() == [False, True]
    after = jax.jit(jm.KVCache.insert)(cache, 5, filled(plain(1), 2))
    assert after.overflowed.all()
    np.testing.assert_array_equal(after.value, cache.value)


@slow
@pytest.mark.parametrize(
    "other",
    [lambda: paged(4, 1, storage="int8"), lambda: plain((), ring=True)],
    ids=["pages", "()"],
)
@pytest.mark.parametrize("cache", [lambda: plain(storage=jnp.float8_e4m3fn), lambda: paged(8)])
def test_a_row_moves_between_kinds_of_cache(cache, other):
    x = values(range(5)).reshape(*other().lengths.shape, 5, 1, 1)
    out, _ = step(cache().insert(1, other().append(0 * x, x)), [3], [2])
    np.testing.assert_allclose(out.ravel(), [3, 2], 1e-6)


@slow
@pytest.mark.parametrize("make", [plain, lambda: paged(6)], ids=["plain", "pages"])
def test_scanned_layers_are_edited_at_once(make):
    def edit(cache):
        return cache.rewind([1, 4]).take([1, 0]).reset([False, True])

    stacked = jax.tree.map(lambda *x: jnp.stack(x), filled(make(), 4), filled(make(), 6))
    out, _ = jax.vmap(lambda cache: step(cache, [8], [8]))(edit(stacked))
    np.testing.assert_allclose(out[..., 0], [[8, 8], [3, 8]])
    assert jax.jit(lambda x: x.rewind(x.lengths - 1))(stacked).lengths.tolist() == [[1, 1]] * 2
    assert_raises(lambda: stacked.rewind(5), ValueError, "rewind: n")


def test_keep_after_a_chain_and_positions_of_a_tree():
    @quick_jit
    def run(cache):
        _, cache = step(cache, [1, 2, 6], [1, 2, 6])
        cache = cache.keep([[1, 1, 0], [1, 0, 0]])
        return step(cache, [3], [3])[0], cache.positions(4, parents=[-1, 0, 0, 2])

    out, positions = run(plain())
    np.testing.assert_allclose(out.ravel(), [2, 2])
    assert positions.tolist() == [[2, 3, 3, 4], [1, 2, 2, 3]]


@pytest.mark.parametrize(
    "rule",
    [
        rules.window(1, 3),
        pytest.param(rules.EVERYTHING, marks=slow),
        pytest.param(rules.chunked(3) | rules.from_fn(lambda b, h, p, r: p + r == 0), marks=slow),
    ],
)
def test_more_queries_than_stored_tokens_read_them_as_attention_does(rule):
    x, bias = data.inputs(np.float32, 9, 5, batch=(2,), heads=2, dim=4), data.normal(1, 2, 9, 5)

    def read(q, k, v):
        return jm.KVCache.empty(2, 7, 1, 4, "float32").append(k, v).read(q, rule.mask(), bias=bias)

    got = quick_jit(lambda *x: (read(*x[:3]), *jax.vjp(read, *x[:3])[1](x[3])))(*x[:4])
    right = oracle.attention(*x[:3], rule.visible(9, 5), bias=bias, d_out=x.d_out)
    for result, expected in zip(got, (right.out, right.dq, right.dk, right.dv), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-5)


@slow
def test_a_row_that_is_replaced_before_keep_stays_whole():
    cache = drafted().insert(1, filled(plain(1))).keep([[0, 1], [1, 1]])
    assert (cache.lengths.tolist(), cache.overflowed.any()) == ([1, 6], False)


EDITS = {
    "attend": lambda cache, x, other: cache.attend(x, x, x, jm.causal())[1],
    "reset": lambda cache, x, other: cache.reset(x[:, 0, 0, 0] > 0),
    "rewind": lambda cache, x, other: cache.rewind(other.lengths),
    "keep": lambda cache, x, other: cache.keep(x[..., 0, 0] > 0),
    "insert": lambda cache, x, other: cache.insert(other.lengths[0], other),
    "take": lambda cache, x, other: cache.take(cache.lengths),
}


@slow
@pytest.mark.parametrize("kind", [{}, {"storage": "int8"}, {"pages": 512}], ids=str)
@pytest.mark.parametrize("name", EDITS)
def test_a_donated_cache_is_edited_in_place(name, kind):
    if (name, "pages" in kind) == ("take", False):
        pytest.skip("rows that change places need a copy")
    cls = jm.PagedKVCache if "pages" in kind else jm.KVCache
    cache = jax.eval_shape(lambda: cls.empty(8, 4096, 2, 128, "float32", **kind))
    other = jax.eval_shape(lambda: jm.KVCache.empty(1, 64, 2, 128, "float32"))
    x = np.zeros((8, 40, 2, 128), np.float32)
    program = quick_jit(EDITS[name], donate_argnums=0).lower(cache, x, other).compile()
    key_bytes = cache.key.size * cache.key.dtype.itemsize
    assert program.memory_analysis().alias_size_in_bytes >= 2 * key_bytes
    assert program.memory_analysis().temp_size_in_bytes < key_bytes / 2


NEW_FORMATS = {
    "pages": (lambda: paged(8), {"page_table"}),
    "8_bits": (lambda: plain(storage="int8"), {"key_scales", "value_scales"}),
    "float8": (
        lambda: plain(storage=jnp.float8_e4m3fn),
        {"key_scales", "value_scales", "exponent_bits"},
    ),
    "first": (lambda: plain(2, 5, ring=True, keep_first=2), {"pinned"}),
}


@slow
@pytest.mark.parametrize("name", NEW_FORMATS)
def test_each_kind_is_stored_and_opens_only_as_its_kind(name, tmp_path):
    make, added = NEW_FORMATS[name]
    cache, version_1 = filled(make()), serialization.to_state_dict(plain()).keys()
    assert serialization.to_state_dict(cache).keys() == version_1 | added
    stored = serialization.to_bytes(cache)
    for restored in (
        serialization.from_bytes(make(), stored),
        through_orbax(cache, make(), tmp_path),
    ):
        np.testing.assert_allclose(step(restored, [9], [9], mask=WINDOW)[0], 6, 1e-6)
    assert_raises(lambda: serialization.from_bytes(plain(), stored), ValueError, "must hold")


@slow
def test_another_keep_first_or_storage_is_refused():
    stored = serialization.to_bytes(filled(plain(2, 5, ring=True, keep_first=2)))
    target = plain(2, 5, ring=True, keep_first=1)
    assert_raises(lambda: serialization.from_bytes(target, stored), ValueError, "keep_first")


@slow
def test_orbax_does_not_convert_float8_to_int8(tmp_path):
    with pytest.raises(ValueError, match="exponent_bits"):
        through_orbax(filled(plain(storage=jnp.float8_e4m3fn)), plain(storage="int8"), tmp_path)


@slow
def test_layers_of_pages_go_into_layers_of_plain_rows():
    cache = layers(plain()).insert(1, layers(filled(paged(3, batch=1))))
    assert cache.lengths.tolist() == [[0, 6]] * 3
    np.testing.assert_array_equal(cache.value[:, 1, :6, 0, 0], [range(6)] * 3)


@slow
def test_a_read_after_padding_is_by_the_last_real_token():
    mask = jm.causal() & jm.segments(np.array([0, 1, 1, 2]))
    out, cache = step(plain(1), [1, 2, 4, 9], mask=mask, valid=[1, 1, 1, 0])
    assert cache.read(values([0]), mask).item() == out[0, 2] == 3


@slow
def test_float8_is_widened_tile_by_tile():
    cache = jax.eval_shape(
        lambda: jm.KVCache.empty(2, 20_000, 1, 64, "float32", storage=jnp.float8_e4m3fn)
    )
    program = jax.jit(lambda cache, q: cache.read(q)).lower(cache, np.zeros((2, 1, 1, 64), "f"))
    assert program.compile().memory_analysis().temp_size_in_bytes < cache.key.size / 2

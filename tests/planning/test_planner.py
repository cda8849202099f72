"""The planner, on tiles small enough to check pair by pair. Only this file uses its insides."""

import functools
import itertools
import math
import operator

import jax
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jaxmask._src.api import plan
from jaxmask._src.core.sizes import Sizes
from jaxmask._src.planning.block_list import TileShape, column_tile, must_check
from jaxmask._src.planning.planner import MAX_RUNS
from jaxmask._src.terms import terms
from jaxmask._src.terms.formula import Formula
from jaxmask._src.terms.terms import parts_of
from tests.support import census, rules
from tests.support.compiling import quick_jit
from tests.support.data import block_indices, documents, holes, integers, patches
from tests.support.strategies import BATCH, HEADS, chosen_blocks, expressions, pair_masks

pytestmark = pytest.mark.usefixtures("on_cpu")

slow, WAYS = pytest.mark.slow, ["by_query", "by_key"]
both_ways = pytest.mark.parametrize("by_key", [False, True], ids=WAYS)


@functools.partial(quick_jit, static_argnums=(1, 2, 3, 4, 5))
def plan_and_follow(mask, batch, heads, T, S, shape):
    """The block list, each row tile's entries in its cursor's order, and how many of them count."""
    block_list = plan.bind(mask, Sizes((batch,), heads, T, S)).block_list(shape)
    most_steps = math.ceil((T if shape.by_key else S) / shape.columns)

    def follow(sequence, head, row):
        def step(cursor, _):
            return block_list.advance((sequence, head), row, cursor), cursor.entry

        _, entries = jax.lax.scan(step, block_list.start((sequence, head), row), length=most_steps)
        return entries, block_list.steps((sequence, head), row)

    rows = batch, heads, block_list.row_tiles
    entries, steps = jax.vmap(follow)(*np.indices(rows).reshape(3, -1))
    return block_list, entries.reshape(*rows, -1), steps.reshape(rows)


def unpack(words):
    """Inside a term, words lie as `(..., columns / 32, rows)`."""
    as_bytes = np.ascontiguousarray(words.mT).view(np.uint8)
    return np.unpackbits(as_bytes, axis=-1, bitorder="little").astype(bool)


class Tiles:
    """A block list beside the truth. Arrays lead with `(batch, heads, row_tiles, column_tiles)`."""

    def __init__(self, rule, T, S, shape, batch=BATCH, heads=HEADS):
        planned = jax.device_get(plan_and_follow(rule.mask(), batch, heads, T, S, shape))
        self.block_list, self.entries, self.steps = planned
        visible = np.broadcast_to(rule.visible(T, S, (batch,), heads), (batch, heads, T, S))
        visible = visible.mT if shape.by_key else visible
        ragged = -visible.shape[2] % shape.rows, -visible.shape[3] % shape.columns
        # What lies beyond the last row or column is hidden.
        visible = np.pad(visible, [(0, 0), (0, 0), (0, ragged[0]), (0, ragged[1])])
        self.padded_shape = visible.shape
        self.pairs = self._split(visible)
        self.some, self.every = self.pairs.any((4, 5)), self.pairs.all((4, 5))
        kinds = census.tile_kinds(self.block_list, self.some.shape[3])
        self.kinds = np.broadcast_to(kinds, self.some.shape)

    def _split(self, pairs):
        rows, columns = self.block_list.shape.rows, self.block_list.shape.columns
        pairs = np.broadcast_to(pairs, self.padded_shape)
        return pairs.reshape(*pairs.shape[:2], pairs.shape[2] // rows, rows, -1, columns).swapaxes(
            3, 4
        )

    def clause_pairs(self, clause):
        spread = clause.map(
            rows=lambda x: x[..., None],
            columns=lambda x: x[..., None, :],
            bits=lambda words: unpack(words)[..., : self.padded_shape[3]],
            band=lambda words: unpack(words).take(range(self.padded_shape[3]), -1, mode="wrap"),
        )
        return self._split(np.asarray(spread.visible(0, np.arange(self.padded_shape[3]))))

    def assert_sound(self):
        assert not self.some[self.kinds == census.SKIPPED].any(), "a visible pair is skipped"
        assert self.every[self.kinds == census.FULL].all(), "a full tile has a hidden pair"
        clauses = [self.clause_pairs(clause) for clause in self.block_list.clauses]
        np.testing.assert_array_equal(np.all(clauses, 0), self.pairs)

        for row, steps in np.ndenumerate(self.steps):
            visited = self.entries[row][:steps]
            assert len(visited) == steps
            columns = column_tile(visited)
            np.testing.assert_array_equal(
                columns, np.flatnonzero(self.kinds[row] != census.SKIPPED)
            )
            is_partial = self.kinds[row][columns] == census.PARTIAL
            np.testing.assert_array_equal(must_check(visited), is_partial)
            for index, pairs in enumerate(clauses):
                unchecked = columns[~must_check(visited, index)]
                # The others may leave to the first clause what it hides too.
                shown = pairs[row] | ~clauses[0][row] if index else pairs[row]
                assert shown[unchecked].all(), f"clause {index} is not checked, but hides"

    def assert_tight(self):
        np.testing.assert_array_equal(self.kinds != census.SKIPPED, self.some)
        np.testing.assert_array_equal(self.kinds == census.FULL, self.every)


@pytest.mark.parametrize("by_key", [False, pytest.param(True, marks=slow)], ids=WAYS)
@settings(max_examples=18)
@given(data=st.data())
def test_random_expressions_are_planned_soundly(by_key, data):
    # Few lengths, so that the small operations which make masks are compiled only once.
    T, S = data.draw(st.sampled_from([(14, 19), (19, 14), (19, 19)]))
    shape = TileShape(data.draw(st.integers(2, 7)), data.draw(st.integers(2, 7)), by_key)
    Tiles(data.draw(expressions(T, S, with_pairs=False)), T, S, shape).assert_sound()


@pytest.mark.parametrize("by_key", [pytest.param(False, marks=slow), True], ids=WAYS)
@settings(max_examples=6)
@given(data=st.data())
def test_random_expressions_with_arrays_and_functions_are_planned_soundly(by_key, data):
    T, S = 70, 100
    combine = data.draw(st.sampled_from([operator.and_, operator.or_]))
    rule = combine(data.draw(pair_masks(T, S)), data.draw(expressions(T, S, max_leaves=3)))
    assume(rule.is_clear(T, S, (BATCH,), HEADS))
    Tiles(rule, T, S, TileShape(data.draw(st.integers(2, 7)), 32, by_key)).assert_sound()


@slow
@both_ways
@settings(max_examples=8)
@given(data=st.data())
def test_random_expressions_with_blocks_are_planned_soundly(by_key, data):
    T, S = 14, 19
    combine = data.draw(st.sampled_from([operator.and_, operator.or_, lambda a, b: ~a & b]))
    rule = combine(data.draw(chosen_blocks(T, S)), data.draw(expressions(T, S, 2, False)))
    shape = TileShape(data.draw(st.integers(2, 7)), data.draw(st.integers(2, 7)), by_key)
    Tiles(rule, T, S, shape).assert_sound()


def chosen(*leading, size, n=3):
    return rules.blocks(block_indices(*leading, 64, 64, size=size, n=n), size)


TIGHT_BLOCKS = {
    "tiles_under_causal": rules.causal() & chosen(BATCH, HEADS, size=8),
    "ragged": chosen(BATCH, 1, size=(3, 5), n=9),
    "beside_a_window": rules.sliding_window(20) | chosen(size=16, n=1),
    "inverse": ~chosen(size=(8, 20)),
    "two": chosen(size=8) | chosen(1, HEADS, size=16, n=1),
}


@both_ways
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[slow] * (n > 1)) for n, x in enumerate(TIGHT_BLOCKS)]
)
def test_blocks_are_planned_exactly(name, by_key):
    tiles = Tiles(TIGHT_BLOCKS[name], 64, 64, TileShape(8, 4, by_key))
    tiles.assert_sound()
    tiles.assert_tight()


@slow
@both_ways
def test_blocks_beside_more_runs_than_a_block_list_can_store(by_key):
    valid = np.arange(tokens := 8 * MAX_RUNS) // 2 % 2 == 0
    listed = rules.blocks(block_indices(tokens, tokens, size=6, n=2), 6)
    rule = rules.padding(valid, q_valid=valid) | listed
    Tiles(rule, tokens, tokens, TileShape(2, 2, by_key), batch=1, heads=1).assert_sound()


@both_ways
@pytest.mark.parametrize("width", [pytest.param(16, marks=slow), 64])
def test_a_function_under_a_window_has_bits_for_the_band_alone(width, by_key):
    rule = rules.from_fn(stripes, np.array([64, 50])) & rules.causal() & rules.window(90, 7)
    tiles = Tiles(rule, 640, 670, TileShape(16, width, by_key), batch=1)
    tiles.assert_sound()
    assert tiles.block_list.clauses[1].words.shape[2] == 19  # 91 keys, and two margins.


TOKENS = 61
PACKED = np.stack(
    [
        documents(20, 3, 1, 26, 11, ids=[9, 2, 70, 5, 0]),
        documents(8, 16, 37, ids=[0, 3, 1]),
        documents(61, ids=[4]),
    ]
)
TIGHT = {
    "causal": (rules.causal(), 45, TOKENS),
    "causal_with_empty_rows": (rules.causal(), TOKENS, 30),
    "window": (rules.window(17, 3, align="top_left"), TOKENS, 45),
    "traced_windows": (rules.sliding_window(np.array([1, 22, -1])), TOKENS, TOKENS),
    "chunks": (rules.chunked(20), TOKENS, TOKENS),
    "lengths": (rules.padding(q_lengths=[33, 61, 8], kv_lengths=[48, 0, 61]), TOKENS, TOKENS),
    "window_and_global_tokens": (rules.sliding_window(20) | rules.prefix(2), TOKENS, TOKENS),
    "shuffled_documents": (rules.segments(PACKED), TOKENS, TOKENS),
    "padded_documents": (rules.causal() & rules.segments(PACKED, pad_id=0), TOKENS, TOKENS),
}


@both_ways
@pytest.mark.parametrize("name", TIGHT)
def test_no_empty_tile_is_visited_and_no_full_one_checked(name, by_key):
    tiles = Tiles(*TIGHT[name], TileShape(8, 4, by_key))
    tiles.assert_sound()
    tiles.assert_tight()


@both_ways
@pytest.mark.parametrize(
    ("ids", "mixed"),
    [([9, -2, 70, 5, 0], []), ([9, -2, 70, 5, 9], [9]), ([9, -2, 70, 5, 9 + 129], [9, 9 + 129])],
    ids=["one_run_each", "recurring", "same_hash"],
)
def test_ids_are_compared_only_in_rows_whose_span_may_hold_others(ids, mixed, by_key):
    ids = documents(19, 4, 1, 29, 11, ids=ids)  # 64 columns make a table of 129 slots.
    tiles = Tiles(rules.segments(ids), 64, 64, TileShape(8, 4, by_key), batch=1, heads=1)
    tiles.assert_sound()
    assert isinstance(tiles.block_list.clauses[1], terms.Equal)
    rows = zip(tiles.entries[0, 0], tiles.steps[0, 0], strict=True)
    compares = [must_check(entries[:steps], 1).any() for entries, steps in rows]
    np.testing.assert_array_equal(compares, np.isin(ids, mixed).reshape(-1, 8).any(1))


def stripes(b, h, p, r, widths):
    return (r + 32 * b) // widths[h] % 2 == p // widths[h] % 2


PATCHES = patches(BATCH, HEADS, 200, 150, size=64)
TIGHT_BITS = {
    "array": (rules.from_array(PATCHES), 200, 150),
    "inverse": (~rules.from_array(PATCHES[0]), 200, 150),
    "function": (rules.from_fn(stripes, np.array([64, 50])), 150, 200),
}


@both_ways
@pytest.mark.parametrize(("name", "width"), [*((x, 32) for x in TIGHT_BITS), ("array", 16)])
def test_bits_are_planned_exactly_for_each_head_and_sequence(name, width, by_key):
    tiles = Tiles(*TIGHT_BITS[name], TileShape(16, width, by_key))
    tiles.assert_sound()
    tiles.assert_tight()


@both_ways
def test_bits_are_planned_exactly_however_many_runs_they_have(by_key):
    lengths = 40, 32 * (4 * MAX_RUNS + 1)
    rule = rules.from_fn(stripes, np.array([32, 48]))
    tiles = Tiles(rule, *(lengths[::-1] if by_key else lengths), TileShape(16, 32, by_key))
    tiles.assert_sound()
    tiles.assert_tight()


@both_ways
def test_absent_tokens_do_not_widen_their_tiles(by_key):
    at = np.where(np.arange(TOKENS) % 4 == 1, -1, np.arange(TOKENS))
    rule = rules.window(12, 12).with_positions(at, at)
    Tiles(rule, TOKENS, TOKENS, TileShape(8, 4, by_key)).assert_tight()


@both_ways
def test_more_clauses_than_an_entry_has_bits(by_key):
    rule = rules.causal() & rules.padding(np.arange(TOKENS) != 9, q_valid=np.arange(TOKENS) != 50)
    for length in (56, 48, 3):
        rule &= rules.segments(documents(length, TOKENS - length))
    Tiles(rule, TOKENS, TOKENS, TileShape(4, 4, by_key)).assert_sound()


@pytest.mark.parametrize("runs", [MAX_RUNS, MAX_RUNS + 1, 2 * MAX_RUNS - 1])
@both_ways
def test_more_runs_than_a_block_list_can_store(runs, by_key):
    tile = np.arange(8 * MAX_RUNS) // 2
    valid = np.stack([(tile % 2 == 0) & (tile < 2 * runs), *holes(BATCH - 1, len(tile))])
    rule = rules.padding(valid, q_valid=valid)
    tiles = Tiles(rule, len(tile), len(tile), TileShape(2, 2, by_key), heads=1)
    tiles.assert_sound()
    if runs <= MAX_RUNS:
        np.testing.assert_array_equal(tiles.kinds[0] != census.SKIPPED, tiles.some[0])


@pytest.mark.slow
def test_a_matrix_of_tiles_too_large_to_classify_at_once():
    tokens = 2100
    rule = rules.causal() & rules.segments(np.sort(integers(9, tokens)))
    Tiles(rule, tokens, tokens, TileShape(1, 1), batch=1, heads=1).assert_tight()


@pytest.mark.parametrize("lengths", [(5, 8), (8, 5)])
def test_unions_of_spans_that_reach_an_end_are_exact_both_ways(lengths):
    T, S = lengths
    anchored = [
        rules.causal(),
        rules.window(1, None),
        rules.prefix(np.array([0, 3])),
        rules.padding(q_lengths=2),
        rules.causal() & rules.padding(kv_lengths=np.array([4, 1])),
        rules.window(None, 2) & rules.window(1, None),
    ]
    unions = [a | b for a, b in itertools.combinations(anchored, 2)]

    def both_ways(mask):
        seen = plan.bind(mask, Sizes((2,), 1, T, S))
        return terms.dense(seen.by_query, T, S), terms.dense(seen.by_key, S, T).mT

    got = quick_jit(lambda masks: [*map(both_ways, masks)])([rule.mask() for rule in unions])
    for rule, views in zip(unions, got, strict=True):
        for view in views:
            assert (np.asarray(view) == rule.visible(T, S)).all(), rule


def neighbours(b, h, p, r):
    return (abs(p // 16 - r // 16) <= 1) & (abs(p % 16 - r % 16) <= 2 + h)


@both_ways
@pytest.mark.usefixtures("always_tiled")
def test_a_formula_skips_the_tiles_that_it_hides(by_key):
    rule = rules.from_fn(neighbours) & rules.segments(np.arange(96) // 64)
    tiles = Tiles(rule, 96, 96, TileShape(2, 2, by_key))
    assert parts_of(tiles.block_list.clauses, Formula)
    tiles.assert_sound()
    tiles.assert_tight()

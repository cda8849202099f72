"""Random sequences of all operations, on every kind of cache, against a list for each row."""

import copy
import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxmask as jm
from tests.support import data, oracle
from tests.support.compiling import quick_jit

pytestmark = pytest.mark.usefixtures("on_cpu", "always_tiled")
slow = pytest.mark.slow

BATCH, T, DIM, WINDOW, VOCABULARY = 3, 4, 4, 3, 50
QUERIES = data.normal(VOCABULARY, 2, DIM)
# Each vector is -1, 0 or 1 times a number, which 8 bits hold exactly.
KEYS, VALUES = (data.integers(3, 2, VOCABULARY, 1, DIM) - 1) * data.normal(2, VOCABULARY, 1, 1)
KEYS, VALUES = np.float32(KEYS), np.float32(VALUES)
BIAS = data.normal(1, 1, 1, 200)  # By index, which so shows in the results.
KINDS = {
    "plain": {"capacity": 13},
    "ring": {"capacity": 5, "ring": True},
    "ring_with_first": {"capacity": 8, "ring": True, "keep_first": 2},
    "short_ring": {"capacity": 3, "ring": True},
    "pages": {"capacity": 14, "pages": 15, "page_size": 3},
    "int8": {"capacity": 13, "storage": jnp.int8},
    "fp8_ring": {"capacity": 6, "ring": True, "keep_first": 1, "storage": jnp.float8_e4m3fn},
    "int8_pages": {"capacity": 12, "pages": 9, "page_size": 4, "storage": jnp.int8},
}


def empty(batch, capacity, **kind):
    cls = jm.PagedKVCache if "pages" in kind else jm.KVCache
    return cls.empty(batch, capacity, 1, DIM, jnp.float32, **kind)


@dataclasses.dataclass
class Row:
    tokens: list = dataclasses.field(default_factory=list)  # Pairs of an id and an index.
    appended: int = 0
    dropped: set = dataclasses.field(default_factory=set)  # The positions that a ring lacks.
    failed: bool = False


class Lists:
    def __init__(self, capacity, ring=False, keep_first=0, **_):
        self.capacity, self.ring, self.first = capacity, ring, keep_first
        self.rows = [Row() for _ in range(BATCH)]

    def mask(self):
        if not self.ring:
            return jm.causal()
        return jm.sliding_window(WINDOW) | (jm.prefix(self.first) & jm.causal())

    def visible(self, position):
        start = position - WINDOW + 1 if self.ring else 0
        return [n for n in range(position + 1) if n >= start or n < self.first]

    def result(self, query, tokens):
        """Of a query that belongs to the last of `tokens`."""
        ids, indices = np.array([tokens[n] for n in self.visible(len(tokens) - 1)]).T
        operands = QUERIES[[query]], KEYS[ids], VALUES[ids]
        return oracle.attention(*operands, bias=BIAS[0][..., indices]).out[0]

    def append(self, row, ids, valid):
        new = [(x, row.appended + n) for n, x in enumerate(ids) if valid[n]]
        row.failed |= not self.ring and len(row.tokens) + len(new) > self.capacity
        if not row.failed:
            row.tokens, row.appended = row.tokens + new, row.appended + len(ids)
            self.drop_oldest(row)

    def drop_oldest(self, row):
        row.dropped |= {*range(self.first, len(row.tokens) - self.capacity + self.first)}

    def attend(self, row, ids, valid, parents):
        before, first, paths = row.tokens, row.appended, []
        row.failed |= any(valid) and not row.dropped.isdisjoint(self.visible(len(before)))
        self.append(row, ids, valid)
        for n, parent in enumerate(parents):
            paths.append([*(before if parent < 0 else paths[parent]), (ids[n], first + n)])
        out = [self.result(x, path) * real for x, path, real in zip(ids, paths, valid, strict=True)]
        return np.array(out) * (np.nan if row.failed else 1)

    def read(self, row, query):
        if row.failed or not row.dropped.isdisjoint(self.visible(len(row.tokens) - 1)):
            return np.full((1, 2, DIM), np.nan)
        return self.result(query, row.tokens)[None] if row.tokens else np.zeros((1, 2, DIM))

    def rewind(self, row, n):
        length = len(row.tokens) - n
        if row.failed or n == 0:
            return
        row.failed = length < 0 or (length in row.dropped and not 0 < length == self.first)
        if not row.failed:
            is_known = length not in row.dropped
            row.appended = row.tokens[length][1] if is_known else row.tokens[length - 1][1] + 1
            self.cut(row, length)

    def cut(self, row, length):
        row.tokens, row.dropped = row.tokens[:length], {n for n in row.dropped if n < length}

    def keep(self, row, ids, accepted):
        if row.failed:
            return
        first = row.appended - T
        start = sum(index < first for _, index in row.tokens)
        is_certain = any(n not in row.dropped and i <= first for n, (_, i) in enumerate(row.tokens)
                         if n > max(row.dropped, default=-1))  # fmt: skip
        row.failed = max(row.dropped, default=-1) >= max(len(row.tokens) - T, 0) and not is_certain
        if not row.failed:
            self.cut(row, start)
            row.appended = first
            self.append(row, kept := [ids[n] for n in np.flatnonzero(accepted)], [True] * len(kept))


@functools.partial(quick_jit, static_argnums=0)
def call(method, cache, *args, **options):
    """Slots without a token, and free pages, hold NaN."""
    is_used = cache.indices >= 0
    if cache.page_table is not None:
        pages, size = cache.key.shape[:2]
        table = jnp.where(cache.page_table < 0, pages, cache.page_table)
        of_rows = is_used.reshape(*table.shape, size)
        is_used = jnp.zeros((pages, size), bool).at[table].max(of_rows, mode="drop")
    names = ("key", "value") if cache.key_scales is None else ("key_scales", "value_scales")
    spoiled = {name: jnp.where(is_used.T, getattr(cache, name).T, jnp.nan).T for name in names}
    return getattr(dataclasses.replace(cache, **spoiled), method)(*args, **options)


class Run:
    def __init__(self, kind, rng):
        self.cache, self.lists, self.rng = empty(BATCH, **kind), Lists(**kind), rng
        self.rows = self.lists.rows

    def _tokens(self, *shape):
        return self.rng.integers(VOCABULARY, size=shape), self.rng.random(shape) < 0.75

    def _attend(self, ids, valid, parents, /, **tree):
        given = QUERIES[ids], KEYS[ids], VALUES[ids], self.lists.mask(), valid
        out, self.cache = call("attend", self.cache, *given, bias=BIAS, **tree)
        right = [*map(self.lists.attend, self.rows, ids, valid, parents)]
        np.testing.assert_allclose(out, right, atol=1e-5)

    def attend(self):
        ids, valid = self._tokens(BATCH, T)
        latest = np.maximum.accumulate(np.where(valid, np.arange(T), -1), 1)
        self._attend(ids, valid, np.pad(latest, [(0, 0), (1, 0)], constant_values=-1)[:, :-1])

    def append(self):
        ids, valid = self._tokens(BATCH, T)
        self.cache = call("append", self.cache, KEYS[ids], VALUES[ids], valid)
        for arguments in zip(self.rows, ids, valid, strict=True):
            self.lists.append(*arguments)

    def draft(self):
        ids, valid = self._tokens(BATCH, T)
        choices = [[[-1, *np.flatnonzero(real[:n])] for n in range(T + 1)] for real in valid]
        chosen = np.array([[self.rng.choice(x) for x in row] for row in choices])
        parents, accepted = chosen[:, :T], np.zeros((BATCH, T), bool)
        self._attend(ids, valid, parents, parents=parents)
        for row, node in enumerate(chosen[:, T]):
            while node >= 0:
                accepted[row, node], node = True, parents[row, node]
        self.cache = call("keep", self.cache, accepted)
        for arguments in zip(self.rows, ids, accepted, strict=True):
            self.lists.keep(*arguments)

    def read(self):
        ids, _ = self._tokens(BATCH)
        out = call("read", self.cache, QUERIES[ids][:, None], self.lists.mask(), bias=BIAS)
        np.testing.assert_allclose(out, [*map(self.lists.read, self.rows, ids)], atol=1e-5)

    def take(self):
        rows = self.rng.integers(BATCH, size=BATCH)
        self.cache = call("take", self.cache, rows)
        self.rows = [copy.deepcopy(self.rows[n]) for n in rows]

    def reset(self):
        rows = np.array([row.failed or self.rng.random() < 0.2 for row in self.rows])
        self.cache = call("reset", self.cache, rows)
        self.rows = [Row() if is_reset else x for x, is_reset in zip(self.rows, rows, strict=True)]

    def rewind(self):
        counts = np.array([self.rng.integers(min(len(row.tokens) + 2, 5)) for row in self.rows])
        self.cache = call("rewind", self.cache, counts)
        for arguments in zip(self.rows, counts, strict=True):
            self.lists.rewind(*arguments)

    def insert(self):
        (ids, valid), place = self._tokens(1, 11), self.rng.integers(BATCH)
        other = call("append", empty(1, 20), KEYS[ids], VALUES[ids], valid)
        self.cache, self.rows[place] = call("insert", self.cache, place, other), Row()
        self.lists.append(self.rows[place], ids[0], valid[0])

    def check(self):
        assert self.cache.overflowed.tolist() == [row.failed for row in self.rows]
        counts = np.transpose([self.cache.lengths, self.cache.appended]).tolist()
        for got, row in zip(counts, self.rows, strict=True):
            assert row.failed or got == [len(row.tokens), row.appended]
        if self.cache.page_table is not None:
            needed = -(-np.asarray(self.cache.lengths) // self.cache.key.shape[1])
            np.testing.assert_array_equal((np.asarray(self.cache.page_table) >= 0).sum(1), needed)


OPERATIONS = "attend", "attend", "append", "draft", "read", "take", "reset", "rewind", "insert"


@pytest.mark.parametrize(
    "kind",
    [pytest.param(x, marks=[slow] * (x not in ("ring_with_first", "int8_pages"))) for x in KINDS],
)
@settings(max_examples=25)
@given(st.lists(st.sampled_from(OPERATIONS), min_size=10, max_size=25), st.integers(0, 2**32))
def test_every_row_is_its_list_of_tokens(kind, operations, seed):
    run = Run(KINDS[kind], np.random.default_rng(seed))
    for operation in (*operations, "attend"):
        getattr(run, operation)()
        run.check()

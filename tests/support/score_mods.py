"""What each `score_fn` means, in NumPy.

A `ScoreMod` makes both the real function and the values and gradients that it must give.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxmask as jm
from tests.support.data import normal


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["tables"],
    meta_fields=["formula", "lookups", "built_in"],
)
@dataclasses.dataclass(frozen=True)
class ScoreMod:
    """`formula(numpy, s, i, j, *values)`, each value being `table[lookup(b, h, i, j)]`."""

    formula: Callable
    tables: tuple[np.ndarray, ...] = ()
    lookups: tuple[Callable, ...] = ()
    built_in: Callable | None = None  # Makes jaxmask's own function for this formula.

    def score_fn(self):
        if self.built_in:
            return self.built_in()
        tables = [jnp.asarray(table) for table in self.tables]
        return lambda s, b, h, i, j: self.formula(jnp, s, i, j, *self._read(tables, b, h, i, j))

    def apply(self, scores):
        formula, arguments = self._dense(scores)
        return formula(*arguments)

    def pull_back(self, scores, d_changed):
        """The gradients of the scores and of the tables."""
        with np.errstate(invalid="ignore"):
            d_scores, *d_values = (
                np.where(d_changed == 0, 0, d_changed * slope) for slope in self.slopes(scores)
            )
        return d_scores, self.sum_into_tables(d_values)

    def slopes(self, scores, step=1e-6):
        """Each pair's central differences: by its score, and by its value from each table."""
        formula, arguments = self._dense(scores)

        def moved(n, by):
            return formula(*arguments[:n], arguments[n] + by, *arguments[n + 1 :])

        with np.errstate(invalid="ignore"):
            return [(moved(n, step) - moved(n, -step)) / (2 * step) for n in range(len(arguments))]

    def sum_into_tables(self, pairs):
        """For each table, adds up an array of pairs by the entries that they read."""
        sums = []
        for table, at, values in zip(self.tables, self.lookups, pairs, strict=True):
            read = np.arange(table.size).reshape(table.shape)[at(*_indices(values.shape))]
            read = np.broadcast_to(read, values.shape).ravel()
            sums.append(np.bincount(read, values.ravel(), table.size).reshape(table.shape))
        return tuple(sums)

    def _read(self, tables, *indices):
        return [table[at(*indices)] for table, at in zip(tables, self.lookups, strict=True)]

    def _dense(self, scores):
        b, h, i, j = _indices(scores.shape)

        def formula(s, *values):
            with np.errstate(invalid="ignore", divide="ignore"):
                return self.formula(np, s, i, j, *values)

        tables = [np.asarray(table, np.float64) for table in self.tables]
        return formula, [scores, *self._read(tables, b, h, i, j)]


def _indices(shape):
    *batch, heads, T, S = shape
    b = np.arange(math.prod(batch)).reshape(*batch, 1, 1, 1)
    return b, *np.ogrid[:heads, :T, :S]


def _gated(numpy, s, i, j, of_head, of_query, of_key):
    return s * (1 + of_head / 4) + of_query * of_key / 2 + numpy.where(i > j, of_key, s / 8)


_GATED_LOOKUPS = lambda b, h, i, j: h, lambda b, h, i, j: (b, h, i), lambda b, h, i, j: (b, j)


def gated(batch, heads, T, S, seed=0):
    """Reads a value for each head, each query and each key. It does not commute with a bias."""
    tables = normal(heads, seed=seed), normal(batch, heads, T, seed=seed + 1), normal(batch, S)
    return ScoreMod(_gated, tables, _GATED_LOOKUPS)


def relative_table(heads, reach):
    """T5's kind: a lookup by query and key together."""
    lookups = (lambda b, h, i, j: (h, (j - i).clip(-reach, reach) + reach),)
    return ScoreMod(lambda _, s, i, j, value: s + value, (normal(heads, 2 * reach + 1),), lookups)


def grid_table(heads, width, reach):
    """Swin's kind: by how many rows and columns of an image a key lies from the query."""

    def lookup(b, h, i, j):
        down, across = j // width - i // width, j % width - i % width
        return down.clip(-reach, reach) + reach, across + width - 1, h

    table = normal(2 * reach + 1, 2 * width - 1, heads)
    return ScoreMod(lambda _, s, i, j, value: s + value, (table,), (lookup,))


def both_tables(heads):
    first, second = relative_table(heads, 40), grid_table(heads, 9, 4)
    tables, lookups = first.tables + second.tables, first.lookups + second.lookups
    return ScoreMod(lambda _, s, i, j, *values: s + sum(values), tables, lookups)


WAVES = ScoreMod(lambda numpy, s, i, j: s + numpy.sin(s + (i - j) / 8) * numpy.cos(i + j + 0.0))
# An array that is no table of entries.
NOT_FUSED = ScoreMod(
    lambda numpy, s, i, j: numpy.tanh(s[..., None] * numpy.arange(1.0, 3.0)).sum(-1)
)


def alibi(slopes, shift, **options):
    """`shift` is what `jm.alibi(len(slopes), **options)` must add to a query's index."""

    def formula(_, s, i, j):
        return s - np.reshape(slopes, (-1, 1, 1)) * abs(i + shift - j)

    return ScoreMod(formula, built_in=lambda: jm.alibi(len(slopes), **options))


def every_option(batch, heads, T, S):
    """All of attention's options that change scores or weights."""
    lead = [1] * (batch == heads > 1)  # Or else the bias could be read as one for each sequence.
    return {
        "scale": 0.15,
        "softcap": 3.0,
        "bias": normal(*lead, heads, T, S),
        "score_fn": gated(batch, heads, T, S),
        "sinks": 2 + normal(heads),
        "dropout_rate": 0.25,
        "dropout_rng": jax.random.key(1),
    }

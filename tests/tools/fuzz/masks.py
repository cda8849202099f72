"""Draws mask expressions whose edges fall all over the tiles."""

import numpy as np

from tests.support import data, rules


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def _stripes(b, h, p, r, periods):
    return (p - r + b) % periods[h] < 3


def _blocks(b, h, p, r, size):
    return (p // size - r // size + h) % 3 == 0


def _slope(b, h, p, r, reach):
    return abs((p // 2).clip(0, 4 * reach) - r) <= reach + b


def _square(b, h, p, r, width, reach):
    maximum = p.__array_namespace__().maximum
    return maximum(abs(p % width - r % width), abs(p // width - r // width)) <= reach


def _cube(b, h, p, r, width, reach):
    numpy = p.__array_namespace__()
    dx, dy, dz = (p // width**axis % width - r // width**axis % width for axis in range(3))
    return numpy.minimum(numpy.minimum(-abs(dx), -abs(dy)), -abs(dz)) >= -reach


def _looked_up(b, h, p, r, flags):
    return flags[b, r % flags.shape[1]] | (p == r)


def _of_keys(b, h, p, r, period):
    return r // period % 2 == 0


class Masks:
    """Each of the kinds in `LEAVES` is a method that gives a `rules.Rule`."""

    LEAVES = (
        *("causal", "window", "sliding_window", "chunked", "prefix", "lengths", "holes"),
        *("documents", "scattered_ids", "array", "function", "attention_mask", "blocks"),
    )

    def __init__(self, rng, T, S, batch, heads):
        self.rng, self.T, self.S, self.batch, self.heads = rng, T, S, batch, heads
        self.longest = max(T, S)

    def clear(self, draw):
        """Draws until a rule's parts agree on where the queries are. jaxmask refuses the others."""
        while not (rule := draw()).is_clear(self.T, self.S, self.batch, self.heads):
            pass
        return rule

    def expression(self, leaves):
        if leaves == 1:
            rule = getattr(self, pick(self.rng, *self.LEAVES, "causal", "function"))()
        else:
            first = self._integer(1, leaves - 1)
            left, right = self.expression(first), self.expression(leaves - first)
            rule = left & right if self._chance(0.6) else left | right
        if self._chance(0.1):
            rule = ~rule
        if self._chance(0.1):
            q, kv = self._positions(self.T), self._positions(self.S)
            rule = rule.with_positions(*pick(self.rng, (q, kv), (q, None), (None, kv)))
        return rule

    def banded(self, leaves, widest):
        """An expression within a fixed band about the diagonal, at most `widest` keys across."""
        width = self._integer(0, widest - 1)
        right = pick(self.rng, 0, self._integer(-1, width))
        rule = rules.window(width - right, right, **self._alignment())
        return rule if leaves == 1 else rule & self.expression(leaves - 1)

    def padded(self, rule):
        """`rule` with some tokens marked as padding, and which queries and keys are real."""
        q_real, kv_real = self._flags(self.T), self._flags(self.S)
        way = pick(self.rng, "flags", "lengths", "pad_id", "positions")
        if way == "flags":
            rule &= rules.padding(kv_real, q_valid=q_real)
        elif way == "lengths":
            q_lengths, kv_lengths = (self._size(n // 3, n) for n in (self.T, self.S))
            rule &= rules.padding(q_lengths=q_lengths, kv_lengths=kv_lengths)
            q_real = np.arange(self.T) < np.expand_dims(q_lengths, -1)
            kv_real = np.arange(self.S) < np.expand_dims(kv_lengths, -1)
        elif way == "pad_id":
            q_ids, kv_ids = self._document_ids()
            q_ids, kv_ids = np.where(q_real, q_ids, -1), np.where(kv_real, kv_ids, -1)
            rule &= rules.segments(q_ids, kv_ids, pad_id=-1)
        else:
            q, kv = (np.where(real, np.cumsum(real, -1) - 1, -1) for real in (q_real, kv_real))
            rule = rule.with_positions(np.where(q_real, q + max(self.S - self.T, 0), -1), kv)
        return rule, q_real, kv_real

    def causal(self):
        return rules.causal(**self._alignment())

    def window(self):
        left, right = (
            pick(self.rng, None, 0, *[self._size(-1, self.longest // 2)] * 3) for _ in "lr"
        )
        return rules.window(left, right, **self._alignment())

    def sliding_window(self):
        return rules.sliding_window(self._size(1, self.longest))

    def chunked(self):
        return rules.chunked(self._size(1, self.longest))

    def prefix(self):
        return rules.prefix(self._size(0, self.S))

    def lengths(self):
        lengths = {"q_lengths": self._size(0, self.T), "kv_lengths": self._size(0, self.S)}
        return rules.padding(**self._some_of(lengths))

    def holes(self):
        flags = {"q_valid": self._flags(self.T), "kv_valid": self._flags(self.S)}
        return rules.padding(**self._some_of(flags))

    def documents(self):
        q_ids, kv_ids = self._document_ids()
        ids = [kv_ids] if self.T == self.S else [q_ids, kv_ids]
        return rules.segments(*ids, pad_id=pick(self.rng, None, None, 0, 2))

    def scattered_ids(self):
        names = pick(self.rng, [0, 1, 2], [-7, 2**31 - 1, 0], [0, 2**32, 1])
        ids = (self._runs(n, names, pick(self.rng, 3, 8, n)) for n in (self.T, self.S))
        return rules.segments(*ids, pad_id=pick(self.rng, None, 0))

    def array(self):
        shape = [n if self._chance(0.5) else 1 for n in (*self.batch, self.heads)]
        shape += [n if self._chance(0.85) else 1 for n in (self.T, self.S)]
        size, seed = self._integer(1, self.longest), self._integer(0, 999)
        return rules.from_array(data.patches(*shape, size=size, seed=seed))

    def function(self):
        def number(least, most):
            return np.int32(self._integer(least, most))

        periods = self.rng.integers(1, 2 * self.S + 1, self.heads, np.int32)
        flags = data.holes(np.prod(self.batch, dtype=int), self.S, seed=number(0, 999))
        choices = (
            (_stripes, periods),
            (_blocks, number(1, self.longest // 2)),
            (_slope, number(1, self.longest // 2)),
            (_square, number(2, 30), number(0, 6)),
            (_cube, number(3, 9), number(0, 3)),
            (_looked_up, flags),
            (_of_keys, number(1, self.S)),
        )
        return rules.from_fn(*pick(self.rng, *choices))

    def blocks(self):
        leading = [n if self._chance(0.5) else 1 for n in (*self.batch, self.heads)]
        size = tuple(pick(self.rng, 1, 64, self._integer(1, n // 2)) for n in (self.T, self.S))
        drawn = {"n": self._integer(1, 6), "seed": self._integer(0, 999)}
        return rules.blocks(data.block_indices(*leading, self.T, self.S, size=size, **drawn), size)

    def attention_mask(self):
        if len(self.batch) != 1:
            return self.causal()
        known = self._integer(1, self.S)
        flags = np.broadcast_to(self._flags(known), (*self.batch, known)).astype(np.int64)
        first = self._integer(0, self.S - self.T)
        return rules.from_attention_mask(flags, first + np.arange(self.T))

    def _chance(self, probability):
        return self.rng.random() < probability

    def _integer(self, least, most):
        """Half of them lie at or beside a multiple of 32, where words and tiles end."""
        number = self.rng.integers(least, max(least, most) + 1)
        at_edge = 32 * round(number / 32) + self.rng.integers(-1, 2)
        return int(at_edge if self._chance(0.5) and least <= at_edge <= most else number)

    def _per_row(self, draw):
        """One draw for the whole batch, or one for each sequence, or for each of its last dim."""
        shape = pick(self.rng, (), self.batch, self.batch, self.batch[-1:])
        rows = np.array([draw() for _ in np.ndindex(shape)])
        return rows.reshape(shape + rows.shape[1:])

    def _size(self, least, most):
        if self._chance(0.5):
            return self._integer(least, most)
        return self._per_row(lambda: self._integer(least, most))

    def _alignment(self):
        return {"align": "top_left"} if self._chance(0.25) else {}

    def _some_of(self, arguments):
        dropped = pick(self.rng, None, *arguments)
        return {name: value for name, value in arguments.items() if name != dropped}

    def _run_index(self, tokens, runs):
        starts = np.sort([self._integer(0, tokens) for _ in range(runs - 1)])
        return np.searchsorted(starts, np.arange(tokens), side="right")

    def _runs(self, tokens, values, runs):
        return self._per_row(lambda: self.rng.choice(values, runs)[self._run_index(tokens, runs)])

    def _document_ids(self):
        count = self._integer(1, 6)
        ids = self._per_row(lambda: self._run_index(self.longest, count))
        return ids[..., -self.T :], ids[..., -self.S :]

    def _flags(self, tokens):
        return self._runs(tokens, [True, True, True, False], pick(self.rng, 3, 6, tokens))

    def _positions(self, tokens):
        """Ascending runs that restart or jump. Those below zero are absent."""
        shifts = np.arange(-(tokens // 2), self.longest // 2 + 1)
        return np.arange(tokens) + self._runs(tokens, shifts, self._integer(1, 4))

"""What each mask means, in NumPy.

The constructors take jaxmask's arguments and give a `Rule`, which makes both the real mask and
the dense array that it must equal:

    rule = rules.causal() & rules.segments([0, 0, 1])
    rule.mask(), rule.visible(3, 3)
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import jaxmask as jm


class Unclear(Exception):
    """A mask's parts disagree on where the queries are, and jaxmask must refuse it."""


class Grid(NamedTuple):
    """Sizes, and any positions that replace the default ones."""

    T: int
    S: int
    batch: tuple[int, ...] = ()
    heads: int = 1
    q_positions: np.ndarray | None = None
    kv_positions: np.ndarray | None = None
    slots: np.ndarray | None = None  # Where a `from_attention_mask` puts the queries.
    is_in_doubt: bool = False

    def positions(self, align="bottom_right"):
        if self.is_in_doubt and self.q_positions is None and align == "bottom_right":
            raise Unclear
        q_default = np.arange(self.T) + (0 if align == "top_left" else self.S - self.T)
        p = q_default if self.q_positions is None else self.q_positions
        r = np.arange(self.S) if self.kv_positions is None else self.kv_positions
        return _per_query(p).astype(np.int64), _per_key(r).astype(np.int64)


@dataclass(frozen=True, repr=False)
class Rule:
    text: str
    mask: Callable[[], jm.Mask]
    on: Callable[[Grid], np.ndarray]
    placings: tuple = ()  # For each part that says where the queries are: its slots, or None.

    def is_clear(self, T, S, batch=(), heads=1):
        try:
            self.visible(T, S, batch, heads)
        except Unclear:
            return False
        return True

    def visible(self, T, S, batch=(), heads=1):
        """Bool `(*batch, heads or 1, T, S)`, with only the batch dims that the rule depends on."""
        return self.on(Grid(T, S, batch, heads)) & np.ones((1, T, S), bool)

    def __repr__(self):
        return self.text

    def __and__(self, other):
        return _combine(f"({self} & {other})", operator.and_, self, other)

    def __or__(self, other):
        return _combine(f"({self} | {other})", operator.or_, self, other)

    def __invert__(self):
        return Rule(f"~{self}", lambda: ~self.mask(), lambda grid: ~self.on(grid), self.placings)

    def with_positions(self, q=None, kv=None):
        def on(grid):
            present = True
            if q is not None:
                grid = grid._replace(q_positions=q, is_in_doubt=False)
                present = present & (_per_query(q) >= 0)
            if kv is not None:
                grid, present = grid._replace(kv_positions=kv), present & (_per_key(kv) >= 0)
            return self.on(grid) & present

        text = f"({self}).with_positions({q!r}, {kv!r})"
        placings = self.placings if q is None else (None,)
        return Rule(text, lambda: self.mask().with_positions(q=q, kv=kv), on, placings)


def _combine(text, operation, left, right):
    placings = left.placings + right.placings
    slots = [at for at in placings if at is not None]

    def on(grid):
        present, is_free = True, grid.q_positions is None
        if len(slots) == 1:
            grid = grid._replace(slots=slots[0], is_in_doubt=False)
            if is_free:
                grid, present = grid._replace(q_positions=slots[0]), _per_query(slots[0]) >= 0
        elif is_free and (slots or (placings and grid.T != grid.S)):
            grid = grid._replace(is_in_doubt=True)
        return operation(left.on(grid), right.on(grid)) & present

    return Rule(text, lambda: operation(left.mask(), right.mask()), on, placings)


def _meaning_of_mask(meaning):
    """Pairs a function of a `Grid` with jaxmask's constructor of the same name."""
    name = meaning.__name__

    def make_rule(*args, **kwargs):
        shown = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
        return Rule(
            f"{name}({', '.join(shown)})",
            functools.partial(getattr(jm, name), *args, **kwargs),
            lambda grid: meaning(grid, *args, **kwargs),
            (None,) * (kwargs.get("align") == "top_left"),
        )

    return make_rule


def _per_query(values):
    return np.asarray(values)[..., None, :, None]


def _per_key(values):
    return np.asarray(values)[..., None, None, :]


def _per_row(size):
    return np.asarray(-1 if size is None else size, np.int64)[..., None, None, None]


EVERYTHING = Rule("None", lambda: None, lambda grid: np.True_)


@_meaning_of_mask
def causal(grid, align="bottom_right"):
    p, r = grid.positions(align)
    return r <= p


@_meaning_of_mask
def window(grid, left, right, align="bottom_right"):
    p, r = grid.positions(align)
    left, right = _per_row(left), _per_row(right)
    return ((left == -1) | (p - left <= r)) & ((right == -1) | (r <= p + right))


@_meaning_of_mask
def sliding_window(grid, size):
    p, r = grid.positions()
    return (r <= p) & ((_per_row(size) == -1) | (p - r < _per_row(size)))


@_meaning_of_mask
def chunked(grid, size):
    p, r = grid.positions()
    return p // _per_row(size) == r // _per_row(size)


@_meaning_of_mask
def prefix(grid, n):
    _, r = grid.positions("top_left")  # It does not matter where the queries are.
    return r < _per_row(n)


@_meaning_of_mask
def segments(grid, q_ids, kv_ids=None, pad_id=None):
    equal = _per_query(q_ids) == _per_key(q_ids if kv_ids is None else kv_ids)
    return equal if pad_id is None else equal & (_per_query(q_ids) != pad_id)


@_meaning_of_mask
def padding(grid, kv_valid=None, q_valid=None, q_lengths=None, kv_lengths=None):
    real = np.True_
    if q_valid is not None:
        real = real & (_per_query(q_valid) == 1)
    if kv_valid is not None:
        real = real & (_per_key(kv_valid) == 1)
    if q_lengths is not None:
        real = real & (_per_query(np.arange(grid.T)) < _per_row(q_lengths))
    if kv_lengths is not None:
        real = real & (_per_key(np.arange(grid.S)) < _per_row(kv_lengths))
    return real


@_meaning_of_mask
def from_array(grid, array):
    return np.asarray(array) == 1


@_meaning_of_mask
def blocks(grid, indices, size):
    (rows, columns), indices = np.broadcast_to(size, 2), np.asarray(indices)
    lists = indices[..., np.arange(grid.T) // rows, None, :]
    visible = (lists == (np.arange(grid.S) // columns)[:, None]).any(-1)
    groups = visible.shape[-3] if visible.ndim > 2 else 1
    return visible.repeat(grid.heads // groups, -3) if groups > 1 else visible


def from_attention_mask(attention_mask, cache_positions):
    def on(grid):
        beyond = grid.S - attention_mask.shape[-1]
        real = np.pad(attention_mask != 0, [(0, 0), (0, beyond)], constant_values=True)
        return (np.arange(grid.S) <= _per_query(cache_positions)) & _per_key(real)

    return Rule(
        f"from_attention_mask({attention_mask!r}, {cache_positions!r})",
        lambda: jm.from_attention_mask(attention_mask, cache_positions),
        on,
        (cache_positions,),
    )


def from_fn(function, *tables, by=None):
    """`function(b, h, p, r, *tables)` must run on NumPy's arrays as well as on JAX's."""

    def mask():
        closed_over = [jnp.asarray(table) for table in tables]
        return jm.from_fn(lambda b, h, p, r: function(b, h, p, r, *closed_over), by=by)

    def on(grid):
        if by == "index":
            grid = grid._replace(q_positions=grid.slots, kv_positions=None)
        b = _per_row(np.arange(math.prod(grid.batch)).reshape(grid.batch))
        return function(b, np.arange(grid.heads)[:, None, None], *grid.positions(), *tables)

    return Rule(f"from_fn({', '.join([function.__name__, *map(repr, tables)])})", mask, on)


def remade(rule, change):
    return Rule(rule.text, lambda: change(rule.mask()), rule.on)

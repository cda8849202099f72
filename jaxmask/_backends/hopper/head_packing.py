"""Restates a call so that the query heads which share a key head are rows of that one head."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped

from jaxmask._arrays import pad_axis, round_up
from jaxmask._backends.hopper.fragments import ROWS
from jaxmask._masks import terms
from jaxmask._masks.terms import Bits, Term
from jaxmask._planning.walk import Walk
from jaxmask._scores.scoring import Scoring


class HeadPacking(NamedTuple):
    """Query `i` of a group's head `g` becomes row `i * group + g`."""

    q_len: int
    kv_heads: int
    group: int

    @property
    def rows(self) -> int:
        return self.q_len * self.group

    def queries(self, query: Float[Array, "batch T heads dim"]) -> Float[Array, "batch _ rows dim"]:
        # The copy engine moves groups of 8 rows.
        return self._pack(query.swapaxes(1, 2), multiple=8 if self.rows < ROWS else ROWS)

    def walk(self, walk: Walk) -> Walk:
        """For a walk that has all queries in one tile, and takes a group's heads together."""
        clauses = tuple(
            self._with_shared_columns(clause).map(
                rows=lambda x: self._pack(x[..., None])[..., 0],
                bits=lambda words: self._pack(words.swapaxes(2, 3)).swapaxes(2, 3),
            )
            for clause in walk.clauses
        )
        return replace(walk, clauses=clauses, shape=walk.shape._replace(rows=ROWS))

    def scoring(self, scoring: Scoring) -> Scoring:
        """The sinks stay as they are."""
        return scoring.map_pairs(lambda x: x if x.shape[1:3] == (1, 1) else self._pack(x))

    def place(self, token: Array, head: Array) -> tuple[Array, Array]:
        """The key head and the row of a query."""
        group = jnp.int32(self.group)
        return lax.div(head, group), token * group + lax.rem(head, group)

    def _pack(
        self, x: Shaped[Array, "batch #heads #T n"], multiple: int = ROWS
    ) -> Shaped[Array, "batch #kv_heads rows n"]:
        batch, heads, _, n = x.shape
        groups = x.reshape(batch, min(heads, self.kv_heads), -1, *x.shape[2:]).swapaxes(2, 3)
        full = jnp.broadcast_to(groups, (*groups.shape[:2], self.q_len, self.group, n))
        rows = full.reshape(*full.shape[:2], self.rows, n)
        return pad_axis(rows, 2, round_up(self.rows, multiple))

    def _with_shared_columns(self, clause: Term) -> Term:
        """All rows read the same value for a column, so values that differ by head become bits."""
        per_column = []
        clause.map(columns=per_column.append)
        if self.group == 1 or all(x.shape[1] == 1 for x in per_column):
            return clause
        return Bits(terms.packed(clause, self.q_len, per_column[0].shape[2]))

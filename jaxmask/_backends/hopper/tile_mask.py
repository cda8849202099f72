"""Applies the mask to one warpgroup's scores."""

import functools

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxmask._backends.hopper.fragments import (
    MATRIX,
    ROWS,
    Ref,
    by_column,
    by_row,
    load_per_column,
    load_per_row,
)
from jaxmask._masks.terms import Term
from jaxmask._planning.walk import Walk, column_tile, must_check, of_sequence

# A thread holds two neighbours of every 8 columns. These bits of a column say which two.
_THREAD_BITS = 0b110


class TileMask:
    """The mask of the 64 rows from `first_row`, for every tile of their walk."""

    def __init__(self, walk: Walk, sequence: Array, first_row: Array) -> None:
        self._walk, self._sequence, self._first_row = walk, sequence, first_row
        self._span: Term | None = None

    def prefetch(self) -> None:
        """Loads the span now. Four registers spare a short walk a wait for global memory."""
        self._span = self._walk.clauses[0].map(rows=self._load_rows)

    def apply(
        self, scores: Float[Array, "rows columns"], ticket: Array, offset: Array | int = 0
    ) -> Float[Array, "rows columns"]:
        """Sets hidden scores to `-inf`. They begin `offset` columns into the ticket's tile."""
        first_column = column_tile(ticket) * self._walk.shape.columns + offset
        for clause in range(len(self._walk.clauses)):
            hide = functools.partial(self._hide, clause, first_column)
            scores = lax.cond(must_check(ticket, clause), hide, lambda same: same, scores)
        return scores

    def _hide(self, clause: int, first_column: Array, scores: Array) -> Array:
        def columns(values: Ref) -> Array:
            tile = pl.ds(first_column, scores.shape[1])
            own = values.at[of_sequence(values, self._sequence), tile]
            return by_column(load_per_column(own), scores)

        term = self._span
        if clause or term is None:
            term = self._walk.clauses[clause].map(rows=self._load_rows)
        term = term.map(rows=lambda values: by_row(values, scores), columns=columns)
        # Without the thread's bits a column is a constant, and needs no register.
        column = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=MATRIX)
        visible = term.visible(first_column + (column & _THREAD_BITS), column & ~_THREAD_BITS)
        return jnp.where(visible, scores, -jnp.inf)

    def _load_rows(self, values: Ref) -> Array:
        rows = pl.ds(self._first_row, ROWS)
        return load_per_row(values.at[of_sequence(values, self._sequence), rows])

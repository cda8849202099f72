"""Restates a call so that the query heads which share a key head are rows of that one head."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped

from jaxmask._src.backends.gpu.common import layout
from jaxmask._src.backends.gpu.common.fragments import ROWS, Ref
from jaxmask._src.backends.gpu.common.padding import real_flags
from jaxmask._src.backends.protocol import Inputs
from jaxmask._src.core.arrays import pad_axis, round_up
from jaxmask._src.planning.block_list import BlockList, TileShape
from jaxmask._src.scores.scoring import Scoring
from jaxmask._src.terms import terms
from jaxmask._src.terms.terms import Bits, Term


class HeadPacking(NamedTuple):
    """Query `i` of a group's head `g` becomes row `i * group + g`."""

    q_len: int
    kv_heads: int
    group: int

    @property
    def rows(self) -> int:
        return self.q_len * self.group

    def queries(self, query: Float[Array, "batch T heads dim"]) -> Float[Array, "batch _ rows dim"]:
        return self._pack(query.swapaxes(1, 2), multiple=1)

    def block_list(self, block_list: BlockList) -> BlockList:
        """For a block list that has all queries in one tile, and takes a group's heads together."""

        def of_words(words: Array) -> Array:
            return self._pack(words.swapaxes(2, 3)).swapaxes(2, 3)

        clauses = tuple(
            self._with_shared_columns(clause).map(
                rows=lambda x: self._pack(x[..., None])[..., 0], bits=of_words, band=of_words
            )
            for clause in block_list.clauses
        )
        return replace(block_list, clauses=clauses, shape=block_list.shape._replace(rows=ROWS))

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


class PackedCall(NamedTuple):
    """What a decode kernel takes besides the keys and values, so that it reads each key once."""

    packing: HeadPacking
    q: Float[Array, "batch kv_heads rows dim"]
    scoring: Scoring
    bundle: Ref  # The block list, and which keys are real.
    unbundle: Callable[[Ref], tuple[BlockList, Ref | None]]

    @classmethod
    def of(cls, inputs: Inputs, shape: TileShape) -> "PackedCall":
        query, key, _, visibility, scoring = inputs
        packing = HeadPacking(query.shape[1], key.shape[2], query.shape[2] // key.shape[2])
        block_list = packing.block_list(visibility.block_list(shape))
        real = real_flags(visibility.by_key, packing.kv_heads, shape.columns)
        scoring = layout.laid_out(packing.scoring(scoring), block_list.shape)
        return cls(packing, packing.queries(query), scoring, *layout.bundled((block_list, real)))

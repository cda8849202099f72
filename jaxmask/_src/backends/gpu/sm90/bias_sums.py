"""The gradient of a bias that the batch shares, summed in shared memory.

L2's atomic adds take longer for a tile than its MMAs do. So a block of backward dKV takes the same
keys of several sequences, and adds their sum once. Where not all of its tiles fit, it keeps those
of the last queries, which a causal mask shows to all keys.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jaxmask._src.backends.gpu.common import mailboxes
from jaxmask._src.backends.gpu.common.fragments import ROWS, Ref, matrix_of
from jaxmask._src.backends.gpu.common.tile_gradient import BIAS, OperandGradients
from jaxmask._src.backends.gpu.sm90.query_stream import QueryStream, Visit
from jaxmask._src.backends.gpu.sm90.warpgroups import CONSUMERS
from jaxmask._src.core.arrays import tile_count
from jaxmask._src.planning.block_list import CLAUSE_BITS, column_tile


class BiasSums(NamedTuple):
    """One consumer's. Each thread keeps to its own numbers, and so waits for no other."""

    buffer: Ref  # Of `mailboxes`.
    stream: QueryStream  # Of any of the block's items.
    operands: OperandGradients
    consumer: Array

    def around(self, do_jobs: Callable[[], object]) -> None:
        """Zeroes the sums before the block's jobs, and adds them to the gradient after."""
        zeros = matrix_of(0, self.stream.block_list.shape.columns)
        for_each = pl.loop(self.consumer, self.buffer.shape[0], step=CONSUMERS)
        for_each(lambda place: mailboxes.post(zeros, self.buffer.at[place]))
        do_jobs()
        for_each(self._flush)

    def add(self, visit: Visit, gradient: Float[Array, "rows columns"]) -> None:
        from_end, member = self._last - column_tile(visit.entry), visit.head - self._first_head
        place = (from_end * self._group + member) * CONSUMERS + self.consumer

        def keep() -> None:
            own = self.buffer.at[place]
            mailboxes.post(mailboxes.collect(own) + gradient, own)

        lax.cond(place < self.buffer.shape[0], keep, lambda: self._add_to_global(visit, gradient))

    def _flush(self, place: Array) -> None:
        step = lax.div(place, jnp.int32(CONSUMERS))
        from_end, member = (divide(step, jnp.int32(self._group)) for divide in (lax.div, lax.rem))
        visit = Visit(self._last - from_end << CLAUSE_BITS, self._first_head + member)
        self._add_to_global(visit, mailboxes.collect(self.buffer.at[place]))

    def _add_to_global(self, visit: Visit, gradient: Array) -> None:
        self.operands.add_pairs(BIAS, gradient, self.stream.tile(visit, self.consumer * ROWS))

    @property
    def _last(self) -> int:
        """Of the tiles of queries."""
        return tile_count(self.stream.inputs.q.shape[1], self.stream.block_list.shape.columns) - 1

    @property
    def _group(self) -> int:
        return self.stream.inputs.q.shape[2] // self.stream.inputs.k.shape[2]

    @property
    def _first_head(self) -> Array:
        return self.stream.item.head * self._group

"""Warps of the producer that run ahead of its loads, and ready the sums of dQ for each step.

An atomic may wait behind the blocks' additions for longer than a step takes. The warp that loads
would starve the consumers: a scout of its own gains nothing, and two that take turns gain up to 6%.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._backends.hopper import query_sums
from jaxmask._backends.hopper.buffers import Ring
from jaxmask._backends.hopper.fragments import Ref
from jaxmask._backends.hopper.query_stream import QueryStream, Ticket
from jaxmask._backends.hopper.query_sums import QuerySums
from jaxmask._planning.walk import column_tile

_SCOUTS = 2  # A power of two, like the next, so that each keeps to its own slots.
_STEPS_AHEAD = 8  # What is zeroed much earlier leaves L2 before it is used.


class Scouts(NamedTuple):
    ready: Ring  # It has no buffers. A filled slot says that a step's sums may be added to.
    zeros: Ref

    @classmethod
    def scratch(cls) -> "Scouts":
        return cls(Ring.of(slots=_STEPS_AHEAD, readers=1, more_writers=1), query_sums.zeros())

    def produce(self, stream: QueryStream, sums: QuerySums) -> None:
        """In place of `stream.produce`. It counts as one of the stream's contributors."""
        self.zeros[...] = jnp.zeros(self.zeros.shape, jnp.float32)
        plgpu.commit_smem()

        @plgpu.warp_map
        def _(warp: Array) -> None:
            @pl.when(warp == _SCOUTS)
            def _() -> None:
                stream.produce(functools.partial(self._admit, stream))

            @pl.when(warp < _SCOUTS)
            def _() -> None:
                stream.each_step(functools.partial(self._scout, stream, sums, warp))

    def _scout(
        self, stream: QueryStream, sums: QuerySums, scout: Array, step: Array, ticket: Ticket
    ) -> None:
        @pl.when(step & (_SCOUTS - 1) == scout)
        def _() -> None:
            pl.when(step >= _STEPS_AHEAD)(lambda: self.ready.claim(step))
            sums.prepare(self.zeros, (stream.item.sequence, ticket[1]), column_tile(ticket[0]))
            self.ready.contribute(step)

    def _admit(self, stream: QueryStream, step: Array) -> None:
        """A step sends the dQ of the one before."""

        @pl.when(step > 0)
        def _() -> None:
            self.ready.wait(step - 1)
            self.ready.release(step - 1)

        stream.rings.queries.contribute(step)

"""The loop of every kernel here: all threads copy later steps' tiles, and compute this one's."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from jaxmask._src.backends.gpu.sm80 import copies, threads
from jaxmask._src.backends.gpu.sm80.copies import Copy

_Place = TypeVar("_Place")
_Carry = TypeVar("_Carry")


class Pipeline(NamedTuple, Generic[_Place]):
    stages: int
    steps: Array
    first: _Place  # In a block list.
    advance: Callable[[_Place], _Place]  # It must be safe past the last step.
    streamed: Callable[[_Place, Array], Sequence[Copy]]  # A step's tiles, into a slot.
    own: Sequence[Copy]  # The tiles that stay.

    def run(
        self,
        compute: Callable[..., _Carry],
        carry: _Carry,
        afterwards: Callable[[_Place], None] | None = None,
    ) -> _Carry:
        """Calls `compute(place, carry, *tiles)` for each step.

        `afterwards` follows once all threads are through that, and may not read the step's tiles.
        """
        ahead, places = max(self.stages - 1, 1), [self.first]
        self._start(self.steps > 0, self.own)
        for step in range(ahead):
            self._fetch(jnp.int32(step), places[-1])
            places.append(self.advance(places[-1]))
        self._land(self.own, pending=ahead)

        def one_step(
            step: Array, state: tuple[list[_Place], _Carry]
        ) -> tuple[list[_Place], _Carry]:
            places, carry = state
            streamed = self.streamed(places[0], self._slot(step))
            self._land(streamed, pending=ahead - 1)
            threads.meet()  # This step's slot is full, and the last one's is free.
            if self.stages > 1:
                self._fetch(step + ahead, places[-1])
            following = self.advance(places[-1])
            carry = compute(places[0], carry, *(copy.destination for copy in streamed))
            if afterwards or self.stages == 1:
                threads.meet()
            if self.stages == 1:
                self._fetch(step + 1, places[-1])
            if afterwards:
                afterwards(places[0])
            return [*places[1:], following], carry

        return lax.fori_loop(jnp.int32(0), self.steps, one_step, (places, carry))[1]

    def _slot(self, step: Array) -> Array:
        return lax.rem(step.astype(jnp.uint32), jnp.uint32(self.stages)).astype(jnp.int32)

    def _fetch(self, step: Array, place: _Place) -> None:
        self._start(step < self.steps, self.streamed(place, self._slot(step)))

    def _start(self, is_needed: Array, group: Sequence[Copy]) -> None:
        @pl.when(is_needed)
        def _() -> None:
            for copy in group:
                copy.start()

        copies.commit()  # An empty group keeps the count.

    def _land(self, group: Sequence[Copy], pending: int) -> None:
        copies.wait(pending)
        for copy in group:
            copy.settle()

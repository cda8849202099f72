"""The loop of every kernel here: threads copy later steps' tiles, and compute this one's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, NamedTuple, Protocol, Self, TypeVar

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from jaxmask._src.backends.gpu.common import threads
from jaxmask._src.backends.gpu.sm80 import copies
from jaxmask._src.core.arrays import Where
from jaxmask._src.planning.block_list import CLAUSE_BITS, BlockList, Cursor, column_tile

_Place = TypeVar("_Place")
_Carry = TypeVar("_Carry")
Prefetch = Callable[[], None]


class Transfer(Protocol):
    """What a pipeline needs of a `Copy`."""

    @property
    def destination(self) -> Any: ...
    def start(self, copiers: int) -> None: ...
    def settle(self, copiers: int) -> None: ...


class Walk(NamedTuple):
    """A `Cursor` that knows where its run stops. A load would wait behind the copies."""

    run: Array
    entry: Array
    stop: Array

    @classmethod
    def at(cls, block_list: BlockList, row: tuple[Where, Array], cursor: Cursor) -> Self:
        return cls(*cursor, block_list.stop(*row, cursor.run))

    def advance(self, block_list: BlockList, row: tuple[Where, Array]) -> "Walk":
        onward = self._replace(entry=self.entry + (1 << CLAUSE_BITS))
        return lax.cond(
            column_tile(onward.entry) == self.stop,
            lambda: Walk.at(block_list, row, block_list.next_run(*row, self.run)),
            lambda: onward,
        )


class Pipeline(NamedTuple, Generic[_Place]):
    stages: int
    steps: Array
    first: _Place  # In a block list.
    advance: Callable[[_Place], _Place]  # It must be safe past the last step.
    streamed: Callable[[_Place, Array], Sequence[Transfer]]  # A step's tiles, into a slot.
    own: Sequence[Transfer]  # The tiles that stay.
    copiers: int | None = None  # The first so many threads copy, if not all. 0 in the others.
    by_warp: bool = False

    def run(
        self,
        compute: Callable[..., _Carry],
        carry: _Carry,
        afterwards: Sequence[Callable[[_Place], None]] = (),
        preload: Callable[[_Place], _Place] = lambda place: place,
    ) -> _Carry:
        """Calls `compute(place, carry, prefetch, *tiles)` for each step.

        That must call `prefetch`, best where it leaves shared memory idle. `afterwards` follow
        once all threads are through it, and may not read the step's tiles. `preload` adds to a
        place what it starts loading into registers, a step early. Like `advance`, it may overrun.
        """
        ahead, places = max(self.stages - 1, 1), [self.first]
        self._start(self.steps > 0, self.own)
        for step in range(ahead):
            self._fetch(jnp.int32(step), places[-1])
            places.append(self.advance(places[-1]))
        places[0] = preload(self.first)
        self._land(jnp.int32(0), self.first, ahead - 1, self.own)

        def one_step(
            step: Array, state: tuple[list[_Place], _Carry]
        ) -> tuple[list[_Place], _Carry]:
            places, carry = state
            tiles = (copy.destination for copy in self.streamed(places[0], self._slot(step)))
            fetch = functools.partial(self._fetch, step + ahead, places[-1])
            land = functools.partial(self._land, step + 1, places[1], ahead - 1)
            following = self.advance(places[-1])
            if self.stages > 1:
                carry = compute(places[0], carry, fetch, *tiles)
                upcoming = preload(places[1])
                land()
            else:  # The one slot is free only now, and `afterwards` hides its copies.
                carry = compute(places[0], carry, lambda: None, *tiles)
                upcoming = preload(places[1])
                threads.meet(self.by_warp)
                fetch()
            for finish in afterwards:
                finish(places[0])
            if self.stages == 1:
                land()
            return [upcoming, *places[2:], following], carry

        return lax.fori_loop(jnp.int32(0), self.steps, one_step, (places, carry))[1]

    def _slot(self, step: Array) -> Array:
        return lax.rem(step.astype(jnp.uint32), jnp.uint32(self.stages)).astype(jnp.int32)

    def _fetch(self, step: Array, place: _Place) -> None:
        self._start(step < self.steps, self.streamed(place, self._slot(step)))

    def _start(self, is_needed: Array, group: Sequence[Transfer]) -> None:
        if self.copiers != 0:
            self._for_each("start", is_needed, group)
            copies.commit()  # An empty group keeps the count.

    def _land(self, step: Array, place: _Place, pending: int, own: Sequence[Transfer] = ()) -> None:
        """Then the step's slot is full, and the last one's is free."""
        if self.copiers != 0:
            copies.wait(pending)
            group = *own, *self.streamed(place, self._slot(step))
            self._for_each("settle", step < self.steps, group)
        threads.meet(self.by_warp)

    def _for_each(
        self, act: Literal["start", "settle"], is_needed: Array, group: Sequence[Transfer]
    ) -> None:
        @pl.when(is_needed)
        def _() -> None:
            for copy in group:
                getattr(copy, act)(self.copiers or threads.in_team(self.by_warp))

"""Blocks of backward dKV stay resident, and each takes one tile of keys after another.

A warp of the producer picks the next job and loads its keys and values. The others go on from one
job's queries to the next's, so those arrive while the consumers finish the last.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._src.backends.gpu.common.fragments import Ref
from jaxmask._src.backends.gpu.common.splits import SplitSchedule
from jaxmask._src.backends.gpu.sm90 import counters
from jaxmask._src.backends.gpu.sm90.key_stream import Steps
from jaxmask._src.backends.gpu.sm90.pipeline import Pipeline
from jaxmask._src.backends.gpu.sm90.query_stream import QueryStream

_CYCLE = 8  # Every pipeline's slots recur after so many steps.
# A job is an item's index, or -1 after the last, and perhaps the numbers of a split.
StreamOf: TypeAlias = Callable[..., QueryStream]


class _Job(NamedTuple):
    posted: list[Array]
    turn: Array  # How many the block has done before.
    first_step: Array


class KeyQueue(NamedTuple):
    jobs: Ref | None  # Of a `SplitSchedule`. Without one, each item is a job.
    taken: Ref  # How many jobs all blocks have taken, besides their first.
    posted: Ref  # A job, and its number of steps.
    turns: Pipeline  # One slot without buffers, which guards `posted`.

    @classmethod
    def of(cls, splits: SplitSchedule | None, warpgroups: int) -> "KeyQueue":
        return cls(
            splits and splits.jobs,
            jax.new_ref(jnp.zeros(1, jnp.int32)),
            plgpu.SMEM((len(splits.jobs) + 1 if splits else 2,), jnp.int32),
            Pipeline.of(slots=1, readers=warpgroups, more_writers=1),
        )

    def take(self) -> Array:
        """One warp gets a number that no other block has.

        Jobs differ in length, so a fixed share of them would leave some blocks idle.
        """
        return lax.axis_size("block") + counters.acquire_add(self.taken, 1)

    def post(self, number: Array, count: int, stream_of: StreamOf, is_first: bool = False) -> None:
        """One warp makes a job the block's next. There are `count` of them."""
        index, rest = jnp.minimum(number, count - 1), []
        if self.jobs is not None:
            index, *rest = [self.jobs[n, index] for n in range(self.jobs.shape[0])]
        steps = stream_of(jnp.maximum(index, 0), *rest).steps()
        if not is_first:
            self.turns.acquire(0)
        for place, x in enumerate((jnp.where(number < count, index, -1), *rest, steps)):
            self.posted[place] = x
        self.turns.contribute(0)

    def follow(self, stream_of: StreamOf, work: Callable[[QueryStream, Steps], None]) -> Array:
        """A warpgroup does one job after another. Gives the step after the last."""

        def receive(turn: Array, first_step: Array) -> _Job:
            self.turns.wait(0)
            return _Job([self.posted[n] for n in range(self.posted.shape[0])], turn, first_step)

        def do(job: _Job) -> _Job:
            (*numbers, steps), turn, first = job
            self.turns.release(0)
            work(stream_of(*numbers)._replace(turn=turn), Steps(first, first + steps))
            return receive(turn + 1, first + steps & _CYCLE - 1)

        first = receive(jnp.int32(0), jnp.int32(0))
        return lax.while_loop(lambda job: job.posted[0] >= 0, do, first).first_step

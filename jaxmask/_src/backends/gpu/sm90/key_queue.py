"""How a block of backward dKV gets its jobs: only one, or if it stays resident one after another.

There a warp of the producer picks the next job and loads its keys and values. The others go on from
one job's queries to the next's, so those arrive while the consumers finish the last.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._src.backends.gpu.common.fragments import Ref
from jaxmask._src.backends.gpu.common.splits import job_at
from jaxmask._src.backends.gpu.sm90 import counters
from jaxmask._src.backends.gpu.sm90.key_stream import Steps
from jaxmask._src.backends.gpu.sm90.pipeline import Pipeline
from jaxmask._src.backends.gpu.sm90.query_stream import QueryStream

_CYCLE = 8  # Every pipeline's slots recur after so many steps.
_Work: TypeAlias = Callable[[QueryStream, Steps], None]


class Jobs(NamedTuple):
    size: int
    listed: Ref | None  # By a `SplitSchedule`. Without one, each item is a job.
    stream_of: Callable[..., QueryStream]  # Takes an item's index, and the numbers of a split.

    def look_up(self, number: Array) -> list[Array]:
        """The item's index or -1 after the last, perhaps a split, and the number of steps."""
        index, split = jnp.minimum(number, self.size - 1), []
        if self.listed is not None:
            index, *split = job_at(self.listed, index)
        steps = self.stream_of(jnp.maximum(index, 0), *split).steps()
        return [jnp.where(number < self.size, index, -1), *split, steps]

    def do_own(self, work: _Work) -> Array:
        """A warpgroup does the job with its block's number. Gives the step after the last."""
        *numbers, steps = self.look_up(lax.axis_index("block"))
        own = Steps(jnp.int32(0), steps)
        lax.cond(numbers[0] >= 0, lambda: work(self.stream_of(*numbers), own), lambda: None)
        return jnp.where(numbers[0] >= 0, steps, 0)


class _Progress(NamedTuple):
    job: list[Array]
    turn: Array  # How many the block has done before.
    first_step: Array


class KeyQueue(NamedTuple):
    # How many jobs all blocks have taken, besides their first. None if they stride by the grid.
    taken: Ref | None
    posted: Ref  # The block's next.
    turns: Pipeline  # One slot without buffers, which guards `posted`.

    @classmethod
    def of(cls, listed: Array | None, warpgroups: int, *, is_strided: bool) -> "KeyQueue":
        return cls(
            None if is_strided else jax.new_ref(jnp.zeros(1, jnp.int32)),
            plgpu.SMEM((2 if listed is None else len(listed) + 1,), jnp.int32),
            Pipeline.of(slots=1, readers=warpgroups, more_writers=1),
        )

    def post_next(self, jobs: Jobs, turn: Array | int) -> None:
        """For one warp. Jobs differ in length, so a fixed share may leave some blocks idle."""
        blocks = lax.axis_size("block")
        if self.taken is None:
            job = jobs.look_up(blocks * (turn + 1) + lax.axis_index("block"))
        else:
            job = jobs.look_up(blocks + counters.acquire_add(self.taken, 1))
        self.turns.acquire(0)
        for place, x in enumerate(job):
            self.posted[place] = x
        self.turns.contribute(0)

    def follow(self, jobs: Jobs, work: _Work) -> Array:
        """As `Jobs.do_own`, but it goes on with those that are posted."""

        def do(progress: _Progress) -> _Progress:
            (*numbers, steps), turn, first = progress
            self.turns.release(0)
            work(jobs.stream_of(*numbers)._replace(turn=turn), Steps(first, first + steps))
            self.turns.wait(0)
            job = [self.posted[n] for n in range(self.posted.shape[0])]
            return _Progress(job, turn + 1, first + steps & _CYCLE - 1)

        first = _Progress(jobs.look_up(lax.axis_index("block")), jnp.int32(0), jnp.int32(0))
        return lax.while_loop(lambda progress: progress.job[0] >= 0, do, first).first_step


def do_all(jobs: Jobs, queue: KeyQueue | None, work: _Work) -> Array:
    return jobs.do_own(work) if queue is None else queue.follow(jobs, work)

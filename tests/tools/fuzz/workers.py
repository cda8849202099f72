"""Runs jobs in processes side by side, and outlives those that hang or crash."""

import math
import multiprocessing
import time
import traceback
from multiprocessing.connection import wait
from typing import Any, NamedTuple


class Outcome(NamedTuple):
    job: Any
    result: Any = None
    mishap: str | None = None  # Why there is no result.


def run_all(function, jobs, *, workers, timeout, seconds=math.inf):
    """Yields each `function(job)` as it ends. After `seconds` it starts no more."""
    jobs, busy, end = iter(jobs), {}, time.monotonic() + seconds

    def employ(worker=None):
        job = next(jobs, None) if time.monotonic() < end else None
        if job is not None:
            worker = worker or _Worker(function)
            worker.give(job, timeout)
            busy[worker.pipe] = worker
        elif worker:
            worker.stop()

    try:
        for _ in range(workers):
            employ()
        while busy:
            soonest = min(busy.values(), key=lambda worker: worker.deadline)
            ready = wait(list(busy), max(soonest.deadline - time.monotonic(), 0))
            worker = busy.pop(ready[0] if ready else soonest.pipe)
            outcome = worker.take() if ready else Outcome(worker.job, mishap=f"took {timeout} s")
            if outcome.mishap:  # After an error, a GPU's context may be of no more use.
                worker.stop()
            employ(None if outcome.mishap else worker)
            yield outcome
    finally:
        for worker in busy.values():
            worker.stop()


class _Worker:
    def __init__(self, function):
        context = multiprocessing.get_context("spawn")
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(function, other_end), daemon=True)
        self.process.start()
        other_end.close()

    def give(self, job, timeout):
        self.job, self.deadline = job, time.monotonic() + timeout
        self.pipe.send(job)

    def take(self):
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(10)
            return Outcome(self.job, mishap=f"crashed with exit code {self.process.exitcode}")

    def stop(self):
        self.process.kill()
        self.process.join(10)
        self.pipe.close()


def _serve(function, pipe):
    while True:
        job = pipe.recv()
        try:
            pipe.send(Outcome(job, function(job)))
        except Exception as error:
            frames = "".join(traceback.format_tb(error.__traceback__, limit=-3))
            pipe.send(Outcome(job, mishap=f"raised {error!r:.1500}\n{frames}"))

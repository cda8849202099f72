"""Prepares jobs side by side, each in its own process, then gives each the device in turn.

Lowering a kernel is seconds of Python, which threads cannot share. Processes can, and a kernel that
crashes or hangs then ends its own job alone. Nothing is timed until every job is prepared.
"""

import argparse
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

# Does all that is not timed, and gives the measurements to take. It and their results are pickled.
Job = Callable[[], Sequence[Callable[[], Any]]]


class JobFailed(Exception):
    """A job raised, crashed or took too long."""

    culprit: str | None = None  # Whom it had last announced.


class _Announcement(NamedTuple):
    name: str | None
    time: float


_pipe_to_parent: Connection | None = None


def announce(name: str | None) -> None:
    """Says whose code the job runs next, in case that ends the process, and renews the patience."""
    if _pipe_to_parent:
        _pipe_to_parent.send(_Announcement(name, time.monotonic()))


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--patience",
        type=float,
        default=150,
        metavar="SECONDS",
        help="give up on a process whose one step takes longer (default: %(default)s)",
    )
    parser.add_argument(
        "--one-process",
        action="store_true",
        help="use no other process, as with fewer cores than there is work for",
    )


def share_the_device() -> None:
    """Keeps JAX from taking most of a GPU's memory. Call it before JAX looks for devices."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def take_the_device() -> None:
    """Undoes `share_the_device` in a job's process, before JAX looks for devices there."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"


def run(jobs: Mapping[str, Job], flags: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    """In processes if each can have a core, and the flags of `add_flags` allow it."""
    if flags.one_process or not 1 < len(jobs) <= (os.cpu_count() or 1):
        return run_here(jobs)
    return run_in_processes(jobs, flags.patience)


def run_here(jobs: Mapping[str, Job]) -> Iterator[tuple[str, Any]]:
    """Each measurement's result with its job's name, or a `JobFailed` that ends the job."""
    for name, job in jobs.items():
        try:
            for measurement in job():
                yield name, measurement()
        except Exception as error:
            yield name, _failure(error)


def run_in_processes(
    jobs: Mapping[str, Job], patience: float | None = None
) -> Iterator[tuple[str, Any]]:
    """As `run_here`. Preparing may take `patience` seconds, and so may each measurement."""
    workers = {name: _Worker(job) for name, job in jobs.items()}
    try:
        counts = {}
        for name, worker in workers.items():
            try:
                counts[name] = worker.receive(patience)
            except JobFailed as failure:
                worker.stop()
                yield name, failure
        for name, count in counts.items():
            try:
                for _ in range(count):
                    yield name, workers[name].measure(patience)
            except JobFailed as failure:
                yield name, failure
            workers[name].stop()  # The next job may need its memory.
    finally:
        for worker in workers.values():
            worker.stop()


class _Worker:
    def __init__(self, job: Job) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(job, theirs))
        self._process.start()
        theirs.close()
        self._latest = _Announcement(None, time.monotonic())

    def measure(self, seconds: float | None) -> Any:
        self._latest = _Announcement(None, time.monotonic())
        try:
            self._pipe.send("your turn")
        except OSError:
            raise self._ended() from None
        return self.receive(seconds)

    def receive(self, seconds: float | None) -> Any:
        while isinstance(message := self._next_message(seconds), _Announcement):
            self._latest = message
        if isinstance(message, JobFailed):
            message.culprit = self._latest.name
            raise message
        return message

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    def _next_message(self, seconds: float | None) -> Any:
        left = seconds and max(0, self._latest.time + seconds - time.monotonic())
        try:
            return self._pipe.recv() if self._pipe.poll(left) else JobFailed("it took too long")
        except (EOFError, OSError):
            return self._ended()

    def _ended(self) -> JobFailed:
        self._process.join()
        return JobFailed(f"its process ended with code {self._process.exitcode}")


def _serve(job: Job, pipe: Connection) -> None:
    global _pipe_to_parent
    _pipe_to_parent = pipe
    try:
        measurements = job()
        pipe.send(len(measurements))
        for measurement in measurements:
            pipe.recv()
            pipe.send(measurement())
    except Exception as error:
        pipe.send(_failure(error))


def _failure(error: Exception) -> JobFailed:
    traceback.print_exception(error)
    return JobFailed(describe(error))


def describe(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"

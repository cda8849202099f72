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
from typing import Any

# Does all that is not timed, and gives the measurements to take. It and their results are pickled.
Job = Callable[[], Sequence[Callable[[], Any]]]


class JobFailed(Exception):
    """A job raised, crashed or took too long."""


def add_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--one-process",
        action="store_true",
        help="use no other process, as with fewer cores than there is work for",
    )


def share_the_device() -> None:
    """Keeps JAX from taking most of a GPU's memory. Call it before JAX looks for devices."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def suit_processes(count: int) -> bool:
    return 1 < count <= (os.cpu_count() or 1)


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
        deadline, counts = patience and time.monotonic() + patience, {}
        for name, worker in workers.items():
            try:
                counts[name] = worker.receive(deadline and max(0, deadline - time.monotonic()))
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

    def measure(self, seconds: float | None) -> Any:
        try:
            self._pipe.send("your turn")
        except OSError:
            raise self._ended() from None
        return self.receive(seconds)

    def receive(self, seconds: float | None) -> Any:
        try:
            if not self._pipe.poll(seconds):
                raise JobFailed("it took too long")
            message = self._pipe.recv()
        except (EOFError, OSError):
            raise self._ended() from None
        if isinstance(message, JobFailed):
            raise message
        return message

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    def _ended(self) -> JobFailed:
        self._process.join()
        return JobFailed(f"its process ended with code {self._process.exitcode}")


def _serve(job: Job, pipe: Connection) -> None:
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

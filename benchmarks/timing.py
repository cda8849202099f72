"""Times calls in bursts, so that the wait for the device is paid once a burst, not once a call."""

import statistics
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax

Name = TypeVar("Name", bound=Hashable)

_BURSTS = 5
_BURST_SECONDS = 0.04
_SHORT_QUEUE = 8  # So few calls never make the host wait for room in the queue.


def median_milliseconds(calls: dict[Name, Callable[[], Any]]) -> dict[Name, float | Exception]:
    """Each call's time in its median burst, or what it raised. Each must have run once already."""
    counts: dict[Name, int] = {}
    seconds: dict[Name, list[float]] = {name: [] for name in calls}
    failures: dict[Name, Exception] = {}
    order = list(calls)
    for _ in range(_BURSTS):
        for name in (name for name in order if name not in failures):
            try:
                counts[name] = counts.get(name) or _calls_per_burst(calls[name])
                seconds[name].append(_seconds_per_call(calls[name], counts[name]))
            except Exception as error:
                failures[name] = error
        # Clocks sag as a card warms, so nobody may always run first, or after the same rival.
        order.reverse()
    return {name: failures.get(name) or 1e3 * statistics.median(seconds[name]) for name in calls}


def dispatch_milliseconds(call: Callable[[], Any]) -> float:
    """The host's time to queue a call. A burst shows the device's time only if that is longer."""

    def seconds_per_call() -> float:
        start = time.perf_counter()
        results = [call() for _ in range(_SHORT_QUEUE)]
        seconds = time.perf_counter() - start
        jax.block_until_ready(results)
        return seconds / _SHORT_QUEUE

    return 1e3 * statistics.median(seconds_per_call() for _ in range(_BURSTS))


def _calls_per_burst(call: Callable[[], Any]) -> int:
    seconds = _seconds_per_call(call, 1)
    if seconds < _BURST_SECONDS / _SHORT_QUEUE:  # The wait is too much of one short call.
        seconds = _seconds_per_call(call, _SHORT_QUEUE)
    return max(1, round(_BURST_SECONDS / seconds))


def _seconds_per_call(call: Callable[[], Any], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count - 1):
        call()
    jax.block_until_ready(call())  # A device runs its calls in order.
    return (time.perf_counter() - start) / count

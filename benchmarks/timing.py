"""Times calls in bursts, so that the wait for the device is paid once a burst, not once a call."""

import statistics
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax

Name = TypeVar("Name", bound=Hashable)

_BURSTS = 5
_BURST_SECONDS = 0.04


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


def _calls_per_burst(call: Callable[[], Any]) -> int:
    return max(1, round(_BURST_SECONDS / _seconds_per_call(call, 2)))


def _seconds_per_call(call: Callable[[], Any], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count - 1):
        call()
    jax.block_until_ready(call())  # A device runs its calls in order.
    return (time.perf_counter() - start) / count

"""Compiles everything that the cases will run, side by side and before anything is timed."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from jax.stages import Compiled

from benchmarks import oracle
from benchmarks.cases import Case
from benchmarks.contender import Contender

Entrants = Mapping[str, Callable[[Case], Contender]]

# For programs that only make or check results: autotuning them takes longer than running them.
UNTUNED = {"xla_gpu_autotune_level": 0}


class Entry(NamedTuple):
    """One contender's programs for one case."""

    mask_inputs: Future[Compiled]
    forward: Future[Compiled]
    forward_backward: Future[Compiled]
    defines_padding: bool


class Oracle(NamedTuple):
    """The programs that make a case's inputs and judge its results."""

    operands: Future[Compiled]
    expected: Future[Compiled]
    errors: Future[Compiled]


class Programs(NamedTuple):
    case: Case
    oracle: Oracle
    entries: dict[str, Entry | Exception]


class _OnDemand(Executor):
    """Runs nothing until its result is asked for."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any) -> Future[Any]:
        future: Any = Future()
        future.result = functools.cache(lambda: function(*arguments))
        return future


def compile_all(cases: Sequence[Case], entrants: Entrants) -> list[Programs]:
    # Tracing holds the GIL, so it stays on this thread; compiling releases it.
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        return [_start_case(pool, case, entrants) for case in cases]


def _start_case(pool: Executor, case: Case, entrants: Entrants) -> Programs:
    entries: dict[str, Entry | Exception] = {}
    for name, entrant in entrants.items():
        try:
            contender = entrant(case)
            # Autotuning allocates the scores, so it waits until the case has the device.
            entries[name] = _start_entry(
                _OnDemand() if contender.holds_scores else pool, case, contender
            )
        except Exception as error:  # Reported in the case's row.
            entries[name] = error
    return Programs(case, start_oracle(pool, case), entries)


def start_oracle(pool: Executor, case: Case) -> Oracle:
    query, key, value, _ = operands = case.operands()
    expected = functools.partial(oracle.expected, case)
    errors = functools.partial(oracle.errors, case)
    got, want = (query, query, key, value), jax.eval_shape(expected, operands)
    return Oracle(
        start(pool, case.random_operands, jax.random.key(0), timed=False),
        start(pool, expected, operands, timed=False),
        start(pool, errors, got, want, True, timed=False),
    )


def _start_entry(pool: Executor, case: Case, contender: Contender) -> Entry:
    arguments = case.operands(), jax.eval_shape(contender.mask_inputs)
    return Entry(
        start(pool, contender.mask_inputs),
        start(pool, contender.forward, *arguments),
        start(pool, contender.forward_backward, *arguments),
        contender.defines_padding,
    )


def start(
    pool: Executor, function: Callable[..., Any], *arguments: Any, timed: bool = True
) -> Future[Compiled]:
    """Lowers now and compiles in `pool`, without autotuning unless the program is `timed`."""
    options = None if timed else UNTUNED
    return pool.submit(jax.jit(function).lower(*arguments).compile, options)

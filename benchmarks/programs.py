"""Compiles everything that a case will run, before anything is timed."""

import functools
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
from jax.stages import Compiled
from jaxtyping import Array

from benchmarks import jobs, oracle, ours
from benchmarks.cases import Case
from benchmarks.contender import Calls, Contender, Entrant, Entry

# For programs that only make or check results: autotuning them takes longer than running them.
UNTUNED = {"xla_gpu_autotune_level": 0}

# In one call, because Python can take as long to dispatch a call as the device to run a step.
DECODE_STEPS = 8


class Oracle(NamedTuple):
    """The programs that make a case's inputs and judge its results."""

    operands: Future[Compiled]
    expected: Future[Compiled]
    errors: Future[Compiled]  # Of all that `expected` gives.
    output_error: Future[Compiled]


class Cost(NamedTuple):
    """What a case's last pass costs jaxmask besides its running time."""

    compile_seconds: float  # To trace, lower and compile, while other cases do the same.
    temporary_bytes: int  # Beyond the inputs, the output and the gradients.

    def float32_queries(self, case: Case) -> float:
        return self.temporary_bytes / (4 * case.operands()[0].size)


class Programs(NamedTuple):
    case: Case
    oracle: Oracle
    entries: dict[str, dict[str, Entry | Exception]]  # By library, then by way.
    cost: Cost | None


class _OnDemand(Executor):
    """Runs nothing until its result is asked for."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any) -> Future[Any]:
        future: Any = Future()
        future.result = functools.cache(lambda: function(*arguments))
        return future


def compile_case(case: Case, peers: Mapping[str, Entrant]) -> Programs:
    # Tracing holds the GIL, so it stays on this thread; compiling releases it.
    with ThreadPoolExecutor() as pool:
        try:  # First, with nothing else under way or cached.
            program, cost = compile_ours(case)
            ready = {case.passes[-1]: pool.submit(lambda: program)}
            entries = {ours.NAME: {"": _entry(pool, case, ours.contender(case), ready)}}
        except Exception as error:  # Reported in the case's row.
            entries, cost = {ours.NAME: {"": error}}, None
        checker = start_oracle(pool, case)
        for name, entrant in peers.items():
            jobs.announce(name)
            entries[name] = _entries(pool, case, entrant)
        jobs.announce(None)
    return Programs(case, checker, entries, cost)


def compile_ours(case: Case) -> tuple[Compiled, Cost]:
    """The case's last pass."""
    began, contender = time.perf_counter(), ours.contender(case)
    arguments = _arguments(case, case.operands(), jax.eval_shape(contender.mask_inputs))
    program = jax.jit(_function(case, contender, case.passes[-1])).lower(*arguments).compile()
    return program, Cost(time.perf_counter() - began, program.memory_analysis().temp_size_in_bytes)


def start_oracle(pool: Executor, case: Case) -> Oracle:
    query, key, value, _ = operands = case.operands()
    expected = functools.partial(oracle.expected, case)
    errors = functools.partial(oracle.errors, case)
    want = jax.eval_shape(expected, operands)
    got = (query, query, key, value)[: len(want)]
    return Oracle(
        start(pool, case.random_operands, jax.random.key(0), timed=False),
        start(pool, expected, operands, timed=False),
        start(pool, errors, got, want, True, timed=False),
        start(pool, errors, got[:1], want[:1], True, timed=False),
    )


def start(
    pool: Executor, function: Callable[..., Any], *arguments: Any, timed: bool = True
) -> Future[Compiled]:
    """Lowers now and compiles in `pool`, without autotuning unless the program is `timed`."""
    options = None if timed else UNTUNED
    return pool.submit(jax.jit(function).lower(*arguments).compile, options)


def _function(case: Case, contender: Contender, which: str) -> Callable[..., tuple[Array, ...]]:
    return contender.decode if case.decode else getattr(contender, which)


def _arguments(case: Case, operands: tuple[Any, ...], mask_inputs: Any) -> tuple[Any, ...]:
    if not case.decode:
        return operands, mask_inputs
    query, key, value, _ = operands
    # Each step's are parameters of their own, so XLA cannot know that they are equal.
    return [(query, mask_inputs)] * DECODE_STEPS, key, value


def _entries(pool: Executor, case: Case, entrant: Entrant) -> dict[str, Entry | Exception]:
    def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            return error

    offer = attempt(entrant, case)
    ways = offer if isinstance(offer, Mapping) else {"": offer}
    return {
        name: attempt(_entry, pool, case, way, {}) if isinstance(way, Contender) else way
        for name, way in ways.items()
    }


def _entry(
    pool: Executor, case: Case, contender: Contender, ready: Mapping[str, Future[Compiled]]
) -> Entry:
    if contender.holds_scores:  # Autotuning allocates them, so it waits for the case's turn.
        pool = _OnDemand()
    shapes = _arguments(case, case.operands(), jax.eval_shape(contender.mask_inputs))
    mask_inputs = start(pool, contender.mask_inputs)
    programs = {
        which: ready.get(which) or start(pool, _function(case, contender, which), *shapes)
        for which in reversed(case.passes[:1] if contender.forward_only else case.passes)
    }
    if not contender.holds_scores:
        wait(programs.values())  # So that a crash of the compiler is laid to the right library.

    def calls(operands: tuple[Array, ...]) -> Calls:
        arguments = _arguments(case, operands, mask_inputs.result()())
        return {
            which: functools.partial(program.result(), *arguments)
            for which, program in programs.items()
        }

    return Entry(calls, contender.defines_padding, DECODE_STEPS if case.decode else 1)

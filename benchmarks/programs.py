"""Compiles everything that a case will run, before anything is timed."""

import functools
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future, wait
from typing import Any, NamedTuple

import jax
from jax.stages import Compiled
from jaxtyping import Array

import jaxmask as jm
from benchmarks import ours
from benchmarks.cases import Case
from benchmarks.contender import Calls, Contender, Entered, Entrant, Entry

# For programs that only make or check results: autotuning them takes longer than running them.
UNTUNED = {"xla_gpu_autotune_level": 0}

# In one call, because Python can take as long to dispatch a call as the device to run a step.
DECODE_STEPS = 8


class Cost(NamedTuple):
    """What a case's last pass costs jaxmask besides its running time."""

    compile_seconds: float  # To trace, lower and compile, while other cases do the same.
    temporary_bytes: int  # Beyond the inputs, the output and the gradients.

    def float32_queries(self, case: Case) -> float:
        return self.temporary_bytes / (4 * case.operands()[0].size)


class _OnDemand(Executor):
    """Runs nothing until its result is asked for."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any) -> Future[Any]:
        future: Any = Future()
        future.result = functools.cache(lambda: function(*arguments))
        return future


def enter_ours(pool: Executor, case: Case) -> tuple[Entered, Cost | None]:
    try:
        program, cost = compile_ours(case)
        ready = {case.passes[-1]: pool.submit(lambda: program)}
        return _entry(pool, case, ours.contender(case), ready), cost
    except Exception as error:  # Reported in the case's row.
        return error, None


def enter_peer(pool: Executor, case: Case, entrant: Entrant) -> Entered:
    offer = attempt(entrant, case)
    ways = offer if isinstance(offer, Mapping) else {"": offer}
    return {
        name: attempt(_entry, pool, case, way, {}) if isinstance(way, Contender) else way
        for name, way in ways.items()
    }


def entry_with_mask(
    pool: Executor,
    case: Case,
    ahead: Callable[[], Any],
    to_mask: Callable[[Any], jm.Mask] = lambda mask: mask,
    **options: Any,
) -> Entry:
    """jaxmask's forward plus backward, with any mask and options.

    `ahead()` runs now, and is not timed. Its result is an argument of the call, which runs
    `to_mask` on it.
    """
    inputs = ahead()
    backend = ours.backend(case, inputs, to_mask, **options)
    contender = ours.with_mask(lambda: inputs, to_mask, **options)
    program = start(pool, contender.forward_backward, case.operands(), inputs)

    def calls(operands: tuple[Array, ...]) -> Calls:
        return {"forward_backward": functools.partial(program.result(), operands, inputs)}

    return Entry(calls, contender.defines_padding, notes=(backend,))


def attempt(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """What the function gives or raises. `measure` reports the latter in the contender's place."""
    try:
        return function(*arguments, **options)
    except Exception as error:
        return error


def compile_ours(case: Case) -> tuple[Compiled, Cost]:
    """The case's last pass."""
    began, contender = time.perf_counter(), ours.contender(case)
    arguments = _arguments(case, case.operands(), jax.eval_shape(contender.mask_inputs))
    program = jax.jit(_function(case, contender, case.passes[-1])).lower(*arguments).compile()
    return program, Cost(time.perf_counter() - began, program.memory_analysis().temp_size_in_bytes)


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

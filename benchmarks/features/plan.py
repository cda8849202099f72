"""What a causal mask costs when it is given as a function or an array."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

import jaxmask as jm
from benchmarks.cases import Case
from benchmarks.checker import Checker, Result, start_oracle
from benchmarks.contender import Calls, Entry
from benchmarks.jobs import Job
from benchmarks.measure import Outcome, measure
from benchmarks.programs import attempt, entry_with_mask, start

_FORMS: dict[str, Callable[[Any], jm.Mask]] = {
    "built-in": lambda _: jm.causal(),
    "from_fn": lambda _: jm.from_fn(_is_causal),
    "from_array": lambda array: jm.from_array(array),
}


def jobs(case: Case) -> dict[str, Job]:
    return {
        "ahead": functools.partial(_planned_ahead, case),
        "in the call": functools.partial(_planned_in_the_call, case),
    }


def _planned_ahead(case: Case) -> list[Callable[[], Outcome]]:
    array = _causal_array(case)
    with ThreadPoolExecutor() as pool:
        planners = {
            name: attempt(_planner, pool, case, to_mask, array) for name, to_mask in _FORMS.items()
        }
        checker = start_oracle(pool, case)
        entries = {
            name: attempt(entry_with_mask, pool, case, planner.calls(())["plan"])
            for name, planner in planners.items()
            if isinstance(planner, Entry)
        }
    ahead = dataclasses.replace(case, name="causal, with the plan made ahead")
    making = dataclasses.replace(case, name="causal, making the plan, which serves every head dim")
    attention = functools.cache(lambda: measure(ahead, entries, checker()))

    def check_plan(name: str, entry: Entry, calls: Calls) -> Result:
        """A plan is right if attention with it is."""
        return dataclasses.replace(attention().results[name], milliseconds={}, notes=())

    return [attention, lambda: measure(making, planners, Checker((), check_plan))]


def _planned_in_the_call(sizes: Case) -> list[Callable[[], Outcome]]:
    case = dataclasses.replace(sizes, name="causal, planned inside the call")
    array = _causal_array(case)
    with ThreadPoolExecutor() as pool:
        checker = start_oracle(pool, case)
        entries = {
            name: attempt(entry_with_mask, pool, case, lambda: array, to_mask)
            for name, to_mask in _FORMS.items()
        }
    return [lambda: measure(case, entries, checker())]


def _planner(
    pool: Executor, case: Case, to_mask: Callable[[Any], jm.Mask], array: Bool[Array, "T T"]
) -> Entry:
    program = start(pool, lambda array: to_mask(array).plan(case.tokens, case.tokens), array)
    return Entry(lambda _: {"plan": lambda: program.result()(array)})


def _causal_array(case: Case) -> Bool[Array, "T T"]:
    return jax.jit(lambda: jnp.tri(case.tokens, dtype=bool))()


def _is_causal(batch: Array, head: Array, query: Array, key: Array) -> Array:
    return key <= query

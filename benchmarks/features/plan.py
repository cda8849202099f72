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
from benchmarks.features.trial import AttentionTrial, Row, Runner, Trial
from benchmarks.jobs import Job
from benchmarks.programs import start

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


def _planned_ahead(case: Case) -> list[Callable[[], Row]]:
    array = _causal_array(case)
    with ThreadPoolExecutor() as pool:
        planning = Trial("causal, making the plan, which serves every head dim", case)
        for name, to_mask in _FORMS.items():
            planning.enter(name, _planner, pool, case, to_mask, array)
        attention = AttentionTrial("causal, with the plan made ahead", case, pool)
        for name, planner in planning.runners.items():
            attention.enter_ours(name, planner.call)
    attention.check()
    for name in planning.runners:  # A plan is right if attention with it is.
        judged = attention.row.results[name]
        planning.row.results[name] = dataclasses.replace(judged, milliseconds={})
    return [attention.time, planning.time]


def _planned_in_the_call(case: Case) -> list[Callable[[], Row]]:
    array = _causal_array(case)
    with ThreadPoolExecutor() as pool:
        trial = AttentionTrial("causal, planned inside the call", case, pool)
        for name, to_mask in _FORMS.items():
            trial.enter_ours(name, lambda: array, to_mask)
    trial.check()
    return [trial.time]


def _planner(
    pool: Executor, case: Case, to_mask: Callable[[Any], jm.Mask], array: Bool[Array, "T T"]
) -> Runner:
    program = start(pool, lambda array: to_mask(array).plan(case.tokens, case.tokens), array)
    return Runner(lambda: program.result()(array), lambda plan: {})


def _causal_array(case: Case) -> Bool[Array, "T T"]:
    return jax.jit(lambda: jnp.tri(case.tokens, dtype=bool))()


def _is_causal(batch: Array, head: Array, query: Array, key: Array) -> Array:
    return key <= query

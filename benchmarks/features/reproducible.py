"""Whether `reproducible=True` gives the same bits at every run, and what it costs."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from benchmarks import ours
from benchmarks.cases import Case
from benchmarks.checker import Checker, Result, start_oracle
from benchmarks.contender import Calls, Entry
from benchmarks.jobs import Job
from benchmarks.measure import Outcome, measure
from benchmarks.programs import attempt, entry_with_mask
from benchmarks.variants import causal_and_window

_RUNS = 30


def jobs(case: Case) -> dict[str, Job]:
    return {c.name: functools.partial(_prepare, c) for c in causal_and_window(case)}


def equal_runs(call: Callable[[], tuple[Array, ...]]) -> int:
    """How many of the runs give the first one's bits, that one included."""
    first = call()
    return 1 + sum(bool(_same_bits(first, call())) for _ in range(_RUNS - 1))


def _prepare(case: Case) -> list[Callable[[], Outcome]]:
    plan = functools.partial(ours.mask(case, {}).plan, case.tokens, case.tokens)
    with ThreadPoolExecutor() as pool:
        checker = start_oracle(pool, case)
        entries = {
            "default": attempt(entry_with_mask, pool, case, plan),
            "reproducible": attempt(entry_with_mask, pool, case, plan, reproducible=True),
        }
    return [lambda: measure(case, entries, _comparing_runs(checker()))]


def _comparing_runs(checker: Checker) -> Checker:
    def check(name: str, entry: Entry, calls: Calls) -> Result:
        result = checker.check(name, entry, calls)
        if result.status != "ok":
            return result
        equal = equal_runs(calls["forward_backward"])
        if name == "reproducible" and equal < _RUNS:
            result = Result("wrong", "its runs differ")
        return dataclasses.replace(result, notes=(f"{equal} of {_RUNS} runs bitwise equal",))

    return checker._replace(check=check)


@jax.jit
def _same_bits(a: tuple[Array, ...], b: tuple[Array, ...]) -> Bool[Array, ""]:
    def bits(x: Array) -> Array:
        return x.view(f"uint{8 * x.dtype.itemsize}")

    return jnp.stack([(bits(x) == bits(y)).all() for x, y in zip(a, b, strict=True)]).all()

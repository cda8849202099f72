"""Whether `reproducible=True` gives the same bits at every run, and what it costs."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from benchmarks.cases import Case
from benchmarks.features import positional
from benchmarks.features.trial import AttentionTrial, Row
from benchmarks.jobs import Job
from benchmarks.measure import Result

_RUNS = 30


def jobs(case: Case) -> dict[str, Job]:
    return {c.name: functools.partial(_prepare, c) for c in positional.causal_and_window(case)}


def equal_runs(call: Callable[[], tuple[Array, ...]]) -> int:
    """How many of the runs give the first one's bits, that one included."""
    first = call()
    return 1 + sum(bool(_same_bits(first, call())) for _ in range(_RUNS - 1))


def _prepare(case: Case) -> list[Callable[[], Row]]:
    plan = functools.partial(positional.mask(case).plan, case.tokens, case.tokens)
    with ThreadPoolExecutor() as pool:
        trial = AttentionTrial(case.name, case, pool)
        trial.enter_ours("default", plan)
        trial.enter_ours("reproducible", plan, reproducible=True)
    trial.check()
    for name, call in trial.right_calls().items():
        equal = equal_runs(call)
        trial.row.notes[name].append(f"{equal} of {_RUNS} runs bitwise equal")
        if name == "reproducible" and equal < _RUNS:
            trial.row.results[name] = Result("wrong", "its runs differ")
    return [trial.time]


@jax.jit
def _same_bits(a: tuple[Array, ...], b: tuple[Array, ...]) -> Bool[Array, ""]:
    def bits(x: Array) -> Array:
        return x.view(f"uint{8 * x.dtype.itemsize}")

    return jnp.stack([(bits(x) == bits(y)).all() for x, y in zip(a, b, strict=True)]).all()

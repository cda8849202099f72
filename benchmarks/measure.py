"""Runs one case: checks every contender's result, then times those that are right."""

import functools
import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import jax
from jaxtyping import Array

from benchmarks import oracle, ours
from benchmarks.cases import Case
from benchmarks.contender import CannotRun
from benchmarks.jobs import describe
from benchmarks.programs import Entrants, Entry, Programs, compile_all
from benchmarks.timing import median_milliseconds

# The passes, with their work as a multiple of the forward's. The backward has five products to two.
PASSES = {"forward": 1.0, "forward_backward": 3.5}


@dataclass
class Result:
    """How one contender did on one case. Only a status of "ok" comes with times."""

    status: Literal["ok", "cannot run", "failed", "wrong"]
    reason: str = ""
    errors: dict[str, float] = field(default_factory=dict)
    milliseconds: dict[str, float] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        # JSON has no NaN or inf.
        errors = {part: e if math.isfinite(e) else None for part, e in self.errors.items()}
        return asdict(self) | {"errors": errors}


def prepare(cases: Sequence[Case], entrants: Entrants) -> list[Callable[[], Any]]:
    """A job whose measurements each give a case, jaxmask's backend and every result."""

    def run(programs: Programs) -> tuple[Case, str, dict[str, Result]]:
        case, results = programs.case, measure(programs)
        has_run = bool(results[ours.NAME].errors)
        return case, ours.implementation(case) if has_run else "-", results

    return [functools.partial(run, programs) for programs in compile_all(cases, entrants)]


def measure(programs: Programs) -> dict[str, Result]:
    """Every contender's result. The case's arrays live on the device only during this call."""
    operands = programs.oracle.operands.result()(jax.random.key(0))
    expected = programs.oracle.expected.result()(operands)
    results, timed = {}, {}
    for name, entry in programs.entries.items():
        if isinstance(entry, Exception):
            results[name] = failure(entry, name == ours.NAME)
            continue
        try:
            calls = _calls(entry, operands)
            results[name] = _check(programs, calls, expected, entry.defines_padding)
        except Exception as error:
            results[name] = failure(error, name == ours.NAME)
        if results[name].status == "ok":
            timed |= {(name, which): call for which, call in calls.items()}
    for (name, which), outcome in median_milliseconds(timed).items():
        if isinstance(outcome, Exception):
            results[name] = failure(outcome, name == ours.NAME)
        elif results[name].status == "ok":
            results[name].milliseconds[which] = outcome
    return results


def _calls(entry: Entry, operands: tuple[Array, ...]) -> dict[str, Callable[[], Any]]:
    mask_inputs = entry.mask_inputs.result()()
    return {
        which: functools.partial(getattr(entry, which).result(), operands, mask_inputs)
        for which in PASSES
    }


def _check(
    programs: Programs,
    calls: dict[str, Callable[[], Any]],
    expected: tuple[Array, ...],
    with_padding: bool,
) -> Result:
    def errors_of(*got: Array) -> list[float]:
        return programs.oracle.errors.result()(got, expected, with_padding).tolist()

    out, *gradients = calls["forward_backward"]()
    errors = dict(zip(oracle.PARTS, errors_of(out, *gradients), strict=True))
    # The forward alone is another program, and often another kernel.
    errors["output of the forward alone"] = errors_of(*calls["forward"](), *gradients)[0]
    return judge(errors, programs.case)


def judge(errors: dict[str, float], case: Case) -> Result:
    tolerance = oracle.TOLERANCES[case.dtype]
    wrong = [f"{part} {error:.1e}" for part, error in errors.items() if not error <= tolerance]
    if wrong:
        return Result("wrong", f"relative error above {tolerance}: {', '.join(wrong)}", errors)
    return Result("ok", errors=errors)


def failure(error: Exception, is_ours: bool) -> Result:
    if isinstance(error, CannotRun):
        return Result("cannot run", str(error))
    if is_ours:
        traceback.print_exception(error)
    elif isinstance(error, ModuleNotFoundError):
        return Result("cannot run", f"{error.name} is not installed")
    return Result("failed", describe(error))

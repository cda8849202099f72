"""Runs one case: checks every contender's result, then times them.

A peer's wrong pass is timed too, and marked: leaving it out could only flatter jaxmask.
"""

import math
import traceback
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple

import jax
from jaxtyping import Array

from benchmarks import oracle, ours
from benchmarks.cases import Case
from benchmarks.contender import Calls, CannotRun, Entrant
from benchmarks.jobs import announce, describe
from benchmarks.programs import Cost, Programs, compile_case
from benchmarks.timing import dispatch_milliseconds, median_milliseconds


@dataclass
class Result:
    """How one contender did on one case."""

    status: Literal["ok", "cannot run", "failed", "wrong"]
    reason: str = ""
    errors: dict[str, float] = field(default_factory=dict)
    milliseconds: dict[str, float] = field(default_factory=dict)
    wrong_passes: tuple[str, ...] = ()
    dispatch_milliseconds: float | None = None  # The host's share of a step, when decoding.
    ways: dict[str, Any] = field(default_factory=dict)  # Each one's result, if there were several.

    def as_json(self) -> dict[str, Any]:
        # JSON has no NaN or inf.
        errors = {part: e if math.isfinite(e) else None for part, e in self.errors.items()}
        ways = {name: way.as_json() for name, way in self.ways.items()}
        return asdict(self) | {"errors": errors, "ways": ways}


class Outcome(NamedTuple):
    case: Case
    implementation: str  # jaxmask's backend.
    results: dict[str, Result]
    cost: Cost | None


def prepare(case: Case, peers: Mapping[str, Entrant]) -> list[Callable[[], Outcome]]:
    """A job with one measurement."""
    programs = compile_case(case, peers)
    implementation = ours.implementation(case) if programs.cost else "-"
    return [lambda: Outcome(case, implementation, measure(programs), programs.cost)]


def measure(programs: Programs) -> dict[str, Result]:
    """Every contender's result. The case's arrays live on the device only during this call."""
    operands = programs.oracle.operands.result()(jax.random.key(0))
    expected = jax.block_until_ready(programs.oracle.expected.result()(operands))
    results: dict[str, dict[str, Result]] = {name: {} for name in programs.entries}
    timed = {}
    for name, ways in programs.entries.items():
        announce(name)
        for way, entry in ways.items():
            try:
                if isinstance(entry, Exception):
                    raise entry
                calls = entry.calls(operands)
                results[name][way] = _check(programs, calls, expected, entry.defines_padding)
            except Exception as error:
                results[name][way] = failure(error, name == ours.NAME)
                # A kernel's fault spoils the device for the process. Then this raises too.
                programs.oracle.output_error.result()(operands[:1], expected[:1], True).tolist()
            status = results[name][way].status
            if status == "ok" or (status == "wrong" and name != ours.NAME):
                timed |= {(name, way, which): call for which, call in calls.items()}
    announce(None)
    for (name, way, which), outcome in median_milliseconds(timed).items():
        result = results[name][way]
        if isinstance(outcome, Exception):
            results[name][way] = failure(outcome, name == ours.NAME)
        elif result.status != "failed":
            steps = programs.entries[name][way].steps
            result.milliseconds[which] = outcome / steps
            if programs.case.decode:
                result.dispatch_milliseconds = (
                    dispatch_milliseconds(timed[name, way, which]) / steps
                )
    return {name: best_of(ways, programs.case) for name, ways in results.items()}


def best_of(ways: dict[str, Result], case: Case) -> Result:
    """Each pass's least time among the ways, right or wrong. If it has none, the first failure."""
    if len(ways) == 1:
        return next(iter(ways.values()))
    fastest = {}
    for which in case.passes:
        timed = [way for way in ways.values() if which in way.milliseconds]
        if not timed:
            return replace(next(way for way in ways.values() if not way.milliseconds), ways=ways)
        fastest[which] = min(timed, key=lambda way: way.milliseconds[which])
    times = {which: way.milliseconds[which] for which, way in fastest.items()}
    wrong = tuple(which for which, way in fastest.items() if which in way.wrong_passes)
    shown = fastest[(wrong or case.passes)[-1]]
    if not wrong:  # Its wrong pass, if it has one, lost to another way's.
        shown = replace(shown, status="ok", reason="")
    return replace(shown, milliseconds=times, wrong_passes=wrong, ways=ways)


def _check(
    programs: Programs, calls: Calls, expected: tuple[Array, ...], with_padding: bool
) -> Result:
    errors = {}
    if "forward_backward" in calls:
        got = tuple(calls["forward_backward"]())
        parts = programs.oracle.errors.result()(got, expected, with_padding).tolist()
        errors["forward_backward"] = dict(zip(oracle.PARTS, parts, strict=True))
    # The forward alone is another program, and often another kernel.
    got = tuple(calls["forward"]())[-1:]
    (error,) = programs.oracle.output_error.result()(got, expected[:1], with_padding).tolist()
    errors["forward"] = {"output of the forward alone": error}
    case = programs.case
    wrong = tuple(which for which, parts in errors.items() if judge(parts, case).status != "ok")
    every_part = {part: e for parts in errors.values() for part, e in parts.items()}
    return replace(judge(every_part, case), wrong_passes=wrong)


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

"""Runs one case: checks every contender's result, then times those that are right."""

import functools
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
from jaxtyping import Array

from benchmarks import oracle, ours
from benchmarks.contender import CannotRun
from benchmarks.programs import Entry, Programs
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


def measure(programs: Programs) -> dict[str, Result]:
    """Every contender's result. The case's arrays live on the device only during this call."""
    operands = programs.operands.result()(jax.random.key(0))
    expected = programs.expected.result()(operands)
    results, timed = {}, {}
    for name, entry in programs.entries.items():
        if isinstance(entry, Exception):
            results[name] = _failure(name, entry)
            continue
        try:
            calls = _calls(entry, operands)
            results[name] = _check(programs, calls, expected, entry.defines_padding)
        except Exception as error:
            results[name] = _failure(name, error)
        if results[name].status == "ok":
            timed |= {(name, which): call for which, call in calls.items()}
    for (name, which), outcome in median_milliseconds(timed).items():
        if isinstance(outcome, Exception):
            results[name] = _failure(name, outcome)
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
        return programs.errors.result()(got, expected, with_padding).tolist()

    out, *gradients = calls["forward_backward"]()
    errors = dict(zip(oracle.PARTS, errors_of(out, *gradients), strict=True))
    # The forward alone is another program, and often another kernel.
    errors["output of the forward alone"] = errors_of(*calls["forward"](), *gradients)[0]
    tolerance = oracle.TOLERANCES[programs.case.dtype]
    wrong = [f"{part} {error:.1e}" for part, error in errors.items() if not error <= tolerance]
    if wrong:
        return Result("wrong", f"relative error above {tolerance}: {', '.join(wrong)}", errors)
    return Result("ok", errors=errors)


def _failure(name: str, error: Exception) -> Result:
    if isinstance(error, CannotRun):
        return Result("cannot run", str(error))
    if name == ours.NAME:
        traceback.print_exception(error)
    elif isinstance(error, ModuleNotFoundError):
        return Result("cannot run", f"{error.name} is not installed")
    first_line = str(error).strip().partition("\n")[0]
    return Result("failed", f"{type(error).__name__}: {first_line[:300]}")

"""Judges a contender's results, before any of them is timed."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple

import jax
from jaxtyping import Array

from benchmarks import oracle
from benchmarks.cases import Case
from benchmarks.contender import Calls, Entry
from benchmarks.programs import start

# The forward alone is another program, and often another kernel, so it is checked too.
_PARTS = {"forward_backward": oracle.PARTS, "forward": ("output of the forward alone",)}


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
    notes: tuple[str, ...] = ()

    def as_json(self) -> dict[str, Any]:
        # JSON has no NaN or inf.
        errors = {part: e if math.isfinite(e) else None for part, e in self.errors.items()}
        ways = {name: way.as_json() for name, way in self.ways.items()}
        return asdict(self) | {"errors": errors, "ways": ways}


class Checker(NamedTuple):
    """The operands that every contender gets, and the verdict on what one makes of them."""

    operands: tuple[Array, ...]
    # From a contender's name, its entry and its calls, each of which has run when this returns.
    check: Callable[[str, Entry, Calls], Result]


def start_oracle(pool: Executor, case: Case) -> Callable[[], Checker]:
    """Compiles the oracle's programs in `pool`. No array is made until the result is called."""
    query, key, value, _, *learned = shapes = case.operands()
    expect = functools.partial(oracle.expected, case)
    want = jax.eval_shape(expect, shapes)
    got, compare = (query, query, key, value, *learned), functools.partial(oracle.errors, case)
    drawing = start(pool, case.random_operands, jax.random.key(0), timed=False)
    expecting = start(pool, expect, shapes, timed=False)
    comparing = {
        which: start(pool, compare, got[: len(parts)], want[: len(parts)], True, timed=False)
        for which, parts in _PARTS.items()
        if which in case.passes
    }

    def check(expected: tuple[oracle.Sample, ...], _: str, entry: Entry, calls: Calls) -> Result:
        errors = {}
        for which, parts in _PARTS.items():
            if which in calls:
                got = tuple(calls[which]())[-len(parts) :]  # When decoding, the last step's.
                found = comparing[which].result()(got, expected[: len(got)], entry.defines_padding)
                errors[which] = dict(zip(parts[: len(got)], found.tolist(), strict=True))
        wrong = tuple(which for which, parts in errors.items() if judge(parts, case).status != "ok")
        every_part = {part: e for parts in errors.values() for part, e in parts.items()}
        return replace(judge(every_part, case), wrong_passes=wrong)

    def checker() -> Checker:
        operands = drawing.result()(jax.random.key(0))
        expected = jax.block_until_ready(expecting.result()(operands))
        return Checker(operands, functools.partial(check, expected))

    return checker


def judge(errors: dict[str, float], case: Case) -> Result:
    tolerance = oracle.DROPOUT_TOLERANCE if case.dropout else oracle.TOLERANCES[case.dtype]
    wrong = [f"{part} {error:.1e}" for part, error in errors.items() if not error <= tolerance]
    if wrong:
        return Result("wrong", f"relative error above {tolerance}: {', '.join(wrong)}", errors)
    return Result("ok", errors=errors)

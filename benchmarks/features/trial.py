"""One comparison: its contenders are compiled, then checked, then timed in turn."""

import functools
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jaxtyping import Array

import jaxmask as jm
from benchmarks import oracle
from benchmarks.cases import Case
from benchmarks.contender import Contender
from benchmarks.measure import Result, failure, judge
from benchmarks.programs import start, start_oracle
from benchmarks.timing import median_milliseconds

CALL = "call"  # A result's one entry in `milliseconds`.


@dataclass
class Row:
    """A comparison's results. Ratios are to the first."""

    title: str
    results: dict[str, Result] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)
    peers: tuple[str, ...] = ()  # Those that are not jaxmask.

    def milliseconds(self, name: str) -> float | None:
        return self.results[name].milliseconds.get(CALL)

    def ratio(self, name: str) -> float | None:
        time, first = self.milliseconds(name), self.milliseconds(next(iter(self.results)))
        return time and first and time / first

    def is_sound(self) -> bool:
        return all(r.status == "ok" for name, r in self.results.items() if name not in self.peers)


class Runner(NamedTuple):
    call: Callable[[], Any]
    errors: Callable[[Any], dict[str, float]]  # Of what `call` gives.


class Trial:
    """A contender that raises at any step gets a reason in place of a time; the others go on."""

    def __init__(self, title: str, case: Case, peers: tuple[str, ...] = ()) -> None:
        self.case, self.row = case, Row(title, peers=peers)
        self.runners: dict[str, Runner] = {}

    def enter(self, name: str, build: Callable[..., Runner], *args: Any) -> None:
        self.row.results[name], self.row.notes[name] = Result("failed", "not checked"), []
        try:
            self.runners[name] = build(*args)
        except Exception as error:
            self.fail(name, error)

    def check(self) -> None:
        for name, runner in list(self.runners.items()):
            try:
                errors = runner.errors(jax.block_until_ready(runner.call()))
                self.row.results[name] = judge(errors, self.case)
            except Exception as error:
                self.fail(name, error)

    def right_calls(self) -> dict[str, Callable[[], Any]]:
        results = self.row.results
        return {name: r.call for name, r in self.runners.items() if results[name].status == "ok"}

    def time(self) -> Row:
        for name, outcome in median_milliseconds(self.right_calls()).items():
            if isinstance(outcome, Exception):
                self.fail(name, outcome)
            else:
                self.row.results[name].milliseconds[CALL] = outcome
        return self.row

    def fail(self, name: str, error: Exception) -> None:
        self.row.results[name] = failure(error, name not in self.row.peers)


class AttentionTrial(Trial):
    """A trial of attention, forward plus backward, held against the oracle."""

    def __init__(self, title: str, case: Case, pool: Executor, peers: tuple[str, ...] = ()) -> None:
        super().__init__(title, case, peers)
        self._pool, self._oracle = pool, start_oracle(pool, case)

    @functools.cached_property
    def operands(self) -> tuple[Array, ...]:
        return self._oracle.operands.result()(jax.random.key(0))

    def errors(self, got: tuple[Array, ...]) -> dict[str, float]:
        errors = self._oracle.errors.result()(got, self._expected, True)
        return dict(zip(oracle.PARTS, errors.tolist(), strict=True))

    def enter_ours(
        self,
        name: str,
        ahead: Callable[[], Any],
        to_mask: Callable[[Any], jm.Mask] = lambda mask: mask,
        **options: Any,
    ) -> None:
        """`ahead()` is not timed. Its result is an argument of the call, which runs `to_mask`."""

        def attend(query: Array, key: Array, value: Array, inputs: Any) -> Array:
            return jm.attention(query, key, value, to_mask(inputs), **options)

        def note_backend(operands: tuple[Array, ...], inputs: Any) -> None:
            report = jm.explain(*operands[:3], to_mask(inputs), **options)
            self.row.notes[name].append(report.implementation)

        def build() -> Runner:
            shapes, inputs = self.case.operands(), ahead()
            jax.eval_shape(note_backend, shapes, inputs)
            program = start(self._pool, Contender(attend, ahead).forward_backward, shapes, inputs)
            return Runner(lambda: program.result()(self.operands, inputs), self.errors)

        self.enter(name, build)

    @functools.cached_property
    def _expected(self) -> tuple[Array, ...]:
        return self._oracle.expected.result()(self.operands)

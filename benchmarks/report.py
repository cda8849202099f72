"""The results as a table, a row at a time, and as JSON."""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from benchmarks import ours
from benchmarks.cases import Case
from benchmarks.measure import PASSES, Result

_OUR_WIDTH, _PEER_WIDTH = 9, 16


class Row(NamedTuple):
    case: Case
    implementation: str
    results: dict[str, Result]

    def teraflops(self, which: str) -> float | None:
        """Our rate, counting visible pairs only."""
        time = self.results[ours.NAME].milliseconds.get(which)
        return time and PASSES[which] * self.case.forward_flops() / time / 1e9

    def ratio(self, peer: str, which: str) -> float | None:
        """The peer's time over ours."""
        theirs, own = (self.results[name].milliseconds.get(which) for name in (peer, ours.NAME))
        return theirs and own and theirs / own


class Table:
    def __init__(self, cases: Sequence[Case], peers: Sequence[str]) -> None:
        self._peers = peers
        self._name_width = max(len("geometric mean"), *(len(case.name) for case in cases))
        self._notes: list[str] = []

    def header(self) -> str:
        columns = self._cells(ours.NAME, "TFLOP/s", self._peers)
        titles = [which.replace("_", " + ").center(len(columns)) for which in PASSES]
        return "\n".join(
            [
                f"{jax.devices()[0].device_kind}, jax {jax.__version__}. Times are in ms; "
                "2.00x means that jaxmask is twice as fast.",
                self._line("", "", titles),
                self._line("case", "backend", [columns] * len(PASSES)),
            ]
        )

    def row(self, row: Row) -> str:
        groups = []
        for which in PASSES:
            rate = row.teraflops(which)
            own = self._time(row, ours.NAME, which)
            peers = [
                self._time(row, peer, which) + _times(row.ratio(peer, which)).rjust(8)
                for peer in self._peers
            ]
            groups.append(self._cells(own, f"{rate:.3g}" if rate else "-", peers))
        return self._line(row.case.name, row.implementation, groups)

    def footer(self, rows: Sequence[Row]) -> str:
        """Each peer's mean ratio over the cases that it ran, then the reasons for the dashes."""

        def mean(peer: str, which: str) -> str:
            ratios = [ratio for row in rows if (ratio := row.ratio(peer, which))]
            return _times(statistics.geometric_mean(ratios) if ratios else None)

        means = [self._cells("", "", [mean(p, which) for p in self._peers]) for which in PASSES]
        notes = (f"[{number}] {note}" for number, note in enumerate(self._notes, 1))
        return "\n".join([self._line("geometric mean", "", means), *notes])

    def _time(self, row: Row, name: str, which: str) -> str:
        result = row.results[name]
        if result.status == "ok":
            return f"{result.milliseconds[which]:.3f}"
        cause = "" if result.status == "cannot run" else f" ({result.status})"
        note = f"{name}{cause}: {result.reason}"
        if note not in self._notes:
            self._notes.append(note)
        return f"- [{self._notes.index(note) + 1}]"

    def _cells(self, own: str, rate: str, peers: Sequence[str]) -> str:
        ours_part = own.rjust(_OUR_WIDTH) + rate.rjust(_OUR_WIDTH)
        return ours_part + "".join(f" {cell:>{_PEER_WIDTH}}" for cell in peers)

    def _line(self, name: str, backend: str, groups: Sequence[str]) -> str:
        return " |".join([f"{name:<{self._name_width}} {backend:<9}", *groups]).rstrip()


def to_json(rows: Sequence[Row]) -> str:
    cases = [
        {
            "case": dataclasses.asdict(row.case),
            "implementation": row.implementation,
            "teraflops": {which: row.teraflops(which) for which in PASSES},
            "results": {name: value.as_json() for name, value in row.results.items()},
        }
        for row in rows
    ]
    return json_document(cases=cases)


def json_document(**contents: Any) -> str:
    machine = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    return json.dumps(machine | contents, indent=2) + "\n"


def _times(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else ""

"""The results as text, a case at a time, and as JSON: a suite's `Table`, or `Sections`."""

import dataclasses
import json
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from benchmarks import ours
from benchmarks.cases import PASSES, Case
from benchmarks.checker import Result
from benchmarks.measure import Outcome
from benchmarks.variants import VARIANTS

# The means keep decoding apart from the forward pass of training.
_TITLES = {"forward": "forward", "forward_backward": "+ backward", "decode": "decode"}


def ratio(row: Outcome, peer: str | None, which: str) -> float | None:
    """The peer's time over ours."""
    if peer is None:
        return None
    theirs, own = (row.results[name].milliseconds.get(which) for name in (peer, ours.NAME))
    return theirs and own and theirs / own


def fastest_peer(row: Outcome, which: str) -> str | None:
    times = {
        name: result.milliseconds[which]
        for name, result in row.results.items()
        if name != ours.NAME and which in result.milliseconds
    }
    return min(times, key=times.__getitem__, default=None)


def mean_ratio(rows: Sequence[Outcome], group: str, peer: str | None = None) -> float | None:
    """The geometric mean over the cases that both ran. With no peer, against each one's fastest."""
    which = "forward" if group == "decode" else group
    members = [row for row in rows if _group(row.case, which) == group]
    ratios = [r for row in members if (r := ratio(row, peer or fastest_peer(row, which), which))]
    return statistics.geometric_mean(ratios) if ratios else None


def rate(row: Outcome, which: str) -> float | None:
    """Ours, counting only what is visible: in TB/s when decoding, and otherwise in TFLOP/s."""
    case, time = row.case, row.results[ours.NAME].milliseconds.get(which)
    work = case.forward_bytes() if case.decode else PASSES[which] * case.forward_flops()
    return time and work / time / 1e9


class Table:
    def __init__(self, cases: Sequence[Case], peers: Sequence[str]) -> None:
        self._peers = peers
        self._name_width = max(len("geometric mean"), *(len(case.name) for case in cases))
        self._notes: list[str] = []

    def header(self) -> str:
        tail = "backend, temporaries in float32 queries"
        return (
            f"{machine()}. Times are in ms; 2.00x means that jaxmask is twice as fast.\n"
            + self._line("case", "pass", ours.NAME, "rate", self._peers, "fastest", tail)
        )

    def lines(self, row: Outcome) -> str:
        lines = [self._pass(row, which) for which in row.case.passes]
        for name, result in row.results.items():
            if result.milliseconds and any(way.status != "ok" for way in result.ways.values()):
                lines += [
                    f"  {name} with {label}: {_way(way)}" for label, way in result.ways.items()
                ]
        return "\n".join(lines)

    def footer(self, rows: Sequence[Outcome]) -> str:
        """The mean ratios, then the reasons for the dashes and the stars."""
        present = {_group(row.case, which) for row in rows for which in row.case.passes}
        lines = []
        for group in (group for group in _TITLES if group in present):
            *peers, fastest = (_times(mean_ratio(rows, group, p)) for p in (*self._peers, None))
            lines.append(self._line("geometric mean", _TITLES[group], "", "", peers, fastest))
        lines += [f"[{n}] {note}" for n, note in enumerate(self._notes, 1)]
        lines += [
            f"* {name} is wrong on {row.case.name}, and its time counts anyway: {result.reason}"
            for row in rows
            for name, result in row.results.items()
            if result.wrong_passes and result.milliseconds
        ]
        return "\n".join(lines)

    def _pass(self, row: Outcome, which: str) -> str:
        case, speed, tail = row.case, rate(row, which), ""
        if row.cost and which == case.passes[-1]:
            queries, size = row.cost.float32_queries(case), row.cost.temporary_bytes
            memory = f"{size / 1e6:.1f} MB" if case.decode else f"{queries:.2f}"
            tail = f"{row.implementation}, {memory}"
        return self._line(
            case.name,
            _TITLES[_group(case, which)],
            self._time(row, ours.NAME, which),
            f"{speed:.3g} {'TB/s' if case.decode else 'TFLOP/s'}" if speed else "-",
            [
                self._time(row, p, which) + _times(ratio(row, p, which)).rjust(8)
                for p in self._peers
            ],
            _times(ratio(row, fastest_peer(row, which), which)),
            tail,
        )

    def _time(self, row: Outcome, name: str, which: str) -> str:
        result = row.results[name]
        if which in result.milliseconds:
            return f"{'*' if which in result.wrong_passes else ''}{result.milliseconds[which]:.3f}"
        cause = "" if result.status == "cannot run" else f" ({result.status})"
        note = f"{name}{cause}: {result.reason}"
        if note not in self._notes:
            self._notes.append(note)
        return f"- [{self._notes.index(note) + 1}]"

    def _line(
        self,
        name: str,
        title: str,
        own: str,
        speed: str,
        peers: Iterable[str],
        fastest: str = "",
        tail: str = "",
    ) -> str:
        left = f"{name:<{self._name_width}} {title:<10} {own:>8} {speed:>12}"
        return f"{left}{''.join(f' {cell:>15}' for cell in peers)} {fastest:>8}  {tail}".rstrip()


def to_json(rows: Sequence[Outcome]) -> str:
    def case_json(row: Outcome) -> dict[str, Any]:
        case, cost = row.case, row.cost
        fastest = {which: fastest_peer(row, which) for which in case.passes}
        unit = "terabytes_per_second" if case.decode else "teraflops"
        return {
            "case": dataclasses.asdict(case),
            "implementation": row.implementation,
            unit: {which: rate(row, which) for which in case.passes},
            "fastest_peer": fastest,
            "ratio_to_fastest": {which: ratio(row, peer, which) for which, peer in fastest.items()},
            "temporaries_in_float32_queries": cost and cost.float32_queries(case),
            "compile_seconds": cost and cost.compile_seconds,
            "results": {name: value.as_json() for name, value in row.results.items()},
        }

    peers = [name for row in rows[:1] for name in row.results if name != ours.NAME]
    means = {
        group: {peer or "fastest": mean_ratio(rows, group, peer) for peer in (None, *peers)}
        for group in _TITLES
    }
    return _json_document(geometric_means=means, cases=[case_json(row) for row in rows])


class Sections:
    """Groups of contenders with one call each, whose times are set against the group's first."""

    def __init__(self, sizes: Case, names: Iterable[str]) -> None:
        self._sizes = sizes
        self.rows: dict[str, list[Outcome]] = {name: [] for name in names}
        self.failures: dict[str, str] = {}

    def header(self) -> str:
        case = self._sizes
        return (
            f"{machine()}. {case.tokens:,} tokens, batch {case.batch}, {case.heads} heads of "
            f"{case.dim}, {case.dtype}.\nAttention is forward plus backward. 2.00x means twice the "
            "time of the group's first line."
        )

    def lines(self, section: str, row: Outcome) -> str:
        def line(name: str, result: Result) -> str:
            time = _time_if_right(result)
            cells = f"{time:.3f} ms" if time else "-", _times(_ratio_to_first(row, name))
            notes = [*result.notes, *([] if time else [f"{result.status}: {result.reason}"])]
            return f"  {name:<12} {cells[0]:>12} {cells[1]:>7}  {'; '.join(notes)}".rstrip()

        return "\n".join([f"{section}: {row.case.name}", *(line(*r) for r in row.results.items())])

    def flex_summary(self) -> str:
        ratios = self._flex_ratios()
        if not ratios:
            return "flex: no case ran on both."
        return (
            f"flex: in {len(ratios)} of {len(VARIANTS)} cases FlexAttention takes "
            f"{statistics.geometric_mean(ratios):.2f}x jaxmask's time in geometric mean, "
            f"and {min(ratios):.2f}x at the least."
        )

    def to_json(self) -> str:
        def row_json(row: Outcome) -> dict[str, Any]:
            results = {}
            for name, result in row.results.items():
                time = _time_if_right(result)
                times = {"call": time} if time else {}
                ratio = _ratio_to_first(row, name)
                results[name] = result.as_json() | {"milliseconds": times, "ratio": ratio}
            return {"title": row.case.name, "results": results}

        ratios, sizes = self._flex_ratios(), ("batch", "tokens", "heads", "dim", "dtype")
        return _json_document(
            sizes={name: getattr(self._sizes, name) for name in sizes},
            sections={name: list(map(row_json, rows)) for name, rows in self.rows.items()},
            flex_geometric_mean=statistics.geometric_mean(ratios) if ratios else None,
            failures=self.failures,
        )

    def _flex_ratios(self) -> list[float]:
        return [r for row in self.rows.get("flex", ()) if (r := _ratio_to_first(row, "flex"))]


def _time_if_right(result: Result) -> float | None:
    return next(iter(result.milliseconds.values()), None) if result.status == "ok" else None


def _ratio_to_first(row: Outcome, name: str) -> float | None:
    time, first = map(_time_if_right, (row.results[name], next(iter(row.results.values()))))
    return time and first and time / first


def _json_document(**contents: Any) -> str:
    where = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    return json.dumps(where | contents, indent=2) + "\n"


def machine() -> str:
    return f"{jax.devices()[0].device_kind}, jax {jax.__version__}"


def _way(way: Result) -> str:
    times = [f"{way.milliseconds[which]:.3f}" for which in PASSES if which in way.milliseconds]
    verdict = "right" if way.status == "ok" else f"{way.status} ({way.reason})"
    return f"{' / '.join(times)} ms, {verdict}" if times else verdict


def _group(case: Case, which: str) -> str:
    return "decode" if case.decode else which


def _times(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else ""

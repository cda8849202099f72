"""The comparisons as text, a row at a time, and as JSON."""

import statistics
from collections.abc import Mapping, Sequence

import jax

from benchmarks.cases import Case
from benchmarks.features import flex
from benchmarks.features.trial import Row
from benchmarks.report import json_document

Sections = Mapping[str, Sequence[Row]]


def header(case: Case) -> str:
    return (
        f"{jax.devices()[0].device_kind}, jax {jax.__version__}. {case.tokens:,} tokens, batch "
        f"{case.batch}, {case.heads} heads of {case.dim}, {case.dtype}.\nAttention is forward plus "
        "backward. 2.00x means twice the time of the group's first line."
    )


def lines(section: str, row: Row) -> str:
    def line(name: str) -> str:
        result, time, ratio = row.results[name], row.milliseconds(name), row.ratio(name)
        cells = f"{time:.3f} ms" if time else "-", f"{ratio:.2f}x" if ratio else ""
        notes = [*row.notes[name], *([] if time else [f"{result.status}: {result.reason}"])]
        return f"  {name:<12} {cells[0]:>12} {cells[1]:>7}  {'; '.join(notes)}".rstrip()

    return "\n".join([f"{section}: {row.title}", *map(line, row.results)])


def flex_summary(rows: Sequence[Row]) -> str:
    ratios = _flex_ratios(rows)
    if not ratios:
        return "flex: no case ran on both."
    return (
        f"flex: in {len(ratios)} of {len(flex.VARIANTS)} cases FlexAttention takes "
        f"{statistics.geometric_mean(ratios):.2f}x jaxmask's time in geometric mean, "
        f"and {min(ratios):.2f}x at the least."
    )


def to_json(case: Case, sections: Sections, failures: Mapping[str, str]) -> str:
    def results(row: Row) -> dict[str, object]:
        return {
            name: result.as_json() | {"ratio": row.ratio(name), "notes": row.notes[name]}
            for name, result in row.results.items()
        }

    ratios = _flex_ratios(sections.get("flex", ()))
    return json_document(
        sizes={name: getattr(case, name) for name in ("batch", "tokens", "heads", "dim", "dtype")},
        sections={
            name: [{"title": row.title, "results": results(row)} for row in rows]
            for name, rows in sections.items()
        },
        flex_geometric_mean=statistics.geometric_mean(ratios) if ratios else None,
        failures=failures,
    )


def _flex_ratios(rows: Sequence[Row]) -> list[float]:
    return [ratio for row in rows if (ratio := row.ratio(flex.PEER))]

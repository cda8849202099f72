"""Reads from a compiled program what each device sends to the others."""

import collections
import math
import re
from typing import Any

_COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)
_ARRAY = re.compile(r"(pred|[a-z]+\d+)\[([\d,]*)\]")
_CALLED = re.compile(r"(?:calls|body|to_apply|true_computation|false_computation)=(%[\w.-]+)")
_BRANCHES = re.compile(r"branch_computations=\{(.*?)\}")
_TRIPS = re.compile(r'known_trip_count":\{"n":"(\d+)"')


def traffic(compiled: Any) -> dict[str, int]:
    """For each kind of collective the bytes of its results on one device, loops counted in."""
    text = compiled.as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?(%[\w.-]+) .*\{\n((?:.+\n)*?)\}", text, re.MULTILINE))

    def within(name: str) -> collections.Counter[str]:
        total: collections.Counter[str] = collections.Counter()
        for line in bodies[name].splitlines():
            if found := _COLLECTIVE.search(line):
                total[found[2]] += sum(_bytes(*array) for array in _ARRAY.findall(found[1]))
            called = _CALLED.findall(line) + re.findall(
                r"%[\w.-]+", "".join(_BRANCHES.findall(line))
            )
            inner = sum(map(within, called), collections.Counter())
            if inner and " while(" in line:
                (trips,) = _TRIPS.findall(line)
                inner = collections.Counter({kind: n * int(trips) for kind, n in inner.items()})
            total += inner
        return total

    (entry,) = re.findall(r"^ENTRY (%[\w.-]+)", text, re.MULTILINE)
    return dict(within(entry))


def _bytes(dtype: str, shape: str) -> int:
    bits = 8 if dtype == "pred" else int(re.sub(r"\D", "", dtype))
    return math.prod(int(size) for size in shape.split(",") if size) * bits // 8

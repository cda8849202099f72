"""Reads a kernel's PTX, and cuts it where threads may part or must meet."""

import collections
import re
from typing import NamedTuple

_OF_A_WARP = {"shfl", "vote", "ldmatrix", "mma", "bar", "elect"}
_STATEMENT = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.S)


class Instruction(NamedTuple):
    name: str
    options: list[str]  # What follows the name, such as `["rn", "f32"]`.
    operands: list  # Strings, and a list of them for a vector.
    guard: str | None
    is_negated: bool
    text: str


class Segment(NamedTuple):
    """Threads run it from start to end. Only the last instruction may branch."""

    instructions: list[Instruction]
    together: str  # Who must all have arrived: a "thread", a "warp" or, at a barrier, a "block".


class Program(NamedTuple):
    segments: list[Segment]
    labels: dict[str, int]
    lasting: set[str]  # The registers that outlive a segment.
    threads: int
    buffers: dict[str, int]  # The one that each parameter points to.

    @classmethod
    def of(cls, ptx):
        text = re.sub(r"//.*|^\s*\.(loc|pragma).*", "", ptx[ptx.index(".entry") :], flags=re.M)
        head, _, body = text.partition(".section")[0].partition("{")
        cut, labels = [[]], {}
        for statement in body.split(";")[:-1]:
            while found := re.match(r"[\s{}]*(\$\w+):", statement):
                statement = statement[found.end() :]
                cut += [[]] * bool(cut[-1])
                labels[found[1]] = len(cut) - 1
            if (statement := statement.lstrip("{} \t\n")).startswith("."):
                continue
            instruction = _parsed(statement)
            cut += [[]] * (bool(cut[-1]) and _is_barrier(instruction))
            cut[-1].append(instruction)
            cut += [[]] * (instruction.name in ("bra", "ret") or _is_barrier(instruction))
        segments = [Segment(part, _together(part)) for part in cut]
        threads = int(re.search(r"\.maxntid (\d+)", head)[1])
        loads = dict(re.findall(r"ld\.param\S+\s+(%\w+), (\[\w+\])", body))
        buffers = {loads[x]: int(n) for n, x in re.findall(r"// Buffer (\d+) is (%\w+)", ptx)}
        return cls(segments, labels, _lasting(cut), threads, buffers)


def _parsed(statement):
    negation, guard, opcode, rest = _STATEMENT.fullmatch(statement).groups()
    name, *options = opcode.split(".")
    operands = [
        re.findall(r"[^\s,{}|]+", x) if x[0] == "{" or "|" in x else x.replace(" ", "")
        for x in re.findall(r"\{.*?\}|\[.*?\]|[^\s,]+", rest)
    ]
    return Instruction(name, options, operands, guard, bool(negation), " ".join(statement.split()))


def _is_barrier(instruction):
    return instruction.text.partition(",")[0] == "bar.sync 0"


def _together(instructions):
    if instructions and _is_barrier(instructions[0]):
        return "block"
    return "warp" if any(x.name in _OF_A_WARP for x in instructions) else "thread"


def _lasting(cut):
    """A register that a loop carries is also set ahead of the loop."""
    names = ({*re.findall(r"%\w+", " ".join(x.text for x in part))} for part in cut)
    counts = collections.Counter(name for own in names for name in own)
    return {name for name, count in counts.items() if count > 1}

"""Finds where a user's function looks arrays up by its arguments."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from jaxmask._src.core.symbolic import at_most, exceeds
from jaxmask._src.tracing.program import Atom, Program, Step, Variable

# What a function's last two arguments count, where padding takes no position.
By = Literal["position", "index"]

# For each entry of a value, the arguments that it is computed from. Equal ones appear once.
_Origins = set[frozenset[str]]


def checked_by(name: str, by: Any) -> By | None:
    if by is not None and by not in get_args(By):
        raise ValueError(f"{name}: by must be None or one of {get_args(By)}, got {by!r}.")
    return by


class Lookups(NamedTuple):
    """Arguments go by their names. The last two are the query's and the key's."""

    alone: tuple[str, ...]  # Those of the two that pick from an array without the other.
    shortest: tuple[tuple[str, int], ...]  # The shortest axis that each indexes as it is.

    @classmethod
    def of(cls, program: Program, names: Sequence[str]) -> "Lookups":
        steps = program.saved(program.outputs)[0]
        arguments: dict[Atom, str] = dict(zip(program.inputs, names, strict=False))
        return cls(_alone(steps, arguments, frozenset(names[-2:])), _shortest(steps, arguments))

    def length(self, argument: str) -> int | None:
        return dict(self.shortest).get(argument)

    def require_within(self, function: str, values: Mapping[str, tuple[int, int]]) -> None:
        """JAX would read the nearest entry for an index past the end, and wrap a negative one.

        `values` has the first value of each argument, and the one after its last.
        """
        for argument, length in self.shortest:
            first, stop = values.get(argument, (0, 0))
            if first != stop and (exceeds(0, first) or exceeds(stop, length)):
                raise ValueError(
                    f"{function} indexes an axis of {length} entries by {argument}, which runs "
                    f"from {first} to {stop - 1}: expected an entry for each. If those beyond "
                    f"do not matter, index by jnp.clip({argument}, 0, {length - 1})."
                )


def _alone(
    steps: Sequence[Step], arguments: dict[Atom, str], pair: frozenset[str]
) -> tuple[str, ...]:
    # A score belongs to both tokens.
    origins = {x: {pair if name == "s" else pair & {name}} for x, name in arguments.items()}
    found: set[str] = set()
    for step in steps:
        own: list[_Origins] = [origins.get(x, {frozenset()}) for x in step.inputs]
        if step.primitive.name in ("concatenate", "stack"):  # As of the indices of one lookup.
            origins.update(dict.fromkeys(step.outputs, set().union(*own)))
            continue
        if step.primitive.name in ("gather", "dynamic_slice"):
            pickers = own[1:]
        else:  # A comparison with a whole array, or a loop that is handed one, may pick too.
            fixed = (x for x, entries in zip(step.inputs, own, strict=True) if not any(entries))
            pickers = own if any(not at_most(_size(x), 1) for x in fixed) else []
        found.update(*(entry for entries in pickers for entry in entries if len(entry) == 1))
        mixed: _Origins = {frozenset()}
        for entries in own:
            mixed = {a | b for a in mixed for b in entries}
        origins.update(dict.fromkeys(step.outputs, mixed))
    return tuple(sorted(found))


def _size(atom: Atom) -> int:
    return math.prod(_shape(atom))


def _shape(atom: Atom) -> tuple[int, ...]:
    return atom.shape if isinstance(atom, Variable) else np.shape(atom.value)


def _shortest(steps: Sequence[Step], arguments: dict[Atom, str]) -> tuple[tuple[str, int], ...]:
    """`array[n]` is traced as a `dynamic_slice` at `select(n < 0, n, n + length)`."""
    plain, signs = {x: name for x, name in arguments.items() if name != "s"}, {}
    shortest: dict[str, int] = {}
    for step in steps:
        match step.primitive.name, step.inputs:
            case "convert_element_type", (x,) if x in plain:
                plain[step.outputs[0]] = plain[x]
            case "lt", (x, zero) if x in plain and np.array_equal(getattr(zero, "value", 1), 0):
                signs[step.outputs[0]] = plain[x]
            case "select_n", (sign, x, _) if x in plain and signs.get(sign) == plain[x]:
                plain[step.outputs[0]] = plain[x]
            case "dynamic_slice", (array, *starts):
                for x, length in zip(starts, _shape(array), strict=True):
                    if x in plain and exceeds(
                        length, 1
                    ):  # One entry serves all, as in broadcasting.
                        shortest[plain[x]] = min(length, shortest.get(plain[x], length))
    return tuple(sorted(shortest.items()))

"""Finds the values of a program that depend on two indices only through their difference."""

from collections.abc import Iterable

import jax.numpy as jnp

from jaxmask._src.tracing.program import Program, Step, Variable

_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}


def growths(
    program: Program, indices: Iterable[Variable], fixed: Iterable[Variable]
) -> dict[Variable, int]:
    """By how much each value grows when all `indices` grow by one, where that is one number.

    Those that read any input but these and the `fixed` ones are left out. 0 goes by the difference.
    """
    growth = dict.fromkeys(indices, 1) | dict.fromkeys(fixed, 0)
    for step in program.steps:
        known = [growth.get(x) if isinstance(x, Variable) else 0 for x in step.inputs]
        if None not in known and (own := _growth(step, [n or 0 for n in known])) is not None:
            growth.update(dict.fromkeys(step.outputs, own))
    return growth


def _growth(step: Step, of_inputs: list[int]) -> int | None:
    match step.primitive.name, of_inputs:
        case _ if not any(of_inputs):
            return 0
        case "add", [first, second]:
            return first + second
        case "sub", [first, second]:
            return first - second
        case "neg", [only]:
            return -only
        case "convert_element_type", [only] if step.outputs[0].dtype in (jnp.int32, jnp.int64):
            return only
        case name, [first, second] if name in _COMPARISONS and first == second:
            return 0
    return None

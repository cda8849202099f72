"""Takes the arrays out of what a `score_fn` computes for each pair, which leaves only scalars.

A term that goes by `j - i` alone is computed ahead, once for each distance, whatever it holds. Any
other pick from an array becomes a lookup, whose index is a function of scalars.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp

from jaxmask._src.tracing.distances import growths
from jaxmask._src.tracing.program import Atom, Program, Step, Variable
from jaxmask._src.tracing.scalars import LOOKUP, of_scalars

_OWN = 3  # The score and the two indices come before the arrays.


class Term(NamedTuple):
    program: Program  # Like a `per_pair`.
    operands: tuple[int, ...]  # These and the next are places among the arrays.
    tables: tuple[int, ...]


class Pick(NamedTuple):
    table: int
    entry: Program  # Takes i, j, and all that comes before it in `Untabled.per_pair`.


class Untabled(NamedTuple):
    per_pair: Program  # Takes the score, i, j, and a scalar for each of the three kinds below.
    operands: tuple[int, ...]
    terms: tuple[Term, ...]
    picks: tuple[Pick, ...]


def rounds_to_integers(step: Step) -> bool:
    """Then the last bit of a float may decide, as in T5's buckets."""
    if step.primitive.name != "convert_element_type":
        return step.primitive.name in ("floor", "ceil", "round")
    before, after = (jnp.issubdtype(x.dtype, jnp.floating) for x in (*step.inputs, *step.outputs))
    return before and not after


def _holds_arrays(step: Step) -> bool:
    return any(getattr(x, "shape", ()) for x in (*step.inputs, *step.outputs))


@functools.lru_cache(256)
def untabled(per_pair: Program, per_token: tuple[bool, ...]) -> Untabled | None:
    """None if there is nothing to take out. `per_token` says which operands differ among tokens.

    Raises `NotImplementedError` for a use of an array that is neither of the two.
    """
    if not any(map(_holds_arrays, per_pair.steps)):
        return None
    arrays = per_pair.inputs[_OWN:]
    terms, rest = _split_off_terms(per_pair, per_token)
    if any(
        0 in rest.sources(x) for step in rest.steps if _holds_arrays(step) for x in step.outputs
    ):
        raise NotImplementedError("it picks by the score, or puts that in an array")
    scalar = of_scalars(rest)
    steps, needed = scalar.saved(scalar.outputs)
    lookups = [step for step in steps if step.primitive is LOOKUP]
    found = [step.outputs[0] for step in lookups]
    own, others = scalar.inputs[:_OWN], scalar.inputs[_OWN:]
    kept = tuple(n for n in range(len(per_token)) if others[n] in needed)
    inputs = (*own, *(others[n] for n in kept), *others[len(per_token) :])

    def up_to(outputs: tuple[Atom, ...], inputs: tuple[Variable, ...]) -> Program:
        return Program(inputs, scalar.saved(outputs, stop=found.__contains__)[0], outputs)

    picks = (
        Pick(
            arrays.index(dict(step.params)["table"]), up_to(step.inputs, (*inputs[1:], *found[:n]))
        )
        for n, step in enumerate(lookups)
    )
    return Untabled(up_to(scalar.outputs, (*inputs, *found)), kept, terms, tuple(picks))


def _split_off_terms(
    per_pair: Program, per_token: tuple[bool, ...]
) -> tuple[tuple[Term, ...], Program]:
    """The terms, and a program that takes their values after its other inputs."""
    own, arrays = per_pair.inputs[:_OWN], per_pair.inputs[_OWN:]
    fixed = [x for n, x in enumerate(arrays) if n >= len(per_token) or not per_token[n]]
    growth = growths(per_pair, own[1:], fixed)

    def is_term(x: Variable) -> bool:
        is_float = not x.shape and jnp.issubdtype(x.dtype, jnp.floating)
        is_of_pair = growth.get(x) == 0 and {1, 2} <= per_pair.sources(x)
        return is_float and is_of_pair and any(map(_holds_arrays, per_pair.saved([x])[0]))

    def term(value: Variable) -> Term:
        steps, read = per_pair.saved([value])
        places = [n for n, x in enumerate(arrays) if x in read]
        operands = tuple(n for n in places if n < len(per_token))
        program = Program((*own, *(arrays[n] for n in places)), steps, (value,))
        return Term(program, operands, tuple(places[len(operands) :]))

    steps, needed = per_pair.saved(per_pair.outputs, stop=is_term)
    values = [x for x in needed if x not in per_pair.inputs]
    return tuple(map(term, values)), Program((*per_pair.inputs, *values), steps, per_pair.outputs)

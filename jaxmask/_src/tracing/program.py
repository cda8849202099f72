"""A user's function of scalars, traced once into steps that can be compared, cut and replayed.

What the function closes over comes out as arrays of their own. So new values do not recompile,
gradients reach them, and a kernel can be handed the part that it has to compute.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array

from jaxmask._src.core.arrays import map_leading
from jaxmask._src.core.mesh import varying


@dataclass(frozen=True)
class Literal:
    value: Any = field(compare=False)
    dtype: Any
    key: Hashable


@dataclass(frozen=True)
class Variable:
    number: int
    shape: tuple[int, ...]
    dtype: Any


Atom = Variable | Literal


class Step(NamedTuple):
    primitive: core.Primitive
    params: tuple[tuple[str, Any], ...]
    inputs: tuple[Atom, ...]
    outputs: tuple[Variable, ...]

    def run(self, *args: Any) -> Sequence[Array]:
        results = self.primitive.bind(
            *varying(args), **self.primitive.get_bind_params(dict(self.params))
        )
        return results if self.primitive.multiple_results else [results]


@dataclass(frozen=True)
class Program:
    inputs: tuple[Variable, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Atom, ...]

    def __call__(self, *args: Any, run: Callable[..., Sequence[Array]] = Step.run) -> list[Array]:
        """Replays the steps, each through `run(step, *its_inputs)`."""
        values = dict(zip(self.inputs, args, strict=True))

        def read(atom: Atom) -> Any:
            return atom.value if isinstance(atom, Literal) else values[atom]

        for step in self.steps:
            values.update(zip(step.outputs, run(step, *map(read, step.inputs)), strict=True))
        return [jnp.asarray(read(atom)) for atom in self.outputs]

    def __deepcopy__(self, memo: Any) -> "Program":
        return self  # It is immutable, and JAX would not know a copy of a primitive.

    def sources(self, atom: Atom) -> frozenset[int]:
        """The places in `inputs` of those that `atom` is computed from."""
        return self._sources.get(atom, frozenset())

    @functools.cached_property
    def _sources(self) -> dict[Atom, frozenset[int]]:
        found: dict[Atom, frozenset[int]] = {x: frozenset([n]) for n, x in enumerate(self.inputs)}
        for step in self.steps:
            union = frozenset[int]().union(*(found.get(atom, ()) for atom in step.inputs))
            found.update(dict.fromkeys(step.outputs, union))
        return found

    def saved(
        self, outputs: Sequence[Atom], stop: Callable[[Variable], bool] = lambda _: False
    ) -> tuple[tuple[Step, ...], list[Variable]]:
        """The steps behind `outputs`, back to the inputs or to where `stop` holds, and those."""
        needed, steps = {atom for atom in outputs if isinstance(atom, Variable)}, []
        for step in reversed(self.steps):
            if any(x in needed and not stop(x) for x in step.outputs):
                steps.append(step)
                needed -= set(step.outputs)
                needed |= {atom for atom in step.inputs if isinstance(atom, Variable)}
        return tuple(reversed(steps)), sorted(needed, key=lambda variable: variable.number)


def from_jaxpr(closed: Any) -> tuple[Program, tuple[Array, ...]]:
    """The program takes the function's arguments, and then the arrays returned beside it."""
    variables: dict[Any, Atom] = {}
    captured = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))

    def convert(atom: Any) -> Any:
        aval = atom.aval
        if isinstance(atom, core.Literal):
            return Literal(atom.val, aval.dtype, (aval, np.asarray(atom.val).tobytes()))
        return variables.setdefault(atom, Variable(len(variables), aval.shape, aval.dtype))

    def all_of(atoms: Any) -> tuple[Any, ...]:
        return tuple(map(convert, atoms))

    inputs = all_of([*closed.jaxpr.invars, *captured])

    steps = []
    for eqn in closed.jaxpr.eqns:  # A program is replayed under other meshes, so it keeps none.
        if eqn.primitive.name in ("reshard", "pvary"):
            variables.update(zip(eqn.outvars, all_of(eqn.invars), strict=True))
            continue
        params = tuple((n, None if n.endswith("sharding") else x) for n, x in eqn.params.items())
        steps.append(Step(eqn.primitive, params, all_of(eqn.invars), all_of(eqn.outvars)))
    program = Program(inputs, tuple(steps), all_of(closed.jaxpr.outvars))
    return program, tuple(jnp.asarray(array) for array in captured.values())


def elementwise(function: Callable[..., Any], *arrays: Array) -> Any:
    """Applies a function of scalars to arrays of one rank that broadcast together."""
    if arrays[0].ndim == 0:
        return function(*arrays)
    return map_leading(functools.partial(elementwise, function), *arrays)

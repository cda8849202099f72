"""A user's function of scalars, traced once into steps that can be compared, cut and replayed.

What the function closes over comes out as arrays of their own. So new values do not recompile,
gradients reach them, and a kernel can be handed the part that it has to compute.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import float0
from jax.extend import core
from jaxtyping import Array

from jaxmask._src.core.arrays import is_traced, map_leading
from jaxmask._src.core.mesh import no_mesh, varying

# Two functions with their own derivatives are taken for equal if those are, up to this order.
_ORDERS_COMPARED = 3


@dataclass(frozen=True)
class Literal:
    value: Any = field(compare=False)
    dtype: Any
    key: Hashable

    def __reduce__(self) -> tuple[Any, ...]:
        """JAX's own scalars do not survive a pickle."""
        return Literal, (np.asarray(self.value, self.dtype), self.dtype, self.key)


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


@dataclass(frozen=True, eq=False)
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

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @functools.cached_property
    def _identity(self) -> Hashable:
        return _identity(self, _ORDERS_COMPARED)

    def __reduce__(self) -> tuple[Any, ...]:
        for step in self.steps:
            if holds_code(step.params):
                raise TypeError(
                    f"A function that holds `{step.primitive.name}` cannot be pickled: expected "
                    "plain jnp code, calls and branches. Store mask.pack(T, S) in its place."
                )
        steps = [(step.primitive.name, *step[1:]) for step in self.steps]
        return _unpickled, (self.inputs, steps, self.outputs)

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

    def part_for(self, result: Atom) -> "Program":
        """With the same inputs, but only the steps behind that one result."""
        return Program(self.inputs, self.saved([result])[0], (result,))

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
            return Literal(
                atom.val, aval.dtype, (aval.shape, aval.weak_type, np.asarray(atom.val).tobytes())
            )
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
    with jax.transfer_guard("allow"):  # As it does for the constants of a `jit`.
        return program, tuple(jnp.asarray(array) for array in captured.values())


def with_constants(jaxpr: Any) -> Any:
    """Older JAX has two kinds of jaxpr, with and without constants."""
    return jaxpr if hasattr(jaxpr, "consts") else SimpleNamespace(jaxpr=jaxpr, consts=())


def traced(function: Callable[..., Any], inputs: Sequence[Atom]) -> tuple[Program, Any]:
    shapes = (x.shape if isinstance(x, Variable) else np.shape(x.value) for x in inputs)
    types = map(jax.ShapeDtypeStruct, shapes, (x.dtype for x in inputs))
    with jax.disable_jit(), no_mesh():
        return from_jaxpr(jax.make_jaxpr(function)(*types))


def holds_code(part: Any) -> bool:
    return hasattr(part, "eqns") or (type(part) is tuple and any(map(holds_code, part)))


def _identity(program: Program, orders: int) -> Hashable:
    """JAX compares the code in a branch, and a custom derivative, by identity."""

    def of_traced(program: Program, constants: Sequence[Any], orders: int) -> Hashable:
        own = (object() if is_traced(x) else np.asarray(x).tobytes() for x in constants)
        return _identity(program, orders), *own

    def of_parameter(part: Any) -> Hashable:
        if hasattr(part, "eqns"):
            return of_traced(*from_jaxpr(with_constants(part)), orders)
        return tuple(map(of_parameter, part)) if holds_code(part) else part

    def of_step(step: Step) -> Hashable:
        if step.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
            return step._replace(params=of_parameter(step.params))  # pyright: ignore[reportArgumentType]

        def pulled_back(*args: Array) -> Any:
            results, pull_back = jax.vjp(step.run, *args[: len(step.inputs)])
            given = zip(results, args[len(step.inputs) :], strict=True)
            gradients = pull_back(
                [d if _is_float(x) else np.zeros(x.shape, float0) for x, d in given]
            )
            return [d for d in gradients if _is_float(d)]

        try:
            derivative = orders and traced(pulled_back, (*step.inputs, *step.outputs))
        except Exception:  # A user's rule may refuse in any way, and nothing may ever ask for it.
            return step
        value = of_parameter(dict(step.params)["call_jaxpr"])
        return step.primitive, *step[2:], value, derivative and of_traced(*derivative, orders - 1)

    return program.inputs, tuple(map(of_step, program.steps)), program.outputs


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _unpickled(inputs: Any, steps: Any, outputs: Any) -> Program:
    found = (x for module in (core.primitives, jax.lax) for x in vars(module).values())
    named = {x.name: x for x in found if isinstance(x, core.Primitive)}
    return Program(inputs, tuple(Step(named[name], *rest) for name, *rest in steps), outputs)


def elementwise(function: Callable[..., Any], *arrays: Array) -> Any:
    """Applies a function of scalars to arrays of one rank that broadcast together."""
    if arrays[0].ndim == 0:
        return function(*arrays)
    return map_leading(functools.partial(elementwise, function), *arrays)

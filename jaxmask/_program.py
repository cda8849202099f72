"""A user's function of scalars, traced once into steps that can be compared, cut and replayed.

What the function closes over comes out as arrays of their own. So new values do not recompile,
gradients reach them, and a kernel can be handed the part that it has to compute.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jaxtyping import Array

from jaxmask._arrays import map_leading
from jaxmask._mesh import varying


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

    def upstream(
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


def trace(name: str, function: Any, **dtypes: Any) -> tuple[Program, tuple[Array, ...]]:
    """Traces a user's function of the named scalars, which must return one scalar."""
    signature = f"{name}({', '.join(dtypes)})"
    if not callable(function):
        raise TypeError(f"{signature} must be a function, got {type(function).__name__}.")
    scalars = (jax.ShapeDtypeStruct((), dtype) for dtype in dtypes.values())
    try:
        # Without `jit`, calls are inlined. The lambda defeats JAX's cache, which would miss a
        # change to what the function closes over.
        with jax.disable_jit():
            closed, result = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*scalars)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            f"{signature} must be jnp code, but needed the value of a traced argument. Index JAX "
            "arrays, not NumPy ones or lists, and use &, | and jnp.where for `and`, `or` and `if`."
        ) from error
    except Exception as error:
        if type(error).__name__ == "ShardingTypeError":  # JAX does not export it.
            error.add_note(
                f"If {signature} indexes an array that is sharded on an Explicit axis, write "
                "`jax.reshard(array, jax.P())[index]` inside it. That alone moves no data."
            )
        raise
    if getattr(result, "shape", None) != ():
        raise TypeError(f"{signature} must give one value for scalar arguments, got {result}.")
    return _without_negated_extremes(*from_jaxpr(closed))


def _takes_extremes(step: Step) -> bool:
    names = "min", "max", "clamp", "select_n", "reduce_min", "reduce_max"
    return step.primitive.name in names and jnp.issubdtype(step.outputs[0].dtype, jnp.signedinteger)


def _without_negated_extremes(
    program: Program, captured: tuple[Array, ...]
) -> tuple[Program, tuple[Array, ...]]:
    """Before CUDA 13.4, ptxas compiles `min(min(a, -b), c)` on integers without the minus.

    So whatever may become a minimum or a maximum gets its operands mixed with an opaque zero.
    """
    if not any(map(_takes_extremes, program.steps)):
        return program, captured

    def guarded(*args: Array) -> Array:
        zero = lax.optimization_barrier(jnp.int32(0))

        def run(step: Step, *operands: Any) -> Sequence[Array]:
            def mixed(x: Any, atom: Atom) -> Any:
                is_at_risk = isinstance(atom, Variable) and atom.dtype == step.outputs[0].dtype
                return x ^ zero.astype(atom.dtype) if is_at_risk else x

            return step.run(
                *map(mixed, operands, step.inputs) if _takes_extremes(step) else operands
            )

        return program(*args, run=run)[0]

    inputs = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in program.inputs)
    with jax.disable_jit():
        program, more = from_jaxpr(jax.make_jaxpr(guarded)(*inputs))
    return program, captured + more


def elementwise(function: Callable[..., Any], *arrays: Array) -> Any:
    """Applies a function of scalars to arrays of one rank that broadcast together."""
    if arrays[0].ndim == 0:
        return function(*arrays)
    return map_leading(functools.partial(elementwise, function), *arrays)

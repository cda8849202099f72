"""Turns a user's function into a `Program` that is safe to compile, or says why it cannot be."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxmask._src.tracing.lookups import Lookups
from jaxmask._src.tracing.program import (
    Atom,
    Program,
    Step,
    Variable,
    from_jaxpr,
    holds_code,
    traced,
    with_constants,
)


def trace(
    name: str,
    function: Any,
    dtypes: dict[str, Any],
    context: Callable[..., contextlib.AbstractContextManager[Any]] | None = None,
    *,
    has_derivatives: bool = True,
) -> tuple[Program, tuple[Array, ...], Lookups]:
    """Traces a user's function of the named scalars, which must return one scalar.

    It runs within `context(*scalars)`.
    """
    signature = f"{name}({', '.join(dtypes)})"
    if not callable(function):
        raise TypeError(f"{signature} must be a function, got {type(function).__name__}.")
    scalars = (jax.ShapeDtypeStruct((), dtype) for dtype in dtypes.values())

    # A new function defeats JAX's cache, which would miss a change to what theirs closes over.
    def run(*scalars: Array) -> Any:
        with context(*scalars) if context else contextlib.nullcontext():
            return function(*scalars)

    try:
        with jax.disable_jit():  # Calls are then inlined.
            closed, result = jax.make_jaxpr(run, return_shape=True)(*scalars)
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
    program, captured = from_jaxpr(closed)
    lookups = Lookups.of(program, tuple(dtypes))
    if not has_derivatives and any(holds_code(step.params) for step in program.steps):
        program, more = traced(functools.partial(program, run=_inlined), program.inputs)
        captured += more
    if _holds_extremes(program):
        inputs = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in program.inputs)
        program, more = from_jaxpr(_without_negated_extremes(program, *inputs))
        captured += more
    return program, captured, lookups


def _inlined(step: Step, *args: Any) -> Sequence[Array]:
    """Without calls and branches, a program can be pickled. Over pairs, all branches run anyway."""

    def replay(code: Any, *args: Any) -> list[Array]:
        program, constants = from_jaxpr(with_constants(code))
        return program(*args, *constants, run=_inlined)

    params = dict(step.params)
    if step.primitive.name == "cond":
        results = (replay(branch, *args[1:]) for branch in params["branches"])
        return [lax.select_n(args[0], *cases) for cases in zip(*results, strict=True)]
    return replay(params["call_jaxpr"], *args) if "call_jaxpr" in params else step.run(*args)


def _takes_extremes(step: Step) -> bool:
    names = "min", "max", "clamp", "select_n", "reduce_min", "reduce_max"
    return step.primitive.name in names and jnp.issubdtype(step.outputs[0].dtype, jnp.signedinteger)


def _holds_extremes(part: Any) -> bool:
    """For a program, or for a step's parameter, as which branches and loops hold their code."""
    if hasattr(part, "eqns"):
        part = from_jaxpr(with_constants(part))[0]
    if isinstance(part, Program):
        return any(_takes_extremes(step) or _holds_extremes(step.params) for step in part.steps)
    return type(part) is tuple and any(map(_holds_extremes, part))


def _without_negated_extremes(program: Program, *inputs: Any, captured: Sequence[Any] = ()) -> Any:
    """Before CUDA 13.4, ptxas compiles `min(min(a, -b), c)` on integers without the minus.

    So in the jaxpr that this gives, whatever may become a minimum or a maximum gets its operands
    mixed with an opaque zero.
    """

    def guarded(*args: Array) -> list[Array]:
        zero = lax.optimization_barrier(jnp.int32(0))

        def run(step: Step, *operands: Any) -> Sequence[Array]:
            def mixed(x: Any, atom: Atom) -> Any:
                is_at_risk = isinstance(atom, Variable) and atom.dtype == step.outputs[0].dtype
                return x ^ zero.astype(atom.dtype) if is_at_risk else x

            if _takes_extremes(step):
                return step.run(*map(mixed, operands, step.inputs))
            return step._replace(params=_guarded_parameter(step.params)).run(*operands)

        return program(*args, *captured, run=run)

    with jax.disable_jit():
        return jax.make_jaxpr(guarded)(*inputs)


def _guarded_parameter(part: Any) -> Any:
    if not _holds_extremes(part):
        return part
    if isinstance(part, tuple):
        return tuple(map(_guarded_parameter, part))
    program, captured = from_jaxpr(closed := with_constants(part))
    inputs = (x.aval for x in closed.jaxpr.invars)
    guarded = _without_negated_extremes(program, *inputs, captured=captured)
    return guarded if closed is part else guarded.jaxpr

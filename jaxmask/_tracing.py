"""Turns a user's function into a `Program` that is safe to compile, or says why it cannot be."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxmask._program import Atom, Program, Step, Variable, from_jaxpr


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

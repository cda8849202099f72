"""Calls a function as one operation, into which no transformation but `vmap` looks.

`checkify` would take a dropped write for an error, and `custom_jvp` cannot lower code that makes a
reference of its own, as the kernels do.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir


def opaque(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, which must close over no traced value. It has no derivative."""
    with jax.disable_jit(False):  # `custom_partitioning` relies on it.
        call, like = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    return jax.tree.structure(like).unflatten(_opaque.bind(*jax.tree.leaves(args), call=call))


@functools.cache
def _of_own_references() -> Any:
    return jax.make_jaxpr(lambda: jax.new_ref(jnp.zeros(1))[...])().effects


def _evaluate(*leaves: Any, call: Any) -> list[Any]:
    with jax.disable_jit(False):
        return jaxpr_as_fun(call)(*leaves)


def _types(*_: Any, call: Any) -> tuple[Any, Any]:
    return call.out_avals, call.effects and call.effects - _of_own_references()


def _batch(leaves: Any, axes: Any, *, call: Any) -> tuple[Any, Any]:
    return opaque(jax.vmap(jaxpr_as_fun(call), tuple(axes)), *leaves), [0] * len(call.out_avals)


_opaque = Primitive("jaxmask_call")
_opaque.multiple_results = True
_opaque.is_high = lambda *_, **__: False  # Its lowering expands what newer JAX calls so.
_opaque.def_effectful_abstract_eval(_types)
_opaque.def_impl(_evaluate)
mlir.register_lowering(_opaque, mlir.lower_fun(_evaluate))
batching.primitive_batchers[_opaque] = _batch

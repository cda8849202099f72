"""Calls a function as one operation with a derivative of its own.

It does what `custom_jvp` does, with three differences. It can lower code that makes a reference of
its own, as the kernels do. Older JAX does not lose its rule inside a `scan`. And `checkify`, which
takes a dropped write for an error, does not look inside.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

ZERO = object()  # In place of a tangent that is known to be zero.


class _Rule(NamedTuple):
    """On lists of leaves, with None for a tangent that is zero."""

    jvp: Callable[[list[Any], list[Any]], tuple[list[Any], list[Any]]]

    def __repr__(self) -> str:
        return "<rule>"


def moved(tangents: Any) -> list[Any]:
    """The leaves, with None for those that are known to be zero."""

    def is_zero(x: Any) -> bool:
        return x is ZERO or isinstance(x, ad.Zero) or getattr(x, "dtype", "") == jax.dtypes.float0

    return [None if is_zero(x) else x for x in jax.tree.leaves(tangents, is_zero)]


def opaque(function: Callable[..., Any], jvp: Callable[[Any, Any], Any], *args: Any) -> Any:
    """`function(*args)`. `jvp(args, tangents)` gives the results and their tangents.

    Any tangent may be `ZERO`. Neither function may close over a traced value.
    """
    leaves, structure = jax.tree.flatten(args)

    def on_leaves(primals: list[Any], tangents: list[Any]) -> tuple[list[Any], list[Any]]:
        tangents = [ZERO if d is None else d for d in tangents]
        results, along = jvp(structure.unflatten(primals), structure.unflatten(tangents))
        return jax.tree.leaves(results), moved(along)

    return _bind(lambda *leaves: function(*structure.unflatten(leaves)), _Rule(on_leaves), leaves)


def _bind(function: Callable[..., Any], rule: _Rule, leaves: Any) -> Any:
    with jax.disable_jit(False):  # `custom_partitioning` relies on it.
        call, like = jax.make_jaxpr(function, return_shape=True)(*leaves)
    return jax.tree.structure(like).unflatten(_opaque.bind(*leaves, call=call, rule=rule))


@functools.cache
def _of_own_references() -> Any:
    return jax.make_jaxpr(lambda: jax.new_ref(jnp.zeros(1))[...])().effects


def _evaluate(*leaves: Any, call: Any, rule: _Rule) -> list[Any]:
    with jax.disable_jit(False):
        return jaxpr_as_fun(call)(*leaves)


def _types(*_: Any, call: Any, rule: _Rule) -> tuple[Any, Any]:
    return call.out_avals, call.effects and call.effects - _of_own_references()


def _jvp(primals: Any, tangents: Any, *, call: Any, rule: _Rule) -> tuple[Any, Any]:
    if all(d is None for d in moved(tangents)):
        results, along = _opaque.bind(*primals, call=call, rule=rule), [None] * len(call.out_avals)
    else:
        results, along = rule.jvp(list(primals), moved(tangents))
    zeros = (ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results)
    return results, [zero if d is None else d for d, zero in zip(along, zeros, strict=True)]


def _batch(leaves: Any, axes: Any, *, call: Any, rule: _Rule) -> tuple[Any, Any]:
    mapped = _Rule(jax.vmap(rule.jvp, (list(axes), list(axes))))
    return _bind(jax.vmap(jaxpr_as_fun(call), tuple(axes)), mapped, leaves), [0] * len(
        call.out_avals
    )


_opaque = Primitive("jaxmask_call")
_opaque.multiple_results = True
_opaque.is_high = lambda *_, **__: False  # Its lowering expands what newer JAX calls so.
_opaque.def_effectful_abstract_eval(_types)
_opaque.def_impl(_evaluate)
mlir.register_lowering(_opaque, mlir.lower_fun(_evaluate))
ad.primitive_jvps[_opaque] = _jvp
batching.primitive_batchers[_opaque] = _batch

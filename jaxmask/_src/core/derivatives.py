"""Gives functions derivatives that JAX could not find, or would find too slowly."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxmask._src.core.opaque import moved, opaque

Function: TypeAlias = Callable[..., Any]


def varied(function: Function, args: Any, chosen: list[Any]) -> tuple[Function, list[Any]]:
    """`function(*args)` as one of the leaves for which `chosen` is not None, and those leaves."""
    leaves, structure = jax.tree.flatten(args)

    def of_chosen(given: list[Any]) -> Any:
        own = (x if new is None else new for x, new in zip(leaves, given, strict=True))
        return function(*structure.unflatten(own))

    return of_chosen, [None if c is None else x for x, c in zip(leaves, chosen, strict=True)]


def push(function: Function, args: Any, tangents: list[Any]) -> tuple[Any, Any]:
    """`jax.jvp` along tangents as `moved` gives them."""
    of_chosen, at = varied(function, args, tangents)
    return jax.jvp(of_chosen, [at], [tangents])


def with_derivatives_of(slow: Function, fast: Function) -> Function:
    """`fast`, which gives the same as `slow`. Only a derivative runs that."""

    def rule(args: Any, tangents: Any) -> tuple[Any, Any]:
        return opaque(fast, rule, *args), push(slow, args, moved(tangents))[1]

    return functools.partial(opaque, fast, rule)


class _Map(NamedTuple):
    """Both functions take and give lists of leaves, after the list of coefficients."""

    apply: Function
    transpose: Function
    coefficients: int  # The operands are so many, then arrays like the results, then the input.
    results: int

    def split(self, operands: Any) -> tuple[list[Any], ...]:
        edge = self.coefficients + self.results
        parts = operands[: self.coefficients], operands[self.coefficients : edge], operands[edge:]
        return tuple(map(list, parts))

    def __repr__(self) -> str:
        return "<linear map>"


def linear(apply: Function, transpose: Function, coefficients: Any, x: Any, like: Any) -> Any:
    """`apply(coefficients, x)`, which is linear in `x` and gives arrays of the types in `like`.

    Reverse mode calls `transpose(coefficients, cotangents)` in its place, with None for those that
    are zero. Unlike `linear_call`, this can be mapped, and differentiated by its coefficients.
    """
    (constants, of_constants), (xs, of_x), (ys, of_y) = map(
        jax.tree.flatten, (coefficients, x, like)
    )

    def on_leaves(function: Function, structure: Any) -> Function:
        return lambda constants, leaves: jax.tree.leaves(
            function(of_constants.unflatten(constants), structure.unflatten(leaves))
        )

    flat = _Map(on_leaves(apply, of_x), on_leaves(transpose, of_y), len(constants), len(ys))
    return of_y.unflatten(_linear.bind(*constants, *ys, *xs, of=flat))


def _evaluate(*operands: Any, of: _Map) -> list[Any]:
    return of.apply(*of.split(operands)[::2])


def _transpose(cotangents: Any, *operands: Any, of: _Map) -> list[Any]:
    coefficients, like, xs = of.split(operands)
    pulled = zip(of.transpose(coefficients, moved(cotangents)), xs, strict=True)
    wanted = (d if ad.is_undefined_primal(x) else None for d, x in pulled)
    return [*[None] * (len(coefficients) + len(like)), *wanted]


def _jvp(operands: Any, tangents: Any, *, of: _Map) -> tuple[Any, Any]:
    (coefficients, like, xs), (d_coefficients, _, d_xs) = of.split(operands), of.split(tangents)
    parts, along = [], moved(d_coefficients)
    if any(d is not None for d in moved(d_xs)):
        parts.append(_linear.bind(*coefficients, *like, *map(ad.instantiate_zeros, d_xs), of=of))
    if any(d is not None for d in along):
        parts.append(push(lambda own: of.apply(own, xs), [coefficients], along)[1])
    ys = _linear.bind(*operands, of=of)
    if not parts:
        return ys, [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in ys]
    return ys, jax.tree.map(lambda first, *rest: sum(rest, first), *parts)


def _batch(operands: Any, axes: Any, *, of: _Map) -> tuple[Any, Any]:
    own = [None if axis is None else 0 for axis in of.split(axes)[0]]
    leading = [*own, *[0] * (len(operands) - len(own))]
    operands = jax.vmap(lambda *same: list(same), tuple(axes), leading)(*operands)

    def mapped(function: Function) -> Function:
        return lambda coefficients, leaves: jax.vmap(function, (own, 0))(coefficients, leaves)

    both = of._replace(apply=mapped(of.apply), transpose=mapped(of.transpose))
    return _linear.bind(*operands, of=both), [0] * of.results


_linear = Primitive("jaxmask_linear")
_linear.multiple_results = True
_linear.def_abstract_eval(lambda *operands, of: of.split(operands)[1])
_linear.def_impl(_evaluate)
mlir.register_lowering(_linear, mlir.lower_fun(_evaluate))
ad.primitive_transposes[_linear] = _transpose
ad.primitive_jvps[_linear] = _jvp
batching.primitive_batchers[_linear] = _batch

"""Restates a program that picks from arrays as one of scalars, however the picking is spelled.

An array stands as a function from an index to an element. So `table[n][h]` computes no row: it ends
in one `LOOKUP` in the flattened table.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jaxtyping import Array

from jaxmask._src.tracing.program import Program, Step, Variable, traced

LOOKUP = Primitive("jaxmask_lookup")  # Takes an index in range. `table` is one of the inputs.
LOOKUP.def_abstract_eval(lambda index, table: index.update(dtype=table.dtype, weak_type=False))

_Index: TypeAlias = Sequence[Any]  # Of ints, and of traced ones.
_Elements: TypeAlias = Callable[[_Index], Array]
_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp", "select_n"),
    *("lt", "le", "gt", "ge", "eq", "ne", "and", "or", "xor", "not", "exp", "log", "tanh"),
    *("convert_element_type", "copy", "stop_gradient", "logistic", "sqrt", "rsqrt", "square"),
    *("integer_pow", "pow", "log1p", "expm1", "sin", "cos", "erf", "erfc", "floor", "ceil"),
}


def of_scalars(program: Program) -> Program:
    """It takes the inputs that are scalars. Raises `NotImplementedError` where it cannot."""

    def replay(*scalars: Array) -> list[Array]:
        given = iter(scalars)
        return program(*(_table(x) if x.shape else next(given) for x in program.inputs), run=_run)

    restated, constants = traced(replay, [x for x in program.inputs if not x.shape])
    assert not constants
    return restated


def _table(table: Variable) -> _Elements:
    return lambda index: LOOKUP.bind(jnp.int32(_flat(index, table.shape)), table=table)


def _run(step: Step, *args: Any) -> Sequence[Any]:
    shapes = [getattr(x, "shape", ()) for x in (*step.inputs, *step.outputs)]
    if not any(shapes):
        return step.run(*args)
    if (name := step.primitive.name) not in _RULES and name not in _ELEMENTWISE:
        raise NotImplementedError(f"it applies {name} to an array")
    arrays = [x if callable(x) else lambda _, x=x: x for x in args]
    element = functools.partial(_RULES.get(name, _elementwise), step, shapes, arrays)
    return [element if shapes[-1] else element(())]


def _flat(index: _Index, shape: tuple[int, ...]) -> Any:
    return sum(n * math.prod(shape[axis + 1 :]) for axis, n in enumerate(index))


def _broadcast(index: _Index, shape: tuple[int, ...]) -> _Index:
    return [0 if size == 1 else n for n, size in zip(index, shape, strict=False)]


def _start(start: Any, size: int, length: int) -> Any:
    """As XLA has it, a slice moves until it fits."""
    return 0 if size == length else jnp.clip(start, 0, length - size).astype(jnp.int32)


def _elementwise(step: Step, shapes: Any, arrays: list[_Elements], index: _Index) -> Array:
    return step.run(*(x(_broadcast(index, own)) for x, own in zip(arrays, shapes, strict=False)))[0]


def _broadcast_in_dim(step: Step, shapes: Any, arrays: list[_Elements], index: _Index) -> Array:
    kept = [index[axis] for axis in dict(step.params)["broadcast_dimensions"]]
    return arrays[0](_broadcast(kept, shapes[0]))


def _reshape(step: Step, shapes: Any, arrays: list[_Elements], index: _Index) -> Array:
    if dict(step.params).get("dimensions") and step.primitive.name == "reshape":
        raise NotImplementedError("it transposes an array within a reshape")
    before, after = ([size for size in shape if size != 1] for shape in shapes)
    if before == after:
        long = iter(n for n, size in zip(index, shapes[1], strict=True) if size != 1)
        return arrays[0]([0 if size == 1 else next(long) for size in shapes[0]])
    flat = _flat(index, shapes[1])
    return arrays[0]([flat // math.prod(shapes[0][n + 1 :]) % x for n, x in enumerate(shapes[0])])


def _transpose(step: Step, _: Any, arrays: list[_Elements], index: _Index) -> Array:
    order = dict(step.params)["permutation"]
    return arrays[0]([index[order.index(axis)] for axis in range(len(index))])


def _slice(step: Step, _: Any, arrays: list[_Elements], index: _Index) -> Array:
    starts, strides = map(dict(step.params).get, ("start_indices", "strides"))
    steps = map(operator.mul, index, strides or [1] * len(index))
    return arrays[0]([*map(operator.add, starts or (), steps)])


def _dynamic_slice(_: Step, shapes: Any, arrays: list[_Elements], index: _Index) -> Array:
    starts = map(_start, (x(()) for x in arrays[1:]), shapes[-1], shapes[0])
    return arrays[0]([*map(operator.add, starts, index)])


def _joined(step: Step, shapes: Any, arrays: list[_Elements], index: _Index) -> Array:
    """For the parts of a gather's index, among which no traced value chooses."""
    is_stack, params = step.primitive.name == "stack", dict(step.params)
    axis = params["axis" if is_stack else "dimension"]
    if not isinstance(place := index[axis], int):
        raise NotImplementedError("it picks from arrays that it has joined")
    if is_stack:
        return arrays[place]([*index[:axis], *index[axis + 1 :]])
    parts = ((x, n) for x, own in zip(arrays, shapes, strict=False) for n in range(own[axis]))
    array, within = [*parts][place]
    return array([*index[:axis], within, *index[axis + 1 :]])


def _gather(step: Step, shapes: Any, arrays: list[_Elements], index: _Index) -> Array:
    params, lengths = dict(step.params), shapes[0]
    dims, sizes = params["dimension_numbers"], params["slice_sizes"]
    if dims.operand_batching_dims:
        raise NotImplementedError("it gathers from a batch of arrays")
    batch = [n for axis, n in enumerate(index) if axis not in dims.offset_dims]
    offsets = iter(index[axis] for axis in dims.offset_dims)
    own = [0 if axis in dims.collapsed_slice_dims else next(offsets) for axis in range(len(sizes))]
    is_inside: Any = True
    for place, axis in enumerate(dims.start_index_map):
        start = arrays[1]([*batch, place])
        fitting = _start(start, sizes[axis], lengths[axis])
        own[axis], is_inside = own[axis] + fitting, is_inside & (start == fitting)
    found = arrays[0](own)
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return found
    return jnp.where(is_inside, found, jnp.asarray(params["fill_value"], found.dtype))


_RULES: dict[str, Callable[..., Array]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "concatenate": _joined,
    "stack": _joined,
    "gather": _gather,
}

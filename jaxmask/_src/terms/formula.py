"""`Formula`: a user's function that is evaluated on each live tile, and never stored."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from jaxmask._src.core.pytree import pytree, static
from jaxmask._src.terms.terms import Term, Transform
from jaxmask._src.tracing.program import Program, Variable, elementwise

# On int32 and bools, every backend has these and gives the same bits.
_PRIMITIVES = frozenset(
    {"add", "sub", "mul", "neg", "abs", "sign", "min", "max", "div", "rem", "integer_pow"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not"}
    | {"square", "clamp", "select_n", "convert_element_type", "copy"}
)


@pytree
class Formula(Term):
    """Visible where `program` says so, of a row's values and then of a column's."""

    of_rows: tuple[Int32[Array, "#batch #heads rows"], ...]
    of_columns: tuple[Int32[Array, "#batch #heads columns"], ...]
    program: Program = static()
    # Applies a function of scalars to arrays. A kernel puts its own in, through `map(apply=)`.
    apply: Callable[..., Any] = static(default=elementwise)

    def map(self, **transforms: Transform) -> Self:
        rows, columns = (transforms.get(side, lambda x: x) for side in ("rows", "columns"))
        return replace(
            self,
            of_rows=tuple(map(rows, self.of_rows)),
            of_columns=tuple(map(columns, self.of_columns)),
            apply=transforms.get("apply", self.apply),
        )

    def visible(self, origin: Array | int, offset: Array) -> Bool[Array, "..."]:
        def of_pair(*values: Array) -> Array:
            pairs = zip(values, self.program.inputs, strict=True)
            return self.program(*(x.astype(own.dtype) for x, own in pairs))[0]

        return self.apply(of_pair, *self.of_rows, *self.of_columns)


def for_each_pair(program: Program, row: int, column: int) -> tuple[Program, int] | None:
    """The steps that need both of these inputs, and how many of their own inputs are a row's.

    All else can run ahead. None if those steps are more than arithmetic on integers.
    """
    constants: set[Any] = set()  # They stay, as a division by a known number is far cheaper.
    for step in program.steps:
        variables = {x for x in step.inputs if isinstance(x, Variable)}
        if step.primitive.name in _PRIMITIVES and variables <= constants:
            constants.update(x for x in step.outputs if _is_plain(x))

    def runs_ahead(x: Variable) -> bool:
        return x not in constants and not {row, column} <= program.sources(x)

    steps, needed = program.saved(program.outputs, stop=runs_ahead)
    atoms = [x for step in steps for x in (*step.inputs, *step.outputs)]
    if not (all(map(_is_plain, atoms)) and {x.primitive.name for x in steps} <= _PRIMITIVES):
        return None
    of_columns = [x for x in needed if column in program.sources(x)]
    of_rows = [x for x in needed if x not in of_columns]
    return Program((*of_rows, *of_columns), steps, program.outputs), len(of_rows)


def _is_plain(atom: Any) -> bool:
    shape = atom.shape if isinstance(atom, Variable) else jnp.shape(atom.value)
    return not shape and atom.dtype in (jnp.int32, jnp.bool_)

"""`bias` and `score_fn`, as one modification of each score.

A `score_fn` is cut in two. What it computes from the query's side alone or the key's side alone,
such as `slopes[h]` or `gate[b, j]`, runs ahead in XLA and becomes an operand, like the bias. What
remains runs for each pair. JAX differentiates the first part, and the backends the second.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32, Shaped

from jaxmask._src.core.arrays import map_leading
from jaxmask._src.core.pytree import pytree, static
from jaxmask._src.core.sizes import Sizes
from jaxmask._src.tracing.distances import growths
from jaxmask._src.tracing.lookups import By, Lookups
from jaxmask._src.tracing.program import Program, Step, Variable, elementwise

# The places of a score_fn's arguments.
_SCORE, _B, _H, _I, _J = range(5)


# What the function gets as `i` and as `j`. None is a token's index.
PositionPair: TypeAlias = tuple[Int32[Array, "*batch T"] | None, Int32[Array, "*batch S"] | None]


@pytree
class ScoreFunction:
    """A traced `score_fn`, with the arrays that it closes over."""

    program: Program = static()
    captured: tuple[Array, ...]
    lookups: Lookups = static()
    by: By | None = static()
    positions: PositionPair = (None, None)

    def cut(self) -> "Cut":
        return cut(self.program, tuple(x is not None for x in self.positions))

    @property
    def reads_query(self) -> bool:
        return _I in self.program.sources(self.program.outputs[0])


class Cut(NamedTuple):
    per_pair: Program  # Takes the score, i, j, the operands and the tables.
    operands: tuple[Variable, ...]  # Scalars for each pair.
    tables: tuple[Variable, ...]  # Whole arrays that `per_pair` looks into.
    per_token: tuple[bool, ...]  # For each operand, whether it differs among tokens.


@functools.lru_cache(256)
def cut(program: Program, has_positions: tuple[bool, bool] = (False, False)) -> Cut:
    own = tuple(program.inputs[place] for place in (_SCORE, _I, _J))
    # Positions are operands, which as the later inputs take the indices' place.
    at_hand = [x for x, is_given in zip(own, (False, *has_positions), strict=True) if not is_given]

    def runs_ahead(variable: Variable) -> bool:
        read = program.sources(variable)
        if variable.shape:
            return read.isdisjoint(range(5))
        return _SCORE not in read and not {_I, _J} <= read

    steps, needed = program.saved(program.outputs, stop=runs_ahead)
    if any(x.shape for x in needed):  # `i + offset` stays, or a table's distance would not show.
        growth = growths(program, at_hand[1:], {*program.inputs} - {*own})
        steps, needed = program.saved(
            program.outputs, lambda x: runs_ahead(x) and not growth.get(x)
        )
    operands = tuple(x for x in needed if not x.shape and x not in at_hand)
    tables = tuple(x for x in needed if x.shape)
    per_pair = Program((*own, *operands, *tables), steps, program.outputs)
    per_token = tuple(not program.sources(x).isdisjoint((_I, _J)) for x in operands)
    return Cut(per_pair, operands, tables, per_token)


@pytree
class ScoreMod:
    """Adds `operands[0]` if it `has_bias`, then applies `per_pair` if there is one."""

    has_bias: bool = static()
    per_pair: Program | None = static()
    operands: tuple[Shaped[Array, "#batch #heads #T #S"], ...]
    tables: tuple[Shaped[Array, "1 ..."], ...]  # A `vmap` turns the 1 into the batch.
    # The indices of the first query and the first key, if these are shards of longer sequences.
    origin: tuple[Int32[Array, "#batch"], Int32[Array, "#batch"]] | None = None

    @classmethod
    def of(
        cls, bias: Array | None, function: ScoreFunction | None, sizes: Sizes
    ) -> "ScoreMod | None":
        operands = () if bias is None else (sizes.per_pair("bias", bias),)
        if function is None:
            return cls(True, None, operands, ()) if operands else None
        per_pair, ahead, tables, _ = function.cut()
        operands += tuple(_run_ahead(function, variable, sizes) for variable in ahead)
        whole = tuple(_run_ahead(function, variable, sizes)[:, 0, 0, 0] for variable in tables)
        return cls(bias is not None, per_pair, operands, whole)

    @property
    def arrays(self) -> tuple[Array, ...]:
        return *self.operands, *self.tables

    def with_arrays(self, arrays: Sequence[Any]) -> Self:
        count = len(self.operands)
        return replace(self, operands=tuple(arrays[:count]), tables=tuple(arrays[count:]))

    def of_pair(
        self, score: Array, i: Array, j: Array, *arrays: Array, run: Callable[..., Any] = Step.run
    ) -> Float[Array, ""]:
        """One pair's new score, from its operands and the tables."""
        if self.has_bias:
            score, arrays = score + arrays[0].astype(score.dtype), arrays[1:]
        if self.per_pair is None:
            return score
        traced_as = zip(arrays, self.per_pair.inputs[3:], strict=True)
        arrays = tuple(x if own.shape else x.astype(own.dtype) for x, own in traced_as)
        return self.per_pair(score, i, j, *arrays, run=run)[0].astype(score.dtype)

    def apply(
        self,
        scores: Float[Array, "batch heads rows columns"],
        visible: Array,
        i: Int32[Array, "rows"],
        j: Int32[Array, "columns"],
    ) -> Float[Array, "batch heads rows columns"]:
        def one_pair(tables: tuple[Array, ...], visible: Array, *scalars: Array) -> Array:
            def shielded(x: Array) -> Array:
                """A derivative may be NaN on a hidden pair; a choice keeps it out of the sums."""
                is_float = jnp.issubdtype(x.dtype, jnp.floating)
                return jnp.where(visible, x, 0) if is_float and self.per_pair else x

            def run(step: Step, *args: Any) -> Sequence[Array]:
                if any(map(jnp.ndim, args)):
                    return [*map(shielded, _on_wide_tables(step, *args))]
                return step.run(*args)

            return self.of_pair(*map(shielded, scalars), *tables, run=run)

        def one_sequence(tables: tuple[Array, ...], *arrays: Array) -> Array:
            return elementwise(functools.partial(one_pair, tables), *arrays)

        indices = i.reshape(1, 1, -1, 1), j.reshape(1, 1, 1, -1)
        if self.origin is not None:
            indices = (
                x + first.reshape(-1, 1, 1, 1)
                for x, first in zip(indices, self.origin, strict=True)
            )
        return map_leading(one_sequence, self.tables, visible, scores, *indices, *self.operands)


def _on_wide_tables(step: Step, *args: Any) -> Sequence[Array]:
    """A table may come wider than it was traced. Its gradient then sums as wide."""
    count = int(step.primitive.name in ("gather", "dynamic_slice"))
    rest = zip(args[count:], step.inputs[count:], strict=True)
    results = step.run(
        *args[:count], *(x.astype(own.dtype) if jnp.ndim(x) else x for x, own in rest)
    )
    return [results[0].astype(step.outputs[0].dtype)] if count else results


def _run_ahead(function: ScoreFunction, variable: Variable, sizes: Sizes) -> Array:
    """The variable's values, behind four dims that have size 1 where it does not vary."""
    program = function.program
    part = program.part_for(variable)
    indices = []
    for place, size in enumerate((sizes.batch, *sizes[1:]), _B):
        index = jnp.arange(size if place in program.sources(variable) else 1, dtype=jnp.int32)
        indices.append(jnp.expand_dims(index, [axis for axis in range(4) if axis != place - _B]))
    for place, given, shared in zip((_I, _J), function.positions, (-1, -2), strict=True):
        if given is not None and place in program.sources(variable):
            indices[place - _B] = sizes.per_pair("positions", jnp.expand_dims(given, (-3, shared)))
    return elementwise(lambda *bhij: part(None, *bhij, *function.captured)[0], *indices)

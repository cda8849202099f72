"""Sums over the live tiles, with derivatives of every mode and order.

JAX cannot reverse a loop whose length is traced. But such a sum's derivative, in either mode, is
the sum of each tile's derivative: one more sum of this kind, again in linear memory.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxmask._src.backends.blockwise.tiles import Tile, add_at, by_sequence, take, visit
from jaxmask._src.core.arrays import default_promotion
from jaxmask._src.core.derivatives import linear, push, varied
from jaxmask._src.core.mesh import unvarying, varying
from jaxmask._src.core.opaque import ZERO, moved, opaque
from jaxmask._src.planning.block_list import BlockList
from jaxmask._src.scores.scoring import Scoring


class Kind(enum.Enum):
    """Which part of an array belongs to a tile."""

    ROWS = enum.auto()
    COLUMNS = enum.auto()
    PAIRS = enum.auto()
    WHOLE = enum.auto()

    def part(self, x: Array, tile: Tile) -> Array:
        if self in (Kind.ROWS, Kind.COLUMNS):
            return take(x, tile.row if self is Kind.ROWS else tile.column)
        return tile.of_pairs(x) if self is Kind.PAIRS else x

    def added(self, total: Array, part: Array, tile: Tile) -> Array:
        if self in (Kind.ROWS, Kind.COLUMNS):
            return add_at(total, (0, tile.row if self is Kind.ROWS else tile.column), part[:, None])
        return add_at(total, tile.corner(total), part) if self is Kind.PAIRS else total + part


class TileSum(NamedTuple):
    """`summand(tile, scoring, parts)` gives the tile's part of each result."""

    summand: Callable[[Tile, Scoring, list[Array]], list[Array]]
    kinds: Sequence[Kind]  # Of the arrays. The first has the whole batch.
    results: Sequence[tuple[Kind, Callable[[Sequence[Array]], Array]]]  # And what each is like.

    def __call__(self, fixed: tuple[BlockList, Scoring], arrays: list[Array]) -> list[Array]:
        """Only `arrays` get derivatives."""
        return opaque(self._loop, self._jvp, *varying((fixed, arrays)))

    @default_promotion()
    def _loop(self, fixed: tuple[BlockList, Scoring], arrays: list[Array]) -> list[Array]:
        def run(block_list: BlockList, scoring: Scoring, totals: Any, *own: Array) -> Any:
            def step(tile: Tile, totals: list[Array]) -> list[Array]:
                parts = [kind.part(x, tile) for kind, x in zip(self.kinds, own, strict=True)]
                shares = zip(self.results, totals, self.summand(tile, scoring, parts), strict=True)
                return [kind.added(total, share, tile) for (kind, _), total, share in shares]

            of_row = functools.partial(visit, block_list, step=step)
            rows = jnp.int32(0), jnp.int32(block_list.row_tiles)
            return lax.fori_loop(*rows, lambda row, totals: of_row(row, state=totals), totals), ()

        (block_list, scoring), own = unvarying((fixed, arrays))
        zeros = [jnp.zeros_like(like(own)) for _, like in self.results]
        return varying(by_sequence(run, block_list, scoring, zeros, *own)[0], arrays)

    def _jvp(self, primals: Any, tangents: Any) -> tuple[list[Array], list[Any]]:
        count, along = len(self.kinds), moved(tangents[1])
        places = [n for n, d in enumerate(along) if d is not None]

        def spread(chosen: Sequence[Any]) -> list[Any]:
            return [*map(dict(zip(places, chosen, strict=True)).get, range(count))]

        def pushed(tile: Tile, scoring: Scoring, parts: list[Array]) -> list[Array]:
            summand = functools.partial(self.summand, tile, scoring)
            return push(summand, [parts[:count]], spread(parts[count:]))[1]

        def pulled(tile: Tile, scoring: Scoring, parts: list[Array]) -> list[Array]:
            summand = functools.partial(self.summand, tile, scoring)
            pull_back = jax.vjp(*varied(summand, [parts[:count]], spread(places)))[1]
            return jax.tree.leaves(pull_back(parts[count:]))

        def apply(given: Any, tangents: list[Array]) -> list[Array]:
            kinds = *self.kinds, *(self.kinds[n] for n in places)
            return TileSum(pushed, kinds, self.results)(given[0], [*given[1], *tangents])

        def transpose(given: Any, cotangents: list[Any]) -> list[Array]:
            (fixed, arrays), kinds = given, (*self.kinds, *(kind for kind, _ in self.results))
            pairs = zip(cotangents, self.results, strict=True)
            whole = [jnp.zeros_like(like(arrays)) if d is None else d for d, (_, like) in pairs]
            results = [(self.kinds[n], lambda arrays, n=n: arrays[n]) for n in places]
            return TileSum(pulled, kinds, results)(fixed, [*arrays, *whole])

        totals = self(*primals)
        if not places:
            return totals, [ZERO] * len(totals)
        return totals, linear(apply, transpose, primals, jax.tree.leaves(along), totals)

"""Cuts arrays into tiles, and visits the live ones.

A tiled array has its tiles before its heads, and a GQA group's heads stacked along a tile's rows,
so that each step is a few plain batched matrix products.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxmask._src.backends.stored import Stored
from jaxmask._src.core import arrays
from jaxmask._src.core.arrays import cut_axis, pad_axis, round_up, shared_index, tile_count
from jaxmask._src.core.pytree import pytree, static
from jaxmask._src.core.symbolic import is_symbolic, least
from jaxmask._src.planning.block_list import BlockList, Cursor, TileShape, column_tile, must_check
from jaxmask._src.planning.visibility import Visibility
from jaxmask._src.scores.scoring import Scoring
from jaxmask._src.terms import bits
from jaxmask._src.terms.terms import Listed, parts_of

_State = TypeVar("_State")
Tiled: TypeAlias = Float[Array, "batch tiles kv_heads rows dim"]


@pytree
class Lazy:
    """Stands for a tiled array. `cut(sequences, index)` makes one tile from the original."""

    sequences: Int32[Array, "batch"]
    cut: Callable[[Array, Array], Array] = static()
    shape: tuple[int, ...] = static()


class Tiling(NamedTuple):
    """How one call is cut up."""

    block_list: BlockList
    shape: TileShape
    kv_heads: int
    operand_dtype: Any
    is_on_cpu: bool = False

    @classmethod
    def of(cls, platform: str, key: Array, visibility: Visibility) -> "Tiling":
        shape = blockwise_tile(platform, visibility)
        # Accelerators multiply 16-bit floats natively; everything else is widened once, up front.
        is_native = platform != "cpu" and key.dtype in (jnp.bfloat16, jnp.float16)
        dtype = key.dtype if is_native else arrays.accumulator_dtype(key.dtype)
        return cls(visibility.block_list(shape), shape, key.shape[2], dtype, platform == "cpu")

    def rows(self, x: Float[Array, "batch T heads dim"], dtype: Any = None) -> Tiled:
        return self._cut(x.astype(dtype or self.operand_dtype), self.shape.rows)

    def columns(self, x: Float[Array, "batch S kv_heads dim"]) -> Tiled:
        return self._cut(x.astype(self.operand_dtype), self.shape.columns)

    def lazy_columns(self, x: Float[Array, "batch S kv_heads dim"] | Stored) -> "Lazy":
        """`columns`, but each tile is cut when it is taken."""
        width = self.shape.columns
        is_narrow = self.is_on_cpu and any(a.dtype.itemsize < 4 for a in jax.tree.leaves(x))

        def cut(sequences: Array, index: Array) -> Array:
            tokens = jnp.minimum(index * width + jnp.arange(width, dtype=jnp.int32), x.shape[1] - 1)
            # On a CPU, XLA would widen a whole array of narrow floats ahead of the loop.
            source, tokens = lax.optimization_barrier((x, tokens)) if is_narrow else (x, tokens)
            return self.columns(source[sequences[:, None], tokens])[:, 0]

        return Lazy(jnp.arange(x.shape[0], dtype=jnp.int32), cut, x.shape)

    def pairs(self, x: Array) -> Array:
        return arrays.pad_pairs(x, self.shape.rows, self.shape.columns)

    def _cut(self, x: Array, tile: int) -> Tiled:
        batch, tokens, heads, dim = x.shape
        x = pad_axis(x, 1, round_up(tokens, tile)).reshape(batch, -1, tile, heads, dim)
        stacked = heads // self.kv_heads * tile
        return x.swapaxes(2, 3).reshape(batch, -1, self.kv_heads, stacked, dim)


def join(x: Tiled, tile: int, tokens: int) -> Float[Array, "batch tokens heads dim"]:
    batch, tiles, _, _, dim = x.shape
    x = x.reshape(batch, tiles, -1, tile, dim).swapaxes(2, 3)
    return cut_axis(x.reshape(batch, tiles * tile, -1, dim), 1, tokens)


def take(x: Tiled | Lazy, index: Array) -> Float[Array, "batch kv_heads rows dim"]:
    if isinstance(x, Lazy):
        return x.cut(x.sequences, index)
    return lax.dynamic_index_in_dim(x, index, 1, keepdims=False, allow_negative_indices=False)


def add_at(x: Array, start: tuple[Array | int, ...], update: Array) -> Array:
    corner = [jnp.int32(index) for index in (*start, *[0] * (x.ndim - len(start)))]
    total = lax.dynamic_slice(x, corner, update.shape, allow_negative_indices=False) + update
    return lax.dynamic_update_slice(x, total, corner, allow_negative_indices=False)


class Tile(NamedTuple):
    block_list: BlockList
    shape: TileShape
    row: Int32[Array, ""]
    entry: Int32[Array, ""]

    @property
    def column(self) -> Int32[Array, ""]:
        return column_tile(self.entry)

    def corner(self, x: Array) -> tuple[Array, ...]:
        """Where the tile begins in an array that broadcasts to the padded scores."""
        first = self.row * self.shape.rows, self.column * self.shape.columns
        return tuple(map(jnp.int32, shared_index(x, (0, 0, *first))))

    def of_pairs(self, x: Array) -> Array:
        size = *x.shape[:2], *map(least, x.shape[2:], self.shape[:2])
        return lax.dynamic_slice(x, self.corner(x), size, allow_negative_indices=False)

    def indices(self) -> tuple[Int32[Array, "rows"], Int32[Array, "columns"]]:
        places = zip((self.row, self.column), self.shape[:2], strict=True)
        i, j = (tile * size + jnp.arange(size, dtype=jnp.int32) for tile, size in places)
        return i, j

    def visible(self) -> Bool[Array, "1 #heads rows columns"]:
        heads = max(x.shape[1] for x in jax.tree.leaves(self.block_list.clauses))
        everything = jnp.ones((1, heads, *self.shape[:2]), bool)
        evaluate = functools.partial(self.block_list.visible, self.row, self.column)
        return lax.cond(must_check(self.entry), evaluate, lambda: everything)


def visit(
    block_list: BlockList, row: Array, step: Callable[[Tile, _State], _State], state: _State
) -> _State:
    """Folds `step` over the live tiles of one row tile."""

    def body(_: Array, carry: tuple[Cursor, _State]) -> tuple[Cursor, _State]:
        cursor, state = carry
        tile = Tile(block_list, block_list.shape, row, cursor.entry)
        return block_list.advance((0, 0), row, cursor), step(tile, state)

    start = block_list.start((0, 0), row), state
    return lax.fori_loop(0, block_list.steps((0, 0), row), body, start)[1]


def by_sequence(
    run: Callable[..., tuple[Any, Any]],
    block_list: BlockList,
    scoring: Scoring,
    totals: Any,
    *tiled: Any,
) -> tuple[Any, Any]:
    """Runs the batch at once if it shares its block list, and otherwise sequence by sequence.

    `run` gives the `totals` with its own share added, and results that lead with the batch.
    """
    if all(x.shape[0] == 1 for x in jax.tree.leaves(block_list)):
        return run(block_list, scoring, totals, *tiled)

    def one(totals: Any, sequence: Array) -> tuple[Any, Any]:
        def own(x: Array) -> Array:
            return x[shared_index(x, (sequence,))][None]

        added, results = run(*jax.tree.map(own, (block_list, scoring, totals, *tiled)))
        totals = jax.tree.map(
            lambda x, new: x.at[shared_index(x, (sequence,))].set(new[0]), totals, added
        )
        return totals, jax.tree.map(lambda x: x[0], results)

    return lax.scan(one, totals, jnp.arange(tiled[0].shape[0], dtype=jnp.int32))


def blockwise_tile(platform: str, visibility: Visibility) -> TileShape:
    # A CPU wants a tile's scores in its cache. An accelerator launches several kernels for each
    # tile, and wants enough work in each to hide that.
    most = 256 if platform == "cpu" else 1024

    def even_share(length: int) -> int:
        if is_symbolic(length):
            return most
        share = tile_count(length, tile_count(length, most) or 1) or 1
        nearly = range(share, share * 15 // 16, -1)  # One that divides needs no padded copies.
        return next((size for size in nearly if length % size == 0), share)

    rows, columns = even_share(visibility.q_len), even_share(visibility.kv_len)
    for listed in parts_of(visibility.by_query, Listed):  # A larger tile would be mostly hidden.
        sides = (round_up(most // 4, side) for side in (listed.height, listed.width or most))
        rows, columns = map(min, map(even_share, sides), (rows, columns))
    return TileShape(rows, round_up(columns, bits.WORD), heads=0)

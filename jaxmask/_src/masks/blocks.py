"""The mask of key blocks that are chosen for each block of queries."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from jaxmask._src.core.arrays import broadcasts_to, is_traced, pad_axis, tile_count
from jaxmask._src.core.modes import at_once
from jaxmask._src.core.pytree import pytree, static
from jaxmask._src.core.sizes import INT_MAX, Sizes
from jaxmask._src.core.symbolic import at_most, exceeds, least
from jaxmask._src.masks import arguments
from jaxmask._src.masks.base import Mask
from jaxmask._src.masks.context import MaskContext
from jaxmask._src.masks.printing import call_repr
from jaxmask._src.masks.selection import Selection
from jaxmask._src.terms.terms import Listed, Term

_NAME = "blocks: indices"


@arguments.follows_variables
def blocks(indices: arguments.Values, size: int | tuple[int, int]) -> Mask:
    """Query block `m` sees the key blocks `indices[..., m, :]`. Tokens count by index.

    Args:
        indices: Integers of shape `(*batch, heads or kv_heads or 1, ceil(T / rows), n)`, in any
            order. -1 is none, and a repeat counts once. One out of range raises, or selects
            nothing if it is traced.
        size: The tokens in a block, or `(rows, columns)` for its queries and its keys.

    >>> print(blocks([[0, -1], [2, 0]], size=(1, 2)).to_array(2, 6)[0, 0].astype(int))
    [[1 1 0 0 0 0]
     [1 1 0 0 1 1]]
    """
    array = arguments.integers(_NAME, indices)
    if array.ndim < 2:
        raise ValueError(
            f"{_NAME} must have shape (*batch, heads, query blocks, n), got {array.shape}."
        )
    sides = _sides(size)
    if is_traced(array):
        return Blocks(arguments.clip_to_int32(array), sides)
    with at_once():  # Its values stay known under `jit`.
        if array.size and (least := int(array.min())) < -1:
            raise ValueError(f"{_NAME} must be at least 0, or -1 for none, got {least}.")
        return Blocks(arguments.clip_to_int32(array), sides)


def block_sizes(mask: Mask) -> tuple[tuple[int, int], ...]:
    """Of all the `blocks` in a mask."""
    parts = jax.tree.leaves(mask, is_leaf=lambda part: isinstance(part, Blocks))
    return tuple(part.size for part in parts if isinstance(part, Blocks))


def _sides(size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise TypeError(f"blocks: size must be an int or (rows, columns), got {size!r}.")
    rows, columns = (min(arguments.length("blocks: size", side), INT_MAX) for side in sides)
    if 0 in (rows, columns):
        raise ValueError(f"blocks: size must be at least 1, got {size}.")
    return rows, columns


@pytree
class Blocks(Mask):
    indices: Int32[Array, "... query_blocks n"]
    size: tuple[int, int] = static()

    def _term(self, context: MaskContext) -> Term:
        (rows, columns), (q_len, kv_len) = self.size, context.sizes[2:]
        # Of symbolic sizes, JAX cannot tell that the two ways to round up are one.
        if self.indices.shape[-2] not in (
            count := tile_count(q_len, rows),
            (q_len + rows - 1) // rows,
        ):
            raise ValueError(
                f"{_NAME} has shape {self.indices.shape}, but {q_len} queries make {count} blocks "
                f"of {rows}: expected (*batch, heads, {count}, n)."
            )
        # XLA would spend long on folding these into constants.
        own, ids = lax.optimization_barrier((context.queries.indices[0, 0], context.keys.indices))
        sides = least(q_len, rows), least(kv_len, columns)
        return Listed(
            self._lists(context)[..., own // rows], ids // columns, *sides, context.by_key
        )

    def _lists(self, context: MaskContext) -> Int32[Array, "#batch #heads n query_blocks"]:
        """With -1 in place of repeats, and of all that is out of range."""
        self._require_one_reading(context.batch_shape)
        shape, groups = self.indices.shape, self._groups
        if groups != 1 and (not groups or context.heads % groups) and groups != context.heads:
            raise ValueError(
                f"{_NAME} has shape {shape}: expected the query's {context.heads} heads, the "
                "key's or 1 on axis -3."
            )
        by_head = self.indices.reshape(*shape[:-3], groups, *shape[-2:])
        flat = context.sizes.flatten_batch(_NAME, by_head, 3, shape)
        ordered = (
            pad_axis(jnp.sort(flat, stable=False).clip(-1, INT_MAX - 1) + 1, 3, shape[-1] or 1) - 1
        )
        is_first = (ordered != jnp.roll(ordered, 1, 3)).at[..., 0].set(True)
        lists = jnp.where(is_first, ordered, -1).swapaxes(2, 3)
        return lists.repeat(context.heads // groups, 1) if groups > 1 else lists

    @property
    def _groups(self) -> int:
        return (1, *self.indices.shape)[-3]

    def _require_one_reading(self, batch: tuple[int, ...]) -> None:
        lead = self.indices.shape[:-2]
        if (
            len(lead) == len(batch)
            and not at_most(math.prod(lead), 1)
            and broadcasts_to(lead, batch)
        ):
            raise ValueError(
                f"{_NAME} has shape {self.indices.shape}, which may lead with the batch {batch} "
                "or with the heads: expected both. Of that array `a`, pass a[..., None, :, :] if "
                "it lacks the heads, and a[None] if it lacks the batch."
            )

    def _require_fit(self, sizes: Sizes, kv_heads: int | None) -> None:
        if kv_heads is not None and self._groups not in (1, kv_heads, sizes.heads):
            raise ValueError(
                f"{_NAME} has shape {self.indices.shape}: expected the query's {sizes.heads} "
                f"heads, the key's {kv_heads} or 1 on axis -3."
            )
        if not isinstance(self.indices, jax.Array) or is_traced(self.indices):
            return
        with at_once():
            greatest, count = int(self.indices.max(initial=-1)), self._key_blocks(sizes.kv_len)
        if exceeds(greatest + 1, count):
            raise ValueError(
                f"{_NAME} holds {greatest}, but {sizes.kv_len} keys make {count} blocks of "
                f"{self.size[1]}: expected at most {count - 1}, or -1 for none."
            )

    def _key_blocks(self, kv_len: int) -> int:
        return tile_count(kv_len, self.size[1])

    def _is_local(self) -> bool:
        return True

    def _select(self, selection: Selection) -> Mask:
        self._require_one_reading(selection.queries.shape[:-1])
        rows, columns = self.size
        by_head = self.indices.reshape(*self.indices.shape[:-3], -1, *self.indices.shape[-2:])
        own = selection.of_query_blocks(_NAME, by_head, rows)
        ids = jnp.where(selection.keys < 0, INT_MAX, selection.keys // columns)
        return _Selected(own, self.size, ids, selection.is_in_order)

    def _shapes(self) -> Iterator[tuple[int, ...]]:
        yield *self.indices.shape[:-3], 1

    def _head_groups(self) -> int:
        return self._groups

    def __repr__(self) -> str:
        rows, columns = self.size
        return call_repr("blocks", self.indices, rows if rows == columns else self.size)


@pytree
class _Selected(Blocks):
    """For the tokens of a cache: each query has a list of its own, and each slot its block."""

    ids: Int32[Array, "*batch S"]
    is_in_order: bool = static()

    def _term(self, context: MaskContext) -> Term:
        ids = context.per_token("The cache", self.ids, context.keys)
        height, width = map(least, context.sizes[2:], self.size)
        listed = Listed(self._lists(context), ids, height, width, context.by_key)
        return listed if self.is_in_order else replace(listed, width=None)

    def _key_blocks(self, kv_len: int) -> int:
        return INT_MAX  # Those that have not come yet are not seen.

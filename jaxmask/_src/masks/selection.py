"""Picks the entries of one call's tokens from arrays that cover a longer sequence."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from jaxmask._src.core.arrays import is_traced, pad_axis, tile_count, with_rank
from jaxmask._src.core.refusal import refused
from jaxmask._src.core.sizes import INT_MAX, Sizes, batch_first_hint, require_batch
from jaxmask._src.core.symbolic import at_most, exceeds


class Selection:
    """Knows the index in the sequence of each query and key, and the sequence's length so far."""

    def __init__(
        self,
        queries: Int32[Array, "*batch T"],
        keys: Int32[Array, "*batch S"],
        length: Int32[Array, "*batch"],
        is_in_order: bool = True,  # Whether the keys' indices ascend, with any empty slots last.
    ) -> None:
        self.queries, self.keys, self._length = queries, keys, length
        self.is_in_order = is_in_order
        # The rows for which an array has turned out too short, where tracing could not raise.
        self.uncovered: Bool[Array, "*batch"] | bool = False

    def of_queries(self, name: str, values: Array, axis: int = -1, rank: int = 1) -> Array:
        """`values` has `rank` dims after its batch. It may be for this call's queries already."""
        if values.shape[axis] == self.queries.shape[-1]:
            return values
        return self._take(name, values, self.queries, axis, rank)

    def of_query_blocks(self, name: str, values: Array, rows: int) -> Array:
        """From `(*batch, heads, blocks, n)`, of this call or of all, to a list for each query."""
        tokens, count = self.queries.shape[-1], values.shape[-2]
        if count != tile_count(tokens, rows):
            return self._take(name, values, self.queries, -2, 3, rows)
        if not at_most(count, 1):
            self._refuse(
                (self._length > tokens) & (self._length <= count * rows),
                lambda: (
                    f"{name} has {count} blocks of {rows} queries, which fit both this call's "
                    f"{tokens} and all {self._length.max()} so far: expected one reading. For "
                    "all, add a block of -1; for this call's, repeat them into blocks of 1 query."
                ),
            )
        return values[..., jnp.arange(tokens) // rows, :]

    def of_keys(self, name: str, values: Array, axis: int = -1, rank: int = 1) -> Array:
        return self._take(name, values, self.keys, axis, rank)

    def of_pairs(self, name: str, values: Array) -> Array:
        """For an array that broadcasts to `(*batch, heads, queries, keys)`."""
        *batch, tokens = self.queries.shape
        if (
            values.ndim > 1 and values.shape[-2] != 1 and exceeds(tokens, values.shape[-2])
        ):  # Known even when traced.
            raise ValueError(
                f"{name} has shape {values.shape}: expected an entry for each of the {tokens} "
                f"queries on axis -2.{batch_first_hint(name, values.shape, tuple(batch))}"
            )
        values = jnp.asarray(values).reshape((1,) * (3 - values.ndim) + values.shape)
        if values.shape[-2] != 1:
            values = self.of_queries(name, values, -2, 3)
        return values if values.shape[-1] == 1 else self.of_keys(name, values, -1, 3)

    def sizes_for(self, shape: tuple[int, ...]) -> Sizes:
        """The sizes that an array over pairs stands for. It may cover any tokens to come."""
        *batch, tokens = self.queries.shape
        heads, rows, columns = (1, 1, 1, *shape)[-3:]
        return Sizes(tuple(batch), heads, tokens if exceeds(tokens, rows) else rows, columns)

    def require(self, name: str, shape: tuple[int, ...], axis: int, block: int = 1) -> None:
        """Checks that `axis` of an array has an entry for every `block` of tokens so far."""
        entries = "each" if block == 1 else f"every {block}"
        self._refuse(
            self._length > (INT_MAX if exceeds(room := shape[axis] * block, INT_MAX) else room),
            lambda: (
                f"{name} has shape {shape}: expected an entry for {entries} of the "
                f"{self._length.max()} tokens so far, padding included, on axis {axis}."
            ),
        )

    def _refuse(self, rows: Bool[Array, "*batch"], message: Callable[[], str]) -> None:
        if is_traced(refused(rows, message)):
            self.uncovered |= rows

    def _take(
        self, name: str, values: Array, indices: Array, axis: int, rank: int, block: int = 1
    ) -> Array:
        self.require(name, values.shape, axis, block)
        indices = indices if block == 1 else indices // block
        require_batch(f"{name} has shape {values.shape}", values.shape[:-rank], indices.shape[:-1])
        indices = jnp.expand_dims(indices, [n for n in range(-rank, 0) if n != axis])
        values = with_rank(values, indices.ndim)
        if values.shape[axis] == 0:  # Nothing has been appended, so every slot is hidden.
            values = pad_axis(values, axis, 1)
        return jnp.take_along_axis(values, jnp.maximum(indices, 0), axis, mode="clip")


class OwnQueries(Selection):
    """For queries that are not part of the keys' sequence."""

    def of_queries(self, name: str, values: Array, axis: int = -1, rank: int = 1) -> Array:
        if values.shape[axis] != (tokens := self.queries.shape[-1]):
            raise ValueError(
                f"{name} has shape {values.shape}: expected this call's {tokens} queries on axis "
                f"{axis}, as a kept memory does not count them."
            )
        return values

    def of_query_blocks(self, name: str, values: Array, rows: int) -> Array:
        each = values.repeat(rows, -2)
        is_own = values.shape[-2] == tile_count(tokens := self.queries.shape[-1], rows)
        return self.of_queries(name, each[..., :tokens, :] if is_own else each, -2)

"""Hands out the pages of a pool. A page is free if no row lists it, so nothing else is kept."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Int32

from jaxmask._src.cache.fields import AnyCache, Fields
from jaxmask._src.core.arrays import tile_count
from jaxmask._src.core.mesh import with_auto_axes
from jaxmask._src.core.modes import sealed
from jaxmask._src.core.search import first_above
from jaxmask._src.core.symbolic import at_most


def reserve(
    cache: AnyCache, lengths: Int32[Array, "*batch"], most_tokens: int
) -> tuple[AnyCache, Bool[Array, "*batch"]]:
    """Gives each row pages of its own to grow to these lengths. Also gives those that get none.

    Where a shared page is replaced, the caller must copy its tokens.
    """
    if cache.page_table is None or 0 in (*cache.page_table.shape, most_tokens):
        return cache, jnp.zeros(lengths.shape, bool)
    (pages, size), table = cache.key.shape[:2], cache.page_table.reshape(lengths.size, -1)
    first, stop = cache.lengths.reshape(-1, 1), lengths.reshape(-1, 1)
    rows = jnp.arange(table.shape[0], dtype=jnp.int32)
    most_pages = tile_count(most_tokens + size - 1, size)
    columns = first // size + jnp.arange(most_pages, dtype=jnp.int32)
    is_written = (columns * size < stop) & (first < stop)

    # Only a row's first page to write can hold tokens. If all its users write, the last keeps it.
    begun = jnp.where(is_written[:, 0], table[rows, columns[:, 0]], -1)
    writers_so_far = ((begun == begun[:, None]) & (rows <= rows[:, None])).sum(1, dtype=jnp.int32)
    users = _users(table, pages)
    keeps = (begun >= 0) & (writers_so_far == users[begun])
    is_needed = is_written.at[:, 0].set(is_written[:, 0] & ~keeps)

    free_so_far = jnp.cumsum(users == 0, dtype=jnp.int32)
    is_served = _served(is_needed.sum(1, dtype=jnp.int32), free_so_far[-1], most_pages)
    is_needed &= is_served[:, None]
    new = first_above(free_so_far, jnp.cumsum(is_needed, dtype=jnp.int32) - 1, probes=1 << 18)
    new = new.reshape(is_needed.shape)
    table = table.at[rows[:, None], jnp.where(is_needed, columns, table.shape[1])].set(new)
    cache = replace(cache, page_table=table.reshape(cache.page_table.shape))
    return cache, ~is_served.reshape(lengths.shape)


def _users(listed: Array, pages: int) -> Int32[Array, "pages"]:
    return jnp.zeros(pages, jnp.int32).at[listed].add(1, wrap_negative_indices=False)


def free_pages(cache: Fields) -> Int32[Array, ""]:
    def count(table: Array, depth: int = cache.key.ndim - 4) -> Array:
        if depth:  # Scanned layers have a pool each.
            return jax.vmap(lambda table: count(table, depth - 1))(table)
        return (_users(table, cache.key.shape[-4]) == 0).sum(dtype=jnp.int32)

    return with_auto_axes(sealed(count), cache.page_table, like=PartitionSpec)


def _served(needs: Int32[Array, "rows"], free: Array, most: int) -> Bool[Array, "rows"]:
    """Rows take their turn, and one that needs more than is left takes nothing."""

    def pass_over(is_served: Array) -> Array:
        """The first row that does not fit, and all later ones that are too large as well."""
        taken = jnp.cumsum(jnp.where(is_served, needs, 0))
        left = free - jnp.where(taken <= free, taken, 0).max()
        return is_served & ((taken <= free) | (needs <= left))

    # Each round lowers the most that a later row may need. A loop makes a GPU wait for its host.
    everyone = jnp.ones_like(needs, bool)
    if at_most(most, 2):
        return functools.reduce(lambda x, _: pass_over(x), range(most), everyone)
    return lax.while_loop(lambda x: jnp.where(x, needs, 0).sum() > free, pass_over, everyone)


def release(cache: AnyCache) -> AnyCache:
    """Gives up the pages past each row's length."""
    if (table := cache.page_table) is None:
        return cache
    starts = jnp.arange(table.shape[-1], dtype=jnp.int32) * cache.key.shape[1]
    return replace(cache, page_table=jnp.where(starts < cache.lengths[..., None], table, -1))


def locate(cache: Fields, slots: Int32[Array, "*batch n"]) -> tuple[Array, Array]:
    """The page and the place in it. A slot past the end gets a page past the end."""
    assert cache.page_table is not None
    pages, size = cache.key.shape[:2]
    column, place = jnp.divmod(slots, size)
    return jnp.take_along_axis(cache.page_table, column, -1, "fill", pages), place

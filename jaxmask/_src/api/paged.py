"""`paged_attention`: attention to keys and values in a pool of pages."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxmask._src.api.call import as_mask
from jaxmask._src.api.operands import check_operands, dtype_of
from jaxmask._src.api.positioned_call import PositionedCall
from jaxmask._src.backends.stored import Stored
from jaxmask._src.core.arrays import default_promotion
from jaxmask._src.core.mesh import with_auto_axes
from jaxmask._src.core.refusal import refused
from jaxmask._src.masks import arguments
from jaxmask._src.masks.base import Mask
from jaxmask._src.masks.padding import padding
from jaxmask._src.masks.selection import Selection
from jaxmask._src.scores.options import hoisted
from jaxmask._src.sharding.split import spec_of_result


def paged_attention(
    query: Float[Array, "*batch T heads dim"],
    key_pages: Float[Array, "pages page_size kv_heads dim"],
    value_pages: Float[Array, "pages page_size kv_heads value_dim"],
    page_table: Int[ArrayLike, "*batch n"],
    lengths: Int[ArrayLike, "*batch"],
    mask: Mask | ArrayLike | None = None,
    **options: Any,
) -> Any:
    """`attention` to a pool of your own, which it only reads. `PagedKVCache` manages one.

    What no query sees may hold anything, and so may the entries of `page_table` past a row's
    length. A page or a length out of range raises or, if traced, makes that row's results NaN.

    Args:
        query: The queries of each row's last `T` tokens. Those before its first give zeros.
        key_pages: The pool of keys.
        value_pages: The pool of values.
        page_table: Each row's pages, in order. -1 is one that was freed, and holds NaN.
        lengths: How many tokens each row has.
        mask: The mask of one full pass, as for `KVCache.attend`.
        **options: As for `attention`.

    >>> keys, values = jnp.zeros((3, 2, 1, 1)), jnp.arange(6.0).reshape(3, 2, 1, 1)
    >>> print(paged_attention(jnp.zeros((1, 1, 1, 1)), keys, values, [[2, 0]], [3]).ravel())
    [3.]
    """
    table = arguments.int32s("page_table", page_table)
    counts = arguments.int32s("lengths", lengths)
    _check(query, key_pages, value_pages, table, counts)
    key, value = (
        Stored(jnp.asarray(x), None, table, dtype_of(x)) for x in (key_pages, value_pages)
    )
    check_operands(query, key, value)

    def compute(query: Array, call: PositionedCall, lengths: Array) -> Any:
        return _placed(call, lengths, *query.shape[-3:-1]).attend(query)

    call = PositionedCall(key, value, as_mask(mask), hoisted(options, query))
    return with_auto_axes(compute, query, call, counts, like=lambda: spec_of_result(query, query))


@default_promotion()
def _placed(call: PositionedCall, lengths: Array, tokens: int, heads: int) -> PositionedCall:
    (pages, page_size), table = call.key.data.shape[:2], call.key.page_table
    slots = jnp.arange(room := call.key.shape[-3], dtype=jnp.int32)
    failed = refused(
        (lengths < 0) | (lengths > room),
        lambda: f"lengths must be from 0 to the {room} slots of a row's pages, got {lengths}.",
    )
    is_wrong = (slots[::page_size] < lengths[..., None]) & ((table < -1) | (table >= pages))
    failed |= refused(
        is_wrong.any(-1),
        lambda: (
            f"page_table must name pages from 0 to {pages - 1}, or -1, got {table[is_wrong][0]}."
        ),
    )
    queries = lengths[..., None] + jnp.arange(-tokens, 0, dtype=jnp.int32)
    keys = jnp.broadcast_to(slots, (*lengths.shape, room))
    call = call._replace(failed=failed).selected(Selection(queries, keys, lengths))
    return call.positioned(queries, None, heads).within(padding(kv_lengths=lengths))


def _check(query: Any, key_pages: Any, value_pages: Any, table: Array, lengths: Array) -> None:
    for name, pool in {"key_pages": key_pages, "value_pages": value_pages}.items():
        shape = getattr(pool, "shape", ())
        if len(shape) != 4 or 0 in shape[:2] or shape[:3] != key_pages.shape[:3]:
            raise ValueError(
                f"{name} must be an array of (pages, page_size, kv_heads, dim), alike for keys "
                f"and values and with at least one slot, got {shape or type(pool).__name__}."
            )
        if dtype_of(pool) != (dtype := jax.typeof(query).dtype):
            raise TypeError(f"{name} must have the query's dtype {dtype}, got {pool.dtype}.")
    batch = jax.typeof(query).shape[:-3]
    if not table.ndim or table.shape[:-1] != batch or lengths.shape != batch:
        raise ValueError(
            "page_table and lengths must have the shapes (*batch, n) and (*batch,) for the "
            f"query's batch {batch}, got {table.shape} and {lengths.shape}."
        )

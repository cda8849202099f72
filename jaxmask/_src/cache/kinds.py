"""`KVCache` and `PagedKVCache`: the kinds of cache, and how each is made."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Int32

from jaxmask._src.cache.base import Cache
from jaxmask._src.cache.eight_bits import checked_storage
from jaxmask._src.cache.fields import EMPTY
from jaxmask._src.cache.pages import free_pages
from jaxmask._src.cache.storage import SLOT_GROUP
from jaxmask._src.core.arrays import round_up, tile_count
from jaxmask._src.core.limits import require_operand, require_room
from jaxmask._src.core.modes import with_own_transfers
from jaxmask._src.masks import arguments
from jaxmask._src.masks.base import Batch
from jaxmask._src.scores.options import switch


class KVCache(Cache):
    """The keys and values of the real tokens so far. Make one with `KVCache.empty`.

    Each row has slots of its own, so all its arrays lead with the batch.

    >>> import jaxmask as jm
    >>> cache, zeros = jm.KVCache.empty(1, 8, 1, 1, jnp.float32), jnp.zeros((1, 3, 1, 1))
    >>> v = jnp.array([9.0, 2.0, 4.0]).reshape(1, 3, 1, 1)
    >>> out, cache = cache.attend(zeros, zeros, v, jm.causal(), valid=[[0, 1, 1]])
    >>> print(out.ravel(), cache.lengths)
    [0. 2. 3.] [2]
    """

    @classmethod
    @with_own_transfers
    def empty(
        cls,
        batch: Batch,
        capacity: int,
        kv_heads: int,
        dim: int,
        dtype: DTypeLike,
        ring: bool = False,
        *,
        value_dim: int | None = None,
        keep_first: int = 0,
        storage: DTypeLike | None = None,
    ) -> "KVCache":
        """Room for `capacity` real tokens a row. A ring keeps the last ones, and never fills.

        A ring never drops its `keep_first` first tokens, which count towards the capacity.
        `storage` is `jnp.int8` or `jnp.float8_e4m3fn`, to keep keys and values in 8 bits.
        """
        shape, capacity = arguments.batch_shape(batch), _positive("capacity", capacity)
        keep_first = arguments.length("keep_first", keep_first)
        if keep_first >= (capacity if switch("ring", ring) else 1):
            raise ValueError(
                f"keep_first needs ring=True, and must be below the capacity, {capacity}, got "
                f"{keep_first} and ring={ring}."
            )
        slots = *shape, round_up(capacity, SLOT_GROUP)
        arrays = _arrays(slots, slots, capacity, kv_heads, dim, value_dim, dtype, storage)
        pinned = jnp.full(shape, keep_first, jnp.int32) if keep_first else None
        return cls(**arrays, ring=ring, keep_first=keep_first, pinned=pinned)

    def __repr__(self) -> str:
        kept = f", keep_first={self.keep_first}" * bool(self.keep_first)
        return f"KVCache(capacity={self.capacity}, ring={self.ring}{kept}, {_describe(self)})"


class PagedKVCache(Cache):
    """A cache whose rows share one pool of pages. Make one with `PagedKVCache.empty`.

    `take` shares pages, a write to a shared page copies it, and `reset` and `rewind` free them.

    >>> import jaxmask as jm
    >>> cache = jm.PagedKVCache.empty(1, 64, 1, 1, jnp.float32, pages=4, page_size=16)
    >>> prompt = jnp.zeros((1, 20, 1, 1))
    >>> print(cache.append(prompt, prompt).take([0, 0, 0]).free_pages)
    2
    """

    @classmethod
    @with_own_transfers
    def empty(
        cls,
        batch: Batch,
        capacity: int,
        kv_heads: int,
        dim: int,
        dtype: DTypeLike,
        *,
        pages: int,
        page_size: int = 64,
        storage: DTypeLike | None = None,
        value_dim: int | None = None,
    ) -> "PagedKVCache":
        """`pages` pages of `page_size` tokens, of which a row may fill `capacity` tokens' worth.

        `storage` is as for `KVCache.empty`.
        """
        shape, capacity = arguments.batch_shape(batch), _positive("capacity", capacity)
        pool = _positive("pages", pages), _positive("page_size", page_size)
        slots = *shape, round_up(capacity, pool[1])
        arrays = _arrays(pool, slots, capacity, kv_heads, dim, value_dim, dtype, storage)
        table = jnp.full((*shape, tile_count(capacity, pool[1])), -1, jnp.int32)
        return cls(**arrays, ring=False, page_table=table)

    @property
    def free_pages(self) -> Int32[Array, ""]:
        """How many pages no row uses."""
        return free_pages(self)

    def __repr__(self) -> str:
        return f"PagedKVCache(capacity={self.capacity}, {_describe(self)})"


def _arrays(
    held: tuple[int, ...],
    slots: tuple[int, ...],
    capacity: int,
    kv_heads: Any,
    dim: Any,
    value_dim: Any,
    dtype: DTypeLike,
    storage: DTypeLike | None,
) -> dict[str, Any]:
    """What both kinds have. Keys and values lead with the dims `held`."""
    kv_heads, dim = arguments.length("kv_heads", kv_heads), _positive("dim", dim)
    value_dim = dim if value_dim is None else arguments.length("value_dim", value_dim)
    if not jnp.issubdtype(dtype, jnp.floating):
        hint = " For 8 bits, pass storage=." if dtype == jnp.int8 else ""
        raise TypeError(f"dtype must be a float dtype, got {jnp.dtype(dtype)}.{hint}")
    batch, wide = slots[:-1], jax.dtypes.canonicalize_dtype(dtype)
    own = wide if storage is None else checked_storage(storage)
    require_operand("A cache", shape := (*batch, capacity, kv_heads, dim))
    require_room(
        f"A cache of shape {shape if held == slots else (*held, kv_heads, dim)}",
        math.prod(held) * kv_heads * (dim + value_dim) * own.itemsize + 4 * math.prod(slots),
        "Lower the capacity; with a sliding window, ring=True needs only the window's.",
    )
    scales = () if storage is None else ("key_scales", "value_scales")
    is_float8 = storage is not None and jnp.issubdtype(own, jnp.floating)
    return {
        "key": jnp.zeros((*held, kv_heads, dim), dtype if storage is None else own),
        "value": jnp.zeros((*held, kv_heads, value_dim), own),
        "indices": jnp.full(slots, EMPTY, jnp.int32),
        "lengths": jnp.zeros(batch, jnp.int32),
        "appended": jnp.zeros(batch, jnp.int32),
        "overflowed": jnp.zeros(batch, bool),
        "capacity": capacity,
        "widened_to": None if storage is None else wide,
        "exponent_bits": jnp.full(batch, jnp.finfo(own).nexp, jnp.int32) if is_float8 else None,
        **{name: jnp.zeros((*held, kv_heads), jnp.float32) for name in scales},
    }


def _positive(name: str, value: Any) -> int:
    if (size := arguments.length(name, value)) == 0:
        raise ValueError(f"{name} must be at least 1, got 0.")
    return size


def _describe(cache: Cache) -> str:
    key, value = (
        f"<{x.dtype} {x.shape}>" if hasattr(x, "shape") else repr(x)
        for x in (cache.key, cache.value)
    )
    return f"key={key}, value={value}, lengths={cache.lengths}"


def empty_cache(
    *sizes: Any,
    ring: bool = False,
    keep_first: int = 0,
    pages: int | None = None,
    page_size: int = 64,
    storage: Any = None,
) -> Cache:
    """Of the kind that a module's options ask for."""
    if pages is None:
        if page_size != 64:
            raise ValueError(f"page_size needs pages=, got {page_size} and pages=None.")
        return KVCache.empty(*sizes, ring=ring, keep_first=keep_first, storage=storage)
    if ring or keep_first:
        raise ValueError(f"pages must be None for a ring, got {pages}.")
    return PagedKVCache.empty(*sizes, pages=pages, page_size=page_size, storage=storage)


def kind_of(cache: Cache) -> dict[str, Any]:
    """The options with which `empty_cache` makes another like it."""
    pages, page_size = (None, 64) if cache.page_table is None else cache.key.shape[-4:-2]
    storage = None if cache.key_scales is None else cache.key.dtype
    ring = {"ring": cache.ring, "keep_first": cache.keep_first}
    return ring | {"pages": pages, "page_size": page_size, "storage": storage}

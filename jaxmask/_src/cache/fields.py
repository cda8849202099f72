"""A cache's arrays, and which token each of its slots stands for."""

import dataclasses
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32, Shaped

from jaxmask._src.core.arrays import default_promotion
from jaxmask._src.core.pytree import exportable

# In place of an index. A ring has lost a token if the one that overwrote it was rewound.
EMPTY, LOST = -1, -2
# The keys, the values and any scales of some tokens, by the names of their fields.
Contents: TypeAlias = dict[str, Array]
AnyCache = TypeVar("AnyCache", bound="Fields")
_CONTENTS = "key", "value", "key_scales", "value_scales"
_ALWAYS = "key", "value", "indices", "lengths", "appended", "overflowed"
_OPTIONAL = "key_scales", "value_scales", "page_table", "pinned", "exponent_bits", "draft"
_STATIC = "capacity", "ring", "keep_first", "widened_to", "is_memory"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fields:
    """Their names and order are the stored format, of which a field that is None is no part."""

    key: Shaped[Array, "*rows_or_pages slots kv_heads dim"]
    value: Shaped[Array, "*rows_or_pages slots kv_heads value_dim"]
    indices: Int32[Array, "*batch slots"]  # Each token's place among all that were appended.
    lengths: Int32[Array, "*batch"]  # The real tokens so far, those that a ring dropped included.
    appended: Int32[Array, "*batch"]  # The tokens so far, padding included.
    overflowed: Bool[Array, "*batch"]  # The rows that have failed, and store nothing more.
    capacity: int
    ring: bool
    keep_first: int = 0
    widened_to: jnp.dtype | None = None  # For 8 bits. None is any dtype.
    is_memory: bool = False  # A module's, for cross-attention. Decoding adds no token to it.
    key_scales: Float[Array, "*rows_or_pages slots kv_heads"] | None = None
    value_scales: Float[Array, "*rows_or_pages slots kv_heads"] | None = None
    page_table: Int32[Array, "*batch pages"] | None = None
    # These two only show a mismatched restore: Orbax would convert float8 to int8 in silence.
    pinned: Int32[Array, "*batch"] | None = None  # `keep_first`.
    exponent_bits: Int32[Array, "*batch"] | None = None  # Of a storage in float8.
    # Until a tree is cut to one path: where its tokens lie in their row, and where their parents.
    draft: Int32[Array, "*batch 2 T"] | None = None

    def __init_subclass__(cls) -> None:
        def unflatten(static: Any, arrays: Any) -> Fields:
            names, *settings = static
            cache = cls(**dict(zip((*names, *_STATIC), (*arrays, *settings), strict=True)))
            vars(cache)["_names"] = names  # Orbax, for one, puts None in place of arrays.
            return cache

        jax.tree_util.register_pytree_with_keys(cls, _flatten, unflatten)
        exportable(cls)


def _flatten(cache: Fields) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
    arrays = arrays_of(cache)
    children = [(jax.tree_util.GetAttrKey(name), x) for name, x in arrays.items()]
    return children, (tuple(arrays), *(getattr(cache, name) for name in _STATIC))


def arrays_of(cache: Fields) -> dict[str, Any]:
    present = (name for name in _OPTIONAL if getattr(cache, name) is not None)
    return {name: getattr(cache, name) for name in vars(cache).get("_names", (*_ALWAYS, *present))}


def contents_of(cache: Fields) -> Contents:
    return {name: x for name, x in arrays_of(cache).items() if name in _CONTENTS}


def has_stacked_pools(cache: Fields) -> bool:
    """As scanned layers do, which have one each."""
    return cache.page_table is not None and cache.key.ndim > 4


def rows_of(cache: Fields) -> dict[str, Array]:
    """The arrays that lead with the batch, which a pool does not."""
    pool = () if cache.page_table is None else _CONTENTS
    return {name: x for name, x in arrays_of(cache).items() if name not in pool}


def map_rows(function: Callable[..., Any], cache: AnyCache, *others: AnyCache) -> AnyCache:
    return replace(cache, **jax.tree.map(function, *map(rows_of, (cache, *others))))


def slot_of(cache: Fields, position: Array) -> Array:
    if not cache.ring:
        return position
    first = cache.keep_first
    in_turn = first + (position - first) % (cache.capacity - first)
    return jnp.where(position < first, position, in_turn)


@default_promotion()
def positions_of_slots(cache: Fields) -> Int32[Array, "*batch slots"]:
    """Negative for an empty slot. One that is `LOST` has the position that it should hold."""
    slot, last = jnp.arange(cache.indices.shape[-1], dtype=jnp.int32), cache.lengths[..., None] - 1
    is_filled = (slot <= last) & (slot < cache.capacity)
    if not cache.ring:
        return jnp.where(is_filled, slot, -1)
    in_turn = last - (last - slot) % (cache.capacity - cache.keep_first)
    return jnp.where(is_filled, jnp.where(slot < cache.keep_first, slot, in_turn), -1)


@default_promotion()
def has_room_for(cache: Fields, positions: Array, lengths: Array) -> Bool[Array, "*batch n"]:
    """Whether rows of these lengths keep the tokens at these positions."""
    oldest = lengths[..., None] - (cache.capacity - cache.keep_first)
    is_kept = (positions >= oldest) | (positions < cache.keep_first)
    return is_kept & (positions >= 0) & (positions < lengths[..., None])


def indices_at(cache: Fields, positions: Int32[Array, "*batch n"]) -> Int32[Array, "*batch n"]:
    """Negative for the tokens that are not held."""
    found = jnp.take_along_axis(cache.indices, slot_of(cache, positions), -1, mode="clip")
    return jnp.where(has_room_for(cache, positions, cache.lengths), found, EMPTY)

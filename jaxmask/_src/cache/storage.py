"""Puts tokens into a cache's slots, and takes them out.

Attending goes through `ready_for`, `write` and `read`, which give it `Tokens` and never a slot.
"""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Int32

from jaxmask._src.api.operands import dtype_of
from jaxmask._src.api.positioned_call import Positions, count_real
from jaxmask._src.backends.stored import Stored
from jaxmask._src.cache import fields, pages
from jaxmask._src.cache.drafts import branching_rows
from jaxmask._src.cache.eight_bits import encoded
from jaxmask._src.cache.fields import EMPTY, LOST, AnyCache, Contents, Fields
from jaxmask._src.core.arrays import default_promotion, is_traced, round_up
from jaxmask._src.core.limits import require_operand
from jaxmask._src.core.mesh import mesh_of, specs_of
from jaxmask._src.core.modes import sealed
from jaxmask._src.core.refusal import refused
from jaxmask._src.core.symbolic import is_symbolic
from jaxmask._src.masks.arguments import Values, valid_tokens
from jaxmask._src.sharding.split import following

# The kernels read tokens in groups of this many, and would copy a cache of any other length.
SLOT_GROUP = 8


class Tokens(NamedTuple):
    contents: Contents
    positions: Positions | None  # Negative for no token. None if the real ones lead, in order.
    indices: Int32[Array, "*batch tokens"]
    page_table: Int32[Array, "*batch pages"] | None = None

    def stored(self, dtype: jnp.dtype) -> list[Stored]:
        """The keys and the values."""
        own = ((self.contents[x], self.contents.get(f"{x}_scales")) for x in ("key", "value"))
        return [Stored(*arrays, self.page_table, dtype) for arrays in own]


def ready_for(cache: AnyCache, key: Any) -> AnyCache:
    """Settles the dtype. On Explicit axes, whole batches or heads become sharded as `key`'s."""
    require_one_pool(cache)
    if hasattr(key, "dtype"):
        cache = settled(cache, dtype_of(key))
    _require_fit(cache, "key", key, tokens=None)
    if not (mesh := mesh_of((cache, key))).explicit_axes:
        return cache
    if cache.page_table is None:
        axes = of_pool = following(cache.key, key)
    else:  # Any row may use any page.
        *batch, _, heads = following(key, key)
        axes, of_pool = [*batch, None, None], [None, None, heads]

    def placed(name: str, x: Array) -> Array:
        own = (
            of_pool if name in fields.contents_of(cache) else axes[: -2 if name == "draft" else -1]
        )
        spec = PartitionSpec(*own[: x.ndim])
        home = None if is_traced((x, key)) else getattr(key, "sharding", None)
        if isinstance(home, NamedSharding):  # This needs no `set_mesh`.
            return jax.device_put(x, NamedSharding(home.mesh, spec))
        return jax.reshard(x, NamedSharding(mesh, spec))

    return replace(cache, **{name: placed(name, x) for name, x in fields.arrays_of(cache).items()})


def specs_after_write(cache: Fields | None, parents: Any = None) -> Any:
    """The cache's own sharding. It holds a draft only after a call with `parents`."""
    return specs_of(cache and replace(cache, draft=None if parents is None else cache.lengths))


def write(cache: AnyCache, key: Any, value: Any, valid: Values | None) -> tuple[Tokens, AnyCache]:
    """Stores the `valid` tokens, and gives all of them with their positions and indices."""
    _require_fit(cache, "value", value, tokens=key.shape[-3])
    require_operand("key", tuple(key.shape))
    real = valid_tokens(valid, key.shape[:-2])
    failed = unusable_rows(cache) | real.unsound_rows()
    if not cache.ring:
        _require_room(cache, key.shape[-3], valid)
    new, after, starved = _write(replace(cache, draft=None), key, value, real.values, failed)
    require_pages(cache, starved)
    return new, after


@default_promotion()
def read(cache: Fields) -> Tokens:
    """What each slot holds."""
    positions = None
    if cache.ring:
        positions = jnp.where(cache.indices == LOST, -1, fields.positions_of_slots(cache))
    return Tokens(fields.contents_of(cache), positions, cache.indices, cache.page_table)


def require_one_pool(cache: Fields) -> None:
    if fields.has_stacked_pools(cache):
        raise ValueError(
            f"The cache has a stack of pools, of shape {cache.key.shape}: expected one. Scan or "
            "map over its layers."
        )


def unusable_rows(cache: Fields) -> Bool[Array, "*batch"]:
    return cache.overflowed | checked_layout(cache) | branching_rows(cache, cache.lengths)


def require_pages(cache: Fields, starved: Bool[Array, "*batch"]) -> None:
    def message() -> str:
        count, size = cache.key.shape[-4:-2]
        return (
            f"The pool's {count} pages of {size} tokens have run out, for row {starved.argmax()}: "
            "expected a free page. Make more, or free some with reset()."
        )

    refused(starved, message)


def checked_layout(cache: Fields) -> Bool[Array, "*batch"]:
    """The rows that were restored from another kind of cache. Raises if that is not traced."""
    group = SLOT_GROUP if cache.page_table is None else cache.key.shape[-3]
    slots, own = cache.indices.shape[-1], round_up(cache.capacity, group)
    misplaced = _misplaced(cache.indices, cache.lengths, cache.capacity, cache.ring)

    def message(came: str) -> str:
        return (
            f"A {type(cache).__name__} with capacity={cache.capacity} and ring={cache.ring} got "
            f"the arrays of another, with {came}. Restore them into a cache made like the one "
            "that was stored."
        )

    def of_misplaced() -> str:
        row = misplaced.argmax()
        held = (cache.indices >= 0).sum(-1).ravel()[row]
        return message(f"a row that keeps {held} of its {cache.lengths.ravel()[row]} tokens")

    if slots != own:
        raise ValueError(message(f"{slots} slots in place of {own}"))
    if (pinned := cache.pinned) is None:
        return refused(misplaced, of_misplaced)
    came = f"another keep_first than {cache.keep_first}"
    return refused(misplaced, of_misplaced) | refused(
        pinned != cache.keep_first, lambda: message(came)
    )


def of_any_dtype(empty: AnyCache) -> AnyCache:
    """The same, but it will take the dtype of its first keys.

    That is JAX's weak type, which a loop's carry may change too. No function gives one to a dtype
    other than the default.
    """
    if empty.key_scales is not None:
        return replace(empty, widened_to=None)
    weak = functools.partial(
        lax.convert_element_type_p.bind, new_dtype=empty.key.dtype, weak_type=True, sharding=None
    )
    return replace(empty, key=weak(empty.key), value=weak(empty.value))


def fixed_dtype(cache: Fields) -> jnp.dtype | None:
    if cache.key_scales is not None:
        return cache.widened_to
    return None if getattr(cache.key, "weak_type", False) else cache.key.dtype


def settled(cache: AnyCache, dtype: jnp.dtype) -> AnyCache:
    if fixed_dtype(cache) is not None or cache.key_scales is not None:
        return cache
    return replace(cache, key=cache.key.astype(dtype), value=cache.value.astype(dtype))


def require_dtype(cache: Fields, name: str, dtype: jnp.dtype) -> None:
    if (own := fixed_dtype(cache)) is not None and dtype != own:
        raise TypeError(
            f"{name} must have the cache's dtype {own}, got {dtype}. Make the cache, and any that "
            f"it is restored into, with dtype={dtype}."
        )


def _require_fit(cache: Fields, name: str, given: Any, tokens: int | None) -> None:
    if not (hasattr(given, "shape") and hasattr(given, "dtype")):
        raise TypeError(f"{name} must be an array, got {type(given).__name__}.")
    batch, rest = cache.lengths.shape, getattr(cache, name).shape[-2:]
    fits = len(given.shape) >= 3 and (given.shape[:-3], given.shape[-2:]) == (batch, rest)
    if not fits or tokens not in (None, given.shape[-3]):
        expected = ", ".join(map(str, [*batch, "T" if tokens is None else tokens, *rest]))
        raise ValueError(f"{name} must have shape ({expected}) for this cache, got {given.shape}.")
    require_dtype(cache, name, dtype_of(given))


def _require_room(cache: Fields, tokens: int, valid: Values | None) -> None:
    """Raises if what is not traced already shows that a row would overflow."""
    held = np.asarray(0 if is_traced(cache.lengths) else cache.lengths)
    tokens = 0 if is_symbolic(tokens) else tokens
    new = tokens if valid is None else 0 if is_traced(valid) else np.asarray(valid, int).sum(-1)
    if (needed := np.max(held + new, initial=0)) > cache.capacity:
        raise ValueError(
            f"key brings a row to {needed} tokens: expected at most the cache's capacity, "
            f"{cache.capacity}. Make it larger, or use ring=True with a sliding window."
        )


@functools.partial(jax.jit, static_argnums=(2, 3))
@default_promotion()
def _misplaced(indices: Array, lengths: Array, capacity: int, ring: bool) -> Bool[Array, "*batch"]:
    """A row fills its first `min(lengths, capacity)` slots, and if two caches agree on that
    number, they agree on every token's slot. Capacities differ only within the last group.
    """
    first = max(indices.shape[-1] - SLOT_GROUP, 0)
    slots = jnp.arange(first, indices.shape[-1], dtype=jnp.int32)
    expected = slots < jnp.minimum(lengths, capacity)[..., None]
    misplaced = (indices[..., first:] != EMPTY) != expected
    if not ring:  # The first token that a ring loses is its oldest.
        misplaced |= (lengths > capacity)[..., None] | (indices[..., :1] == LOST)
    # Fused into the write, this read would make XLA copy the indices.
    return lax.optimization_barrier(misplaced.any(-1))


@jax.jit
@sealed
@default_promotion()
def _write(
    cache: AnyCache, key: Array, value: Array, real: Array, failed: Array
) -> tuple[Tokens, AnyCache, Array]:
    return extended(cache, encoded(cache, key, value), real, failed)


def extended(
    old: AnyCache, contents: Contents, real: Bool[Array, "*batch T"], failed: Bool[Array, "*batch"]
) -> tuple[Tokens, AnyCache, Bool[Array, "*batch"]]:
    """The new tokens, the cache with them, and the rows for which no page was left."""
    place = jnp.arange(real.shape[-1], dtype=jnp.int32)
    positions, indices = count_real(real, old.lengths), old.appended[..., None] + place
    lengths = old.lengths + real.sum(-1, dtype=jnp.int32)
    failed |= lengths < old.lengths if old.ring else lengths > old.capacity
    cache, starved = pages.reserve(old, jnp.where(failed, old.lengths, lengths), place.shape[0])
    failed |= starved
    cache = replace(
        cache,
        lengths=jnp.where(failed, old.lengths, lengths),
        appended=jnp.where(failed, old.appended, old.appended + place.shape[0]),
        overflowed=failed,
    )
    new = Tokens(contents, positions, indices)
    if old.page_table is None:
        return new, put(cache, new), starved
    # Written by themselves, the copies could make XLA copy the whole pool.
    return new, put(cache, joined(_moved(old, cache), new)), starved


def _moved(old: Fields, new: Fields) -> Tokens:
    """The tokens of each row's last page, if it has got another in its place."""
    size, lengths = old.key.shape[1], old.lengths[..., None]
    slots = lengths // size * size + jnp.arange(size, dtype=jnp.int32)
    has_moved = (pages.locate(old, slots)[0] != pages.locate(new, slots)[0]) & (slots < lengths)
    indices = fields.indices_at(old, slots)
    return Tokens(contents_at(old, slots), jnp.where(has_moved, slots, -1), indices)


def joined(first: Tokens, second: Tokens) -> Tokens:
    return jax.tree.map(lambda *x: jnp.concatenate(x, first.indices.ndim - 1), first, second)


def put(cache: AnyCache, tokens: Tokens) -> AnyCache:
    """Stores those of the tokens for which the cache, at its lengths, has a slot."""
    assert tokens.positions is not None
    is_kept = fields.has_room_for(cache, tokens.positions, cache.lengths)
    # What is not kept goes past the end, where it is dropped.
    beyond = cache.indices.shape[-1] + jnp.arange(is_kept.shape[-1], dtype=jnp.int32)
    slots = jnp.where(is_kept, fields.slot_of(cache, tokens.positions), beyond)

    def into(stored: Array, new: Array) -> Array:
        if cache.page_table is None:
            return _put(stored, slots, new)
        return stored.at[pages.locate(cache, slots)].set(new, mode="drop")

    contents = jax.tree.map(into, fields.contents_of(cache), tokens.contents)
    return replace(cache, indices=_put(cache.indices, slots, tokens.indices), **contents)


def contents_at(cache: Fields, slots: Int32[Array, "*batch n"]) -> Contents:
    def out_of(stored: Array) -> Array:
        if cache.page_table is not None:
            return stored[pages.locate(cache, slots)]
        own = jnp.expand_dims(slots, range(slots.ndim, stored.ndim))
        return jnp.take_along_axis(stored, own, slots.ndim - 1, "clip")

    return jax.tree.map(out_of, fields.contents_of(cache))


def _put(stored: Array, slots: Int32[Array, "*batch T"], new: Array) -> Array:
    if slots.ndim > 1:
        return jax.vmap(_put)(stored, slots, new)
    return stored.at[slots].set(new, mode="drop", unique_indices=True)

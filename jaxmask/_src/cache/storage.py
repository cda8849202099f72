"""Where a cache keeps its tokens: the slot that each one gets, and the token that each slot holds.

Attending goes through `ready_for`, `write` and `read`, which give it `Tokens` and never a slot.
"""

import functools
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int32

from jaxmask._src.api.operands import dtype_of
from jaxmask._src.api.positioned_call import Positions, count_real
from jaxmask._src.core.arrays import default_promotion, is_traced, round_up
from jaxmask._src.core.limits import require_operand
from jaxmask._src.core.mesh import mesh_of
from jaxmask._src.core.pytree import pytree, static
from jaxmask._src.masks.arguments import Values, valid_tokens
from jaxmask._src.sharding.split import following

# The kernels read tokens in groups of this many, and would copy a cache of any other length.
SLOT_GROUP = 8
_S = TypeVar("_S", bound="Storage")


@pytree
class Storage:
    """A cache's fields. Their names and order are its stored format."""

    key: Float[Array, "*batch slots kv_heads dim"]  # Position `p` is in slot `p % capacity`.
    value: Float[Array, "*batch slots kv_heads value_dim"]
    indices: Int32[Array, "*batch slots"]  # Each token's place among all that were appended.
    lengths: Int32[Array, "*batch"]  # The real tokens so far, those that a ring dropped included.
    appended: Int32[Array, "*batch"]  # The tokens so far, padding included.
    overflowed: Bool[Array, "*batch"]  # The rows that have failed, and store nothing more.
    capacity: int = static()
    ring: bool = static()


class Tokens(NamedTuple):
    key: Float[Array, "*batch tokens kv_heads dim"]
    value: Float[Array, "*batch tokens kv_heads value_dim"]
    positions: Positions | None  # Negative for no token. None if the real ones lead, in order.
    indices: Int32[Array, "*batch tokens"]


def ready_for(storage: _S, key: Any) -> _S:
    """Settles the dtype. On Explicit axes, whole batches or heads become sharded as `key`'s."""
    if fixed_dtype(storage) is None and hasattr(key, "dtype"):
        dtype = dtype_of(key)
        storage = replace(storage, key=storage.key.astype(dtype), value=storage.value.astype(dtype))
    _require_fit("key", key, storage.key, tokens=None)
    if not (mesh := mesh_of((storage, key))).explicit_axes:
        return storage
    axes = following(storage.key, key)
    return jax.tree.map(
        lambda x: jax.reshard(x, NamedSharding(mesh, PartitionSpec(*axes[: x.ndim]))), storage
    )


def write(storage: _S, key: Any, value: Any, valid: Values | None) -> tuple[Tokens, _S]:
    """Stores the `valid` tokens, and gives all of them with their positions and indices."""
    _require_fit("value", value, storage.value, tokens=key.shape[-3])
    require_operand("key", tuple(key.shape))
    real = valid_tokens(valid, key.shape[:-2])
    refused = storage.overflowed | checked_layout(storage) | real.unsound_rows()
    if not storage.ring:
        _require_room(storage, key.shape[-3], valid)
    return _write(storage, key, value, real.values, refused)


@default_promotion()
def read(storage: Storage) -> Tokens:
    """What each slot holds."""
    positions = None
    if storage.ring:
        slot, capacity = jnp.arange(storage.indices.shape[-1], dtype=jnp.int32), storage.capacity
        last = storage.lengths[..., None] - 1
        positions = jnp.where(slot < capacity, last - (last - slot) % capacity, -1)
    return Tokens(storage.key, storage.value, positions, storage.indices)


def checked_layout(storage: Storage) -> Bool[Array, "*batch"]:
    """The rows that were restored from another kind of cache. Raises if that is not traced."""
    slots, own = storage.indices.shape[-1], round_up(storage.capacity, SLOT_GROUP)
    misplaced = _misplaced(storage.indices, storage.lengths, storage.capacity, storage.ring)
    if slots != own:
        came = f"{slots} slots in place of {own}"
    elif not is_traced(misplaced) and misplaced.any():
        row = misplaced.argmax()
        held = (storage.indices != -1).sum(-1).ravel()[row]
        came = f"a row that keeps {held} of its {storage.lengths.ravel()[row]} tokens"
    else:
        return misplaced
    raise ValueError(
        f"A KVCache with capacity={storage.capacity} and ring={storage.ring} got the arrays of "
        f"another, with {came}. Restore them into a cache made like the one that was stored."
    )


def of_any_dtype(empty: _S) -> _S:
    """The same, but it will take the dtype of its first keys.

    That is JAX's weak type, which a loop's carry may change too. No function gives one to a dtype
    other than the default.
    """
    weak = functools.partial(
        lax.convert_element_type_p.bind, new_dtype=empty.key.dtype, weak_type=True, sharding=None
    )
    return replace(empty, key=weak(empty.key), value=weak(empty.value))


def fixed_dtype(storage: Storage) -> DTypeLike | None:
    return None if getattr(storage.key, "weak_type", False) else storage.key.dtype


def _require_fit(name: str, given: Any, stored: Array, tokens: int | None) -> None:
    if not (hasattr(given, "shape") and hasattr(given, "dtype")):
        raise TypeError(f"{name} must be an array, got {type(given).__name__}.")
    batch, rest = stored.shape[:-3], stored.shape[-2:]
    fits = len(given.shape) >= 3 and (given.shape[:-3], given.shape[-2:]) == (batch, rest)
    if not fits or tokens not in (None, given.shape[-3]):
        expected = ", ".join(map(str, [*batch, "T" if tokens is None else tokens, *rest]))
        raise ValueError(f"{name} must have shape ({expected}) for this cache, got {given.shape}.")
    if dtype_of(given) != stored.dtype:
        raise TypeError(
            f"{name} must have the cache's dtype {stored.dtype}, got {given.dtype}. Make the "
            f"cache, and any that it is restored into, with dtype={given.dtype}."
        )


def _require_room(storage: Storage, tokens: int, valid: Values | None) -> None:
    """Raises if what is not traced already shows that a row would overflow."""
    held = np.asarray(0 if is_traced(storage.lengths) else storage.lengths)
    new = tokens if valid is None else 0 if is_traced(valid) else np.asarray(valid, int).sum(-1)
    if (needed := np.max(held + new, initial=0)) > storage.capacity:
        raise ValueError(
            f"key brings a row to {needed} tokens: expected at most the cache's capacity, "
            f"{storage.capacity}. Make it larger, or use ring=True with a sliding window."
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
    misplaced = ((indices[..., first:] != -1) != expected).any(-1)
    # Fused into the write, this read would make XLA copy the indices.
    return lax.optimization_barrier(misplaced if ring else misplaced | (lengths > capacity))


@jax.jit
@default_promotion()
def _write(
    old: _S, key: Array, value: Array, real: Bool[Array, "*batch T"], refused: Bool[Array, "*batch"]
) -> tuple[Tokens, _S]:
    place = jnp.arange(real.shape[-1], dtype=jnp.int32)
    positions, indices = count_real(real, old.lengths), old.appended[..., None] + place
    lengths = old.lengths + real.sum(-1, dtype=jnp.int32)
    refused |= lengths < old.lengths if old.ring else lengths > old.capacity
    is_kept = real & ~refused[..., None] & (positions >= lengths[..., None] - old.capacity)
    # What is not kept goes past the end, where it is dropped.
    slots = jnp.where(is_kept, positions % old.capacity, old.indices.shape[-1] + place)
    return Tokens(key, value, positions, indices), replace(
        old,
        key=_put(old.key, slots, key),
        value=_put(old.value, slots, value),
        indices=_put(old.indices, slots, indices),
        lengths=jnp.where(refused, old.lengths, lengths),
        appended=jnp.where(refused, old.appended, old.appended + len(place)),
        overflowed=refused,
    )


def _put(stored: Array, slots: Int32[Array, "*batch T"], new: Array) -> Array:
    if slots.ndim > 1:
        return jax.vmap(_put)(stored, slots, new)
    return stored.at[slots].set(new, mode="drop", unique_indices=True)

"""`KVCache`: the keys and values of the tokens so far, for decoding."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int32

from jaxmask._arrays import is_traced, round_up, with_rank
from jaxmask._call import as_mask
from jaxmask._limits import require_operand, require_room
from jaxmask._lookahead import bidirectional_prefixes
from jaxmask._masks import arguments
from jaxmask._masks.arguments import Values
from jaxmask._masks.base import Batch, Mask, Reach
from jaxmask._masks.frame import INT_MAX, require_batch
from jaxmask._masks.padding import padding
from jaxmask._masks.selection import Selection
from jaxmask._mesh import mesh_of, specs_of, with_auto_axes
from jaxmask._operands import check_operands, dtype_of
from jaxmask._promotion import default_promotion
from jaxmask._pytree import pytree, static
from jaxmask._scene import Positions, Scene, count_real
from jaxmask._scores.options import hoisted, switch
from jaxmask._sharding.split import following, spec_of_result

# The kernels read tokens in groups of this many, and would copy a cache of any other length.
_SLOT_GROUP = 8


class _Arrivals(NamedTuple):
    """The tokens of one call."""

    key: Array
    value: Array
    positions: Positions
    indices: Int32[Array, "*batch T"]


@pytree
class KVCache:
    """The keys and values of the real tokens so far. Make one with `KVCache.empty`.

    It is a pytree whose arrays all lead with the batch. Methods return a new cache; under `jit`
    with the old one donated, or in a loop's carry, that is an update in place.

    >>> import jaxmask as jm
    >>> cache, zeros = jm.KVCache.empty(1, 8, 1, 1, jnp.float32), jnp.zeros((1, 3, 1, 1))
    >>> v = jnp.array([9.0, 2.0, 4.0]).reshape(1, 3, 1, 1)
    >>> out, cache = cache.attend(zeros, zeros, v, jm.causal(), valid=[[0, 1, 1]])
    >>> print(out.ravel(), cache.lengths)
    [0. 2. 3.] [2]
    """

    key: Float[Array, "*batch slots kv_heads dim"]  # Position `p` is in slot `p % capacity`.
    value: Float[Array, "*batch slots kv_heads value_dim"]
    indices: Int32[Array, "*batch slots"]  # Each token's place among all that were appended.
    lengths: Int32[Array, "*batch"]  # The real tokens so far, those that a ring dropped included.
    appended: Int32[Array, "*batch"]  # The tokens so far, padding included.
    overflowed: Bool[Array, "*batch"]
    capacity: int = static()
    ring: bool = static()

    @classmethod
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
    ) -> "KVCache":
        """Room for `capacity` real tokens a row. A ring keeps the last ones, and never fills."""
        shape = arguments.batch_shape(batch)
        value_dim = dim if value_dim is None else value_dim
        sizes = {"capacity": capacity, "kv_heads": kv_heads, "dim": dim, "value_dim": value_dim}
        capacity, kv_heads, dim, value_dim = (arguments.length(*pair) for pair in sizes.items())
        for name in ("capacity", "dim"):
            if sizes[name] == 0:
                raise ValueError(f"{name} must be at least 1, got 0.")
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"dtype must be a float dtype, got {jnp.dtype(dtype)}.")
        slots = *shape, round_up(capacity, _SLOT_GROUP)
        require_operand("A cache", (*shape, capacity, kv_heads, dim))
        itemsize = jax.dtypes.canonicalize_dtype(dtype).itemsize
        require_room(
            f"A cache of shape {(*shape, capacity, kv_heads, dim)}",
            math.prod(slots) * (kv_heads * (dim + value_dim) * itemsize + 4),
            "Lower the capacity; with a sliding window, ring=True needs only the window's.",
        )
        return cls(
            key=jnp.zeros((*slots, kv_heads, dim), dtype),
            value=jnp.zeros((*slots, kv_heads, value_dim), dtype),
            indices=jnp.full(slots, -1, jnp.int32),
            lengths=jnp.zeros(shape, jnp.int32),
            appended=jnp.zeros(shape, jnp.int32),
            overflowed=jnp.zeros(shape, bool),
            capacity=capacity,
            ring=switch("ring", ring),
        )

    def attend(
        self,
        query: Float[Array, "*batch T heads dim"],
        key: Float[Array, "*batch T kv_heads dim"],
        value: Float[Array, "*batch T kv_heads value_dim"],
        mask: Mask | ArrayLike | None,
        valid: Values | None = None,
        **options: Any,
    ) -> tuple[Any, "KVCache"]:
        """Appends `T` tokens, and attends from them to all so far. Gives the result and the cache.

        Args:
            query: The new tokens' queries.
            key: Their keys, in the cache's dtype.
            value: Their values.
            mask: The mask of one full pass. Positions count real tokens, in a `score_fn` too.
                Arrays, and `bias`, have an entry for every token so far, padding included; on the
                query's side they may have just this call's `T`.
            valid: `(*batch, T)`, bool or 0/1. Other tokens take no slot, and their result is 0.
            **options: As for `attention`.

        Raises:
            ValueError: If the tokens do not fit, the mask reaches further back than a ring, a
                bidirectional prefix comes in several calls, or the arrays were restored from a
                cache that lays them out otherwise. Where tracing hides that, the row stores
                nothing, `overflowed` is set for it, and its results are NaN from then on.
        """

        def step(cache: KVCache, query: Array, *rest: Any) -> tuple[Any, KVCache]:
            scene, cache = cache._step(query, *rest)
            return scene.attend(query), cache

        check_operands(query, key, value)
        cache = self._ready_for(key)
        given = cache, query, key, value, as_mask(mask), valid, hoisted(options, query)
        return with_auto_axes(
            step, *given, like=lambda: (spec_of_result(query, key), specs_of(cache))
        )

    def append(
        self,
        key: Float[Array, "*batch T kv_heads dim"],
        value: Float[Array, "*batch T kv_heads value_dim"],
        valid: Values | None = None,
    ) -> "KVCache":
        """Appends tokens as `attend` does, without attending."""

        def receive(cache: KVCache, *tokens: Any) -> KVCache:
            return cache._receive(*tokens)[1]

        cache = self._ready_for(key)
        return with_auto_axes(receive, cache, key, value, valid, like=lambda: specs_of(cache))

    def positions(self, T: int, valid: Values | None = None) -> Int32[Array, "*batch T"]:
        """The positions that the next `T` tokens will get, as for rotary embeddings.

        Those that are not `valid` get -1.
        """
        real = arguments.valid_tokens(valid, (*self.lengths.shape, arguments.length("T", T)))
        return count_real(real.values, self.lengths)

    def __repr__(self) -> str:
        return (
            f"KVCache(capacity={self.capacity}, ring={self.ring}, key={_describe(self.key)}, "
            f"value={_describe(self.value)}, lengths={self.lengths})"
        )

    def _of_any_dtype(self) -> "KVCache":
        """This empty cache, but it will take the dtype of its first keys.

        That is JAX's weak type, which a loop's carry may change too. No function gives one to a
        dtype other than the default.
        """
        weak = functools.partial(
            lax.convert_element_type_p.bind, new_dtype=self.key.dtype, weak_type=True, sharding=None
        )
        return replace(self, key=weak(self.key), value=weak(self.value))

    @property
    def _fixed_dtype(self) -> DTypeLike | None:
        return None if getattr(self.key, "weak_type", False) else self.key.dtype

    def _ready_for(self, key: Any) -> "KVCache":
        """Settles the dtype. On Explicit axes, whole batches or heads become sharded as `key`'s."""
        cache = self
        if self._fixed_dtype is None and hasattr(key, "dtype"):
            dtype = dtype_of(key)
            cache = replace(self, key=self.key.astype(dtype), value=self.value.astype(dtype))
        cache._require_fit("key", key, cache.key, tokens=None)
        if not (mesh := mesh_of((cache, key))).explicit_axes:
            return cache
        axes = following(cache.key, key)
        return jax.tree.map(
            lambda x: jax.reshard(x, NamedSharding(mesh, PartitionSpec(*axes[: x.ndim]))), cache
        )

    def _step(
        self, query: Any, key: Any, value: Any, mask: Mask, valid: Any, options: dict[str, Any]
    ) -> tuple[Scene, "KVCache"]:
        check_operands(query, key, value)
        tokens, heads = query.shape[-3:-1]
        if tokens != key.shape[-3]:
            raise ValueError(
                f"query has {tokens} tokens and key has {key.shape[-3]}: expected the same new "
                "tokens in both."
            )
        *mask_batch, mask_heads = mask._shape()
        require_batch(f"mask is {mask!r}", tuple(mask_batch), key.shape[:-3])
        if mask_heads not in (1, heads):
            raise ValueError(
                f"mask is {mask!r}, for {mask_heads} heads: expected 1 or the query's {heads}. If "
                "an array leads with the batch, add a dim for the heads: mask[..., None, :, :]."
            )
        reach = self._checked_reach(mask) if self.ring else 0
        new, cache = self._receive(key, value, valid, reach, bidirectional_prefixes(mask))
        keys, values, indices = cache.key, cache.value, cache.indices
        positions = cache._ring_positions() if self.ring else None
        spare = self.capacity - reach if isinstance(reach, int) else 1
        if self.ring and tokens > spare:  # Late tokens have overwritten what early ones see.
            old = self.key, self.value, self._ring_positions(), self.indices
            keys, values, positions, indices = (
                jnp.concatenate(pair, self.lengths.ndim) for pair in zip(old, new, strict=True)
            )
        scene = Scene(keys, values, mask, options, cache.overflowed)
        scene = scene.selected(Selection(new.indices, indices, self.appended + tokens))
        scene = scene.positioned(new.positions, positions, heads)
        return (scene if self.ring else scene.within(padding(kv_lengths=cache.lengths))), cache

    def _receive(
        self, key: Any, value: Any, valid: Any, reach: Reach = 0, prefixes: Sequence[Array] = ()
    ) -> tuple[_Arrivals, "KVCache"]:
        self._require_fit("value", value, self.value, tokens=key.shape[-3])
        require_operand("key", tuple(key.shape))
        real = arguments.valid_tokens(valid, key.shape[:-2])
        misplaced = self._checked_layout()
        if not self.ring:
            self._require_room(key.shape[-3], valid)
        too_far = with_rank(jnp.asarray(reach >= self.capacity), self.lengths.ndim)
        refused = self.overflowed | misplaced | too_far | real.unsound_rows()
        for size in prefixes:
            refused |= self._checked_prefix(size, real.values)
        return _write(self, key, value, real.values, refused)

    @default_promotion()
    def _ring_positions(self) -> Positions:
        """The position of the token in each slot, negative where there is none."""
        slot = jnp.arange(self.indices.shape[-1], dtype=jnp.int32)
        last = self.lengths[..., None] - 1
        return jnp.where(slot < self.capacity, last - (last - slot) % self.capacity, -1)

    def _require_fit(self, name: str, given: Any, stored: Array, tokens: int | None) -> None:
        if not (hasattr(given, "shape") and hasattr(given, "dtype")):
            raise TypeError(f"{name} must be an array, got {type(given).__name__}.")
        batch, rest = stored.shape[:-3], stored.shape[-2:]
        fits = len(given.shape) >= 3 and (given.shape[:-3], given.shape[-2:]) == (batch, rest)
        if not fits or tokens not in (None, given.shape[-3]):
            expected = ", ".join(map(str, [*batch, "T" if tokens is None else tokens, *rest]))
            raise ValueError(
                f"{name} must have shape ({expected}) for this cache, got {given.shape}."
            )
        if dtype_of(given) != stored.dtype:
            raise TypeError(
                f"{name} must have the cache's dtype {stored.dtype}, got {given.dtype}. Make the "
                f"cache, and any that it is restored into, with dtype={given.dtype}."
            )

    def _checked_layout(self) -> Bool[Array, "*batch"]:
        """The rows that were restored from another kind of cache. Raises if that is not traced."""
        slots, own = self.indices.shape[-1], round_up(self.capacity, _SLOT_GROUP)
        misplaced = _misplaced(self.indices, self.lengths, self.capacity, self.ring)
        if slots != own:
            came = f"{slots} slots in place of {own}"
        elif not is_traced(misplaced) and misplaced.any():
            row = misplaced.argmax()
            held = (self.indices != -1).sum(-1).ravel()[row]
            came = f"a row that keeps {held} of its {self.lengths.ravel()[row]} tokens"
        else:
            return misplaced
        raise ValueError(
            f"A KVCache with capacity={self.capacity} and ring={self.ring} got the arrays of "
            f"another, with {came}. Restore them into a cache made like the one that was stored."
        )

    @default_promotion()
    def _checked_prefix(self, size: Array, real: Bool[Array, "*batch T"]) -> Bool[Array, "*batch"]:
        """The rows whose stored tokens should have seen these. Raises if that is not traced."""
        size = with_rank(size, self.lengths.ndim)
        is_split = (self.lengths > 0) & (self.lengths < size) & real.any(-1)
        if not is_traced(is_split) and is_split.any():
            raise ValueError(
                f"mask has a bidirectional prefix of {size} real tokens, which must come in one "
                f"call, but earlier calls brought only {self.lengths}. Pass the whole prefix at "
                "once, or give prefix() each row's own length."
            )
        return is_split

    def _require_room(self, tokens: int, valid: Any) -> None:
        """Raises if what is not traced already shows that a row would overflow."""
        held = np.asarray(0 if is_traced(self.lengths) else self.lengths)
        new = tokens if valid is None else 0 if is_traced(valid) else np.asarray(valid, int).sum(-1)
        if (needed := np.max(held + new, initial=0)) > self.capacity:
            raise ValueError(
                f"key brings a row to {needed} tokens: expected at most the cache's capacity, "
                f"{self.capacity}. Make it larger, or use ring=True with a sliding window."
            )

    def _checked_reach(self, mask: Mask) -> Reach:
        with jax.ensure_compile_time_eval():  # Sizes that are not traced stay known.
            reach = mask._reach()
        furthest = 0 if is_traced(reach) else int(np.asarray(reach).max(initial=0))
        if furthest >= self.capacity:
            seen = "any number of" if furthest == INT_MAX else furthest + 1
            raise ValueError(
                f"mask {mask!r} may see {seen} tokens, but the ring keeps {self.capacity}: "
                f"expected a mask within that. Join it with `& sliding_window({self.capacity})`."
            )
        return reach


@functools.partial(jax.jit, static_argnums=(2, 3))
@default_promotion()
def _misplaced(indices: Array, lengths: Array, capacity: int, ring: bool) -> Bool[Array, "*batch"]:
    """A row fills its first `min(lengths, capacity)` slots, and if two caches agree on that
    number, they agree on every token's slot. Capacities differ only within the last group.
    """
    first = max(indices.shape[-1] - _SLOT_GROUP, 0)
    slots = jnp.arange(first, indices.shape[-1], dtype=jnp.int32)
    expected = slots < jnp.minimum(lengths, capacity)[..., None]
    misplaced = ((indices[..., first:] != -1) != expected).any(-1)
    # Fused into the write, this read would make XLA copy the indices.
    return lax.optimization_barrier(misplaced if ring else misplaced | (lengths > capacity))


@jax.jit
@default_promotion()
def _write(
    cache: KVCache, key: Array, value: Array, real: Array, refused: Bool[Array, "*batch"]
) -> tuple[_Arrivals, KVCache]:
    place = jnp.arange(real.shape[-1], dtype=jnp.int32)
    new = _Arrivals(key, value, count_real(real, cache.lengths), cache.appended[..., None] + place)
    lengths = cache.lengths + real.sum(-1, dtype=jnp.int32)
    refused |= lengths < cache.lengths if cache.ring else lengths > cache.capacity
    is_kept = real & ~refused[..., None] & (new.positions >= lengths[..., None] - cache.capacity)
    # What is not kept goes past the end, where it is dropped.
    slots = jnp.where(is_kept, new.positions % cache.capacity, cache.indices.shape[-1] + place)
    put = functools.partial(_put, slots)
    return new, replace(
        cache,
        key=put(cache.key, key),
        value=put(cache.value, value),
        indices=put(cache.indices, new.indices),
        lengths=jnp.where(refused, cache.lengths, lengths),
        appended=jnp.where(refused, cache.appended, cache.appended + len(place)),
        overflowed=refused,
    )


def _put(slots: Int32[Array, "*batch T"], stored: Array, new: Array) -> Array:
    def in_row(slots: Array, stored: Array, new: Array) -> Array:
        return stored.at[slots].set(new, mode="drop", unique_indices=True)

    for _ in range(slots.ndim - 1):
        in_row = jax.vmap(in_row)
    return in_row(slots, stored, new)


def _describe(array: Any) -> str:
    return f"<{array.dtype} {array.shape}>" if hasattr(array, "shape") else repr(array)

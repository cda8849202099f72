"""`KVCache`: how queries attend to the tokens so far, wherever `storage` keeps them."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int32

from jaxmask._src.api.call import as_mask
from jaxmask._src.api.operands import check_operands
from jaxmask._src.api.positioned_call import PositionedCall, count_real
from jaxmask._src.cache.storage import SLOT_GROUP, Storage, read, ready_for, write
from jaxmask._src.core.arrays import default_promotion, is_traced, round_up, with_rank
from jaxmask._src.core.limits import require_operand, require_room
from jaxmask._src.core.mesh import specs_of, with_auto_axes
from jaxmask._src.core.pytree import pytree
from jaxmask._src.core.sizes import INT_MAX, require_batch
from jaxmask._src.masks import arguments
from jaxmask._src.masks.base import Batch, Mask, Reach
from jaxmask._src.masks.lookahead import bidirectional_prefixes
from jaxmask._src.masks.padding import padding
from jaxmask._src.masks.selection import Selection
from jaxmask._src.scores.options import hoisted, switch
from jaxmask._src.sharding.split import spec_of_result


@pytree
class KVCache(Storage):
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
        slots = *shape, round_up(capacity, SLOT_GROUP)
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
        valid: arguments.Values | None = None,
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

        def compute(cache: KVCache, query: Array, call: PositionedCall, valid: Any) -> Any:
            call, cache = step(cache, query, call, valid)
            return call.attend(query), cache

        check_operands(query, key, value)
        cache = ready_for(self, key)
        call = PositionedCall(key, value, as_mask(mask), hoisted(options, query))
        given = cache, query, call, valid
        return with_auto_axes(
            compute, *given, like=lambda: (spec_of_result(query, key), specs_of(cache))
        )

    def append(
        self,
        key: Float[Array, "*batch T kv_heads dim"],
        value: Float[Array, "*batch T kv_heads value_dim"],
        valid: arguments.Values | None = None,
    ) -> "KVCache":
        """Appends tokens as `attend` does, without attending."""
        cache = ready_for(self, key)
        given = cache, key, value, valid
        return with_auto_axes(lambda *args: write(*args)[1], *given, like=lambda: specs_of(cache))

    def positions(self, T: int, valid: arguments.Values | None = None) -> Int32[Array, "*batch T"]:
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


def step(
    cache: KVCache, query: Array, call: PositionedCall, valid: arguments.Values | None
) -> tuple[PositionedCall, KVCache]:
    """Stores the new tokens of `call`, and restates it for all that its queries may see."""
    check_operands(query, call.key, call.value)
    tokens, heads = query.shape[-3:-1]
    _check_call(call, tokens, heads)
    reach = _checked_reach(call.mask, cache.capacity) if cache.ring else 0
    failed = cache.overflowed | with_rank(jnp.asarray(reach >= cache.capacity), cache.lengths.ndim)
    for size in bidirectional_prefixes(call.mask):
        real = arguments.valid_tokens(valid, query.shape[:-2]).values
        failed |= _checked_prefix(size, cache.lengths, real)
    new, after = write(replace(cache, overflowed=failed), call.key, call.value, valid)
    spare = cache.capacity - reach if isinstance(reach, int) else 1
    if cache.ring and tokens > spare:  # Late tokens have overwritten what early ones see.
        seen = jax.tree.map(lambda *x: jnp.concatenate(x, cache.lengths.ndim), read(cache), new)
    else:
        seen = read(after)
    call = call._replace(key=seen.key, value=seen.value, failed=after.overflowed)
    length = cache.appended + tokens
    call = call.selected(Selection(new.indices, seen.indices, length, not cache.ring))
    assert new.positions is not None
    call = call.positioned(new.positions, seen.positions, heads)
    if seen.positions is None:
        call = call.within(padding(kv_lengths=after.lengths))
    return call, after


def _check_call(call: PositionedCall, tokens: int, heads: int) -> None:
    key, mask = call.key, call.mask
    if tokens != key.shape[-3]:
        raise ValueError(
            f"query has {tokens} tokens and key has {key.shape[-3]}: expected the same new "
            "tokens in both."
        )
    *mask_batch, mask_heads = mask._shared_shape()
    require_batch(f"mask is {mask!r}", tuple(mask_batch), key.shape[:-3])
    if mask_heads not in (1, heads):
        raise ValueError(
            f"mask is {mask!r}, for {mask_heads} heads: expected 1 or the query's {heads}. If "
            "an array leads with the batch, add a dim for the heads: mask[..., None, :, :]."
        )


def _checked_reach(mask: Mask, capacity: int) -> Reach:
    with jax.ensure_compile_time_eval():  # Sizes that are not traced stay known.
        reach = mask._reach()
    furthest = 0 if is_traced(reach) else int(np.asarray(reach).max(initial=0))
    if furthest >= capacity:
        seen = "any number of" if furthest == INT_MAX else furthest + 1
        raise ValueError(
            f"mask {mask!r} may see {seen} tokens, but the ring keeps {capacity}: "
            f"expected a mask within that. Join it with `& sliding_window({capacity})`."
        )
    return reach


@default_promotion()
def _checked_prefix(
    size: Array, lengths: Array, real: Bool[Array, "*batch T"]
) -> Bool[Array, "*batch"]:
    """The rows whose stored tokens should have seen these. Raises if that is not traced."""
    size = with_rank(size, lengths.ndim)
    is_split = (lengths > 0) & (lengths < size) & real.any(-1)
    if not is_traced(is_split) and is_split.any():
        raise ValueError(
            f"mask has a bidirectional prefix of {size} real tokens, which must come in one "
            f"call, but earlier calls brought only {lengths}. Pass the whole prefix at "
            "once, or give prefix() each row's own length."
        )
    return is_split


def _describe(array: Any) -> str:
    return f"<{array.dtype} {array.shape}>" if hasattr(array, "shape") else repr(array)

"""How queries attend to the tokens so far, wherever `storage` keeps them."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32

from jaxmask._src.api.operands import check_operands, dtype_of
from jaxmask._src.api.positioned_call import PositionedCall
from jaxmask._src.cache import fields, storage
from jaxmask._src.cache.drafts import Tree
from jaxmask._src.cache.fields import AnyCache, Fields
from jaxmask._src.cache.storage import Tokens
from jaxmask._src.core.arrays import default_promotion, is_traced, with_rank
from jaxmask._src.core.refusal import refused
from jaxmask._src.core.sizes import INT_MAX, require_batch
from jaxmask._src.core.symbolic import at_most
from jaxmask._src.masks import arguments
from jaxmask._src.masks.arbitrary import FromArray
from jaxmask._src.masks.base import Mask, Reach
from jaxmask._src.masks.combinations import Everything, Positioned
from jaxmask._src.masks.lookahead import bidirectional_prefixes
from jaxmask._src.masks.padding import padding
from jaxmask._src.masks.selection import OwnQueries, Selection
from jaxmask._src.scores.function import for_renumbering


def step(
    cache: AnyCache, query: Array, call: PositionedCall, valid: Any, parents: Any
) -> tuple[PositionedCall, AnyCache]:
    """Stores the new tokens of `call`, and restates it for all that its queries may see."""
    check_operands(query, call.key, call.value)
    if (tokens := query.shape[-3]) != call.key.shape[-3]:
        raise ValueError(
            f"query has {tokens} tokens and key has {call.key.shape[-3]}: expected the same new "
            "tokens in both."
        )
    _check_mask(call.mask, query)
    real = arguments.valid_tokens(valid, query.shape[:-2]).values
    failed, spare = jnp.asarray(cache.overflowed), tokens
    if cache.ring:
        reach, turning = _checked_reach(call.mask, cache), cache.capacity - cache.keep_first
        failed |= with_rank(jnp.asarray(reach >= turning), failed.ndim)
        failed |= _reaches_dropped(cache, call.mask, reach, cache.lengths, real.any(-1))
        spare = turning - reach if isinstance(reach, int) else 1
    for size in bidirectional_prefixes(call.mask):
        failed |= _checked_prefix(size, cache.lengths, real)
    tree = None if parents is None else Tree.of(parents, real, cache.lengths)
    failed |= tree is not None and tree.is_broken

    new, after = storage.write(replace(cache, overflowed=failed), call.key, call.value, valid)
    seen = storage.read(after)
    # Late tokens may have overwritten what early ones see.
    if cache.ring and not at_most(tokens, spare):
        seen = storage.joined(storage.read(cache), new)
    call, length = call._replace(failed=after.overflowed), cache.appended + tokens
    if tree is None:
        return _restated(call, query, new, seen, length, after), after
    seen, ancestors = _in_a_tree(tree, seen, after, cache.appended)
    call = _restated(call, query, new._replace(positions=tree.positions), seen, length, after)
    return call.within(ancestors), replace(after, draft=tree.draft)


def reading(cache: Fields, query: Array, call: PositionedCall) -> PositionedCall:
    """Restates a call without keys for the stored ones. Its queries count as the last of those."""
    seen = _checked_keys(cache, query, call.mask)
    tokens, failed = query.shape[-3], storage.unusable_rows(cache)
    if cache.ring and not isinstance(call.mask, Everything):
        reach = call.mask._reach(cache.keep_first)
        failed |= _reaches_dropped(cache, call.mask, reach, cache.lengths - tokens, ~failed)
    with default_promotion():
        back = jnp.arange(-tokens, 0, dtype=jnp.int32)
        held = fields.indices_at(cache, positions := cache.lengths[..., None] + back)
        queries = Tokens({}, positions, jnp.where(held < 0, cache.appended[..., None] + back, held))
    call = call._replace(failed=failed, has_all_queries=True)
    return _restated(call, query, queries, seen, cache.appended, cache)


def recalling(memory: Fields, query: Array, call: PositionedCall) -> PositionedCall:
    """The same for cross-attention, where keys go by index and a step's queries have no place."""
    seen, (tokens, heads) = _checked_keys(memory, query, call.mask), query.shape[-3:-1]
    if (score_fn := call.options.get("score_fn")) is not None:
        score_fn = for_renumbering(score_fn, query.dtype, heads)
        call = call._replace(options=call.options | {"score_fn": score_fn})
    reads_i = score_fn is not None and score_fn.reads_query
    if reads_i or _goes_by_the_query(call.mask):
        raise ValueError(
            f"{'score_fn' if reads_i else f'mask {call.mask!r}'} goes by the query's position, "
            "which a kept memory does not know: expected one that does not. Pass this call's rows "
            "of an array or a bias, or give a mask with_positions(q=...)."
        )
    key, value = seen.stored(dtype_of(query))
    queries = jnp.broadcast_to(jnp.arange(tokens, dtype=jnp.int32), query.shape[:-2])
    call = call._replace(key=key, value=value, failed=call.failed | storage.unusable_rows(memory))
    call = call.selected(OwnQueries(queries, seen.indices, memory.appended, not memory.ring))
    return call.positioned(queries, seen.indices, heads)


def _goes_by_the_query(mask: Mask) -> bool:
    if isinstance(mask, Positioned) and mask.q is not None:
        return False
    return any(map(_goes_by_the_query, parts)) if (parts := mask._parts()) else mask._reads("p")


def _checked_keys(cache: Fields, query: Array, mask: Mask) -> Tokens:
    storage.require_one_pool(cache)
    if query.shape[:-3] != (batch := cache.lengths.shape):
        raise ValueError(f"query must have the cache's batch {batch}, got shape {query.shape}.")
    seen = storage.read(cache)
    check_operands(query, *seen.stored(storage.fixed_dtype(cache) or dtype_of(query)))
    _check_mask(mask, query)
    return seen


def _restated(
    call: PositionedCall, query: Array, queries: Tokens, keys: Tokens, length: Array, cache: Fields
) -> PositionedCall:
    assert queries.positions is not None
    key, value = keys.stored(dtype_of(query))
    selection = Selection(queries.indices, keys.indices, length, not cache.ring)
    call = call._replace(key=key, value=value).selected(selection)
    call = call.positioned(queries.positions, keys.positions, query.shape[-2])
    return call.within(padding(kv_lengths=cache.lengths)) if keys.positions is None else call


@default_promotion()
def _in_a_tree(tree: Tree, seen: Tokens, cache: Fields, first: Array) -> tuple[Tokens, Mask]:
    """The keys with the tree's at their depth, and a mask that hides other branches."""
    positions = fields.positions_of_slots(cache) if seen.positions is None else seen.positions
    if not tree.positions.size:
        return seen, Everything()
    nodes = seen.indices - first[..., None]
    is_older, nodes = nodes < 0, nodes.clip(0, tree.positions.shape[-1] - 1)
    positions = jnp.where(is_older, positions, jnp.take_along_axis(tree.positions, nodes, -1))
    visible = is_older[..., None, :] | jnp.take_along_axis(tree.sees, nodes[..., None, :], -1)
    ancestors = FromArray(arguments.Flags(visible[..., None, :, :]), only_broadcasts=True)
    return seen._replace(positions=positions), ancestors


def _check_mask(mask: Mask, query: Array) -> None:
    *mask_batch, mask_heads = mask._shared_shape()
    require_batch(f"mask is {mask!r}", tuple(mask_batch), query.shape[:-3])
    if mask_heads not in (1, heads := query.shape[-2]):
        raise ValueError(
            f"mask is {mask!r}, for {mask_heads} heads: expected 1 or the query's {heads}. If "
            "an array leads with the batch, add a dim for the heads: mask[..., None, :, :]."
        )


def _checked_reach(mask: Mask, cache: Fields) -> Reach:
    # Sizes that are not traced stay known.
    with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
        reach = mask._reach(cache.keep_first)
    furthest = 0 if is_traced(reach) else int(np.asarray(reach).max(initial=0))
    if furthest >= (turning := cache.capacity - cache.keep_first):
        seen = "any number of" if furthest == INT_MAX else furthest + 1
        within = f"sliding_window({turning})"
        within = f"({within} | prefix({cache.keep_first}))" if cache.keep_first else within
        raise ValueError(
            f"mask {mask!r} may see {seen} tokens, but the ring keeps {turning}: "
            f"expected a mask within that. Join it with `& {within}`."
        )
    return reach


@default_promotion()
def _reaches_dropped(
    cache: Fields, mask: Mask, reach: Reach, first_query: Int32[Array, "*batch"], has_queries: Array
) -> Bool[Array, "*batch"]:
    """The rows of a ring that lack a token in reach. Raises if that is not traced."""
    held = (cache.indices[..., cache.keep_first :] >= 0).sum(-1, dtype=jnp.int32)
    oldest, reach = cache.lengths - held, with_rank(jnp.asarray(reach), held.ndim)
    is_sound = has_queries & ~cache.overflowed & ~storage.checked_layout(cache)
    return refused(
        is_sound & (oldest > cache.keep_first) & (first_query - oldest < reach),
        lambda: (
            f"mask {mask!r} may see tokens that the ring has dropped, as it holds only the last "
            f"{held}. Make its capacity larger by as many tokens as are rewound, drafted or read."
        ),
    )


@default_promotion()
def _checked_prefix(
    size: Array, lengths: Array, real: Bool[Array, "*batch T"]
) -> Bool[Array, "*batch"]:
    """The rows whose stored tokens should have seen these. Raises if that is not traced."""
    size = with_rank(size, lengths.ndim)
    is_split = (lengths > 0) & (lengths < size) & real.any(-1)
    return refused(
        is_split,
        lambda: (
            f"mask has a bidirectional prefix of {size} real tokens, which must come in one "
            f"call, but earlier calls brought only {lengths}. Pass the whole prefix at "
            "once, or give prefix() each row's own length."
        ),
    )

"""Changes which tokens a cache's rows hold. A row is a place in the last batch dim."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxmask._src.cache import fields, pages, storage
from jaxmask._src.cache.drafts import branching_rows
from jaxmask._src.cache.eight_bits import encoded
from jaxmask._src.cache.fields import EMPTY, LOST, AnyCache, Fields
from jaxmask._src.core.arrays import broadcasts_to, default_promotion, is_traced
from jaxmask._src.core.mesh import explicit_axes, mesh_of, specs_of, with_auto_axes
from jaxmask._src.core.modes import sealed, with_own_transfers
from jaxmask._src.core.refusal import refused
from jaxmask._src.masks import arguments

_REPLACED = -2  # In the `draft` of a row that has been reset since, and so holds none of the tree.


@with_own_transfers
def edited(
    edit: Callable[..., AnyCache],
    cache: AnyCache,
    *args: Any,
    name: str = "",
    rank: int | None = None,
    like: Callable[..., Any] = specs_of,
) -> AnyCache:
    """An argument for each row has a `name` and `rank` more dims. `like(cache)` is the sharding."""
    caches = [x for x in (cache, *args) if isinstance(x, Fields)]
    if not any(map(fields.has_stacked_pools, caches)):
        return with_auto_axes(default_promotion()(edit), cache, *args, like=lambda: like(cache))
    # Scanned layers have a pool each.
    of_layer = functools.partial(edited, edit, name=name, rank=rank, like=like)
    if (came := caches[-1].lengths.shape)[:1] != (batch := cache.lengths.shape)[:1]:
        raise ValueError(f"insert: other must have the layers of the batch {batch}, got {came}.")
    if rank is not None:
        given = arguments.as_array(name, *args)
        args = (_for_each_row(name, given, cache, given.shape[max(given.ndim - rank, 0) :]),)
    axes = [0 if rank is not None or isinstance(x, Fields) else None for x in (cache, *args)]
    if is_traced((cache, args)):
        return jax.vmap(of_layer, axes)(cache, *args)

    def layer(n: int) -> AnyCache:  # One by one, so that what is wrong can raise.
        pairs = zip((cache, *args), axes, strict=True)
        return of_layer(
            *(x if axis is None else jax.tree.map(lambda a: a[n], x) for x, axis in pairs)
        )

    return jax.tree.map(lambda *x: jnp.stack(x), *map(layer, range(len(cache.key))))


def specs_of_taken(rows: Any, cache: Fields) -> Any:
    """Rows that their axes do not divide are whole."""
    mesh, place = mesh_of((cache, rows)), cache.lengths.ndim - 1
    devices = math.prod(mesh.shape[axis] for axis in [(), *explicit_axes(cache.lengths)][-1])
    if arguments.as_array("take: rows", rows).size % devices == 0:
        return specs_of(cache)
    return fields.map_rows(lambda x: jax.P(*x[:place], None, *x[place + 1 :]), specs_of(cache))


def take(cache: AnyCache, rows: Any) -> AnyCache:
    chosen, is_missing = _checked_rows("take: rows", rows, cache, rank=1)
    return _take(cache, chosen, is_missing)


@jax.jit
@sealed
def _take(cache: AnyCache, rows: Array, is_missing: Array) -> AnyCache:
    axis = cache.lengths.ndim - 1
    taken = fields.map_rows(lambda x: jnp.take(x, rows, axis, mode="clip"), cache)
    return replace(taken, overflowed=taken.overflowed | is_missing)


def reset(cache: AnyCache, rows: Any) -> AnyCache:
    if (flags := arguments.as_array("reset: rows", rows)).dtype != bool:
        raise TypeError(
            f"reset: rows must be bools, got {flags.dtype}. For the rows with some numbers, pass "
            "jnp.isin(jnp.arange(batch), numbers)."
        )
    return _reset(cache, _for_each_row("reset: rows", flags, cache))


@jax.jit
@sealed
def _reset(cache: AnyCache, rows: Bool[Array, "*batch"]) -> AnyCache:
    return replace(
        _shortened(cache, jnp.where(rows, 0, cache.lengths)),
        appended=jnp.where(rows, 0, cache.appended),
        overflowed=cache.overflowed & ~rows,
        draft=jax.tree.map(lambda x: jnp.where(rows[..., None, None], _REPLACED, x), cache.draft),
    )


def rewind(cache: AnyCache, n: Any) -> AnyCache:
    count = arguments.int32s("rewind: n", n)
    count = _for_each_row("rewind: n", count, cache)
    failed = cache.overflowed | storage.checked_layout(cache)
    failed |= branching_rows(cache, cache.lengths - count)
    after, is_too_far = _rewind(replace(cache, draft=None, overflowed=failed), count)

    def message() -> str:
        first = cache.keep_first * (cache.lengths > cache.capacity)
        held = (cache.indices >= 0).sum(-1) - first
        return f"rewind: n must be from 0 to the last tokens that a row holds, {held}, got {count}."

    refused(is_too_far, message)
    return after


@jax.jit
@sealed
def _rewind(cache: AnyCache, count: Array) -> tuple[AnyCache, Bool[Array, "*batch"]]:
    lengths = cache.lengths - count
    around = lengths[..., None] + jnp.array([-1, 0], jnp.int32)
    last_kept, first_gone = jnp.unstack(fields.indices_at(cache, around), axis=-1)
    is_held = (first_gone >= 0) | ((last_kept >= 0) & (lengths == cache.keep_first))
    is_too_far = ~cache.overflowed & (count != 0) & ((count < 0) | ~is_held)
    stays = cache.overflowed | is_too_far | (count == 0)
    appended = jnp.where(first_gone >= 0, first_gone, last_kept + 1)
    after = replace(
        _shortened(cache, jnp.where(stays, cache.lengths, lengths)),
        appended=jnp.where(stays, cache.appended, appended),
        overflowed=cache.overflowed | is_too_far,
    )
    return after, is_too_far


def require_one_reading(cache: Fields, accepted: Any) -> None:
    """Without a draft, nothing says how many tokens the last call had."""
    shape = arguments.as_array("keep: accepted", accepted).shape
    if cache.draft is None and len(shape) == 1 and shape == cache.lengths.shape[-1:] != (1,):
        raise ValueError(
            f"keep: accepted has shape {shape}, which fits both the rows and the tokens: expected "
            "(*batch, T). Pass accepted[:, None] or accepted[None]."
        )


def keep(cache: AnyCache, accepted: Any) -> AnyCache:
    flags = arguments.flags("keep: accepted", accepted)
    arguments.require_token_axis("keep: accepted", flags.values)
    tokens = (flags if cache.draft is None else cache.draft).shape[-1]
    kept = arguments.broadcast("keep: accepted", flags.values, (*cache.lengths.shape, tokens))
    failed = cache.overflowed | storage.checked_layout(cache) | flags.unsound_rows()
    after, (is_gone, is_no_path, starved) = _keep(replace(cache, overflowed=failed), kept)
    refused(
        is_gone,
        lambda: (
            f"keep: accepted has {tokens} flags: expected those of the last call, whose tokens a "
            f"ring must still hold. The rows have had {cache.appended} tokens."
        ),
    )
    refused(
        is_no_path,
        lambda: (
            "keep: accepted must be one path from the root of the tree, or nothing, got "
            f"{kept[is_no_path][0]}."
        ),
    )
    storage.require_pages(cache, starved)
    return after


@jax.jit
@sealed
def _keep(cache: AnyCache, accepted: Bool[Array, "*batch T"]) -> tuple[AnyCache, tuple[Array, ...]]:
    """Takes the call's real tokens out, and appends the accepted ones again."""
    tokens = accepted.shape[-1]
    is_replaced = cache.draft is not None and (cache.draft == _REPLACED).all((-2, -1))
    before = jnp.where(is_replaced, cache.appended, jnp.maximum(cache.appended - tokens, 0))
    positions = cache.lengths[..., None] + jnp.arange(-tokens, 0, dtype=jnp.int32)
    indices = fields.indices_at(cache, positions)
    nodes = indices - before[..., None]
    # A token that is not held may be of this call, unless a later one shows that it is not.
    has_reached_start = lax.cummax((indices >= 0) * (nodes <= 0) * 1, nodes.ndim - 1, True) > 0
    is_gone = ((indices < 0) & (positions >= 0) & ~has_reached_start).any(-1)
    is_gone |= (cache.appended > 0) & (cache.appended < tokens)
    start = cache.lengths - (nodes >= 0).sum(-1, dtype=jnp.int32)
    is_no_path = jnp.zeros_like(is_gone)
    if cache.draft is not None:
        own, parents = jnp.unstack(cache.draft, axis=-2)
        is_on_path, root = accepted & (own >= 0), start[..., None] - 1
        path = jnp.concatenate([root, jnp.where(is_on_path, own, root)], -1)
        is_no_path = (is_on_path & (parents != lax.cummax(path, path.ndim - 1)[..., :-1])).any(-1)
    is_gone, is_no_path = (x & ~(cache.overflowed | is_replaced) for x in (is_gone, is_no_path))
    failed = cache.overflowed | is_gone | is_no_path

    is_kept = (nodes >= 0) & jnp.take_along_axis(accepted, nodes, -1, "clip")
    first_those = jnp.take_along_axis(positions, jnp.argsort(~is_kept), -1)
    contents = storage.contents_at(cache, fields.slot_of(cache, first_those.clip(0)))
    count = is_kept.sum(-1, dtype=jnp.int32)
    cut = _shortened(replace(cache, draft=None), jnp.where(failed, cache.lengths, start))
    cut = replace(cut, appended=jnp.where(failed, cache.appended, before))
    real = jnp.arange(tokens, dtype=jnp.int32) < count[..., None]
    _, after, starved = storage.extended(cut, contents, real, failed)
    appended = jnp.where(after.overflowed, cut.appended, before + count)
    return replace(after, appended=appended), (is_gone, is_no_path, starved)


def insert(cache: AnyCache, row: Any, other: Any) -> AnyCache:
    chosen, is_missing = _checked_rows("insert: row", row, cache, rank=0)
    if not isinstance(other, Fields):
        raise TypeError(f"insert: other must be a cache, got {type(other).__name__}.")
    if not other.lengths.ndim:
        other = fields.map_rows(lambda x: x[None], other)
    expected = (*cache.lengths.shape[:-1], 1), cache.key.shape[-2:], cache.value.shape[-2:]
    if (came := (other.lengths.shape, other.key.shape[-2:], other.value.shape[-2:])) != expected:
        raise ValueError(
            "insert: other must have one row, and the cache's heads and dims: expected the batch, "
            f"key and value shapes {expected}, got {came}."
        )
    if (dtype := storage.fixed_dtype(other)) is not None:
        storage.require_dtype(cache := storage.settled(cache, dtype), "insert: other", dtype)
    other = replace(other, overflowed=storage.unusable_rows(other))
    after, (lacks_tokens, starved) = _insert(cache, chosen, other)
    refused(
        lacks_tokens,
        lambda: (
            f"insert: other has had {other.lengths} tokens, and holds "
            f"{(other.indices >= 0).sum(-1)}: expected all that this cache keeps, within its "
            f"capacity of {cache.capacity}."
        ),
    )
    storage.require_pages(cache, starved)
    return replace(after, overflowed=after.overflowed | is_missing)


@jax.jit
@sealed
def _insert(cache: AnyCache, row: Array, other: Fields) -> tuple[AnyCache, tuple[Array, Array]]:
    axis, slots = cache.lengths.ndim - 1, other.indices.shape[-1]
    is_row = jnp.arange(cache.lengths.shape[-1], dtype=jnp.int32) == row
    is_row = jnp.broadcast_to(is_row, cache.lengths.shape)
    may_drop = cache.ring and not (cache.is_memory or other.is_memory)
    needed = jnp.minimum(other.lengths, cache.keep_first) if may_drop else other.lengths
    positions = jnp.where(other.indices >= 0, fields.positions_of_slots(other), -1)
    # Past its own first tokens, a ring holds a run without holes.
    has_hole = (positions >= 0).sum(-1, keepdims=True) < other.lengths[..., None]
    is_cut_off = has_hole & (cache.keep_first <= positions) & (positions < other.keep_first)
    positions = jnp.where(is_cut_off, -1, positions)
    held = ((positions >= 0) & (positions < needed[..., None])).sum(-1)
    lacks_tokens = ~other.overflowed & ((held < needed) | (needed > cache.capacity))
    failed = other.overflowed | lacks_tokens
    cache = _reset(cache, is_row)
    lengths = jnp.where(is_row & ~failed, other.lengths, cache.lengths)
    cache, starved = pages.reserve(cache, lengths, slots)
    cache = replace(
        cache,
        lengths=jnp.where(starved, 0, lengths),
        appended=jnp.where(is_row, other.appended, cache.appended),
        overflowed=cache.overflowed | starved | (is_row & failed),
    )

    everything = jnp.broadcast_to(jnp.arange(slots, dtype=jnp.int32), other.indices.shape)
    tokens = storage.Tokens(storage.contents_at(other, everything), positions, other.indices)
    if (other.key.dtype, other.key_scales is None) != (cache.key.dtype, cache.key_scales is None):
        dtype = cache.key.dtype if cache.key_scales is None else jnp.dtype(jnp.float32)
        widened = (x.whole().astype(dtype) for x in tokens.stored(dtype))
        tokens = tokens._replace(contents=encoded(cache, *widened))
    # A row out of range picks the nearest, which then gets no token.
    is_hit = is_row.any()
    tokens = tokens._replace(positions=jnp.where(is_hit, positions, -1))
    own = fields.map_rows(lambda x: lax.dynamic_slice_in_dim(x, row, 1, axis), cache)
    is_due = is_hit & (fields.positions_of_slots(own) >= 0)
    own = storage.put(replace(own, indices=jnp.where(is_due, LOST, own.indices)), tokens)
    after = fields.map_rows(
        lambda one, all: lax.dynamic_update_slice_in_dim(all, one, row, axis), own, cache
    )
    return after, (lacks_tokens, starved)


def _shortened(cache: AnyCache, lengths: Int32[Array, "*batch"]) -> AnyCache:
    short = replace(cache, lengths=lengths)
    before, after = map(fields.positions_of_slots, (cache, short))
    indices = jnp.where(after < 0, EMPTY, jnp.where(after == before, cache.indices, LOST))
    return pages.release(replace(short, indices=indices))


def _for_each_row(name: str, values: Any, cache: Fields, last: tuple[int, ...] = ()) -> Array:
    if not broadcasts_to(values.shape, shape := (*cache.lengths.shape, *last)):
        batch = cache.lengths.shape
        raise ValueError(f"{name} must broadcast to the batch {batch}, got shape {values.shape}.")
    return jnp.broadcast_to(values, shape)


def _checked_rows(name: str, rows: Any, cache: Fields, rank: int) -> tuple[Array, Array]:
    """Their numbers from the start, and whether they are out of range."""
    given = arguments.int32s(name, rows)
    if given.ndim != rank or not cache.lengths.ndim:
        raise ValueError(
            f"{name} must be {'a list of row numbers' if rank else 'one row number'} for a cache "
            f"with a batch, got shape {given.shape} and the batch {cache.lengths.shape}."
        )
    count = cache.lengths.shape[-1]
    is_missing = refused(
        (given < -count) | (given >= count),
        lambda: f"{name} must be among the cache's {count} rows, got {given}.",
    )
    return jnp.where(given < 0, given + count, given), is_missing

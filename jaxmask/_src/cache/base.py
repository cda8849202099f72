"""`Cache`: what every kind of cache can do."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar

import jax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int32

from jaxmask._src.api.call import as_mask
from jaxmask._src.api.operands import check_operands, dtype_of
from jaxmask._src.api.positioned_call import PositionedCall
from jaxmask._src.cache import editing
from jaxmask._src.cache.attending import reading, step
from jaxmask._src.cache.drafts import next_positions
from jaxmask._src.cache.editing import edited
from jaxmask._src.cache.fields import Fields
from jaxmask._src.cache.storage import ready_for, settled, specs_after_write, write
from jaxmask._src.core.mesh import with_auto_axes
from jaxmask._src.core.modes import with_own_transfers
from jaxmask._src.masks import arguments
from jaxmask._src.masks.base import Mask
from jaxmask._src.scores.options import hoisted
from jaxmask._src.sharding.split import spec_of_result

_Tree = TypeVar("_Tree")


class Cache(Fields):
    """The methods of `KVCache` and of `PagedKVCache`.

    A cache is a pytree, and methods return a new one. Under `jit` with the old one donated, or in a
    loop's carry, that is an update in place. Every array argument may be traced. Where tracing
    hides what would raise, `overflowed` is set for the row at fault: it stores nothing more, and
    its results are NaN until it is reset or replaced.
    """

    @with_own_transfers
    def attend(
        self,
        query: Float[Array, "*batch T heads dim"],
        key: Float[Array, "*batch T kv_heads dim"],
        value: Float[Array, "*batch T kv_heads value_dim"],
        mask: Mask | ArrayLike | None,
        valid: arguments.Values | None = None,
        *,
        parents: arguments.Values | None = None,
        **options: Any,
    ) -> tuple[Any, Self]:
        """Appends `T` tokens, and attends from them to all so far. Gives the result and the cache.

        Args:
            query: The new tokens' queries.
            key: Their keys, in the cache's dtype.
            value: Their values.
            mask: The mask of one full pass. Positions count real tokens, in a `score_fn` too.
                Arrays, and `bias`, have an entry for every token so far, padding included; on the
                query's side they may have just this call's `T`.
            valid: `(*batch, T)`, bool or 0/1. Other tokens take no slot, and their result is 0.
            parents: Makes the tokens a draft tree. It is int `(*batch, T)`: an earlier token of
                this call, or -1 for the last stored one. Of this call's tokens, one sees only its
                ancestors and itself, and its position follows its depth. Call `keep` next.
            **options: As for `attention`.

        Raises:
            ValueError: If the tokens do not fit, the mask reaches further back than a ring, a
                bidirectional prefix comes in several calls, or the arrays were restored from a
                cache that lays them out otherwise.
        """

        def compute(cache: Self, query: Array, call: PositionedCall, *tokens: Any) -> Any:
            call, cache = step(cache, query, call, *tokens)
            return call.attend(query), cache

        check_operands(query, key, value)
        cache = ready_for(self, key)
        call = PositionedCall(key, value, as_mask(mask), hoisted(options, query))
        given = cache, query, call, valid, parents
        return with_auto_axes(
            compute,
            *given,
            like=lambda: (spec_of_result(query, key), specs_after_write(cache, parents)),
        )

    @with_own_transfers
    def append(
        self,
        key: Float[Array, "*batch T kv_heads dim"],
        value: Float[Array, "*batch T kv_heads value_dim"],
        valid: arguments.Values | None = None,
    ) -> Self:
        """Appends tokens as `attend` does, without attending."""
        cache = ready_for(self, key)
        given, specs = (cache, key, value, valid), lambda: specs_after_write(cache)
        return with_auto_axes(lambda *args: write(*args)[1], *given, like=specs)

    @with_own_transfers
    def read(
        self,
        query: Float[Array, "*batch T heads dim"],
        mask: Mask | ArrayLike | None = None,
        **options: Any,
    ) -> Any:
        """Attends to what is stored, such as an encoder's memory, and appends nothing.

        The mask and the options are `attend`'s. To them the queries count as each row's last `T`
        real tokens.
        """

        def compute(cache: Self, query: Array, call: PositionedCall) -> Any:
            return reading(cache, query, call).attend(query)

        check_operands(query, query)
        call = PositionedCall(None, None, as_mask(mask), hoisted(options, query))
        given = settled(self, dtype_of(query)), query, call
        return with_auto_axes(compute, *given, like=lambda: spec_of_result(query, query))

    @with_own_transfers
    def positions(
        self,
        T: int,
        valid: arguments.Values | None = None,
        *,
        parents: arguments.Values | None = None,
    ) -> Int32[Array, "*batch T"]:
        """The positions that the next `T` tokens will get, as for rotary embeddings.

        Those that are not `valid` get -1.
        """
        real = arguments.valid_tokens(valid, (*self.lengths.shape, arguments.length("T", T)))
        return next_positions(self, real.values, parents)

    def take(self, rows: arguments.Values) -> Self:
        """The cache with these rows, reordered or repeated, as beam search needs.

        They are numbers in the last batch dim, and may be more or fewer than there were.
        """
        return edited(editing.take, self, rows, like=partial(editing.specs_of_taken, rows))

    def reset(self, rows: arguments.Values) -> Self:
        """The cache with the rows empty where this bool `(*batch,)` is true."""
        return edited(editing.reset, self, rows, name="reset: rows", rank=0)

    def insert(self, row: ArrayLike, other: "Cache") -> Self:
        """The cache with that row replaced by a cache of one row, of any kind and capacity.

        A traced `row` that is out of range sets `overflowed` for all.
        """
        return edited(editing.insert, self, row, other)

    def rewind(self, n: arguments.Values) -> Self:
        """The cache without each row's last `n` real tokens; `n` is an int or `(*batch,)`.

        The next token gets the position and the index of the first that is gone. A ring must
        still hold that one, and does not get back what these have overwritten. A module's kept
        memory stays as it is, here and in `keep`.
        """
        if self.is_memory:
            return self
        return edited(editing.rewind, self, n, name="rewind: n", rank=0, like=specs_after_write)

    def keep(self, accepted: arguments.Values) -> Self:
        """The cache with only those of the last call's tokens that this `(*batch, T)` flags.

        After a draft tree they must be one path from its root. It is as if that call had brought
        these tokens alone. Only a call with `parents` is recorded: after any other, the flags are
        for each row's last `T` tokens, even if `insert` has brought those since.
        """
        if self.is_memory:
            return self
        editing.require_one_reading(self, accepted)
        return edited(
            editing.keep, self, accepted, name="keep: accepted", rank=1, like=specs_after_write
        )


def map_caches(edit: Callable[..., Cache], tree: _Tree, *others: Any) -> _Tree:
    """Applies `edit` to every cache in a pytree, such as Linen's variables or an NNX state.

    It also gets the cache at the same place in each of `others`. All else stays as it is.

    >>> import jaxmask as jm
    >>> state = {"step": 0, "layers": [jm.KVCache.empty(1, 8, 1, 4, "float32")] * 2}
    >>> print(map_caches(lambda cache: cache.take([0, 0, 0]), state)["layers"][1].lengths)
    [0 0 0]
    """

    def is_cache(node: Any) -> bool:
        return isinstance(node, Cache)

    def places(tree: Any) -> list[str]:
        leaves = jax.tree.leaves_with_path(tree, is_leaf=is_cache)
        return [jax.tree_util.keystr(path) for path, node in leaves if is_cache(node)]

    def checked(*caches: Cache) -> Cache:
        if not is_cache(result := edit(*caches)):
            raise TypeError(f"edit must return a cache, got {type(result).__name__}.")
        return result

    if not (own := places(tree)):
        raise ValueError(f"tree must hold a cache, got a {type(tree).__name__} without one.")
    for came in map(places, others):
        if came != own:
            raise ValueError(f"others must each hold caches at {own}, got them at {came}.")
    return jax.tree.map(
        lambda node, *rest: checked(node, *rest) if is_cache(node) else node,
        tree,
        *others,
        is_leaf=is_cache,
    )

"""`PackedMask`: any mask, stored at one bit a pair."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, UInt32

from jaxmask._src.core.arrays import default_promotion, is_traced, tile_count
from jaxmask._src.core.mesh import with_auto_axes
from jaxmask._src.core.pytree import exportable
from jaxmask._src.core.sizes import Sizes
from jaxmask._src.masks import arguments
from jaxmask._src.masks.base import Batch, Mask
from jaxmask._src.masks.context import MaskContext, Placing
from jaxmask._src.masks.selection import Selection
from jaxmask._src.masks.sizing import PairArray, spec_of
from jaxmask._src.terms import bits, terms


class _Origin(NamedTuple):
    """What bits do not show of the mask that was packed, but may make a later use ambiguous."""

    arrays: tuple[PairArray, ...] = ()  # Those that were read without a batch to go by.
    is_placed: bool = False  # Whether it said where its queries are.
    is_aligned: bool = False  # Whether it lined them up with the last keys instead.


@exportable
@jax.tree_util.register_pytree_with_keys_class
class PackedMask(Mask):
    """A mask of fixed lengths, made by `Mask.pack` or from stored `words` and the number of keys.

    Key `j` is bit `j % 32` of word `j // 32` in its query's row. An index with ints in it reads
    bools. Slices alone give another `PackedMask`, and can cut the keys only between words.

    >>> import jaxmask as jm
    >>> packed = jm.causal().pack(40, 40)
    >>> print(packed.words[0, 0, 33], packed[0, 0, 33, 34], packed[..., 32:].shape)
    [4294967295          3] False (1, 1, 40, 8)
    """

    packing = bits.WORD
    words: UInt32[Array, "*batch heads T words"]
    _kv_len: int
    _checked: arguments.Soundness | None
    _origin: _Origin

    def __init__(self, words: ArrayLike, kv_len: int) -> None:
        array, kv_len = arguments.as_array("words", words), arguments.length("kv_len", kv_len)
        if array.dtype != jnp.uint32:
            raise TypeError(f"words must have dtype uint32, got {array.dtype}.")
        if array.ndim < 3 or array.shape[-1] != tile_count(kv_len, bits.WORD):
            raise ValueError(
                f"words must have shape (*batch, heads, T, {tile_count(kv_len, bits.WORD)}) for "
                f"{kv_len} keys, got {array.shape}."
            )
        vars(self).update(
            words=jnp.asarray(array), _kv_len=kv_len, _checked=None, _origin=_Origin()
        )

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"A mask is immutable: cannot set {name}.")

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[int, _Origin]]:
        children = [(jax.tree_util.GetAttrKey(n), getattr(self, n)) for n in ("words", "_checked")]
        return children, (self._kv_len, self._origin)

    @classmethod
    def tree_unflatten(cls, static: tuple[int, _Origin], children: Any) -> "PackedMask":
        mask = object.__new__(cls)  # JAX passes placeholders, which `__init__` would reject.
        names = "_kv_len", "_origin", "words", "_checked"
        vars(mask).update(zip(names, (*static, *children), strict=True))
        return mask

    @property
    def shape(self) -> tuple[int, ...]:
        """`(*batch, heads, T, S)`."""
        return *self.words.shape[:-1], self._kv_len

    @property
    def nbytes(self) -> int:
        """The size of `words`."""
        return 4 * self.words.size

    def to_array(
        self,
        T: int | None = None,
        S: int | None = None,
        *,
        batch: Batch | None = None,
        heads: int | None = None,
    ) -> Bool[Array, "*batch heads T S"]:
        """The bools again. The lengths default to the packed ones."""
        T, S = self.shape[-2] if T is None else T, self._kv_len if S is None else S
        return super().to_array(T, S, batch=batch, heads=heads)

    @default_promotion()
    def __getitem__(self, index: Any) -> Any:
        *lead, keys = index = self._full_index(index)
        if all(isinstance(part, slice) for part in index):
            return self._slice(lead, keys)
        for part, size in zip(index, self.shape, strict=True):
            if isinstance(part, slice):
                continue
            part = arguments.integers("index", part)
            if not is_traced(part) and ((part < -size) | (part >= size)).any():
                raise IndexError(f"index must lie within the shape {self.shape}, got {index}.")

        def words_at(*index: Any) -> Array:
            """A traced index past the end finds nothing visible."""
            return self.words.at[index].get(mode="fill", fill_value=0)

        if isinstance(keys, slice):
            bit, word = bits.layout(self._kv_len).coordinates(np.arange(self._kv_len)[keys])
            return (words_at(*lead)[..., word + 0 * bit] >> bit.astype(np.uint32)) & 1 == 1
        key = jnp.asarray(keys, jnp.int32)
        bit, word = bits.layout(self._kv_len).coordinates(key % self._kv_len)
        word = jnp.where((-self._kv_len <= key) & (key < self._kv_len), word, self.words.shape[-1])
        return (words_at(*lead, word) >> jnp.asarray(bit, jnp.uint32)) & 1 == 1

    def _full_index(self, index: Any) -> tuple[Any, ...]:
        parts, rank = index if isinstance(index, tuple) else (index,), len(self.shape)
        given = [part for part in parts if part is not ...]
        if len(given) > rank or len(parts) > len(given) + 1:
            raise IndexError(f"index must have at most {rank} parts and one `...`, got {index}.")
        gap = next((n for n, part in enumerate(parts) if part is ...), len(given))
        return *given[:gap], *[slice(None)] * (rank - len(given)), *given[gap:]

    def _slice(self, lead: list[slice], keys: slice) -> "PackedMask":
        start, stop, step = keys.indices(self._kv_len)
        if step != 1 or start % bits.WORD or (stop % bits.WORD and stop != self._kv_len):
            raise ValueError(
                f"A slice of keys must start and stop at multiples of {bits.WORD}, or stop at the "
                f"end ({self._kv_len}), with step 1, got {start}:{stop}:{step}."
            )
        words = self.words[*lead, start // bits.WORD : tile_count(stop, bits.WORD)]
        checked = jax.tree.map(jnp.all, self._checked)
        return self.tree_unflatten((max(0, stop - start), _Origin()), (words, checked))

    def _term(self, context: MaskContext) -> terms.Term:
        sizes = context.sizes
        if self.shape[-2:] != sizes[2:] or self.shape[-3] not in (1, sizes.heads):
            raise ValueError(
                f"mask was packed with shape {self.shape}: expected (*batch, heads, T, S) = "
                f"{sizes.shape}, or 1 for the batch or the heads. `pack` takes batch= and heads=."
            )
        if self._origin.is_aligned and (
            context.queries.moved_by or context.queries.slots is not None
        ):
            raise ValueError(
                "mask was packed with its last query lined up with its last key, and is joined to "
                "one that puts the queries elsewhere: expected one place for each query. Join "
                "them first, and pack the result."
            )
        words = sizes.flatten_batch("mask", self.words, 3, self.shape)
        words = lax.bitcast_convert_type(words, jnp.int32).swapaxes(2, 3)
        return terms.Bits(bits.transpose(words, self._kv_len) if context.by_key else words)

    def _select(self, selection: Selection) -> Mask:
        selection.require("mask", self.shape, -1)
        rows = selection.of_queries("mask", self.words, -2, 3)
        keys = selection.keys.clip(0, self._kv_len - 1)[..., None, None, :]
        rank = max(rows.ndim, keys.ndim)
        rows, keys = (x.reshape((1,) * (rank - x.ndim) + x.shape) for x in (rows, keys))

        def visible_at(columns: Array) -> Array:
            key = keys[..., columns]
            words = jnp.take_along_axis(rows, key // bits.WORD, -1)
            return ((words >> (key % bits.WORD).astype(jnp.uint32)) & 1 == 1).mT

        words = lax.bitcast_convert_type(bits.pack(visible_at, keys.shape[-1]).mT, jnp.uint32)
        return self.tree_unflatten((keys.shape[-1], _Origin()), (words, self._checked))

    def _shapes(self) -> Iterator[tuple[int, ...]]:
        yield self.shape[:-2]

    def _placings(self) -> Iterator[Placing]:
        if self._origin.is_placed:
            yield Placing(repr(self))

    def _pair_arrays(self) -> Iterator[PairArray]:
        yield from self._origin.arrays
        yield PairArray("A packed mask", self.shape)

    def __repr__(self) -> str:
        return f"PackedMask(<array {jnp.shape(self.words)}>, {self._kv_len})"


@functools.partial(jax.jit, static_argnums=(1, 2))
@default_promotion()
def pack(mask: Mask, sizes: Sizes, is_for_any_batch: bool) -> PackedMask:
    def words_of(mask: Mask) -> Array:
        term = mask._term(MaskContext.of(sizes))
        words = terms.packed(term, sizes.q_len, sizes.kv_len).swapaxes(2, 3)
        return mask._none_if_unsound(lax.bitcast_convert_type(sizes.unflatten(words), jnp.uint32))

    words = with_auto_axes(words_of, mask, like=lambda: spec_of(mask, sizes))
    arrays = tuple(x for x in mask._pair_arrays() if is_for_any_batch and len(x.shape) in (2, 3))
    origin = _Origin(arrays)
    if sizes.q_len != sizes.kv_len:
        is_placed = any(mask._placings())
        origin = _Origin(arrays, is_placed, not is_placed and mask._reads("p"))
    return PackedMask.tree_unflatten((sizes.kv_len, origin), (words, mask._soundness()))

"""The mask of packed documents."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32

from jaxmask._src.core.arrays import is_traced
from jaxmask._src.core.pytree import pytree
from jaxmask._src.core.sizes import INT_MAX, INT_MIN
from jaxmask._src.masks import arguments
from jaxmask._src.masks.arguments import Values
from jaxmask._src.masks.base import Mask
from jaxmask._src.masks.context import MaskContext, Tokens
from jaxmask._src.masks.printing import call_repr
from jaxmask._src.masks.selection import Selection
from jaxmask._src.terms.terms import Equal, Term, all_of


@arguments.follows_variables
def segments(q_ids: Values, kv_ids: Values | None = None, *, pad_id: Values | None = None) -> Mask:
    """Visible where the query's and the key's ids are equal and not `pad_id`.

    Ids are `(*batch, tokens)` integers in any order. `kv_ids` defaults to `q_ids`.

    >>> print(segments([7, 7, 3, 0], pad_id=0).to_array(4, 4)[0, 0].astype(int))
    [[1 1 0 0]
     [1 1 0 0]
     [0 0 1 0]
     [0 0 0 0]]
    """
    pad = None if pad_id is None else arguments.integers("segments: pad_id", pad_id)
    if pad is not None and pad.ndim:
        raise ValueError(f"segments: pad_id must be a scalar, got shape {pad.shape}.")
    given = {"q_ids": q_ids} if kv_ids is None else {"q_ids": q_ids, "kv_ids": kv_ids}
    arrays = [arguments.integers(f"segments: {name}", ids) for name, ids in given.items()]
    for name, ids in zip(given, arrays, strict=True):
        arguments.require_token_axis(f"segments: {name}", ids)
    wide = not all(_fits_int32(x) for x in [*arrays, pad] if x is not None)
    q_words, *kv_words = (_words(ids, wide) for ids in arrays)
    pad_words = None if pad is None else _words(pad, wide)
    return Segments(q_words, kv_words[0] if kv_words else None, pad_words)


_Ids = tuple[Int32[Array, "..."], ...]


def _fits_int32(ids: Array | np.ndarray) -> bool:
    if isinstance(ids, np.ndarray):
        return not ids.size or (ids.min() >= INT_MIN and ids.max() <= INT_MAX)
    return jnp.iinfo(ids.dtype).max <= INT_MAX


def _words(ids: Array | np.ndarray, wide: bool) -> _Ids:
    """Ids as int32 words. Wide ones, such as hashes, take two, so that none collide."""
    low = jnp.asarray(ids.astype(np.int32))
    if not wide:
        return (low,)
    high = ids >> 32 if ids.dtype.itemsize == 8 else -(ids < 0).astype(np.int32)
    return low, jnp.asarray(high.astype(np.int32))


def _scalar(words: _Ids) -> int | Array:
    """The id that `_words` took apart, if its value is known."""
    if is_traced(words) or not all(isinstance(x, Array) and x.ndim == 0 for x in words):
        return words[0]
    low, *high = map(int, words)
    return high[0] << 32 | low & 0xFFFFFFFF if high else low


@pytree
class Segments(Mask):
    q_ids: _Ids
    kv_ids: _Ids | None
    pad_id: _Ids | None

    def _term(self, context: MaskContext) -> Term:
        rows, columns = self._ids(context, context.rows), self._ids(context, context.columns)
        terms: list[Term] = [Equal(*pair) for pair in zip(rows, columns, strict=True)]
        if self.pad_id is not None:
            # A real row never equals a padding column, so hiding the padding rows is enough.
            differs = [word != pad for word, pad in zip(rows, self.pad_id, strict=True)]
            real: Bool[Array, "#batch 1 rows"] = jnp.stack(differs).any(0)
            terms.append(context.only(context.rows, real, padding=True))
        return all_of(terms)

    def _ids(self, context: MaskContext, tokens: Tokens) -> _Ids:
        if tokens is context.queries:
            name, words = "q_ids", self.q_ids
        elif self.kv_ids is None:
            name, words = "kv_ids (which defaults to q_ids)", self.q_ids
        else:
            name, words = "kv_ids", self.kv_ids
        return tuple(context.per_token(f"segments: {name}", word, tokens) for word in words)

    def _is_local(self) -> bool:
        return True

    def _select(self, selection: Selection) -> Mask:
        name = "segments: q_ids" if self.kv_ids is None else "segments: kv_ids"
        q_ids = tuple(selection.of_queries("segments: q_ids", word) for word in self.q_ids)
        kv_ids = tuple(selection.of_keys(name, word) for word in self.kv_ids or self.q_ids)
        return Segments(q_ids, kv_ids, self.pad_id)

    def _shapes(self) -> Iterator[tuple[int, ...]]:
        return ((*ids[0].shape[:-1], 1) for ids in (self.q_ids, self.kv_ids) if ids is not None)

    def __repr__(self) -> str:
        ids = (words[0] for words in (self.q_ids, self.kv_ids) if words)
        return call_repr("segments", *ids, pad_id=self.pad_id and _scalar(self.pad_id))

"""Plans one sequence and head of a mask, a band of queries at a time.

The planner treats each row of tiles by itself, so bands get the tiles that the whole would. A
mask without bits is one band. With bits, only one band's exist at a time.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from jaxmask._src.core.arrays import pad_axis, round_up, shared_index, tile_count
from jaxmask._src.core.pytree import pytree
from jaxmask._src.core.sizes import INT_MAX
from jaxmask._src.drawing.request import Request
from jaxmask._src.masks.arbitrary import FromArray, FromFunction
from jaxmask._src.masks.base import Mask
from jaxmask._src.masks.context import MaskContext
from jaxmask._src.planning.block_list import BlockList
from jaxmask._src.planning.planner import make_block_list
from jaxmask._src.terms import bits
from jaxmask._src.terms.formula import Formula
from jaxmask._src.terms.terms import Bits, Span, Term, conjuncts, parts_of
from jaxmask._src.tracing.program import elementwise

_PAIRS_IN_A_BAND = 2**27  # 16 MiB of bits.
_KEYS_IN_A_BLOCK = 1024


def block_lists(mask: Mask, request: Request) -> Iterator[BlockList]:
    """The bands' block lists, from the first query down."""
    (q_len, kv_len), tile = request.sizes[2:], request.tile
    whole = jax.eval_shape(lambda mask: mask._term(MaskContext.of(request.sizes)), mask)
    height = q_len
    if parts_of(whole, Bits, Formula):  # A picture has exact bits for both.
        if tile.columns % bits.WORD:
            raise ValueError(
                f"tile must have a multiple of {bits.WORD} keys for {mask!r}, which is planned "
                f"from words of bits, got {tile.columns}."
            )
        height = round_up(tile_count(_PAIRS_IN_A_BAND, kv_len), tile.rows)
    if height < q_len:
        mask = _replace_all(mask, FromArray, lambda array: _packed_once(array, q_len, kv_len))
    for first in range(0, q_len, height):
        yield _block_list(mask, first, min(height, q_len - first), request)


def _packed_once(array: FromArray, q_len: int, kv_len: int) -> Mask:
    """Or else every band would pack all of an array of pairs again."""
    is_of_pairs = kv_len > 1 and array.flags.shape[-2:] == (q_len, kv_len)
    return replace(array, only_broadcasts=True).pack(q_len, kv_len) if is_of_pairs else array


@functools.partial(jax.jit, static_argnums=(2, 3))
def _block_list(mask: Mask, first: Int32[Array, ""], height: int, request: Request) -> BlockList:
    def pick(x: Array) -> Array:
        return x[shared_index(x, (request.sequence, request.head))][None, None]

    def cut(x: Array) -> Array:
        return lax.dynamic_slice_in_dim(pick(x), first, height, -1)

    mask = _replace_all(mask, FromFunction, _Postponed)
    term = mask._term(MaskContext.of(request.sizes)).map(rows=cut, columns=pick, bits=cut)
    if height < request.sizes.q_len:  # A span's static band counts from the first query of all.
        term = _replace_all(term, Span, lambda span: Span(span.first, span.last))
    keys = _keys_in_reach(term, request.sizes.kv_len)
    term = _replace_all(term, _Unevaluated, lambda part: part.evaluate(*keys, request))
    return make_block_list(term, height, request.sizes.kv_len, request.tile)


def _replace_all(tree: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    def is_kind(node: Any) -> bool:
        return isinstance(node, kind)

    return jax.tree.map(lambda node: change(node) if is_kind(node) else node, tree, is_leaf=is_kind)


def _keys_in_reach(term: Term, kv_len: int) -> tuple[Array | int, Array | int]:
    """The first and the last key that any row may see."""
    span = conjuncts(term)[0]
    if not isinstance(span, Span):
        return 0, kv_len - 1
    live = span.live_rows()
    return jnp.where(live, span.first, INT_MAX).min(), jnp.where(live, span.last, -1).max()


@pytree
class _Postponed(Mask):
    """A function's mask that leaves its bits to be evaluated once the band is known."""

    mask: FromFunction

    def _term(self, context: MaskContext) -> Term:
        if not (self.mask._reads("p") and self.mask._reads("r")):
            return self.mask._term(context)
        context = self.mask._context(context)
        return _Unevaluated(self.mask, context.queries.positions, context.keys.positions)


@pytree
class _Unevaluated(Term):
    _axes: ClassVar = {"p": "rows", "r": "columns"}
    mask: FromFunction
    p: Int32[Array, "#batch #heads rows"]
    r: Int32[Array, "#batch #heads columns"]

    def evaluate(self, first: Array | int, last: Array | int, request: Request) -> Bits:
        """Leaves the bits clear in the tiles that lie wholly outside the keys `first` to `last`."""
        p, r = self.p[0, 0], self.r[0, 0]
        width = round_up(min(_KEYS_IN_A_BLOCK, len(r)), request.tile.columns)
        blocks = pad_axis(r, 0, round_up(len(r), width), "edge").reshape(-1, width)
        where = jnp.int32(request.sequence), jnp.int32(request.head)

        def is_visible(p: Array, r: Array) -> Array:
            return self.mask.program(*where, p, r, *self.mask.captured)[0]

        def with_block(block: Array, words: Array) -> Array:
            def visible_at(columns: Array) -> Array:
                return elementwise(is_visible, p[None], blocks[block, columns, None])

            return words.at[block].set(bits.pack(visible_at, width))

        clear = jnp.zeros((len(blocks), width // bits.WORD, len(p)), jnp.int32)
        words = lax.fori_loop(first // width, last // width + 1, with_block, clear)
        return Bits(words.reshape(1, 1, -1, len(p))[:, :, : tile_count(len(r), bits.WORD)])

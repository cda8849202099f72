"""The masks of Hugging Face's and of exported Llama-style models."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxmask._src.core.arrays import with_rank
from jaxmask._src.core.pytree import pytree
from jaxmask._src.core.sizes import saturating_add
from jaxmask._src.core.symbolic import exceeds
from jaxmask._src.masks import arguments
from jaxmask._src.masks.arguments import Flags, Soundness, Values
from jaxmask._src.masks.base import Mask
from jaxmask._src.masks.combinations import Both, Positioned
from jaxmask._src.masks.context import MaskContext, Placing
from jaxmask._src.masks.padding import Padding, padding
from jaxmask._src.masks.positional import causal
from jaxmask._src.masks.printing import CALL, call_repr
from jaxmask._src.masks.selection import Selection
from jaxmask._src.terms.terms import Term, all_of


@arguments.follows_variables
def from_attention_mask(attention_mask: Values, cache_positions: Values) -> Mask:
    """Query `i` sees key `j` if `j <= cache_positions[i]` and `j` is not padding.

    Masks that are joined to it take `cache_positions` as the queries' positions.

    Args:
        attention_mask: `(batch, n)` or `(n,)`, 0 for padding. Integers must not be negative, and
            floats must be 0 or 1, and not all 0. It may be shorter than the keys; those from `n`
            on are not padding.
        cache_positions: `(T,)` or `(batch, T)`, the slot of the cache that each query has.

    >>> print(from_attention_mask([[0, 1]], [1, 2]).to_array(2, 4)[0, 0].astype(int))
    [[0 1 0 0]
     [0 1 1 0]]
    """
    real = _real_tokens(attention_mask)
    positions = arguments.positions("cache_positions", cache_positions)
    if positions.shape[:-1] not in ((), (1,), real.shape[:1]):
        raise ValueError(
            f"cache_positions must have shape (T,) or ({real.shape[0]}, T), got {positions.shape}."
        )
    # Slots past the last query are hidden anyway. As padding, they may hold anything.
    written = padding(kv_lengths=saturating_add(positions.max(-1, initial=-1), 1))
    earlier = causal().with_positions(q=positions) & written
    return FromAttentionMask(earlier, RealPrefix(real.values, real.soundness))


def _real_tokens(attention_mask: Values) -> Flags:
    array = arguments.as_array("attention_mask", attention_mask)
    if jnp.issubdtype(array.dtype, jnp.integer):
        with (
            jax.ensure_compile_time_eval(),
            jax.transfer_guard("allow"),
        ):  # What is not traced can still raise.
            attention_mask = array.clip(max=1)
    real = arguments.token_flags("attention_mask", attention_mask)
    if len(real.shape) not in (1, 2):
        hint = " Pass a mask that has all its dims as mask=." * (len(real.shape) == 4)
        raise ValueError(f"attention_mask must have shape (batch, n), got {real.shape}.{hint}")
    return replace(real, values=with_rank(real.values, 2))


def preprocess_causal_mask(
    attention_mask: Values, cache_positions: Values, kv_len: int, dtype: DTypeLike = jnp.float32
) -> Float[Array, "batch 1 T kv_len"]:
    """`from_attention_mask` as an additive array: 0 where visible, `finfo(dtype).min` elsewhere.

    >>> print(preprocess_causal_mask([[0, 1]], [1, 2], 4, jnp.float16)[0, 0].astype(int))
    [[-65504      0 -65504 -65504]
     [-65504      0      0 -65504]]
    """
    positions = arguments.positions("cache_positions", cache_positions)
    mask = from_attention_mask(attention_mask, positions)
    return mask.to_bias(positions.shape[-1], arguments.length("kv_len", kv_len), dtype)


@pytree
class FromAttentionMask(Both):
    """Its slots are indices, whatever positions the keys have."""

    _precedence: ClassVar[int] = CALL

    def _term(self, context: MaskContext) -> Term:
        context = context.by_index()
        return all_of([self.left._term(context), self.right._term(context)])

    def _placings(self) -> Iterator[Placing]:
        match self.left:
            case Both(Positioned(q=slots)):
                yield Placing("from_attention_mask", slots)

    def _select(self, selection: Selection) -> Mask:
        parts = self.left._select(selection) & self.right._select(selection)
        return parts.with_positions(kv=selection.keys)

    def __repr__(self) -> str:
        match self:
            case Both(Both(Positioned(q=positions)), RealPrefix(real)):
                return call_repr("from_attention_mask", real, positions)
        return super().__repr__()


@pytree
class RealPrefix(Mask):
    """Padding that is known only for the first keys."""

    real: Bool[Array, "batch n"]
    soundness: Soundness | None

    def _term(self, context: MaskContext) -> Term:
        missing = context.keys.count - self.real.shape[-1]
        if exceeds(0, missing):
            raise ValueError(
                f"attention_mask has shape {self.real.shape}: expected (batch, n) with n at most "
                f"kv_len, which is {context.keys.count}."
            )
        real = jnp.pad(self.real, ((0, 0), (0, missing)), constant_values=True)
        kept = context.per_token("attention_mask", real, context.keys)
        return context.only(context.keys, kept, padding=True)

    def _select(self, selection: Selection) -> Mask:
        # One more entry, which stands for all the later keys.
        real = jnp.pad(self.real, ((0, 0), (0, 1)), constant_values=True)
        real, keys = with_rank(real, selection.keys.ndim), jnp.maximum(selection.keys, 0)
        return Padding(Flags(jnp.take_along_axis(real, keys, -1, mode="clip"), self.soundness))

    def _shapes(self) -> Iterator[tuple[int, ...]]:
        yield self.real.shape[0], 1

    def __repr__(self) -> str:
        return call_repr("padding", self.real)

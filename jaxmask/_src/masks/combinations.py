"""The masks that `&`, `|`, `~` and `with_positions` make, and the one that hides nothing."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from jaxmask._src.core.pytree import pytree, static
from jaxmask._src.masks import mistakes
from jaxmask._src.masks.base import Mask, Reach
from jaxmask._src.masks.context import MaskContext, Placing, placed
from jaxmask._src.masks.printing import AND, NOT, OR, method_repr, operand
from jaxmask._src.masks.selection import Selection
from jaxmask._src.terms.terms import NoneOf, Term, all_of, band, either

_DEEPEST = 48


def both(mask: Mask, other: Any) -> Mask:
    return _shallow(Both(mask, _require_mask("&", other)))


def one_of(mask: Mask, other: Any) -> Mask:
    return _shallow(Either(mask, _require_mask("|", other)))


def _require_mask(operator: str, other: Any) -> Mask:
    if not isinstance(other, Mask):
        raise TypeError(
            f"Both sides of {operator} must be a Mask, got {mistakes.not_a_mask(other)}"
        )
    return other


def _shallow(pair: "_Pair") -> Mask:
    """Regroups a long chain of one operator, which would exhaust Python's stack."""
    kind, parts, depth = type(pair), list[Mask]([pair]), 0
    while depth <= _DEEPEST and (
        level := [x for x in parts if isinstance(x, _Pair) and type(x) is kind]
    ):
        parts, depth = [side for x in level for side in (x.left, x.right)], depth + 1
    # Where several parts give the queries' slots, the grouping says which hold for what.
    if depth <= _DEEPEST or sum(x.slots is not None for x in pair._placings()) > 1:
        return pair
    parts = jax.tree.leaves(pair, is_leaf=lambda node: type(node) is not kind)
    while len(parts) > 1:
        parts = [functools.reduce(kind, parts[n : n + 2]) for n in range(0, len(parts), 2)]
    return parts[0]


@pytree
class Everything(Mask):
    """What `mask=None` means."""

    def _term(self, context: MaskContext) -> Term:
        return context.everything()

    def __repr__(self) -> str:
        return "None"


@pytree
class _Pair(Mask):
    left: Mask
    right: Mask

    def _joint_reach(self, first: int, of_ints: Any, of_arrays: Any) -> Reach:
        each = self.left._reach(first), self.right._reach(first)
        return (of_ints if all(isinstance(n, int) for n in each) else of_arrays)(*each)


@pytree
class Both(_Pair):
    _precedence: ClassVar[int] = AND

    def _term(self, context: MaskContext) -> Term:
        context, present = placed(context, self._placings())
        if context.band is not None and self._bytes_of_bits(context.sizes) != 0:
            probe = replace(context, band=None)
            low, high = band(all_of(part._term(probe) for part in self._parts()))
            context = replace(context, band=(max(low, context.band[0]), min(high, context.band[1])))
            context = replace(context, is_confined=context.is_confined or self._is_local())
        return all_of([self.left._term(context), self.right._term(context), *present])

    def _reach(self, first: int) -> Reach:
        return self._joint_reach(first, min, jnp.minimum)

    def __repr__(self) -> str:
        return f"{operand(self.left, AND)} & {operand(self.right, AND + 1)}"


@pytree
class Either(_Pair):
    _precedence: ClassVar[int] = OR

    def _term(self, context: MaskContext) -> Term:
        context, present = placed(context, self._placings())
        return all_of([either(self.left._term(context), self.right._term(context)), *present])

    def _reach(self, first: int) -> Reach:
        return self._joint_reach(first, max, jnp.maximum)

    def _is_local(self) -> bool:
        return self.left._is_local() and self.right._is_local()

    def __repr__(self) -> str:
        return f"{self.left!r} | {operand(self.right, OR + 1)}"


@pytree
class Inverse(Mask):
    _precedence: ClassVar[int] = NOT
    mask: Mask

    def _term(self, context: MaskContext) -> Term:
        return NoneOf((self.mask._term(context),))

    def _is_local(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"~{operand(self.mask, NOT)}"


@pytree
class Positioned(Mask):
    mask: Mask
    q: Int32[Array, "*batch T"] | None
    kv: Int32[Array, "*batch S"] | None
    skips_padding: tuple[bool, bool] = static(default=(False, False))  # For `q`, and for `kv`.
    least_q: int = static(default=0)  # Below 0 if there may be more queries than keys.

    def _term(self, context: MaskContext) -> Term:
        present = []
        sides = ("queries", "keys"), ("q", "kv"), (self.q, self.kv), self.skips_padding
        for side, name, given, skips in zip(*sides, strict=True):
            tokens = getattr(context, side)
            if given is not None:
                at = context.per_token(f"with_positions: {name}", given, tokens)
                least = self.least_q if name == "q" else 0
                tokens = replace(tokens, given_positions=at, least=least, moved_by=None)
                tokens = replace(tokens, skips_padding=skips)
                context = replace(context, **{side: tokens})
                present.append(context.only(tokens, at >= least, padding=True))
            elif skips:
                context = replace(context, **{side: replace(tokens, skips_padding=True)})
        return all_of([self.mask._term(context), *present])

    def _placings(self) -> Iterator[Placing]:
        yield from self.mask._placings() if self.q is None else [Placing(repr(self))]

    def _select(self, selection: Selection) -> Mask:
        q = None if self.q is None else selection.of_queries("with_positions: q", self.q)
        kv = None if self.kv is None else selection.of_keys("with_positions: kv", self.kv)
        return Positioned(self.mask._select(selection), q, kv)

    def _shapes(self) -> Iterator[tuple[int, ...]]:
        yield from self.mask._shapes()
        yield from ((*given.shape[:-1], 1) for given in (self.q, self.kv) if given is not None)

    def __repr__(self) -> str:
        return method_repr(self.mask, "with_positions", q=self.q, kv=self.kv)

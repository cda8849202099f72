"""Masks that depend on positions alone. `p` is the query's position and `r` the key's."""

from collections.abc import Iterator
from typing import Literal, get_args

import jax.numpy as jnp
from jaxtyping import Array

from jaxmask._src.core.pytree import pytree, static
from jaxmask._src.core.sizes import INT_MAX, INT_MIN, saturating_add
from jaxmask._src.masks import arguments
from jaxmask._src.masks.arguments import Fixed, Size, Values, known_limit, size_array
from jaxmask._src.masks.base import Mask, Reach
from jaxmask._src.masks.context import MaskContext, Placing
from jaxmask._src.masks.printing import call_repr
from jaxmask._src.terms.terms import Term, all_of

Align = Literal["bottom_right", "top_left"]


def causal(*, align: Align = "bottom_right") -> Mask:
    """Visible where `r <= p`.

    The last query lines up with the last key; with `align="top_left"`, the first with the first.

    >>> print(causal().to_array(2, 4)[0, 0].astype(int))
    [[1 1 1 0]
     [1 1 1 1]]
    """
    return window(None, 0, align=align)


@arguments.follows_variables
def window(left: Values | None, right: Values | None, *, align: Align = "bottom_right") -> Mask:
    """Visible where `p - left <= r <= p + right`. `None` or -1 leaves a side open.

    >>> print(window(0, 1).to_array(3, 3)[0, 0].astype(int))
    [[1 1 0]
     [0 1 1]
     [0 0 1]]
    """
    if align not in get_args(Align):
        raise ValueError(f"align must be one of {get_args(Align)}, got {align!r}.")
    return Window(
        arguments.size("window: left", left, least=0, may_be_open=True),
        arguments.size("window: right", right, least=0, may_be_open=True),
        align,
    )


@arguments.follows_variables
def sliding_window(size: Values | None) -> Mask:
    """A query sees itself and the `size - 1` keys before it. `None` or -1 is `causal()`.

    >>> print(sliding_window(2).to_array(3, 3)[0, 0].astype(int))
    [[1 0 0]
     [1 1 0]
     [0 1 1]]
    """
    return SlidingWindow(arguments.size("sliding_window: size", size, least=1, may_be_open=True))


@arguments.follows_variables
def chunked(size: Values) -> Mask:
    """Visible where `p // size == r // size`.

    >>> print(chunked(2).to_array(3, 3)[0, 0].astype(int))
    [[1 1 0]
     [1 1 0]
     [0 0 1]]
    """
    return Chunked(arguments.size("chunked: size", size, least=1))


@arguments.follows_variables
def prefix(n: Values) -> Mask:
    """Visible where `r < n`. A prefix language model is `causal() | prefix(n)`.

    >>> print((sliding_window(1) | prefix(1)).to_array(3, 3)[0, 0].astype(int))
    [[1 0 0]
     [1 1 0]
     [1 0 1]]
    """
    return Prefix(arguments.size("prefix: n", n, least=0))


def _around(
    context: MaskContext, left: Array | None, right: Array | None, reach: tuple[float, float]
) -> Term:
    """The window from `p - left` to `p + right`, open on a side that is None or negative."""
    if context.by_key:
        left, right, reach = right, left, (reach[1], reach[0])

    def edge(size: Array | None, direction: int, far: int) -> Array | None:
        if size is None:
            return None
        moved = saturating_add(context.rows.positions, direction * jnp.maximum(size, 0))
        return jnp.where(size < 0, far, moved)

    return context.between(edge(left, -1, INT_MIN), edge(right, 1, INT_MAX), reach)


def _reach_of(size: Size, less: int) -> Reach:
    """The size, less something; a negative one is open."""
    if isinstance(size, Fixed):
        return INT_MAX if size.value < 0 else size.value - less
    return jnp.where(size < 0, INT_MAX, size - less)


def _is_open(size: Size) -> bool:
    return isinstance(size, Fixed) and size.value < 0


class _AroundTheQuery(Mask):
    def _reads(self, index: str) -> bool:
        return index == "p"

    def _is_local(self) -> bool:
        return True


@pytree
class Window(Mask):
    left: Size
    right: Size
    align: Align = static()

    def _term(self, context: MaskContext) -> Term:
        def side(name: str, size: Size) -> Array | None:
            if _is_open(size):
                return None
            return context.per_sequence(f"window: {name}", size_array(size))

        left, right = side("left", self.left), side("right", self.right)
        aligned = context.top_left() if self.align == "top_left" else context
        if self._reads("p"):
            aligned.require_placed(self)
        return _around(aligned, left, right, (known_limit(self.left), known_limit(self.right)))

    def _reads(self, index: str) -> bool:
        return index == "p" and not (_is_open(self.left) and _is_open(self.right))

    def _is_local(self) -> bool:
        return not (_is_open(self.left) or _is_open(self.right))

    def _placings(self) -> Iterator[Placing]:
        if self.align == "top_left" and self._reads("p"):
            yield Placing(repr(self))

    def _reach(self, first: int) -> Reach:
        return _reach_of(self.left, 0)

    def __repr__(self) -> str:
        align = None if self.align == "bottom_right" else self.align
        if [s.value for s in (self.left, self.right) if isinstance(s, Fixed)] == [-1, 0]:
            return call_repr("causal", align=align)
        return call_repr("window", self.left, self.right, align=align)


@pytree
class SlidingWindow(_AroundTheQuery):
    size: Size

    def _term(self, context: MaskContext) -> Term:
        context.require_placed(self)
        size = context.per_sequence("sliding_window: size", size_array(self.size))
        left, reach = jnp.maximum(size, 0) - 1, (known_limit(self.size) - 1, 0)
        term = _around(context, left, jnp.zeros_like(left), reach)
        if isinstance(self.size, Fixed):
            return term
        # A traced size of 0 makes `left` -1, and must not open the window.
        nonzero = jnp.broadcast_to(size != 0, (size.shape[0], 1, context.rows.count))
        return all_of([term, context.only(context.rows, nonzero, padding=False)])

    def _reach(self, first: int) -> Reach:
        return _reach_of(self.size, 1)

    def __repr__(self) -> str:
        return call_repr("sliding_window", self.size)


@pytree
class Chunked(_AroundTheQuery):
    size: Size

    def _term(self, context: MaskContext) -> Term:
        context.require_placed(self)
        size = context.per_sequence("chunked: size", size_array(self.size))
        here = context.rows.positions
        into_chunk = here % jnp.maximum(size, 1)
        last = jnp.where(size < 1, INT_MIN, saturating_add(here, size - 1 - into_chunk))
        reach = known_limit(self.size) - 1
        return context.between(here - into_chunk, last, (reach, reach))

    def _reach(self, first: int) -> Reach:
        size = self.size.value if isinstance(self.size, Fixed) else jnp.maximum(self.size, 1)
        return size - 1

    def __repr__(self) -> str:
        return call_repr("chunked", self.size)


@pytree
class Prefix(Mask):
    n: Size

    def _term(self, context: MaskContext) -> Term:
        n = context.per_sequence("prefix: n", size_array(self.n))
        return context.below(context.keys, n, padding=False)

    def _is_local(self) -> bool:
        return True

    def _reach(self, first: int) -> Reach:
        if isinstance(self.n, Fixed):
            return 0 if self.n.value <= first else INT_MAX
        return jnp.where(self.n <= first, 0, INT_MAX) if first else INT_MAX

    def __repr__(self) -> str:
        return call_repr("prefix", self.n)

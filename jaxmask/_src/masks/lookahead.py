"""What a mask says about later tokens, which in decoding may not have come yet.

All of it goes by how the mask is written, so it is the same inside and outside `jit`.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterator

from jaxtyping import Array, Int32

from jaxmask._src.masks.arguments import Fixed, size_array
from jaxmask._src.masks.base import Mask
from jaxmask._src.masks.combinations import Either, Inverse, Positioned
from jaxmask._src.masks.positional import Prefix, SlidingWindow, Window, causal


def for_decoding(mask: Mask) -> Mask:
    """`mask`, made causal except for what it joins by `|` to a causal part, and `| prefix(n)`."""
    if list(_causal_parts(mask)):
        return mask
    return mask & functools.reduce(operator.or_, _open_prefixes(mask), causal())


def bidirectional_prefixes(mask: Mask) -> list[Int32[Array, "*batch"]]:
    """Each `n` of a `causal() | prefix(n)`. Beside a window, a prefix is a few sink tokens."""
    if not any(part == causal() for part in _causal_parts(mask)):
        return []
    return [size_array(part.n) for part in _open_prefixes(mask) if isinstance(part, Prefix)]


def _ends_at_the_query(mask: Mask) -> bool:
    if isinstance(mask, Window):
        return isinstance(mask.right, Fixed) and mask.right.value == 0
    return isinstance(mask, SlidingWindow)


def _causal_parts(mask: Mask, is_inverted: bool = False) -> Iterator[Mask]:
    if _ends_at_the_query(mask) and not is_inverted:
        yield mask
    for part in mask._parts():
        yield from _causal_parts(part, is_inverted != isinstance(mask, Inverse))


def _is_causal(mask: Mask) -> bool:
    if isinstance(mask, Inverse) or not (parts := mask._parts()):
        return _ends_at_the_query(mask)
    return (all if isinstance(mask, Either) else any)(map(_is_causal, parts))


def _open_prefixes(mask: Mask, in_union: bool = False) -> Iterator[Mask]:
    """The prefixes that show later keys. Outside a union, one only hides."""
    if isinstance(mask, Prefix) and in_union:
        yield mask
    elif not (isinstance(mask, Inverse) or _is_causal(mask)):
        for part in mask._parts():
            for found in _open_prefixes(part, in_union or isinstance(mask, Either)):
                is_moved = isinstance(mask, Positioned)
                yield dataclasses.replace(mask, mask=found) if is_moved else found

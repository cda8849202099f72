"""Masks that hide the tokens which are not real."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxmask._src.core.pytree import pytree
from jaxmask._src.masks import arguments
from jaxmask._src.masks.arguments import Fixed, Flags, Size, Values, size_array
from jaxmask._src.masks.base import Mask
from jaxmask._src.masks.context import MaskContext
from jaxmask._src.masks.positional import Prefix
from jaxmask._src.masks.printing import call_repr
from jaxmask._src.masks.selection import Selection
from jaxmask._src.terms.terms import Term, all_of


@arguments.follows_variables
def padding(
    kv_valid: Values | None = None,
    *,
    q_valid: Values | None = None,
    q_lengths: Values | None = None,
    kv_lengths: Values | None = None,
) -> Mask:
    """Visible where the query and the key are both real.

    A token is real if its entry in a `(*batch, tokens)` bool or 0/1 array is set, and its index
    is below its sequence's length. Padding hides tokens and never moves the others' positions.
    Floats that are all 0 raise, or make the results NaN if traced: an additive mask is like that.

    >>> print(padding([0, 1, 1], q_lengths=2).to_array(3, 3)[0, 0].astype(int))
    [[0 1 1]
     [0 1 1]
     [0 0 0]]
    """
    if all(given is None for given in (kv_valid, q_valid, q_lengths, kv_lengths)):
        raise ValueError("padding needs one of kv_valid, q_valid, q_lengths and kv_lengths.")

    def valid(name: str, given: Values | None) -> Flags | None:
        if given is None:
            return None
        flags = arguments.token_flags(f"padding: {name}", given)
        arguments.require_token_axis(f"padding: {name}", flags.values)
        return flags

    def lengths(name: str, given: Values | None) -> Size | None:
        return None if given is None else arguments.size(f"padding: {name}", given, least=0)

    return Padding(
        valid("kv_valid", kv_valid),
        valid("q_valid", q_valid),
        lengths("q_lengths", q_lengths),
        lengths("kv_lengths", kv_lengths),
    )


@pytree
class Padding(Mask):
    kv_valid: Flags | None = None
    q_valid: Flags | None = None
    q_lengths: Size | None = None
    kv_lengths: Size | None = None

    def _term(self, context: MaskContext) -> Term:
        context = context.by_index()
        terms = []
        for side, tokens, valid, lengths in (
            ("q", context.queries, self.q_valid, self.q_lengths),
            ("kv", context.keys, self.kv_valid, self.kv_lengths),
        ):
            if valid is not None:
                kept = context.per_token(f"padding: {side}_valid", valid.values, tokens)
                terms.append(context.only(tokens, kept, padding=True))
            if lengths is not None:
                limit = context.per_sequence(f"padding: {side}_lengths", size_array(lengths))
                terms.append(context.below(tokens, limit, padding=True))
        return all_of(terms)

    def _select(self, selection: Selection) -> Mask:
        parts = []
        for side, take, indices, valid, lengths in (
            ("q", selection.of_queries, selection.queries, self.q_valid, self.q_lengths),
            ("kv", selection.of_keys, selection.keys, self.kv_valid, self.kv_lengths),
        ):
            kept = []
            if valid is not None:
                kept.append(replace(valid, values=take(f"padding: {side}_valid", valid.values)))
            if lengths is not None:
                kept.append(Flags(indices < size_array(lengths)[..., None]))
            parts += [Padding(**{f"{side}_valid": flags}) for flags in kept]
        return functools.reduce(operator.and_, parts)

    def _shapes(self) -> Iterator[tuple[int, ...]]:
        for valid, lengths in ((self.q_valid, self.q_lengths), (self.kv_valid, self.kv_lengths)):
            if valid is not None:
                yield *valid.shape[:-1], 1
            if lengths is not None:
                yield *size_array(lengths).shape, 1

    def __repr__(self) -> str:
        options = dict(vars(self))
        valid = [] if self.kv_valid is None else [options.pop("kv_valid")]
        return call_repr("padding", *valid, **options)


def with_traced_lengths(mask: Mask) -> Mask:
    """Lengths and prefixes gain nothing from being known, and each new one would compile again."""

    def as_array(size: Any) -> Any:
        return jax.device_put(np.int32(size.value)) if isinstance(size, Fixed) else size

    def traced(part: Any) -> Any:
        if not isinstance(part, Padding | Prefix):
            return part
        return jax.tree.map(as_array, part, is_leaf=lambda node: isinstance(node, Fixed))

    return jax.tree.map(traced, mask, is_leaf=lambda node: isinstance(node, Padding | Prefix))

"""Restates a mask and the scoring for one block: a shard of the queries and one of the keys."""

import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxmask._src.core.arrays import round_up
from jaxmask._src.planning.block_list import TileShape
from jaxmask._src.planning.visibility import Visibility
from jaxmask._src.scores.scoring import Scoring
from jaxmask._src.terms import bits
from jaxmask._src.terms.terms import Span, Term


class Block(NamedTuple):
    """Its methods take per-token arrays that are cut already, and cut those of pairs by key."""

    first_query: Int32[Array, ""]
    first_key: Int32[Array, ""]
    q_len: int
    kv_len: int
    lead: int | None  # `first_key - first_query`, if it is the same on all devices and known.

    def visibility(self, whole: Visibility) -> Visibility:
        words = []

        def cut(all_keys: Array) -> Array:
            words.append(bits.cut(all_keys, self.first_key, self.kv_len))
            return words[-1]

        by_query = whole.by_query.map(bits=cut)
        by_key = whole.by_key.map(bits=lambda _: bits.transpose(words.pop(0), self.kv_len))
        return Visibility(
            _from_column(by_query, self.first_key, self.kv_len, self.lead),
            _from_column(by_key, self.first_query, self.q_len, self.lead and -self.lead),
            (),
            self.q_len,
            self.kv_len,
            whole.is_of_cache,
        )

    def pairs(self, x: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, self.first_key, self.kv_len, 3)

    def scoring(self, whole: Scoring) -> Scoring:
        if whole.score_mod is None or whole.score_mod.per_pair is None:
            return whole
        origin = self.first_query[None], self.first_key[None]
        return replace(whole, score_mod=replace(whole.score_mod, origin=origin))


def _from_column(term: Term, first: Array, columns: int, lead: int | None) -> Term:
    """The term for so many columns from `first` on. Only spans and bands count their columns."""
    term = term.map(band=lambda words: bits.rotate(words, first))

    def moved(span: Span) -> Span:
        band = (-math.inf, math.inf) if lead is None else (span.band[0] - lead, span.band[1] - lead)
        ends = (
            jnp.clip(span.first - first, 0, columns),
            jnp.clip(span.last - first, -1, columns - 1),
        )
        return Span(*ends, band, span.marks_padding)

    return jax.tree.map(
        lambda x: moved(x) if isinstance(x, Span) else x, term, is_leaf=lambda x: type(x) is Span
    )


def may_show_a_pair(visibility: Visibility) -> Bool[Array, ""]:
    one_tile = TileShape(visibility.q_len, round_up(visibility.kv_len, bits.WORD), heads=0)
    return visibility.block_list(one_tile).step_counts.any()

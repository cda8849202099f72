"""What one device does for a pass. Each function takes that device's parts of the arguments."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from jaxmask._arrays import accumulator_dtype
from jaxmask._backends.correction import Correction, keys_at, refined, remainder_of
from jaxmask._backends.interface import Key, Query, Scores, Value
from jaxmask._backends.passes import Attended, Gradients, Normaliser, Passes
from jaxmask._planning.plan import Visibility
from jaxmask._scores.scoring import Scoring
from jaxmask._sharding.blocks import Block, may_show_a_pair
from jaxmask._sharding.dims import Dims
from jaxmask._sharding.ring import Ring, has_all_keys
from jaxmask._sharding.split import Split


class Shard(NamedTuple):
    passes: Passes
    split: Split
    given: tuple[Any, ...]  # The dims of the arguments,
    giving: Any  # and of the results.

    def forward(
        self, query: Query, key: Key, value: Value, visibility: Visibility, scoring: Scoring
    ) -> Attended:
        key, value = self._own_heads(query, key, value)
        if not (self.split.queries or self.split.keys):
            return self.passes.forward(query, key, value, visibility, scoring)
        wide, unit = accumulator_dtype(query.dtype), self.passes.unit(scoring)
        lowest = jnp.full(query.shape[:3], jnp.finfo(wide).min, wide)
        out = jnp.zeros((*query.shape[:3], value.shape[3]), wide)
        # Until the end, a whole refined output stands in the place of the remainder.
        none = Correction(out, jnp.full(lowest.shape, -1, jnp.int32))
        none = none if scoring.wants_correction else None
        nothing = out, Normaliser(lowest, jnp.full_like(lowest, -jnp.inf)), none

        def joined(*parts: Attended) -> Attended:
            stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *parts)
            return _merged(stacked, unit, lambda x: x.max(0), lambda x: x.sum(0))

        def visit(so_far: Attended, block: Block, *arguments: Any) -> Attended:
            def attend() -> Attended:
                without_sinks: Any = *arguments[:4], replace(arguments[4], sinks=None)
                out, normaliser, own = self.passes.forward(*without_sinks)
                if own is not None:
                    anchors = jnp.where(own.anchors < 0, -1, block.first_key + own.anchors)
                    own = Correction(refined(out, own.remainder), anchors)
                return out, normaliser, own

            return lax.cond(
                may_show_a_pair(arguments[3]), lambda: joined(so_far, attend()), lambda: so_far
            )

        ring = Ring(self.split, self.given, (query, key, value, visibility, scoring))
        total = ring.fold(visit, nothing, self.giving)
        if axes := self.split.sharing(self.giving[0]):
            across = (functools.partial(join, axis_name=axes) for join in (lax.pmax, lax.psum))
            total = _merged(total, unit, *across)
        if scoring.sinks is not None:
            sinks = jnp.minimum(scoring.sinks[:, None] / unit, -lowest)
            alone = Normaliser(jnp.maximum(sinks, lowest), jnp.where(sinks < lowest, -jnp.inf, 0))
            # A sink is no key, and leaves the anchors as they are.
            same = None if (own := total[2]) is None else Correction(out, own.anchors)
            total = joined(total, (out, alone, same))
        out, normaliser, correction = total
        if correction is not None:
            remainder = remainder_of(correction.remainder, query.dtype)
            correction = correction._replace(remainder=remainder)
        return out.astype(query.dtype), normaliser, correction

    def backward(self, query: Query, key: Key, value: Value, *rest: Any) -> Gradients:
        arguments: Any = query, *self._own_heads(query, key, value), *rest
        wide, primals = accumulator_dtype(query.dtype), (query, key, value, rest[-1].wanted)
        if self.split.queries or self.split.keys:
            dq, dk, dv, more = self._backward_in_blocks(*arguments)
        else:
            dq, dk, dv, more = self.passes.backward(*arguments)
        if (own := self._own_head_indices(query, key)) is not None:
            zeros = (jnp.zeros(x.shape, wide) for x in (key, value))
            dk, dv = (x.at[:, :, own].add(d) for x, d in zip(zeros, (dk, dv), strict=True))

        def summed(dims: Dims, share: Array, primal: Array) -> Array:
            if axes := self.split.sharing(dims):
                share = lax.psum(share.astype(wide), axes)
            return share.astype(primal.dtype)

        return jax.tree.map(summed, self.giving, (dq, dk, dv, more), primals)

    def _backward_in_blocks(self, *arguments: Any) -> Gradients:
        query, key, value, visibility, scoring, upstream = arguments
        wide, for_blocks = accumulator_dtype(query.dtype), upstream
        totals = jax.tree.map(
            lambda x: jnp.zeros(x.shape, wide), (query, key, value, upstream.wanted)
        )
        if upstream.correction is not None:
            # Each block takes its whole sum of dS out along the same keys, which keeps its dQ
            # small enough to round. The true sum is put back once, where the anchor lies.
            own = self._own_anchor_keys(query, key, visibility, upstream.correction.anchors)
            if upstream.true_sums is not None:
                totals = upstream.true_sums[..., None] * scoring.scale(4) * own, *totals[1:]
            axes = self.split.sharing(self.giving[0])
            places = lax.broadcasted_iota(jnp.int32, query.shape[:3], 1)
            for_blocks = upstream._replace(
                correction=upstream.correction._replace(anchors=places),
                anchor_keys=lax.psum(own, axes) if axes else own,
                true_sums=None,
            )

        def visit(totals: Gradients, block: Block, *arguments: Any) -> Gradients:
            def add(dims: Dims, total: Array, share: Array) -> Array:
                if has_all_keys(dims):  # No other block has these pairs.
                    return lax.dynamic_update_slice_in_dim(total, share, block.first_key, 3)
                return total + share.astype(wide)

            def with_share() -> Gradients:
                own: Any = *arguments[:-1], for_blocks._replace(wanted=arguments[-1].wanted)
                shares = self.passes.backward(*own)
                return jax.tree.map(add, self.giving, totals, shares)

            return lax.cond(may_show_a_pair(arguments[3]), with_share, lambda: totals)

        return Ring(self.split, self.given, arguments).fold(visit, totals, self.giving)

    def _own_anchor_keys(
        self, query: Query, key: Key, visibility: Visibility, anchors: Int32[Array, "batch T heads"]
    ) -> Query:
        """The anchors that lie in this device's blocks, and zeros for the others."""

        def visit(found: Query, block: Block, _: Query, key: Key, __: Visibility) -> Query:
            return found + keys_at(key, anchors - block.first_key)

        ring = Ring(self.split, (*self.given[:2], self.given[3]), (query, key, visibility))
        return ring.fold(visit, jnp.zeros(query.shape, query.dtype), self.giving[0])

    def score(self, fill: float, query: Query, key: Key, *rest: Any) -> Scores:
        """The keys must not be split."""
        arguments: Any = query, *self._own_heads(query, key), *rest
        if not self.split.queries:
            return self.passes.score(fill, *arguments)
        ring = Ring(self.split, self.given, arguments)
        return ring.fold(lambda _, __, *cut: self.passes.score(fill, *cut), query, self.giving)

    def _own_heads(self, query: Query, *operands: Key | Value) -> tuple[Array, ...]:
        own = self._own_head_indices(query, operands[0])
        return operands if own is None else tuple(x[:, :, own] for x in operands)

    def _own_head_indices(self, query: Query, key: Key) -> Int32[Array, "n"] | None:
        """The key heads that this device needs, where it has more because they are few."""
        unused, heads = self.split.heads[len(self.split.kv_heads) :], query.shape[2]
        if not unused or key.shape[2] == 1:
            return None
        group = heads * lax.axis_size(unused) // key.shape[2]
        firsts = jnp.arange(0, heads, math.gcd(heads, group), dtype=jnp.int32)
        return (lax.axis_index(unused) * heads + firsts) // group


def _merged(
    parts: Attended, unit: Array, greatest: Callable[..., Array], total: Callable[..., Array]
) -> Attended:
    """Joins results for the same queries and different keys, which the two functions reduce."""
    out, (peaks, rests), correction = parts
    peak = greatest(peaks)
    shares = jnp.exp((peaks - peak) * unit + rests)
    whole = total(shares)
    shares /= jnp.where(whole == 0, 1, whole)
    if correction is not None:
        anchors = greatest(jnp.where(peaks == peak, correction.anchors, -1))
        correction = Correction(total(correction.remainder * shares[..., None]), anchors)
    return total(out * shares[..., None]), Normaliser(peak, jnp.log(whole)), correction

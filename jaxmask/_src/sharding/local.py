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

from jaxmask._src.backends import protocol
from jaxmask._src.backends.correction import Correction, keys_at, refined, remainder_of
from jaxmask._src.backends.protocol import (
    Attended,
    Gradients,
    Inputs,
    Normaliser,
    Tangents,
    with_sink,
)
from jaxmask._src.core.arrays import accumulator_dtype
from jaxmask._src.sharding.blocks import Block, may_show_a_pair
from jaxmask._src.sharding.dims import Dims
from jaxmask._src.sharding.ring import Ring, has_all_keys
from jaxmask._src.sharding.split import Split


class Shard(NamedTuple):
    passes: protocol.Passes
    split: Split
    given: tuple[Any, ...]  # The dims of the arguments,
    giving: Any  # and of the results.

    def forward(self, inputs: Inputs) -> Attended:
        query, _, value, _, scoring = inputs = self._own_heads(inputs)
        if not (self.split.queries or self.split.keys):
            return self.passes.forward(inputs)
        wide, unit = accumulator_dtype(query.dtype), self.passes.unit(scoring)
        lowest = jnp.full(query.shape[:3], jnp.finfo(wide).min, wide)
        out = jnp.zeros((*query.shape[:3], value.shape[3]), wide)
        # Until the end, a whole refined output stands in the place of the remainder.
        none = Correction(out, jnp.full(lowest.shape, -1, jnp.int32))
        none = none if scoring.wants_correction else None
        nothing = out, Normaliser(lowest, jnp.full_like(lowest, -jnp.inf)), none

        def visit(so_far: Attended, block: Block, inputs: Inputs) -> Attended:
            def joined() -> Attended:
                without_sinks = inputs._replace(scoring=replace(inputs.scoring, sinks=None))
                out, normaliser, own = self.passes.forward(without_sinks)
                if own is not None:
                    anchors = jnp.where(own.anchors < 0, -1, block.first_key + own.anchors)
                    own = Correction(refined(out, own.remainder), anchors)
                both = jax.tree.map(lambda *xs: jnp.stack(xs), so_far, (out, normaliser, own))
                return _combined(both, unit, lambda x: x.max(0), lambda x: x.sum(0))

            return lax.cond(may_show_a_pair(inputs.visibility), joined, lambda: so_far)

        total = Ring(self.split, self.given, (inputs,)).fold(visit, nothing, self.giving)
        if axes := self.split.sharing(self.giving[0]):
            across = (functools.partial(join, axis_name=axes) for join in (lax.pmax, lax.psum))
            total = _combined(total, unit, *across)
        (out, (row_max, log_sum), correction), share = total, 1.0
        if scoring.sinks is not None:
            sinks, keys = jnp.minimum(scoring.sinks[:, None] / unit, -lowest), jnp.exp(log_sum)
            row_max, whole, rescale = with_sink(row_max, keys, sinks, lambda x: jnp.exp(x * unit))
            share = (keys * rescale / jnp.where(whole == 0, 1, whole))[..., None]
            log_sum = jnp.log(whole)
        if correction is not None:
            remainder = remainder_of(correction.remainder * share, query.dtype)
            correction = correction._replace(remainder=remainder)
        return (out * share).astype(query.dtype), Normaliser(row_max, log_sum), correction

    def backward(self, inputs: Inputs, saved: protocol.BackwardArgs) -> Gradients:
        query, key, value, _, _ = inputs
        wide, primals = accumulator_dtype(query.dtype), (query, key, value, saved.wanted)
        is_split = self.split.queries or self.split.keys
        backward = self._backward_in_blocks if is_split else self.passes.backward
        dq, dk, dv, more = backward(self._own_heads(inputs), saved)
        if (own := self._own_head_indices(inputs)) is not None:
            zeros = (jnp.zeros(x.shape, wide) for x in (key, value))
            dk, dv = (x.at[:, :, own].add(d) for x, d in zip(zeros, (dk, dv), strict=True))

        def summed(dims: Dims, share: Array, primal: Array) -> Array:
            if axes := self.split.sharing(dims):
                share = lax.psum(share.astype(wide), axes)
            return share.astype(primal.dtype)

        return jax.tree.map(summed, self.giving, (dq, dk, dv, more), primals)

    def _backward_in_blocks(self, inputs: Inputs, saved: protocol.BackwardArgs) -> Gradients:
        query, key, value, _, scoring = inputs
        wide, for_blocks = accumulator_dtype(query.dtype), saved
        totals = jax.tree.map(lambda x: jnp.zeros(x.shape, wide), (query, key, value, saved.wanted))
        if saved.correction is not None:
            # Each block takes its whole sum of dS out along the same keys, which keeps its dQ
            # small enough to round. The true sum is put back once, where the anchor lies.
            own = self._own_anchor_keys(inputs, saved.correction.anchors)
            if saved.true_sums is not None:
                totals = saved.true_sums[..., None] * scoring.scale(4) * own, *totals[1:]
            axes = self.split.sharing(self.giving[0])
            places = lax.broadcasted_iota(jnp.int32, query.shape[:3], 1)
            for_blocks = saved._replace(
                correction=saved.correction._replace(anchors=places),
                anchor_keys=lax.psum(own, axes) if axes else own,
                true_sums=None,
            )

        def visit(
            totals: Gradients, block: Block, inputs: Inputs, own: protocol.BackwardArgs
        ) -> Gradients:
            def add(dims: Dims, total: Array, share: Array) -> Array:
                if has_all_keys(dims):  # No other block has these pairs.
                    return lax.dynamic_update_slice_in_dim(total, share, block.first_key, 3)
                return total + share.astype(wide)

            def with_share() -> Gradients:
                shares = self.passes.backward(inputs, for_blocks._replace(wanted=own.wanted))
                return jax.tree.map(add, self.giving, totals, shares)

            return lax.cond(may_show_a_pair(inputs.visibility), with_share, lambda: totals)

        return Ring(self.split, self.given, (inputs, saved)).fold(visit, totals, self.giving)

    def _own_anchor_keys(self, inputs: Inputs, anchors: Int32[Array, "batch T heads"]) -> Array:
        """The anchors that lie in this device's blocks, and zeros for the others."""

        def visit(found: Array, block: Block, inputs: Inputs) -> Array:
            return found + keys_at(inputs.key, anchors - block.first_key)

        dims, keys = ((x._replace(value=None, scoring=None),) for x in (self.given[0], inputs))
        zeros = jnp.zeros(inputs.query.shape, inputs.query.dtype)
        return Ring(self.split, dims, keys).fold(visit, zeros, self.giving[0])

    def tangent(self, inputs: Inputs, given: protocol.TangentArgs) -> Tangents:
        moves = self._own_heads(inputs._replace(key=given.dk, value=given.dv))
        inputs, given = self._own_heads(inputs), given._replace(dk=moves.key, dv=moves.value)
        if not (self.split.queries or self.split.keys):
            return self.passes.tangent(inputs, given)

        (out, known, correction), unit = given.attended, self.passes.unit(inputs.scoring)

        def visit(totals: Any, _: Block, inputs: Inputs, given: protocol.TangentArgs) -> Any:
            """A block attends by itself, and counts with its share of the weights."""

            def with_share() -> Any:
                alone = inputs._replace(scoring=replace(inputs.scoring, sinks=None))
                corrected = replace(alone.scoring, wants_correction=correction is not None)
                attended = out, own, _ = self.passes.forward(alone._replace(scoring=corrected))
                d_out, d_lse = self.passes.tangent(alone, given._replace(attended=attended))
                level = (own.row_max - known.row_max) * unit + own.log_sum - known.log_sum
                share = jnp.where(own.log_sum == -jnp.inf, 0, jnp.exp(level))[..., None]
                parts = d_out + d_lse[..., None] * out, out, d_lse[..., None]
                return tuple(x + share * part for x, part in zip(totals, parts, strict=True))

            return lax.cond(may_show_a_pair(inputs.visibility), with_share, lambda: totals)

        zeros = jnp.zeros(out.shape, known.log_sum.dtype)
        ring, dims = Ring(self.split, self.given, (inputs, given)), self.giving[0]
        totals = ring.fold(visit, (zeros, zeros, zeros[..., :1]), (dims,) * 3)
        axes = self.split.sharing(dims)
        moved, whole, d_lse = lax.psum(totals, axes) if axes else totals
        return (moved - d_lse * whole).astype(out.dtype), d_lse[..., 0]

    def score(self, fill: float, inputs: Inputs) -> Array:
        """The keys must not be split."""
        if not self.split.queries:
            return self.passes.score(fill, self._own_heads(inputs))
        ring = Ring(self.split, self.given, (self._own_heads(inputs),))
        return ring.fold(lambda _, __, cut: self.passes.score(fill, cut), inputs.query, self.giving)

    def _own_heads(self, inputs: Inputs) -> Inputs:
        if (own := self._own_head_indices(inputs)) is None:
            return inputs
        key, value = jax.tree.map(lambda x: x[:, :, own], (inputs.key, inputs.value))
        return inputs._replace(key=key, value=value)

    def _own_head_indices(self, inputs: Inputs) -> Int32[Array, "n"] | None:
        """The key heads that this device needs, where it has more because they are few."""
        heads, kv_heads = inputs.query.shape[2], inputs.key.shape[2]
        if not (unused := self.split.heads[len(self.split.kv_heads) :]) or kv_heads == 1:
            return None
        group = heads * lax.axis_size(unused) // kv_heads
        firsts = jnp.arange(0, heads, math.gcd(heads, group), dtype=jnp.int32)
        return (lax.axis_index(unused) * heads + firsts) // group


def _combined(
    parts: Attended, unit: Array, greatest: Callable[..., Array], total: Callable[..., Array]
) -> Attended:
    """Joins results for the same queries and different keys, which the two functions reduce."""
    out, (row_maxes, log_sums), correction = parts
    row_max = greatest(row_maxes)
    shares = jnp.exp((row_maxes - row_max) * unit + log_sums)
    whole = total(shares)
    shares /= jnp.where(whole == 0, 1, whole)
    if correction is not None:
        anchors = greatest(jnp.where(row_maxes == row_max, correction.anchors, -1))
        correction = Correction(total(correction.remainder * shares[..., None]), anchors)
    return total(out * shares[..., None]), Normaliser(row_max, jnp.log(whole)), correction

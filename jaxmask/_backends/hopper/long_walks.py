"""Shares out the longest walks of the kernel over keys, which would finish long after the rest.

Keys that every query sees make such walks, and so does a call with few key heads. Each is cut into
pieces, whose blocks start first and add up dK and dV in float32.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from jaxmask._arrays import by_group, shared_index
from jaxmask._backends.hopper.fragments import Ref
from jaxmask._backends.hopper.tile_gradient import BackwardInputs
from jaxmask._backends.hopper.work_order import WorkOrder
from jaxmask._device import multiprocessors
from jaxmask._masks.terms import is_regular
from jaxmask._planning.walk import Walk

_MOST_WALKS, _PIECES = 64, 8
_LEAST_STEPS = 64  # Below this, a piece would take longer to start than to run.
_WAVES = 4  # With so many blocks for each multiprocessor, walks of like length even out.


class LongWalks(NamedTuple):
    order: WorkOrder
    # The index of each long item, then of every item; -1 for none, and for one that is cut.
    table: Int32[Array, "walks+items"]
    totals: tuple[Ref, ...]  # dK and dV for each long item.

    @classmethod
    def of(cls, order: WorkOrder, walk: Walk, inputs: BackwardInputs) -> "LongWalks | None":
        """None where the sizes and the kind of mask show that looking for them would not pay."""
        group, (keys, queries) = inputs.q.shape[2] // order.heads, walk.shape[:2]
        is_short = group * inputs.q.shape[1] // queries <= _LEAST_STEPS
        if is_short or (
            all(map(is_regular, walk.clauses)) and order.size >= _WAVES * multiprocessors()
        ):
            return None

        index, walks = jnp.arange(order.size, dtype=jnp.int32), min(_MOST_WALKS, order.size)
        counts, item = by_group(walk.step_counts, group).astype(jnp.float32), order.item(index)
        steps = counts.mean(2)[*shared_index(counts, item.where), item.tile] * group
        steps = jnp.broadcast_to(steps, index.shape)
        is_long = steps > jnp.maximum(steps.sum() / (_WAVES * multiprocessors()), _LEAST_STEPS)
        rank = jnp.cumsum(is_long, dtype=jnp.int32) - 1
        is_cut = is_long & (rank < walks)
        chosen = (
            jnp.full(walks, -1, jnp.int32)
            .at[jnp.where(is_cut, rank, walks)]
            .set(index, mode="drop")
        )
        zeros = (jnp.zeros((walks, keys, x.shape[3]), jnp.float32) for x in (inputs.k, inputs.v))
        table = jnp.concatenate([chosen, jnp.where(is_cut, -1, index)])
        return cls(order, table, tuple(map(jax.new_ref, zeros)))

    @property
    def walks(self) -> int:
        return len(self.table) - self.order.size

    @property
    def blocks(self) -> int:
        return self.walks * _PIECES + self.order.size

    def job(self, table: Ref, block: Array) -> tuple[Array, tuple[Array, Array], tuple[Ref, ...]]:
        """A block's item or -1, which piece of how many it takes, and the totals for a piece."""
        is_piece, pieces = block < self.walks * _PIECES, jnp.int32(_PIECES)
        walk = jnp.minimum(lax.div(block, pieces), self.walks - 1)
        index = table[jnp.where(is_piece, walk, block - self.walks * (_PIECES - 1))]
        piece = jnp.where(is_piece, lax.rem(block, pieces), 0), jnp.where(is_piece, pieces, 1)
        return index, piece, tuple(total.at[walk] for total in self.totals)

    def fill_in(self, *gradients: Array) -> tuple[Array, ...]:
        """Puts the totals into dK and dV, where the kernel has left gaps."""
        chosen, keys = self.table[: self.walks, None], self.totals[0].shape[1]
        sequence, head, tile = self.order.item(jnp.maximum(chosen, 0))
        first = jnp.where(chosen < 0, gradients[0].shape[1], tile * keys)
        tokens = sequence, first + jnp.arange(keys, dtype=jnp.int32), head
        return tuple(
            gradient.at[tokens].set(jax.freeze(total).astype(gradient.dtype), mode="drop")
            for gradient, total in zip(gradients, self.totals, strict=True)
        )

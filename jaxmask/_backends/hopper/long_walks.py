"""Schedules the longest walks of the kernel over keys, which would finish long after the rest.

Keys that every query sees make such walks, and so does a call with few key heads. Long walks
start first. The longest are cut into pieces, which add up their dK and dV in float32.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from jaxmask._arrays import by_group, shared_index
from jaxmask._backends.hopper.fragments import Ref
from jaxmask._backends.hopper.tile_gradient import BackwardInputs
from jaxmask._backends.hopper.work_order import WorkOrder
from jaxmask._device import multiprocessors
from jaxmask._masks.terms import is_regular
from jaxmask._planning.walk import Walk

_MOST_PIECES = 512  # Of all walks together.
_LEAST_STEPS = 64  # Below this, a piece would take longer to start than to run.
_WAVES = 4  # With so many blocks for each multiprocessor, regular walks even out.


class LongWalks(NamedTuple):
    order: WorkOrder
    # For each block: its item or -1, which piece of how many it takes, and its place in `totals`.
    jobs: Int32[Array, "4 blocks"]
    cut: Int32[Array, "walks"]  # The item of each place in `totals`, or -1.
    totals: tuple[Ref, ...]  # dK and dV.

    @classmethod
    def of(cls, order: WorkOrder, walk: Walk, inputs: BackwardInputs) -> "LongWalks | None":
        """None where the sizes and the kind of mask show that looking for them would not pay."""
        group, (keys, queries) = inputs.q.shape[2] // order.heads, walk.shape[:2]
        is_short = group * inputs.q.shape[1] // queries <= _LEAST_STEPS
        is_even = all(map(is_regular, walk.clauses))
        if is_short or (is_even and order.size >= _WAVES * multiprocessors()):
            return None

        # Few key heads make many long walks. Cutting more of them, less finely, gains 5% there.
        pieces = 4 if is_even and order.size > _MOST_PIECES // 8 else 8
        walks = min(_MOST_PIECES // pieces, order.size)
        index = jnp.arange(order.size, dtype=jnp.int32)
        counts, item = by_group(walk.step_counts, group).astype(jnp.float32), order.item(index)
        steps = counts.mean(2)[*shared_index(counts, item.where), item.tile] * group
        steps = jnp.broadcast_to(steps, index.shape)
        fair_share = steps.sum() / multiprocessors()
        # Short walks keep their order, which is the best for L2.
        steps = jnp.maximum(steps, fair_share / (2 * _WAVES))
        ranked = jnp.argsort(steps, descending=True).astype(jnp.int32)
        is_cut = steps[ranked[:walks]] > jnp.maximum(fair_share / _WAVES, _LEAST_STEPS)
        cuts = is_cut.sum(dtype=jnp.int32)
        outlast_a_piece = steps > jnp.maximum(steps.max() / pieces, steps.min())
        ahead = jnp.maximum(outlast_a_piece.sum(dtype=jnp.int32) - cuts, 0)

        zeros = (jnp.zeros((walks, keys, x.shape[3]), jnp.float32) for x in (inputs.k, inputs.v))
        cut = jnp.where(is_cut, ranked[:walks], -1)
        jobs = _jobs(ranked, cuts, ahead, walks, pieces)
        return cls(order, jobs, cut, tuple(map(jax.new_ref, zeros)))

    def job(self, jobs: Ref, block: Array) -> tuple[Array, tuple[Array, Array], tuple[Ref, ...]]:
        """A block's item or -1, which piece of how many it takes, and the totals for a piece."""
        index, piece, pieces, place = (jobs[n, block] for n in range(4))
        return index, (piece, pieces), tuple(total.at[place] for total in self.totals)

    def fill_in(self, *gradients: Array) -> tuple[Array, ...]:
        """Puts the totals into dK and dV, where the kernel has left gaps."""
        chosen, keys = self.cut[:, None], self.totals[0].shape[1]
        sequence, head, tile = self.order.item(jnp.maximum(chosen, 0))
        first = jnp.where(chosen < 0, gradients[0].shape[1], tile * keys)
        tokens = sequence, first + jnp.arange(keys, dtype=jnp.int32), head
        return tuple(
            gradient.at[tokens].set(jax.freeze(total).astype(gradient.dtype), mode="drop")
            for gradient, total in zip(gradients, self.totals, strict=True)
        )


def _jobs(
    ranked: Int32[Array, "items"], cuts: Array, ahead: Array, most_cuts: int, n: int
) -> Array:
    """First the `ahead` whole items that outlast a piece, then `n` pieces a cut, then the rest."""
    block = jnp.arange(len(ranked) + most_cuts * (n - 1), dtype=jnp.int32)
    # Like pieces of all walks run together, as they read the same queries.
    piece, place = jnp.divmod(block - ahead, jnp.maximum(cuts, 1))
    is_piece = (block >= ahead) & (block < ahead + cuts * n)
    rank = jnp.where(is_piece, place, cuts + block - jnp.where(block < ahead, 0, cuts * n))
    index = ranked.at[rank].get(mode="fill", fill_value=-1)
    piece, pieces, place = (jnp.where(is_piece, *x) for x in ((piece, 0), (n, 1), (place, 0)))
    return jnp.stack([index, piece, pieces, place]).astype(jnp.int32)

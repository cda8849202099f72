"""Schedules backward dKV's longest block lists, which would finish long after the others.

Keys that every query sees make such lists, and so does a call with few key heads. Long lists start
first. The longest are cut into splits, which add up their dK and dV in float32.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from jaxmask._src.backends.gpu.common.fragments import Ref
from jaxmask._src.backends.gpu.common.layout import BackwardInputs
from jaxmask._src.backends.gpu.common.tile_scheduler import TileScheduler
from jaxmask._src.core.arrays import by_group, shared_index
from jaxmask._src.core.device import multiprocessors
from jaxmask._src.planning.block_list import BlockList
from jaxmask._src.terms.terms import is_regular
from jaxmask.tiling import Traversal

_MOST_SPLITS = 512  # Of all lists together.
_LEAST_STEPS = 64  # Below this, a split would take longer to start than to run.
_MOST_COMPARED = 1 << 14
_WAVES = 4  # With so many blocks for each multiprocessor, regular lists even out.


class Split(NamedTuple):
    """A block's part of its item's steps."""

    number: Array
    out_of: Array
    # Where it adds its dK and dV, unless it is the only split. An even split has none.
    totals: tuple[Ref, ...]


def split_of(steps: Array, split: Array, splits: Array) -> tuple[Array, Array]:
    """Cuts so many `steps` evenly. Gives one split's first step, and its number of steps."""
    each = lax.div(steps + splits - 1, splits)
    first = jnp.minimum(split * each, steps)
    return first, jnp.minimum(each, steps - first)


def store_or_add(
    split: Split | None, store: Callable[..., None], add: Callable[[tuple[Ref, ...]], None]
) -> None:
    """Calls `store(part)` for a job's dK and dV, or `add(totals)` if other jobs share its place."""
    if split is None or not split.totals:
        store(split.number if split else 0)
    else:
        lax.cond(split.out_of == 1, lambda: store(0), lambda: add(split.totals))


def job_at(jobs: Ref, number: Array) -> list[Array]:
    """One of a `SplitSchedule`'s: its item or -1, and then what `split` takes."""
    return [jobs[n, number] for n in range(jobs.shape[0])]


class EvenSplits(NamedTuple):
    """With few keys the lists are alike. All are cut into so many parts, and XLA adds them up."""

    items: int
    parts: int

    @classmethod
    def of(
        cls,
        order: TileScheduler,
        block_list: BlockList,
        inputs: BackwardInputs,
        *,
        are_allowed: bool,
    ) -> Self:
        steps = inputs.q.shape[2] // order.heads * inputs.q.shape[1] // block_list.shape.columns
        parts = min(_WAVES * multiprocessors() // order.size, 4 * steps // _LEAST_STEPS)
        return cls(order.size, max(1, parts) if are_allowed else 1)

    @property
    def size(self) -> int:
        return self.items * self.parts

    def job(self, number: Array) -> tuple[Array, Split | None]:
        """Its item's index, and its part."""
        if self.parts == 1:
            return number, None
        index, part = map(jnp.int32, Traversal((self.items, self.parts))[number])
        return index, Split(part, jnp.int32(self.parts), ())

    def output_like(self, x: Array) -> jax.ShapeDtypeStruct:
        dtype = x.dtype if self.parts == 1 else jnp.float32
        return jax.ShapeDtypeStruct((self.parts, *x.shape), dtype)

    def total(self, output: Array, dtype: DTypeLike) -> Array:
        return output[0] if self.parts == 1 else output.sum(0).astype(dtype)


class SplitSchedule(NamedTuple):
    order: TileScheduler
    # For each job: its item or -1, which split of how many it takes, and its place in `totals`.
    jobs: Int32[Array, "4 jobs"]
    cut: Int32[Array, "lists"]  # The item of each place in `totals`, or -1.
    totals: tuple[Ref, ...]  # dK and dV.

    @classmethod
    def of(cls, order: TileScheduler, block_list: BlockList, inputs: BackwardInputs) -> Self | None:
        """None where the sizes and the kind of mask show that looking for them would not pay."""
        group, (keys, queries) = inputs.q.shape[2] // order.heads, block_list.shape[:2]
        is_short = group * inputs.q.shape[1] // queries <= _LEAST_STEPS
        is_even = all(map(is_regular, block_list.clauses))
        if is_short or (is_even and order.size >= _WAVES * multiprocessors()):
            return None

        # Few key heads make many long lists. It pays to cut more of them, less finely.
        splits = 4 if is_even and order.size > _MOST_SPLITS // 8 else 8
        most_cuts = min(_MOST_SPLITS // splits, order.size)
        index = jnp.arange(order.size, dtype=jnp.int32)
        counts = by_group(block_list.step_counts, group).astype(jnp.float32)
        item = order.item(index)
        steps = counts.mean(2)[*shared_index(counts, item.where), item.tile] * group
        steps = jnp.broadcast_to(steps, index.shape)
        fair_share = steps.sum() / multiprocessors()
        # Short lists keep their order, which is the best for L2.
        steps = jnp.maximum(steps, fair_share / (2 * _WAVES))
        ranked = _longest_first(steps)
        is_cut = steps[ranked[:most_cuts]] > jnp.maximum(fair_share / _WAVES, _LEAST_STEPS)
        cuts = is_cut.sum(dtype=jnp.int32)
        outlast_a_split = steps > jnp.maximum(steps.max() / splits, steps.min())
        ahead = jnp.maximum(outlast_a_split.sum(dtype=jnp.int32) - cuts, 0)

        cut = jnp.where(is_cut, ranked[:most_cuts], -1)
        jobs = _jobs(ranked, cuts, ahead, most_cuts, splits)
        shapes = ((most_cuts, keys, x.shape[3]) for x in (inputs.k, inputs.v))
        return cls(order, jobs, cut, tuple(jax.new_ref(jnp.zeros(x, jnp.float32)) for x in shapes))

    def split(self, number: Array, out_of: Array, place: Array) -> Split:
        """From the rest of a job."""
        return Split(number, out_of, tuple(total.at[place] for total in self.totals))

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


def _longest_first(steps: Float[Array, "items"]) -> Int32[Array, "items"]:
    """XLA takes seconds to compile a sort of few items, and comparing all pairs runs as fast."""
    if len(steps) > _MOST_COMPARED:
        return jnp.argsort(steps, descending=True).astype(jnp.int32)
    index, own = jnp.arange(len(steps), dtype=jnp.int32), steps[:, None]
    is_ahead = jnp.where(index < index[:, None], steps >= own, steps > own)
    return index.at[is_ahead.sum(1, dtype=jnp.int32)].set(index, unique_indices=True)


def _jobs(
    ranked: Int32[Array, "items"], cuts: Array, ahead: Array, most_cuts: int, n: int
) -> Array:
    """First the `ahead` whole items that outlast a split, then `n` splits a cut, then the rest."""
    block = jnp.arange(len(ranked) + most_cuts * (n - 1), dtype=jnp.int32)
    # Like splits of all lists run together, as they read the same queries.
    split, place = jnp.divmod(block - ahead, jnp.maximum(cuts, 1))
    is_split = (block >= ahead) & (block < ahead + cuts * n)
    rank = jnp.where(is_split, place, cuts + block - jnp.where(block < ahead, 0, cuts * n))
    index = ranked.at[rank].get(mode="fill", fill_value=-1)
    split, splits, place = (jnp.where(is_split, *x) for x in ((split, 0), (n, 1), (place, 0)))
    return jnp.stack([index, split, splits, place]).astype(jnp.int32)

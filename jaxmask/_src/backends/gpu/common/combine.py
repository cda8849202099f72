"""Decoding splits a block list over thread blocks, and this kernel combines their results.

XLA would launch four kernels for it.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from jaxmask._src.backends.correction import leading_bits
from jaxmask._src.backends.gpu.common import threads
from jaxmask._src.backends.gpu.common.fragments import ROWS, Ref, per_row_of
from jaxmask._src.backends.gpu.common.head_packing import HeadPacking
from jaxmask._src.backends.gpu.common.launch import launch, place_in
from jaxmask._src.backends.gpu.common.layout import attended_like
from jaxmask._src.backends.gpu.common.scorer import LOWEST, Scorer
from jaxmask._src.backends.gpu.common.softmax import Finished, weight_of_max
from jaxmask._src.backends.gpu.common.splits import split_of
from jaxmask._src.backends.protocol import Attended, Normaliser, with_sink
from jaxmask._src.core.arrays import Where, round_up
from jaxmask._src.core.device import multiprocessors
from jaxmask._src.scores.scoring import Scoring

_LEAST_STEPS = 8  # A shorter split is mostly start-up.
_WAVES = 16  # With fewer, the last long splits run alone; with more, blocks are mostly start-up.
_THREADS = 128  # A block spreads one query's output over its threads, so the dim is a multiple.
_LOADS_IN_FLIGHT = 32
# A warpgroup adds one part after another, so several share out a query's parts if it has many.
_MOST_WARPGROUPS, _LEAST_PARTS = 8, 8


def most_splits(batch: int, blocks_per_sequence: int, tiles: int, resident: int = 1) -> int:
    """The splits of one sequence are alike, and should fill the GPU exactly once.

    Sequences differ in length, and even out only over several waves of blocks. A multiprocessor
    holds so many `resident` blocks.
    """
    places = multiprocessors() * resident
    wanted = places * min(batch, _WAVES) // (batch * blocks_per_sequence)
    return max(1, min(wanted, tiles // _LEAST_STEPS))


def own_steps(total: Array, split: Array, splits: int) -> tuple[Array, Array]:
    """A split's first step and its number of steps. A short list leaves the later splits none."""
    return split_of(total, split, jnp.clip(lax.div(total, jnp.int32(_LEAST_STEPS)), 1, splits))


class Partials(NamedTuple):
    """An empty part has its normalisers, and leaves the others unwritten."""

    outs: Ref  # `(batch, kv_heads, parts, rows, dim)`, in float32.
    normalisers: Ref  # `(2, batch, kv_heads, parts, rows)`: the row maxes, and the log sums.
    for_correction: tuple[Ref, Ref] | None  # Each row's growth and anchor, as in `Finished`.

    @classmethod
    def of(cls, parts: tuple[int, int, int], rows: int, dim: int, scoring: Scoring) -> "Partials":
        per_row = jax.ShapeDtypeStruct((*parts, round_up(rows, ROWS)), jnp.float32)
        return cls(
            per_row.update(shape=(*parts, rows, round_up(dim, _THREADS))),
            per_row.update(shape=(2, *per_row.shape)),
            (per_row, per_row.update(dtype=jnp.int32)) if scoring.wants_correction else None,
        )

    def store_normaliser(self, part: Where, first_row: Array, normaliser: Normaliser) -> None:
        own = *part, pl.ds(first_row, ROWS)
        self.normalisers[0, *own], self.normalisers[1, *own] = normaliser

    def store_per_row(self, part: Where, first_row: Array, finished: Finished) -> None:
        """All but the output."""
        self.store_normaliser(part, first_row, finished.normaliser)
        if self.for_correction is not None:
            growth = per_row_of(1) if finished.growth is None else finished.growth
            for values, own in zip(self.for_correction, (growth, finished.anchors), strict=True):
                values[*part, pl.ds(first_row, ROWS)] = own


class _Sums(NamedTuple):
    """Over some of one query's parts, relative to their row max."""

    weighted: Float[Array, "dim"]
    row_max: Float[Array, ""]
    total: Float[Array, ""]
    excess: Float[Array, ""]  # What rounding the weights has added to the total.
    anchor: Int32[Array, ""]

    def joined(self, other: "_Sums", exp: Callable[[Array], Array]) -> "_Sums":
        row_max = jnp.maximum(self.row_max, other.row_max)
        first, second = (exp(x.row_max - row_max) for x in (self, other))
        weighted, total, excess = (self[n] * first + other[n] * second for n in (0, 2, 3))
        anchor = jnp.where(other.row_max > self.row_max, other.anchor, self.anchor)
        return _Sums(weighted, row_max, total, excess, anchor)


class _Refs(NamedTuple):
    partials: Partials
    scoring: Scoring
    results: Ref  # As `Attended`.
    shared: _Sums | None  # Each warpgroup's, if there are several.


def combine(
    partials: Partials, scoring: Scoring, packing: HeadPacking, kv_len: int, dtype: DTypeLike
) -> Attended:
    batch, kv_heads, parts, _, dim = partials.outs.shape
    grid, shrink = (batch, packing.q_len, kv_heads * packing.group), weight_of_max(kv_len, dtype)
    warpgroups = _divisor(parts, min(_MOST_WARPGROUPS, parts // _LEAST_PARTS))
    each = parts // warpgroups

    def body(refs: _Refs) -> None:
        sequence, token, head = query = place_in(grid)
        (kv_head, row), scorer = packing.place(token, head), Scorer(refs.scoring, sequence)
        (outs, normalisers, for_correction), warpgroup = refs.partials, lax.axis_index("warpgroup")

        def exp(x: Array) -> Array:
            return jnp.exp(x * scorer.unit)

        def add(part: Array, before: _Sums) -> _Sums:
            own = sequence, kv_head, warpgroup * each + part, row
            own_max, log_sum = normalisers[0, *own], normalisers[1, *own]
            row_max = jnp.maximum(before.row_max, own_max)
            rescale = exp(before.row_max - row_max)
            share = jnp.exp((own_max - row_max) * scorer.unit + log_sum)
            sums = before.weighted, before.total, before.excess
            weighted, total, excess = (x * rescale for x in sums)
            total, anchor, shares = total + share, before.anchor, jnp.full(dim, share * shrink)
            added = jnp.where(shares == 0, 0, outs[own] * shares)
            if for_correction is not None:
                growth, own_anchor = (x[own] for x in for_correction)
                excess += jnp.where(share == 0, 0, share * (growth - 1))
                anchor = jnp.where(row_max > before.row_max, own_anchor, anchor)
            return _Sums(weighted + added, row_max, total, excess, anchor)

        zero, zeros = jnp.float32(0), jnp.zeros(dim, jnp.float32)
        start = _Sums(zeros, jnp.float32(LOWEST), zero, zero, jnp.int32(-1))
        sums = lax.fori_loop(0, each, add, start, unroll=_divisor(each, _LOADS_IN_FLIGHT))
        if (shared := refs.shared) is not None:
            for to, x in zip(shared, sums, strict=True):
                to[warpgroup] = x
            threads.meet()
            of_each = (_Sums._make(x[n] for x in shared) for n in range(warpgroups))
            sums = functools.reduce(functools.partial(_Sums.joined, exp=exp), of_each)
        weighted, row_max, total, excess, anchor = sums
        if (sink := scorer.load_sink(head)) is not None:
            row_max, total, rescale = with_sink(row_max, total, sink(), exp)
            weighted, excess = weighted * rescale, excess * rescale

        def over(total: Array) -> Array:
            return weighted / jnp.where(total == 0, 1, total * shrink)

        @pl.when(warpgroup == 0)
        def _() -> None:
            out, normaliser, correction = refs.results
            out[query] = over(total).astype(dtype)
            normaliser.row_max[query], normaliser.log_sum[query] = row_max, jnp.log(total)
            if correction is not None:
                remainder = leading_bits(over(total + excess), dtype).astype(jnp.int8)
                correction.remainder[query], correction.anchors[query] = remainder, anchor

    results = attended_like(jax.ShapeDtypeStruct((*grid, dim), dtype), grid, scoring)
    floats = (plgpu.SMEM((warpgroups, *x), jnp.float32) for x in ((dim,), (), (), ()))
    shared = _Sums._make([*floats, plgpu.SMEM((warpgroups,), jnp.int32)])
    refs = _Refs(partials, scoring.without_pairs(), results, shared if warpgroups > 1 else None)
    return launch(body, refs, "jaxmask_combine", math.prod(grid), warpgroups).results


def _divisor(number: int, most: int) -> int:
    return max(n for n in range(1, max(most, 1) + 1) if number % n == 0)

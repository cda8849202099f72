"""The kernel that joins the decode kernel's partial results. XLA would launch four for it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from jaxmask._arrays import shared_index
from jaxmask._backends.correction import Correction, leading_bits
from jaxmask._backends.hopper.fragments import Ref
from jaxmask._backends.hopper.head_packing import HeadPacking
from jaxmask._backends.hopper.launch import launch_plain
from jaxmask._backends.hopper.scorer import LOWEST, Scorer
from jaxmask._backends.hopper.softmax import weight_of_peak
from jaxmask._backends.passes import Attended, Normaliser
from jaxmask._scores.scoring import Scoring

THREADS = 128  # A block spreads one query's output over its threads, so its dim must be a multiple.
_LOADS_IN_FLIGHT = 32


class Parts(NamedTuple):
    """An empty part has its normalisers, and leaves the others unwritten."""

    outs: Ref  # `(batch, kv_heads, parts, rows, dim)`, in float32.
    normalisers: Ref  # `(2, batch, kv_heads, parts, rows)`: the peaks, and the rests.
    for_correction: tuple[Ref, Ref] | None  # Each row's growth and anchor, as in `Finished`.


class _Merged(NamedTuple):
    weighted: Float[Array, "dim"]
    peak: Float[Array, ""]
    total: Float[Array, ""]
    excess: Float[Array, ""]  # What rounding the weights has added to the total.
    anchor: Int32[Array, ""]


def merge(
    parts: Parts, scoring: Scoring, packing: HeadPacking, kv_len: int, dtype: DTypeLike
) -> Attended:
    batch, kv_heads, count, _, dim = parts.outs.shape
    queries, shrink = (
        (batch, packing.q_len, kv_heads * packing.group),
        weight_of_peak(kv_len, dtype),
    )
    unroll = max(n for n in range(1, _LOADS_IN_FLIGHT + 1) if count % n == 0)

    def body(query: Any, parts: Parts, scoring: Scoring, *results: Any) -> None:
        (sequence, token, head), (out, normaliser, correction, _) = query, results
        (kv_head, row), scorer = packing.place(token, head), Scorer(scoring, sequence)

        def with_share(so_far: _Merged, peak: Array, rest: Array | float) -> tuple[_Merged, Array]:
            highest = jnp.maximum(so_far.peak, peak)
            fade = jnp.exp((so_far.peak - highest) * scorer.unit)
            share = jnp.exp((peak - highest) * scorer.unit + rest)
            weighted, total, excess = (
                x * fade for x in (so_far.weighted, so_far.total, so_far.excess)
            )
            return _Merged(weighted, highest, total + share, excess, so_far.anchor), share

        def add(part: Array, so_far: _Merged) -> _Merged:
            own = sequence, kv_head, part, row
            merged, share = with_share(so_far, *(parts.normalisers[n, *own] for n in (0, 1)))
            shares = jnp.full(dim, share * shrink)
            added = jnp.where(shares == 0, 0, parts.outs[own] * shares)
            if parts.for_correction is not None:
                growth, anchor = (x[own] for x in parts.for_correction)
                merged = merged._replace(
                    excess=merged.excess + jnp.where(share == 0, 0, share * (growth - 1)),
                    anchor=jnp.where(merged.peak > so_far.peak, anchor, merged.anchor),
                )
            return merged._replace(weighted=merged.weighted + added)

        zero = jnp.float32(0)
        start = _Merged(jnp.zeros(dim, jnp.float32), jnp.float32(LOWEST), zero, zero, jnp.int32(-1))
        merged = lax.fori_loop(0, count, add, start, unroll=unroll)
        if (sinks := scoring.sinks) is not None:
            sink = scorer.of_sink(sinks[shared_index(sinks, (sequence, head))])
            merged, _ = with_share(merged, sink, 0.0)

        def over(total: Array) -> Array:
            return merged.weighted / jnp.where(total == 0, 1, total * shrink)

        out[query] = over(merged.total).astype(dtype)
        normaliser.peak[query], normaliser.rest[query] = merged.peak, jnp.log(merged.total)
        if correction is not None:
            precise = over(merged.total + merged.excess)
            correction.remainder[query] = leading_bits(precise, dtype).astype(jnp.int8)
            correction.anchors[query] = merged.anchor

    out: Any = jax.ShapeDtypeStruct((*queries, dim), dtype)
    per_query: Any = jax.ShapeDtypeStruct(queries, jnp.float32)
    correction = Correction(out.update(dtype=jnp.int8), per_query.update(dtype=jnp.int32))
    outputs = out, Normaliser(per_query, per_query), parts.for_correction and correction
    return launch_plain(body, "jaxmask_merge", queries, outputs)(parts, scoring.without_pairs())

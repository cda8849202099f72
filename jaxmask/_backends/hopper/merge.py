"""The kernel that joins the decode kernel's partial results. XLA would launch four for it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmask._arrays import shared_index
from jaxmask._backends.hopper.fragments import Ref
from jaxmask._backends.hopper.head_packing import HeadPacking
from jaxmask._backends.hopper.launch import launch_plain
from jaxmask._backends.hopper.scorer import LOWEST, Scorer
from jaxmask._backends.hopper.softmax import weight_of_peak
from jaxmask._backends.passes import Attended, Normaliser
from jaxmask._scores.scoring import Scoring

THREADS = 128  # A block spreads one query's output over its threads, so its dim must be a multiple.
_LOADS_IN_FLIGHT = 32


def merge(
    outs: Float[Array, "batch kv_heads parts rows dim"],
    normalisers: Float[Array, "2 batch kv_heads parts rows"],
    scoring: Scoring,
    packing: HeadPacking,
    kv_len: int,
    dtype: DTypeLike,
) -> Attended:
    batch, kv_heads, parts, _, dim = outs.shape
    queries, shrink = (
        (batch, packing.q_len, kv_heads * packing.group),
        weight_of_peak(kv_len, dtype),
    )
    unroll = max(n for n in range(1, _LOADS_IN_FLIGHT + 1) if parts % n == 0)

    def body(query: Any, outs: Ref, normalisers: Ref, scoring: Scoring, *results: Any) -> None:
        (sequence, token, head), (out, normaliser, _) = query, results
        (kv_head, row), scorer = packing.place(token, head), Scorer(scoring, sequence)

        def add(part: Array, so_far: tuple[Array, ...]) -> tuple[Array, ...]:
            weighted, peak, total = so_far
            own = sequence, kv_head, part, row
            new_peak = jnp.maximum(peak, normalisers[0, *own])
            fade = jnp.exp((peak - new_peak) * scorer.unit)
            share = jnp.exp((normalisers[0, *own] - new_peak) * scorer.unit + normalisers[1, *own])
            shares = jnp.full(dim, share * shrink)
            added = jnp.where(shares == 0, 0, outs[own] * shares)  # An empty part is unwritten.
            return weighted * fade + added, new_peak, total * fade + share

        sink = jnp.float32(-jnp.inf)
        if scoring.sinks is not None:
            sink = scorer.of_sink(scoring.sinks[shared_index(scoring.sinks, (sequence, head))])
        peak = jnp.maximum(sink, LOWEST)
        start = jnp.zeros(dim, jnp.float32), peak, jnp.exp(sink - peak)
        weighted, peak, total = lax.fori_loop(0, parts, add, start, unroll=unroll)
        out[query] = (weighted / jnp.where(total == 0, 1, total * shrink)).astype(dtype)
        normaliser.peak[query], normaliser.rest[query] = peak, jnp.log(total)

    per_query: Any = jax.ShapeDtypeStruct(queries, jnp.float32)
    outputs = jax.ShapeDtypeStruct((*queries, dim), dtype), Normaliser(per_query, per_query)
    return launch_plain(body, "jaxmask_merge", queries, outputs)(
        outs, normalisers, scoring.without_pairs()
    )

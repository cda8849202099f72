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
from jaxmask._backends.interface import Output, PerQuery

THREADS = 128  # A block spreads one query's output over its threads, so its dim must be a multiple.
_LOADS_IN_FLIGHT = 32


def merge(
    outs: Float[Array, "batch kv_heads parts rows dim"],
    lses: Float[Array, "2 batch kv_heads parts rows"],
    sinks: Float[Array, "#batch heads"] | None,
    packing: HeadPacking,
    dtype: DTypeLike,
) -> tuple[Output, PerQuery, PerQuery]:
    """Takes and gives the lse in two parts, the peak and the rest."""
    batch, kv_heads, parts, _, dim = outs.shape
    queries = batch, packing.q_len, kv_heads * packing.group
    lowest = float(jnp.finfo(jnp.float32).min)
    unroll = max(n for n in range(1, _LOADS_IN_FLIGHT + 1) if parts % n == 0)

    def body(
        query: Any, outs: Ref, lses: Ref, sinks: Ref | None, out: Ref, lse: Ref, _: Any
    ) -> None:
        sequence, token, head = query
        kv_head, row = packing.place(token, head)

        def add(part: Array, so_far: tuple[Array, ...]) -> tuple[Array, ...]:
            weighted, peak, total = so_far
            own = sequence, kv_head, part, row
            new_peak = jnp.maximum(peak, lses[0, *own])
            fade = jnp.exp(peak - new_peak)
            share = jnp.exp((lses[0, *own] - new_peak) + lses[1, *own])
            shares = jnp.full(dim, share)
            added = jnp.where(shares == 0, 0, outs[own] * shares)  # An empty part is unwritten.
            return weighted * fade + added, new_peak, total * fade + share

        sink: Any = -jnp.inf if sinks is None else sinks[shared_index(sinks, (sequence, head))]
        peak = jnp.maximum(jnp.float32(sink), lowest)
        start = jnp.zeros(dim, jnp.float32), peak, jnp.exp(sink - peak)
        weighted, peak, total = lax.fori_loop(0, parts, add, start, unroll=unroll)
        out[query] = (weighted / jnp.where(total == 0, 1, total)).astype(dtype)
        lse[0, *query], lse[1, *query] = peak, jnp.log(total)

    outputs = (
        jax.ShapeDtypeStruct((*queries, dim), dtype),
        jax.ShapeDtypeStruct((2, *queries), jnp.float32),
    )
    out, (peak, rest) = launch_plain(body, "jaxmask_merge", queries, outputs)(outs, lses, sinks)
    return out, peak, rest

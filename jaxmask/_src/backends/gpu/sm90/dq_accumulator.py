"""The float32 buffer that dQ is summed in, and the backward postprocess kernel, which rounds it.

It holds a tile of 64 queries as strips of 8 columns, one after another. That is how the threads of
a warpgroup hold it, so they store it with no shuffling. The sums of `anchors.drift` follow, so that
one copy adds both.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jaxmask._src.backends.gpu.common import intrinsics
from jaxmask._src.backends.gpu.common.anchors import Anchors
from jaxmask._src.backends.gpu.common.fragments import ROWS, Ref, matrix_of, per_row_of
from jaxmask._src.backends.gpu.common.launch import launch, place_in
from jaxmask._src.backends.gpu.common.support import width
from jaxmask._src.backends.gpu.sm90.pipeline import Parcel, finish_sending, send_tokens, staging_for
from jaxmask._src.backends.gpu.sm90.tokens import Tokens
from jaxmask._src.backends.protocol import Query
from jaxmask._src.core.arrays import shared_index, tile_count


class DqAccumulator(NamedTuple):
    tiles: Ref  # `(batch, heads, tiles, dim + 1, 64)`: a kernel's output.
    states: Ref  # For the queries of each step: zero until a block needs their tiles.

    @classmethod
    def of(cls, q: Query, queries: int) -> "DqAccumulator":
        """A step has so many `queries`."""
        batch, tokens, heads, dim = q.shape
        steps = tile_count(tokens, queries)
        shape = batch, heads, steps * queries // ROWS, dim + 1, ROWS
        states = jax.new_ref(jnp.zeros((batch, heads, steps), jnp.int32))
        return cls(jax.ShapeDtypeStruct(shape, jnp.float32), states)

    @property
    def tiles_per_step(self) -> int:
        return self.tiles.shape[2] // self.states.shape[2]


class _Refs(NamedTuple):
    accumulated: DqAccumulator
    anchors: Anchors
    scale: Ref
    dq: Ref
    staging: Ref


def backward_postprocess(
    accumulated: DqAccumulator,
    anchors: Anchors,
    scale: Float[Array, "#batch"],
    dq: jax.ShapeDtypeStruct,
) -> Query:
    batch, tokens, heads, dim = dq.shape
    grid = batch, tile_count(tokens, ROWS), heads

    def body(refs: _Refs) -> None:
        sequence, tile, head = place_in(grid)
        where, rows, sums = (sequence, head), pl.ds(tile * ROWS, ROWS), refs.accumulated
        # The loads that need no other come first, so that they wait together.
        found = refs.anchors.find(where, tile * ROWS)
        is_used = sums.states[*where, lax.div(tile, jnp.int32(sums.tiles_per_step))] != 0
        correct = refs.anchors.load(where, tile * ROWS, found, slice(None), dim)
        load = functools.partial(intrinsics.load_strips, sums.tiles.at[*where, tile])
        total = correct(*lax.cond(is_used, load, lambda: (matrix_of(0, dim), per_row_of(0))))
        scaled = total * refs.scale[shared_index(refs.scale, (sequence,))]
        staging = None if refs.staging is None else refs.staging.at[0]
        send_tokens(Parcel(scaled, staging, Tokens(refs.dq, sequence, rows, head)))
        finish_sending()

    frozen = accumulated._replace(states=jax.freeze(accumulated.states))
    refs = _Refs(frozen, anchors, scale, dq, staging_for(dq, width(dim), 1, most=dim))
    return launch(body, refs, "jaxmask_backward_postprocess", math.prod(grid)).dq

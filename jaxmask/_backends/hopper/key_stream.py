"""The producer's side of a kernel that walks the keys of a tile of queries."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from jaxmask._backends.hopper.buffers import Ring
from jaxmask._backends.hopper.fragments import Ref
from jaxmask._backends.hopper.work_order import Item
from jaxmask._planning.walk import Cursor, Walk, column_tile


def stream_keys(
    walk: Walk,
    item: Item,
    heads: int,
    streams: Sequence[tuple[Ref, Ring]],
    tickets: Ref,
    steps: tuple[Array, Array],
    start: Cursor,
) -> None:
    """Fills each ring from its array of keys or values. The first ring brings the tickets too."""
    (keys, first_ring), width = streams[0], walk.shape.columns
    kv_head = lax.div(item.head, jnp.int32(heads // keys.shape[2]))

    def load(step: Array, cursor: Cursor) -> Cursor:
        tile = item.sequence, pl.ds(column_tile(cursor.ticket) * width, width), kv_head
        following = walk.advance(item.where, item.tile, cursor)
        for source, ring in streams:
            ring.claim(step)
            if ring is first_ring:
                tickets[ring.slot(step)] = cursor.ticket
            ring.fill(step, source.at[tile])
        return following

    lax.fori_loop(*steps, load, start)

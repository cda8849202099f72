"""Mosaic GPU kernels for Hopper.

In each main kernel, one warpgroup is the producer: it walks the plan and has the copy engine fill
rings of shared-memory buffers. The others are consumers, and multiply what arrives, 64 rows each.
"""

import functools

import jax.numpy as jnp

from jaxmask._backends.hopper import decode, forward
from jaxmask._backends.hopper.backward import backward
from jaxmask._backends.hopper.scorer import unit
from jaxmask._backends.hopper.scores import score
from jaxmask._backends.interface import Key, Query, Value
from jaxmask._backends.passes import Attended, Passes
from jaxmask._planning.plan import Visibility
from jaxmask._planning.tile_shapes import MOST_DECODED_QUERIES
from jaxmask._scores.scoring import Scoring


@functools.cache
def passes(reproducible: bool) -> Passes:
    return Passes(_forward, functools.partial(backward, reproducible=reproducible), score)


def _forward(
    query: Query, key: Key, value: Value, visibility: Visibility, scoring: Scoring
) -> Attended:
    kernel = decode if query.shape[1] <= MOST_DECODED_QUERIES else forward
    out, normaliser = kernel.forward(query, key, value, visibility, scoring)
    lse = normaliser.peak * unit(scoring, scoring.scale(3)) + normaliser.rest
    if scoring.sinks is not None:  # An extreme sink does not survive the change of unit.
        lse = jnp.maximum(lse, scoring.sinks[:, None])
    return out, lse, normaliser

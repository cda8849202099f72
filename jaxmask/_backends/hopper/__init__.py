"""Mosaic GPU kernels for Hopper.

In each main kernel, one warpgroup is the producer: it walks the plan and has the copy engine fill
rings of shared-memory buffers. The others are consumers, and multiply what arrives, 64 rows each.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxmask._backends.hopper import decode, forward
from jaxmask._backends.hopper.backward import backward
from jaxmask._backends.hopper.scorer import unit
from jaxmask._backends.hopper.scores import score
from jaxmask._backends.interface import Query
from jaxmask._backends.passes import Attended, Passes
from jaxmask._planning.tile_shapes import MOST_DECODED_QUERIES
from jaxmask._scores.scoring import Scoring


@functools.cache
def passes(reproducible: bool) -> Passes:
    return Passes(_forward, functools.partial(backward, reproducible=reproducible), score, _unit)


def _forward(query: Query, *rest: Any) -> Attended:
    return (decode if query.shape[1] <= MOST_DECODED_QUERIES else forward).forward(query, *rest)


def _unit(scoring: Scoring) -> Array:
    return jnp.full_like(scoring.scale(3), unit(scoring, scoring.scale(3)), jnp.float32)

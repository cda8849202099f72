"""Attention in jnp, tile by tile with an online softmax. Any platform, linear memory."""

import functools

import jax.numpy as jnp
from jaxtyping import Array

from jaxmask._backends.blockwise.algorithms import backward, forward, score
from jaxmask._backends.passes import Passes
from jaxmask._scores.scoring import Scoring


@functools.cache
def passes(platform: str) -> Passes:
    bind = functools.partial
    bound = bind(forward, platform), bind(backward, platform), bind(score, platform)
    return Passes(*bound, _unit, has_forward_mode=True)


def _unit(scoring: Scoring) -> Array:
    return jnp.ones_like(scoring.scale(3), jnp.float32)

"""Attention in jnp, tile by tile with an online softmax. Any platform, linear memory."""

import functools

from jaxmask._backends.blockwise.algorithms import backward, forward, score
from jaxmask._backends.passes import Passes


@functools.cache
def passes(platform: str) -> Passes:
    bind = functools.partial
    bound = bind(forward, platform), bind(backward, platform), bind(score, platform)
    return Passes(*bound, has_forward_mode=True)

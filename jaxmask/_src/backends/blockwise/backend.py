"""The blockwise backend, which serves every call."""

import functools

import jax.numpy as jnp

from jaxmask._src.backends.blockwise.algorithms import backward, forward, score
from jaxmask._src.backends.blockwise.any_order import tangent
from jaxmask._src.backends.blockwise.tiles import blockwise_tile
from jaxmask._src.backends.protocol import Backend, Inputs, Passes
from jaxmask._src.core.symbolic import at_most
from jaxmask._src.planning.block_list import TileShape
from jaxmask._src.planning.visibility import Visibility

# Up to here, a CPU loses more to loops and to computing the scores twice than it gains by skipping.
MOST_SMALL_TOKENS = 384


class Blockwise(Backend):
    name, reads_stored = "blockwise", True

    def is_small(self, platform: str, q_len: int, kv_len: int) -> bool:
        return platform == "cpu" and all(at_most(n, MOST_SMALL_TOKENS) for n in (q_len, kv_len))

    def forward_tile(self, platform: str, inputs: Inputs) -> TileShape:
        return blockwise_tile(platform, inputs.visibility)

    def tiles_to_plan(self, platform: str, visibility: Visibility) -> set[TileShape]:
        return {blockwise_tile(platform, visibility)}

    def passes(self, platform: str, reproducible: bool) -> Passes:
        bound = (functools.partial(run, platform) for run in (forward, backward, tangent, score))
        return Passes._make([*bound, lambda x: jnp.ones_like(x.scale(3), jnp.float32)])

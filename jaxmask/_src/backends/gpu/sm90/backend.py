"""What the Hopper kernels serve. It imports Mosaic GPU, which older jax lacks, only to run them."""

import jax.numpy as jnp

from jaxmask._src.backends.gpu.common import support
from jaxmask._src.backends.gpu.sm90 import tiles
from jaxmask._src.backends.gpu.sm90.tiles import Kind, Options
from jaxmask._src.backends.protocol import Backend, Inputs, Passes, Request
from jaxmask._src.core.device import default_device, is_hopper
from jaxmask._src.planning.block_list import TileShape
from jaxmask._src.planning.visibility import Visibility


class Hopper(Backend):
    name, needs_cuda = "pallas", True

    def why_not(self, request: Request) -> str | None:
        if not is_hopper(request.device) and not support.is_only_lowered(request):
            return f"the kernels need a Hopper GPU (H100, H200), got {request.device.device_kind}"
        if request.dtype not in (jnp.bfloat16, jnp.float16):
            return f"the kernels need bfloat16 or float16, got {request.dtype}"
        return support.why_not(request, 2 * support.WIDEST_HEAD) or tiles.why_slower(request)

    def forward_tile(self, platform: str, inputs: Inputs) -> TileShape:
        query, _, value, visibility, scoring = inputs
        (q_len, heads, dim), (kv_heads, value_dim) = query.shape[1:], value.shape[2:]
        if q_len <= support.MOST_DECODED_QUERIES:
            return tiles.decode_tile(q_len, heads // kv_heads, dim, value_dim)
        kind = Kind.of(visibility, heads // kv_heads, Options.of(scoring))
        return tiles.forward_tile(max(dim, value_dim), kind)[0]

    def tiles_to_plan(self, platform: str, visibility: Visibility) -> set[TileShape]:
        """All but those for decoding, `jvp`, scores and heads above 256 dims."""
        kinds = [Kind.of(visibility, n, options) for n in (1, 2, 3, 4) for options in Options]
        shapes, tables = set(), (tiles.forward_tile, tiles.backward_dq_tile)
        for dim in (32, 64, 128, 256):
            shapes |= {tiles.backward_tile(dim), *(x(dim, y)[0] for x in tables for y in kinds)}
        return shapes if platform == "gpu" and is_hopper(default_device()) else set()

    def passes(self, platform: str, reproducible: bool) -> Passes:
        from jaxmask._src.backends.gpu.sm90.passes import passes

        return passes(reproducible)

"""What the portable kernels serve, and with which tiles."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmask._src.backends import stored
from jaxmask._src.backends.gpu.common import support
from jaxmask._src.backends.gpu.sm80 import tiles
from jaxmask._src.backends.gpu.sm80.tiles import Heads, Tiling
from jaxmask._src.backends.protocol import (
    Attended,
    Backend,
    BackwardArgs,
    Gradients,
    Inputs,
    Passes,
    Request,
    Scores,
    TangentArgs,
    Tangents,
)
from jaxmask._src.backends.stored import Stored
from jaxmask._src.core.arrays import pad_axis, round_up
from jaxmask._src.core.device import capability, default_device, is_hopper, shared_memory
from jaxmask._src.planning.block_list import TileShape
from jaxmask._src.planning.visibility import Visibility

_Table = Callable[[Heads, int], Tiling | None]
_FLOAT32_BITS = 16  # Two bfloat16 terms.


class Portable(Backend):
    name, other_names, needs_cuda, reads_stored = "pallas_mma", ("pallas",), True, True

    def why_not(self, request: Request) -> str | None:
        device, dtype = request.device, request.dtype
        if capability(device) < (8, 0) and not support.is_only_lowered(request):
            return f"the kernels need an NVIDIA GPU from Ampere on, got {device.device_kind}"
        if dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
            return f"the kernels need bfloat16, float16 or float32, got {dtype}"
        if request.bits > _FLOAT32_BITS:
            return (
                f"the kernels keep {_FLOAT32_BITS} bits of a float32, and precision or "
                f"jax.default_matmul_precision asks for {request.bits}"
            )
        if obstacle := support.why_not(request):
            return obstacle
        heads = Heads(request.dim, request.value_dim, dtype.itemsize, is_light=False, reach=0)
        tables = tiles.forward, tiles.decode, tiles.backward_dkv, tiles.backward_dq, tiles.tangent
        if not all(table(heads.for_backward(), _room()) for table in tables):
            return f"{dtype} heads of {heads.widest} dims do not fit this card's shared memory"
        return None

    def forward_tile(self, platform: str, inputs: Inputs) -> TileShape:
        return _forward_tiling(inputs)[1]

    def tiles_to_plan(self, platform: str, visibility: Visibility) -> set[TileShape]:
        """All but those for decoding, `jvp` and scores. Hopper has others for wide 16-bit heads."""
        if platform != "gpu":
            return set()
        has_better, shapes = is_hopper(default_device()), set()
        for dim, itemsize, plain in itertools.product((32, 64, 128, 256), (2, 4), (True, False)):
            heads = Heads.of(dim, dim, itemsize, visibility, plain)
            is_small = heads.has_small_blocks or heads.keys <= support.MOST_SHORT_KEYS
            if has_better and itemsize == 2 and dim > 64 and not is_small:
                continue
            asked = [(x, heads) for x in (tiles.forward, tiles.backward_dkv, tiles.backward_dq)]
            for table, sizes in (*asked, (tiles.backward_dkv, heads.for_sums_of_dq())):
                if tiling := table(sizes, _room()):
                    shapes.add(tiling.shape(by_key=table is tiles.backward_dkv))
        return shapes

    def passes(self, platform: str, reproducible: bool) -> Passes:
        from jaxmask._src.backends.gpu.common.scorer import unit_of_maxes
        from jaxmask._src.backends.gpu.common.table_passes import with_tables

        backward = functools.partial(_backward, reproducible)
        return with_tables(Passes(_forward, backward, _tangent, _score, unit_of_maxes))


def _heads(inputs: Inputs) -> Heads:
    query, key, value, visibility, scoring = inputs
    value_dim = (key if value is None else value).shape[3]
    heads = Heads.of(key.shape[3], value_dim, query.dtype.itemsize, visibility, scoring.is_plain)
    rows = query.shape[1] * query.shape[2] // key.shape[2]
    return heads._replace(is_narrow=_is_narrow(key), packed_rows=rows)


def _is_narrow(key: Array | Stored) -> bool:
    return isinstance(key, Stored) and key.scales is not None


def _room() -> int:
    """Mosaic, too, compiles for the default device."""
    return shared_memory(default_device())


def _tiling(table: _Table, heads: Heads) -> Tiling:
    tiling = table(heads, _room())
    assert tiling is not None, "`why_not` has seen to that."
    return tiling


def _forward_tiling(inputs: Inputs) -> tuple[Tiling, TileShape]:
    (_, q_len, heads, _), sizes = inputs.query.shape, _heads(inputs).for_forward()
    if not support.is_decoding(q_len, inputs.key.shape[1]):
        return (tiling := _tiling(tiles.forward, sizes)), tiling.shape()
    tiling = _tiling(tiles.decode, sizes)
    return tiling, TileShape(q_len, tiling.columns, heads=heads // inputs.key.shape[2])


def _aligned(inputs: Inputs) -> Inputs:
    """Copies and stores move 8 dims at once, or 16 of 8 bits."""
    operands = inputs[:3]
    if isinstance(key := inputs.key, Stored):
        if all(x.shape[3] % max(8, 16 // key.data.dtype.itemsize) == 0 for x in operands[1:]):
            return stored.with_unseen_as_padding(inputs)
        return _aligned(stored.as_arrays(inputs, is_dense=False))
    return Inputs._make([*_padded(operands), *inputs[3:]])


def _padded(operands: tuple[Array, ...]) -> tuple[Array, ...]:
    return jax.tree.map(lambda x: pad_axis(x, 3, round_up(x.shape[3], 8)), operands)


def _forward(inputs: Inputs) -> Attended:
    from jaxmask._src.backends.gpu.sm80 import eight_bits
    from jaxmask._src.backends.gpu.sm80.decode import decode
    from jaxmask._src.backends.gpu.sm80.forward import forward

    tiling, shape = _forward_tiling(padded := _aligned(inputs))
    if is_narrow := _is_narrow(padded.key):
        padded = padded._replace(query=eight_bits.even_dims_first(padded.query))
    is_decoding = support.is_decoding(inputs.query.shape[1], inputs.key.shape[1])
    results = decode(padded, tiling, shape) if is_decoding else forward(padded, tiling)

    def as_given(x: Array) -> Array:
        x = x[..., : inputs.value.shape[3]]
        return eight_bits.dims_in_order(x) if is_narrow else x

    return jax.tree.map(lambda x: as_given(x) if x.ndim == 4 else x, results)


def _backward(reproducible: bool, inputs: Inputs, saved: BackwardArgs) -> Gradients:
    from jaxmask._src.backends.gpu.sm80.backward import backward, can_finish_dq

    heads = _heads(inputs).for_backward()
    heads = heads if can_finish_dq(inputs, saved) else heads.for_sums_of_dq()
    tilings = _tiling(tiles.backward_dkv, heads), _tiling(tiles.backward_dq, heads)
    *padded, d_arrays = backward(_aligned(inputs), saved, *tilings, reproducible=reproducible)
    dq, dk, dv = (d[..., : x.shape[3]] for d, x in zip(padded, inputs[:3], strict=True))
    return dq, dk, dv, d_arrays


def _tangent(inputs: Inputs, given: TangentArgs) -> Tangents:
    from jaxmask._src.backends.gpu.sm80.tangent import tangent

    padded = TangentArgs._make([*_padded(given[:3]), given.attended])
    tiling = _tiling(tiles.tangent, _heads(inputs).for_forward())
    d_out, d_lse = tangent(_aligned(inputs), padded, tiling)
    return d_out[..., : inputs.value.shape[3]], d_lse


def _score(fill: float, inputs: Inputs) -> Scores:
    from jaxmask._src.backends.gpu.sm80.scores import score

    return score(fill, _aligned(inputs), tiles.SCORES)

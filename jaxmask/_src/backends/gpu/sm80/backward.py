"""The backward pass: a single pass over the keys, and one over the queries only where needed."""

from jaxtyping import Array

from jaxmask._src.backends.correction import has_known_sums
from jaxmask._src.backends.gpu.common.layout import LONGEST_TILE, BackwardInputs, output_like
from jaxmask._src.backends.gpu.common.tile_gradient import OperandGradients, by_query_and_by_key
from jaxmask._src.backends.gpu.sm80.backward_dkv import backward_dkv
from jaxmask._src.backends.gpu.sm80.backward_dq import backward_dq
from jaxmask._src.backends.gpu.sm80.dq_accumulator import DqAccumulator
from jaxmask._src.backends.gpu.sm80.dq_writer import DqWriter
from jaxmask._src.backends.gpu.sm80.query_stream import QueryStream
from jaxmask._src.backends.gpu.sm80.stats import make_stats
from jaxmask._src.backends.gpu.sm80.tiles import Tiling
from jaxmask._src.backends.protocol import BackwardArgs, Gradients, Inputs
from jaxmask._src.core.arrays import pad_axis


def backward(
    call: Inputs, saved: BackwardArgs, dkv_tiling: Tiling, dq_tiling: Tiling, *, reproducible: bool
) -> Gradients:
    q, k, v, visibility, scoring = call
    (batch, q_len, heads, _), (by_query, by_key) = q.shape, by_query_and_by_key(saved.wanted)
    sizes, shape = (batch, heads, q_len, k.shape[1]), dkv_tiling.shape(by_key=True)
    is_direct = dkv_tiling.has_all_keys and can_finish_dq(call, saved)
    on_chip = is_direct and saved.correction is not None
    stats = make_stats(
        saved, scoring, shape.columns if is_direct else LONGEST_TILE, on_chip=on_chip
    )
    inputs = BackwardInputs(q, k, v, pad_axis(saved.d_out, 3, v.shape[3]), stats)
    stream = QueryStream.of(dkv_tiling, inputs, call, saved if on_chip else None)

    if is_direct:
        target = DqWriter(output_like(q), k.shape[1])
    else:
        target = None if reproducible or by_query else DqAccumulator.of(inputs, dkv_tiling.width(q))
    operands = OperandGradients.of(by_key, sizes, shape, reproducible)
    dk, dv, target = backward_dkv(call, inputs, stream, dkv_tiling, operands, target)
    d_operands = operands.collect()

    def finished(dq: Array, row_sums: Array) -> Array:
        return (saved.without_drift(dq, row_sums, k) * scoring.scale(4)).astype(saved.dq_dtype(q))

    if target is None:
        operands = OperandGradients.of(by_query, sizes, dq_tiling.shape(), reproducible)
        dq = finished(*backward_dq(inputs, visibility, dq_tiling, scoring, operands))
        d_operands |= operands.collect()
    else:
        dq = target.dq if isinstance(target, DqWriter) else finished(*target.collect(q))
    return dq, dk, dv, tuple(map(d_operands.get, range(len(saved.wanted))))


def can_finish_dq(call: Inputs, saved: BackwardArgs) -> bool:
    """Whether a team with all keys has the anchors, can tell the drift, and needs no other sum."""
    knows_drift = saved.correction is None or has_known_sums(call.scoring)
    return saved.anchor_keys is None and knows_drift and not by_query_and_by_key(saved.wanted)[0]

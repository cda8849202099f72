"""The backward pass: a single pass over the keys, and one over the queries only where needed."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jaxmask._src.backends.correction import rounded
from jaxmask._src.backends.gpu.common import layout
from jaxmask._src.backends.gpu.common.fragments import ROWS, Ref
from jaxmask._src.backends.gpu.common.launch import launch, place_in
from jaxmask._src.backends.gpu.common.layout import LONGEST_TILE, BackwardInputs
from jaxmask._src.backends.gpu.common.query_stats import MINUS_DELTA, StatSources
from jaxmask._src.backends.gpu.common.scorer import Scorer
from jaxmask._src.backends.gpu.common.tile_gradient import OperandGradients, by_query_and_by_key
from jaxmask._src.backends.gpu.sm80.backward_dkv import backward_dkv
from jaxmask._src.backends.gpu.sm80.backward_dq import backward_dq
from jaxmask._src.backends.gpu.sm80.dq_accumulator import DqAccumulator
from jaxmask._src.backends.gpu.sm80.tiles import Tiling
from jaxmask._src.backends.protocol import BackwardArgs, Gradients, Inputs
from jaxmask._src.core.arrays import pad_axis
from jaxmask._src.scores.scoring import Scoring


def backward(
    call: Inputs, saved: BackwardArgs, dkv_tiling: Tiling, dq_tiling: Tiling, *, reproducible: bool
) -> Gradients:
    q, k, v, visibility, scoring = call
    (batch, q_len, heads, _), (by_query, by_key) = q.shape, by_query_and_by_key(saved.wanted)
    sizes = batch, heads, q_len, k.shape[1]
    d_out = pad_axis(saved.d_out, 3, v.shape[3])
    inputs = BackwardInputs(q, k, v, d_out, _stats(saved, scoring))

    accumulator = None if reproducible or by_query else DqAccumulator.of(inputs)
    operands = OperandGradients.of(by_key, sizes, dkv_tiling.shape(by_key=True), reproducible)
    dk, dv = backward_dkv(inputs, visibility, dkv_tiling, scoring, operands, accumulator)
    d_operands = operands.collect()
    if accumulator is None:
        operands = OperandGradients.of(by_query, sizes, dq_tiling.shape(), reproducible)
        dq, row_sums = backward_dq(inputs, visibility, dq_tiling, scoring, operands)
        d_operands |= operands.collect()
    else:
        dq, row_sums = accumulator.collect(q_len)
    dq = (saved.without_drift(dq, row_sums, k) * scoring.scale(4)).astype(saved.dq_dtype(q))
    return dq, dk, dv, tuple(map(d_operands.get, range(len(saved.wanted))))


class _Refs(NamedTuple):
    sources: StatSources
    scoring: Scoring
    stats: Ref


def _stats(saved: BackwardArgs, scoring: Scoring) -> Float[Array, "batch heads stats T"]:
    """XLA sums `delta`, which then enters as a gradient of the lse would."""
    if saved.d_out.dtype == jnp.float32:
        saved = saved._replace(d_out=_as_multiplied(saved.d_out))
    sources = StatSources(None, *jax.tree.map(layout.by_head, (saved.normaliser, -saved.delta())))
    batch, heads, _, tokens = sources.output.shape
    grid = batch, heads, tokens // ROWS

    def body(refs: _Refs) -> None:
        sequence, head, tile = place_in(grid)
        own = refs.stats.at[sequence, head, :, pl.ds(tile * ROWS, ROWS)]
        scorer, where = Scorer(refs.scoring, sequence), (sequence, head)
        own[MINUS_DELTA] = refs.sources.begin(own, scorer, where, tile * ROWS, LONGEST_TILE)

    refs = _Refs(sources, scoring.without_pairs(), sources.output)
    return launch(body, refs, "jaxmask_mma_backward_preprocess", math.prod(grid)).stats


def _as_multiplied(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The sum of its two terms. An offset of the values cancels only if `delta` has the same dO."""
    leading = rounded(x, jnp.bfloat16)
    return jnp.where(jnp.isfinite(leading), leading + rounded(x - leading, jnp.bfloat16), x)

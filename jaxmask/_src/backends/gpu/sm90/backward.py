"""The backward pass: lays out the operands, and runs the kernels of one `Strategy`."""

import jax
import jax.numpy as jnp

from jaxmask._src.backends.gpu.common.anchors import Anchors
from jaxmask._src.backends.gpu.common.layout import BackwardInputs
from jaxmask._src.backends.gpu.common.query_stats import StatSources
from jaxmask._src.backends.gpu.common.support import is_halved, width
from jaxmask._src.backends.gpu.common.tile_gradient import (
    BIAS,
    OperandGradients,
    by_query_and_by_key,
)
from jaxmask._src.backends.gpu.sm90 import tiles
from jaxmask._src.backends.gpu.sm90.backward_dkv import backward_dkv
from jaxmask._src.backends.gpu.sm90.backward_dkv_wide import backward_dkv_wide
from jaxmask._src.backends.gpu.sm90.backward_dq import backward_dq
from jaxmask._src.backends.gpu.sm90.backward_preprocess import backward_preprocess
from jaxmask._src.backends.gpu.sm90.dq_accumulator import backward_postprocess
from jaxmask._src.backends.gpu.sm90.strategy import Strategy
from jaxmask._src.backends.padding import without_padding, without_padding_tokens
from jaxmask._src.backends.protocol import BackwardArgs, Gradients, Inputs


def backward(call: Inputs, saved: BackwardArgs, *, reproducible: bool) -> Gradients:
    query, key, value, visibility, scoring = call
    (batch, q_len, heads, _), (_, kv_len, kv_heads, _) = query.shape, key.shape
    sizes, dim = (batch, heads, q_len, kv_len), max(width(key.shape[3]), width(value.shape[3]))
    halved = is_halved(key.shape[3])
    by_query, by_key = by_query_and_by_key(saved.wanted)
    mod = scoring.score_mod
    d_bias = by_key.get(BIAS) if mod is not None and mod.has_bias and not reproducible else None
    strategy = Strategy.of(call, dim, reproducible or bool(by_query), d_bias)

    inputs, stats = BackwardInputs(query, key, value, saved.d_out), StatSources.of(saved)
    if not strategy.has_short_tiles:
        stats = backward_preprocess(stats, inputs.d_out, visibility, scoring)
    if strategy is Strategy.WIDE:  # Its kernel over keys does not clear padding.
        zeroed = without_padding_tokens(query, key, value, visibility)
        inputs = BackwardInputs(*zeroed, without_padding(saved.d_out, visibility.by_query))

    dq, d_operands, dq_dtype = None, {}, saved.dq_dtype(query)
    if strategy is not Strategy.SINGLE_PASS:
        kind = tiles.Kind.of(visibility, heads // kv_heads, tiles.Options.of(scoring))
        shape, together = tiles.backward_dq_tile(dim, kind, halved)
        operands = OperandGradients.of(by_query, sizes, shape, reproducible, halved)
        own, anchors = inputs._replace(stats=stats), Anchors.of(saved, inputs.k)
        dq, stats = backward_dq(call, own, anchors, shape, together, operands, dq_dtype)
        d_operands = operands.collect()

    loads_pairs = mod is not None and bool(mod.has_bias or mod.tables)
    shape = (
        tiles.SHORT_TILE
        if strategy.has_short_tiles
        else tiles.backward_tile(dim, loads_pairs, halved)
    )
    operands = OperandGradients.of(by_key, sizes, shape, reproducible, halved)
    inputs = inputs._replace(stats=stats)
    if strategy is Strategy.WIDE:
        dk, dv = backward_dkv_wide(inputs, visibility.block_list(shape), scoring, operands)
    else:
        accumulated, dk, dv = backward_dkv(inputs, visibility, shape, scoring, operands, strategy)
        if accumulated is not None:
            scale = jnp.atleast_1d(jnp.float32(scoring.scale(1)))
            like = jax.ShapeDtypeStruct(inputs.q.shape, dq_dtype)
            dq = backward_postprocess(accumulated, Anchors.of(saved, inputs.k), scale, like)
    d_operands |= operands.collect()
    assert dq is not None

    return dq, dk, dv, tuple(map(d_operands.get, range(len(saved.wanted))))

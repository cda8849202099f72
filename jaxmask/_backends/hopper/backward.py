"""The backward pass: lays out the operands, and runs one kernel or two.

The kernel over keys can give every gradient in one pass, but its blocks add into dQ in no fixed
order. A kernel over queries takes dQ over if that order must not matter, if an operand's gradient
is a sum along the keys, or if the heads are wide. It repeats two of the five products. On a narrow
mask those cost less than the passes over memory that it saves.
"""

import jax.numpy as jnp
from jaxtyping import Array

from jaxmask._backends.hopper.anchors import Anchors
from jaxmask._backends.hopper.fragments import ROWS
from jaxmask._backends.hopper.key_gradients import key_gradients
from jaxmask._backends.hopper.launch import padded_dim, tileable
from jaxmask._backends.hopper.per_query import FieldSources, per_query
from jaxmask._backends.hopper.query_gradients import query_gradients
from jaxmask._backends.hopper.tile_gradient import BackwardInputs, OperandGradients
from jaxmask._backends.hopper.wide_key_gradients import wide_key_gradients
from jaxmask._backends.interface import Key, Query, Value, without_padding, without_padding_tokens
from jaxmask._backends.passes import Gradients, Upstream
from jaxmask._masks.terms import band, real_rows
from jaxmask._planning.plan import Visibility
from jaxmask._planning.tile_shapes import (
    LONGEST_TILE,
    backward_tile,
    is_narrow,
    query_gradient_tile,
)
from jaxmask._scores.scoring import Scoring


def backward(
    query: Query,
    key: Key,
    value: Value,
    visibility: Visibility,
    scoring: Scoring,
    upstream: Upstream,
    *,
    reproducible: bool,
) -> Gradients:
    (batch, q_len, heads, _), kv_len = query.shape, key.shape[1]
    dim, value_dim = padded_dim(key), padded_dim(value)
    # Padding would cost passes of its own, and options would be computed twice.
    is_simple = scoring.is_plain and not _has_padding(visibility)
    narrow = is_simple and is_narrow(max(dim, value_dim), band(visibility.by_query))
    by_key = backward_tile(max(dim, value_dim), narrow)
    is_wide = by_key.rows == ROWS
    wanted = {place: like for place, like in enumerate(upstream.wanted) if like is not None}
    along_keys = {n: x for n, x in wanted.items() if x.shape[2] > 1 and x.shape[3] == 1}
    others = {n: x for n, x in wanted.items() if n not in along_keys}

    def tiled(*operands: Array) -> list[Array]:
        return [tileable(x, LONGEST_TILE, padded_dim(x)) for x in operands]

    operands = tiled(query, key, value, upstream.d_out)
    sources = FieldSources.of(upstream)
    fields = sources if narrow else per_query(sources, operands[3], scoring)
    # For the kernels that do not clear padding themselves.
    zeroed = without_padding_tokens(query, key, value, visibility)
    cleared = tiled(*zeroed, without_padding(upstream.d_out, visibility.by_query))

    dq, d_operands = None, {}
    if narrow or is_wide or reproducible or along_keys:
        kind = visibility.kind(heads // key.shape[2], scoring.is_plain)
        by_query, together = query_gradient_tile(kind)
        sums = OperandGradients.of(
            along_keys, (batch, heads, q_len, kv_len), by_query, reproducible
        )
        inputs, walk = BackwardInputs(*cleared, per_query=fields), visibility.walk(by_query)
        anchors = Anchors.of(upstream, inputs.k)
        dq, fields = query_gradients(inputs, anchors, walk, together, scoring, sums)
        d_operands = sums.collect()

    sums = OperandGradients.of(others, (batch, heads, kv_len, q_len), by_key, reproducible)
    inputs = BackwardInputs(*(cleared if is_wide else operands), per_query=fields)
    if is_wide:
        dk, dv = wide_key_gradients(inputs, visibility.walk(by_key), scoring, sums)
    else:
        summed, dk, dv = key_gradients(
            inputs, visibility, by_key, scoring, sums, with_dq=dq is None, skips=narrow
        )
        if summed is not None:
            scale = jnp.atleast_1d(jnp.float32(scoring.scale(1)))
            dq = summed.rounded(Anchors.of(upstream, inputs.k), scale, like=inputs.q)
    d_operands |= sums.collect()
    assert dq is not None

    dq, dk, dv = (d[*map(slice, x.shape)] for d, x in ((dq, query), (dk, key), (dv, value)))
    return dq, dk, dv, tuple(map(d_operands.get, range(len(upstream.wanted))))


def _has_padding(visibility: Visibility) -> bool:
    return any(real_rows(term) is not None for term in (visibility.by_query, visibility.by_key))

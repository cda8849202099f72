"""The backward pass: lays out the operands, and runs one kernel or two.

The kernel over keys can give every gradient in one pass, but its blocks add into dQ in no fixed
order. A kernel over queries takes dQ over if that order must not matter, if an operand's gradient
is a sum along the keys, or if the heads are wide. It repeats two of the five products.
"""

from jaxtyping import Array

from jaxmask._backends.hopper.fragments import ROWS
from jaxmask._backends.hopper.key_gradients import key_gradients
from jaxmask._backends.hopper.launch import padded_dim, tileable
from jaxmask._backends.hopper.per_query import per_query
from jaxmask._backends.hopper.query_gradients import query_gradients
from jaxmask._backends.hopper.tile_gradient import BackwardInputs, OperandGradients
from jaxmask._backends.hopper.wide_key_gradients import wide_key_gradients
from jaxmask._backends.interface import Key, Query, Value, without_padding, without_padding_tokens
from jaxmask._backends.passes import Gradients, Upstream
from jaxmask._planning.plan import Visibility
from jaxmask._planning.tile_shapes import LONGEST_TILE, backward_tile, query_gradient_tile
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
    by_key = backward_tile(max(dim, value_dim))
    wanted = {place: like for place, like in enumerate(upstream.wanted) if like is not None}
    along_keys = {n: x for n, x in wanted.items() if x.shape[2] > 1 and x.shape[3] == 1}
    others = {n: x for n, x in wanted.items() if n not in along_keys}

    def tiled(*operands: Array) -> list[Array]:
        return [tileable(x, LONGEST_TILE, padded_dim(x)) for x in operands]

    q, k, v, d_out, out = tiled(query, key, value, upstream.d_out, upstream.out)
    fields = per_query(upstream._replace(out=out, d_out=d_out), scoring)
    inputs = BackwardInputs(q, k, v, d_out, fields)
    # For the kernels that do not clear padding themselves.
    zeroed = without_padding_tokens(query, key, value, visibility)
    q, k, v, d_out = tiled(*zeroed, without_padding(upstream.d_out, visibility.by_query))
    cleared = BackwardInputs(q, k, v, d_out, fields)

    operands = OperandGradients.of(others, (batch, heads, kv_len, q_len), by_key, reproducible)
    if by_key.rows == ROWS:
        dq, dk, dv = None, *wide_key_gradients(cleared, visibility.walk(by_key), scoring, operands)
    else:
        with_dq = not (reproducible or along_keys)
        dq, dk, dv = key_gradients(inputs, visibility, by_key, scoring, operands, with_dq=with_dq)
    d_operands = operands.collect()
    if dq is None:
        kind = visibility.kind(heads // key.shape[2], scoring.is_plain)
        by_query, together = query_gradient_tile(kind)
        sizes = batch, heads, q_len, kv_len
        operands = OperandGradients.of(along_keys, sizes, by_query, reproducible)
        dq = query_gradients(cleared, visibility.walk(by_query), together, scoring, operands)
        d_operands |= operands.collect()

    dq, dk, dv = (d[*map(slice, x.shape)] for d, x in ((dq, query), (dk, key), (dv, value)))
    return dq, dk, dv, tuple(map(d_operands.get, range(len(upstream.wanted))))

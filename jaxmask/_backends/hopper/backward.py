"""The backward pass: lays out the operands, and runs one kernel or two.

The kernel over keys can give every gradient in one pass, but its blocks add into dQ in no fixed
order. A kernel over queries takes dQ over if that order must not matter, or if an operand's
gradient is a sum along the keys. It repeats two of the five products.
"""

from jaxtyping import Array

from jaxmask._arrays import pad_axis, round_up
from jaxmask._backends.hopper.key_gradients import key_gradients
from jaxmask._backends.hopper.launch import CONSUMERS, tileable
from jaxmask._backends.hopper.query_gradients import query_gradients
from jaxmask._backends.hopper.scorer import LOG2_E, exponent_factor
from jaxmask._backends.hopper.tile_gradient import BackwardInputs, OperandGradients
from jaxmask._backends.interface import Key, Query, Value
from jaxmask._backends.passes import Gradients, Upstream
from jaxmask._planning.plan import Visibility
from jaxmask._planning.tile_shapes import HOPPER_QUERY_GRADIENT, hopper_tiles
from jaxmask._scores.scoring import Scoring

_LONGEST_TILE = 128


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
    dim, value_dim = round_up(key.shape[3], 64), round_up(value.shape[3], 64)
    by_key = hopper_tiles(dim, value_dim).backward
    if by_key.columns == 64:  # The consumers split dQ by columns, and need 64 each.
        dim = max(dim, CONSUMERS * 64)

    def per_query(x: Array) -> Array:
        return pad_axis(x.swapaxes(1, 2), 2, round_up(q_len, _LONGEST_TILE))

    inputs = BackwardInputs(
        q=tileable(query, _LONGEST_TILE, dim),
        k=tileable(key, _LONGEST_TILE, dim),
        v=tileable(value, _LONGEST_TILE, value_dim),
        d_out=tileable(upstream.d_out, _LONGEST_TILE, value_dim),
        lse=per_query(upstream.lse * (LOG2_E / exponent_factor(scoring))),
        delta=per_query(upstream.delta),
    )
    wanted = {place: like for place, like in enumerate(upstream.wanted) if like is not None}
    along_keys = {n: x for n, x in wanted.items() if x.shape[2] > 1 and x.shape[3] == 1}
    others = {n: x for n, x in wanted.items() if n not in along_keys}

    operands = OperandGradients.of(others, (batch, heads, kv_len, q_len), by_key, reproducible)
    one_pass = not (reproducible or along_keys)
    dq, dk, dv = key_gradients(inputs, visibility.walk(by_key), scoring, operands, with_dq=one_pass)
    d_operands = operands.collect()
    if dq is None:
        by_query = HOPPER_QUERY_GRADIENT
        sizes = batch, heads, q_len, kv_len
        operands = OperandGradients.of(along_keys, sizes, by_query, reproducible)
        dq = query_gradients(inputs, visibility.walk(by_query), scoring, operands)
        d_operands |= operands.collect()

    dq, dk, dv = (d[*map(slice, x.shape)] for d, x in ((dq, query), (dk, key), (dv, value)))
    return dq, dk, dv, tuple(map(d_operands.get, range(len(upstream.wanted))))

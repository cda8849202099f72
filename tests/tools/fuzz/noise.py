"""How far rounding may move each element of a result.

An element is a sum of terms, each with a rounding error of its own. Its noise is the root of the
sum of the squares of their bounds. That holds for one key as for a thousand, and is zero for a
token that the mask hides. All arrays here are such squares until they are returned.
"""

import jax.numpy as jnp
import numpy as np

from tests.support import oracle
from tests.support.oracle import for_each_key_head, sum_to_shape, swap_tokens_and_heads

FLOAT32_ERROR = 2.0**-19  # Of a chain of operations, relative to the greatest value in it.
TERMS_ERROR = 2.0**-17  # In its place, where the kernels split a float32 into two bfloat16.
TANH_ERROR = 2.0**-11  # Of a GPU's own instruction.
DIFFERENCE_ERROR = 1e-9  # Of central differences in float64.
REMAINDER_BITS = 6  # That the backward pass knows of a 16-bit output, beyond its own.


def of_attention(x, exact, visible, *, has_fast_tanh, **options):
    """An `oracle.Result` of noise. The options are those of `oracle.Weights`."""
    weights, dtype = oracle.Weights(x.q, x.k, visible, **options), x.q.dtype
    scores, p = weights.scores, weights.of_keys
    v = oracle.for_each_query_head(x.v, x.q.shape[-2])
    out, d_out = swap_tokens_and_heads(exact.out), swap_tokens_and_heads(x.d_out)
    d_lse = 0 if x.d_lse is None else x.d_lse.mT[..., None]

    rounding, underflow = _unit(dtype) ** 2, visible * _least(dtype) ** 2
    gains = _gains(scores)
    of_score = _score_error(scores, gains, has_fast_tanh)
    lse = np.nan_to_num(weights.lse, neginf=0)[..., None]
    of_lse = (p * of_score).sum(-1, keepdims=True) + FLOAT32_ERROR * (1 + abs(lse))
    relative = rounding + (of_score + of_lse) ** 2

    of_weight = relative * weights.values**2 + underflow * weights.dropout**2
    of_out = of_weight @ v**2 + (rounding + of_lse**2) * out**2
    of_out += (of_out > 0) * _least(dtype) ** 2
    of_dv = for_each_key_head(of_weight.mT @ d_out**2, scores.kv_heads)

    # The backward pass takes delta from the output, which rounded weights have made.
    is_half = dtype.itemsize == 2
    delta, d_weights = (out * d_out).sum(-1, keepdims=True), (d_out @ v.mT) ** 2
    kept = (rounding / 4 ** (REMAINDER_BITS * is_half) + of_lse**2) * out**2 + _least(dtype) ** 2
    of_delta = (kept * d_out**2).sum(-1, keepdims=True) + (of_lse * delta) ** 2
    of_delta = (of_delta + (of_weight * d_weights).sum(-1, keepdims=True)) * np.isfinite(
        weights.lse
    )[..., None]
    d_weights = (d_weights + d_out**2 @ v.mT**2) * weights.dropout**2
    if has_fast_tanh and "softcap" in options:  # The cap's slope is 1 - tanh**2.
        relative = relative + (2 * TANH_ERROR) ** 2
    own = relative * p**2 * (d_weights + delta**2 + d_lse**2) + underflow
    # A row's pairs share the error of delta. By Jensen's inequality, `p` in place of `p**2`
    # covers that in any sum along the keys.
    apart, in_sums = own + p**2 * of_delta, own + p * of_delta

    squares = _of_gradients(scores, gains, apart, in_sums)
    of_sink = of_delta + (rounding + of_lse**2) * (delta**2 + d_lse**2)
    if is_half:
        # What the keys' offset still multiplies: the errors that the sums of dS cannot show.
        if "softcap" in options or "score_fn" in options:
            uncured = in_sums * gains[0] ** 2
        else:
            uncured = FLOAT32_ERROR**2 * p * (d_weights + delta**2 + d_lse**2)
            uncured = uncured + p * weights.of_sinks.sum(-1, keepdims=True) ** 2 * of_sink
        squares = squares._replace(dq=_of_cured_dq(scores, in_sums * gains[0] ** 2, uncured))
    if "sinks" in options:
        dsinks = sum_to_shape(weights.of_sinks**2 * of_sink, (x.q.shape[-2], 1, 1))
        squares = squares._replace(dsinks=dsinks.ravel() + _least(np.float32) ** 2)
    squares = squares._replace(out=swap_tokens_and_heads(of_out), dv=of_dv)
    noise = _as_results(squares, exact, dtype, shared_error=of_lse.max())
    return noise._replace(lse=of_lse[..., 0].mT / 2)  # Halved, as it is a sum and not a root.


def of_scores(scores, exact, visible, d_scores, dtype, *, has_fast_tanh):
    """The same for `oracle.Scores` and their gradients."""
    of_score = _score_error(scores, [1.0], has_fast_tanh)
    of_pair = visible * (_unit(dtype) ** 2 + of_score**2) * d_scores**2
    noise = _as_results(_of_gradients(scores, [1.0], of_pair, of_pair), exact, dtype, 0)
    return noise._replace(out=visible * of_score)


def of_tangents(x, along, exact, visible, *, has_fast_tanh, **options):
    """The same for `oracle.tangents`."""
    weights, dtype = oracle.Weights(x.q, x.k, visible, **options), x.q.dtype
    scores, p, moves = weights.scores, weights.of_keys, oracle.Scores(*along[:2])
    v, dv = (oracle.for_each_query_head(values, x.q.shape[-2]) for values in (x.v, along[2]))
    gains, rounding = _gains(scores), _unit(dtype) ** 2
    of_score = _score_error(scores, gains, has_fast_tanh)
    lse = np.nan_to_num(weights.lse, neginf=0)[..., None]
    of_weight = of_score + (p * of_score).sum(-1, keepdims=True) + FLOAT32_ERROR * (1 + abs(lse))

    d_scaled = scores.scale * (moves.q @ scores.k.mT + scores.q @ moves.k.mT)
    terms = abs(scores.scale) * np.sqrt(moves.q**2 @ scores.k.mT**2 + scores.q**2 @ moves.k.mT**2)
    of_move = FLOAT32_ERROR * (terms + abs(d_scaled))
    if "softcap" in options or "score_fn" in options:  # Their slopes err as the score does.
        of_move += abs(d_scaled) * (2 * of_score + 2 * TANH_ERROR * has_fast_tanh)
    slope = 1 if scores.score_fn is None else scores.score_fn.slopes(scores.biased)[0]
    d_scores = np.where(visible, d_scaled * scores.cap_slope * slope, 0)
    # In 16 bits a row is centred before it is rounded, at any of its heavy keys or at a sink's 0.
    d_lse, is_heavy = exact.lse.mT[..., None], p * 256 >= p.max(-1, keepdims=True)
    spread = (d_scores - d_lse) ** 2
    spread += (spread * is_heavy * visible).max(-1, keepdims=True)
    spread += d_lse**2 * ("score_fn" in options or "sinks" in options)
    relative = rounding + of_weight**2
    of_moved = relative * spread + (of_move * gains[0]) ** 2 + of_weight**2 * d_scores**2
    underflow = visible * _least(dtype) ** 2
    # Under a cap, many keys of a row may have one weight, and all be rounded the same way.
    of_moved = p ** (1 if "softcap" in options else 2) * of_moved + underflow

    out = weights.values @ v
    of_out = of_moved * weights.dropout**2 @ v**2 + of_moved.sum(-1, keepdims=True) * out**2
    of_out += (relative * p**2 + underflow) * weights.dropout**2 @ dv**2
    # What is left of the centre multiplies the error of the output.
    of_out += spread.max(-1, keepdims=True, where=is_heavy, initial=0) * (
        relative * weights.values**2 @ v**2
    )
    # The oracle's own error, which shows where a sink takes nearly all the weight.
    floor = (DIFFERENCE_ERROR * (1 + abs(lse))) ** 2 * visible.any(-1, keepdims=True)
    of_lse = (of_moved.sum(-1, keepdims=True) + floor)[..., 0]
    squares = oracle.Result(swap_tokens_and_heads(of_out + floor), of_lse.mT)
    return _as_results(squares, exact, dtype, shared_error=(visible * of_weight).max())


def _unit(dtype):
    return max(float(jnp.finfo(dtype).eps) / 2, FLOAT32_ERROR)


def _least(dtype):
    """The error of rounding a tiny number. Only float16's subnormals are not flushed to zero."""
    return 2.0**-25 if dtype == np.float16 else 1e-30


def _gains(scores):
    """By how much a `score_fn` may magnify errors in a score, and in each table's gradient."""
    if scores.score_fn is None:
        return [1.0]
    return [np.maximum(abs(slope), 1) for slope in scores.score_fn.slopes(scores.biased)]


def _score_error(scores, gains, has_fast_tanh):
    """Not squared."""
    terms = np.sqrt(scores.q**2 @ scores.k.mT**2) + abs(scores.products)
    error = FLOAT32_ERROR * (1 + abs(scores.scale) * terms + abs(scores.biased))
    if has_fast_tanh and np.ndim(scores.cap_slope):
        error = error + TANH_ERROR * abs(scores.capped)
    return error * gains[0] + FLOAT32_ERROR * abs(scores.values)


def _of_gradients(scores, gains, apart, in_sums):
    """From the noise of the scores' gradient, for a pair alone and in sums along the keys."""
    q, k, scale = scores.q**2, scores.k**2, scores.scale**2
    dbias = dtables = None
    if scores.score_fn is not None:
        dtables = scores.score_fn.sum_into_tables([in_sums * gain**2 for gain in gains[1:]])
    apart, in_sums = apart * gains[0] ** 2, in_sums * gains[0] ** 2
    if scores.bias is not None:
        dbias = sum_to_shape(apart if scores.bias.shape[-1] > 1 else in_sums, scores.bias.shape)
    dq = in_sums @ k
    return oracle.Result(
        out=None,
        lse=None,
        dq=scale * swap_tokens_and_heads(dq),
        dk=scale * for_each_key_head(apart.mT @ q, scores.kv_heads),
        dscale=(in_sums * scores.products**2).sum() + (dq * q).sum(),
        dbias=dbias,
        dtables=dtables,
    )


def _of_cured_dq(scores, in_sums, uncured):
    """The errors of dS multiply each key's difference from an anchor, which may be any key."""
    centred = (scores.k - scores.k.mean(-2, keepdims=True)) ** 2
    # Half of the farthest key's distance will do, as the errors seldom all reach their bounds.
    of_anchor = in_sums.sum(-1, keepdims=True) * centred.max(-2, keepdims=True) / 4
    dq = in_sums @ centred + of_anchor + uncured @ scores.k**2
    return scores.scale**2 * swap_tokens_and_heads(dq)


def _as_results(squares, exact, dtype, shared_error):
    """Adds the last rounding, and an error that all terms of a sum may share."""

    def root(square, right):
        if square is None:
            return None
        if isinstance(square, tuple):
            return tuple(map(root, square, right))
        last = (_unit(dtype) + shared_error) * abs(right) + (square > 0) * _least(dtype)
        return np.sqrt(square + last**2)

    return oracle.Result(*map(root, squares, exact))

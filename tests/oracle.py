"""Attention and its gradients in float64 NumPy, sharing no code with jaxmask.

Arrays have jaxmask's layout, `(*batch, tokens, heads, dim)`, and `visible` is a bool array that
broadcasts to `(*batch, heads, T, S)`.
"""

from typing import NamedTuple

import numpy as np


class Result(NamedTuple):
    """The gradients are those of `sum(out * d_out) + sum(lse * d_lse)`."""

    out: np.ndarray
    lse: np.ndarray
    dq: np.ndarray | None = None
    dk: np.ndarray | None = None
    dv: np.ndarray | None = None
    dscale: np.ndarray | None = None


def attention(
    q, k, v, visible=True, *, d_out=None, d_lse=None, scale=None, softcap=None, round_to=None
):
    """Gives gradients only if there is a `d_out`.

    With a 16-bit dtype as `round_to`, it makes the errors of ordinary dense attention in that
    dtype: scores and softmax stay wide, but weights, outputs and their gradients are rounded.
    """

    def rounded(x):
        return x if round_to is None else x.astype(round_to).astype(np.float64)

    q, k, v = map(_swap_tokens_and_heads, (q, k, v))
    kv_heads = k.shape[-3]
    k, v = (np.repeat(x, q.shape[-3] // kv_heads, axis=-3) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)

    products = q @ k.mT
    scores, slope = _capped(scale * products, softcap)
    weights, lse = _softmax(scores, visible)
    out = _swap_tokens_and_heads(rounded(rounded(weights) @ v))
    if d_out is None:
        return Result(out, lse.mT)

    d_out = _swap_tokens_and_heads(d_out)
    d_lse = 0.0 if d_lse is None else np.asarray(d_lse, np.float64).mT[..., None]
    d_weights = rounded(d_out @ v.mT)
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True) + d_lse)
    d_scaled = d_scores * slope
    d_products = scale * d_scaled
    dq = d_products @ k
    dk = _sum_groups(d_products.mT @ q, kv_heads)
    dv = _sum_groups(rounded(weights).mT @ d_out, kv_heads)
    dq, dk, dv = (_swap_tokens_and_heads(rounded(x)) for x in (dq, dk, dv))
    return Result(out, lse.mT, dq, dk, dv, (d_scaled * products).sum())


def _swap_tokens_and_heads(x):
    return np.ascontiguousarray(np.asarray(x).astype(np.float64).swapaxes(-3, -2))


def _capped(scores, softcap):
    """The capped scores, and their derivative by the uncapped ones."""
    if softcap is None:
        return scores, 1.0
    tanh = np.tanh(scores / softcap)
    return softcap * tanh, 1 - tanh**2


def _softmax(scores, visible):
    """The weights and the lse. A row that sees nothing gets zeros and -inf."""
    scores = np.where(visible, scores, -np.inf)
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    is_empty = np.isneginf(peak)
    exponentials = np.exp(scores - np.where(is_empty, 0, peak))
    total = np.where(is_empty, 1, exponentials.sum(-1, keepdims=True))
    return exponentials / total, (peak + np.log(total))[..., 0]


def _sum_groups(x, kv_heads):
    *batch, heads, tokens, dim = x.shape
    return x.reshape(*batch, kv_heads, heads // kv_heads, tokens, dim).sum(-3)

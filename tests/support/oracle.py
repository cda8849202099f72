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
    dbias: np.ndarray | None = None
    dsinks: np.ndarray | None = None
    dtables: tuple[np.ndarray, ...] | None = None


def attention(q, k, v, visible=True, *, d_out=None, d_lse=None, round_to=None, **options):
    """Takes the options of `Weights`, and gives gradients only if there is a `d_out`.

    With a 16-bit dtype as `round_to`, it makes the errors of ordinary dense attention in that
    dtype: scores and softmax stay wide, but weights, outputs and their gradients are rounded.
    """

    def rounded(x):
        return x if round_to is None else x.astype(round_to).astype(np.float64)

    weights, kv_heads = Weights(q, k, visible, **options), v.shape[-2]
    v = for_each_query_head(v, q.shape[-2])
    out = swap_tokens_and_heads(rounded(rounded(weights.values) @ v))
    if d_out is None:
        return Result(out, weights.lse.mT)

    d_out = swap_tokens_and_heads(d_out)
    d_lse = 0.0 if d_lse is None else np.asarray(d_lse, np.float64).mT
    result = weights.pull_back(rounded(d_out @ v.mT), d_lse)
    dv = for_each_key_head(rounded(weights.values).mT @ d_out, kv_heads)
    return result._replace(out=out, dq=rounded(result.dq), dk=rounded(result.dk), dv=rounded(dv))


def tangents(operands, along, visible=True, step=1e-6, **options):
    """Of the output and the lse, as central differences."""
    pairs = [
        [np.asarray(x, np.float64) for x in pair] for pair in zip(operands, along, strict=True)
    ]
    after, before = (
        attention(*(x + by * d for x, d in pairs), visible, **options) for by in (step, -step)
    )
    lses = (np.where(np.isneginf(x.lse), 0, x.lse) for x in (after, before))
    return (after.out - before.out) / (2 * step), np.subtract(*lses) / (2 * step)


class Scores:
    """`values` is `(*batch, heads, T, S)`. `score_fn` is a `score_mods.ScoreMod`."""

    def __init__(self, q, k, *, scale=None, softcap=None, bias=None, score_fn=None):
        self.q, self.k = swap_tokens_and_heads(q), for_each_query_head(k, q.shape[-2])
        self.kv_heads, self.bias, self.score_fn = k.shape[-2], bias, score_fn
        self.scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
        self.products = self.q @ self.k.mT
        self.capped, self.cap_slope = _capped(self.scale * self.products, softcap)
        self.biased = self.capped if bias is None else self.capped + np.asarray(bias, np.float64)
        self.values = self.biased if score_fn is None else score_fn.apply(self.biased)

    def pull_back(self, d_scores):
        dtables = dbias = None
        if self.score_fn is not None:
            d_scores, dtables = self.score_fn.pull_back(self.biased, d_scores)
        if self.bias is not None:
            dbias = sum_to_shape(d_scores, np.shape(self.bias))
        d_scaled = d_scores * self.cap_slope
        dq = self.scale * swap_tokens_and_heads(d_scaled @ self.k)
        dk = self.scale * for_each_key_head(d_scaled.mT @ self.q, self.kv_heads)
        dscale = (d_scaled * self.products).sum()
        return Result(self.values, None, dq, dk, dscale=dscale, dbias=dbias, dtables=dtables)


class Weights:
    """Also takes the options of `Scores`. `dropout` is the factor of each weight."""

    def __init__(self, q, k, visible=True, *, sinks=None, dropout=1.0, **options):
        self.scores, self.dropout = Scores(q, k, **options), dropout
        self.sinks = None if sinks is None else np.asarray(sinks, np.float64)[:, None]
        scores = np.where(visible, self.scores.values, -np.inf)
        if sinks is not None:
            one_more = np.broadcast_to(self.sinks[..., None], (*scores.shape[:-1], 1))
            scores = np.concatenate([scores, one_more], -1)
        softmax, self.lse = _softmax(scores)
        self.of_keys, self.of_sinks = np.split(softmax, [k.shape[-3]], -1)
        self.values = self.of_keys * dropout

    def pull_back(self, d_weights, d_lse=0.0):
        d_weights = d_weights * self.dropout
        for_the_row = (d_lse - (self.of_keys * d_weights).sum(-1))[..., None]
        result = self.scores.pull_back(self.of_keys * (d_weights + for_the_row))
        if self.sinks is not None:
            dsinks = sum_to_shape(self.of_sinks * for_the_row, (len(self.sinks), 1, 1))
            result = result._replace(dsinks=dsinks.ravel())
        return result._replace(out=self.values, lse=self.lse.mT)


def swap_tokens_and_heads(x):
    return np.ascontiguousarray(np.asarray(x).astype(np.float64).swapaxes(-3, -2))


def _capped(scores, softcap):
    """The capped scores, and their derivative by the uncapped ones."""
    if softcap is None:
        return scores, 1.0
    tanh = np.tanh(scores / softcap)
    return softcap * tanh, 1 - tanh**2


def _softmax(scores):
    """The weights and the lse. A row that sees nothing gets zeros and -inf."""
    row_max = scores.max(-1, keepdims=True, initial=-np.inf)
    is_empty = np.isneginf(row_max)
    exponentials = np.exp(scores - np.where(is_empty, 0, row_max))
    total = np.where(is_empty, 1, exponentials.sum(-1, keepdims=True))
    return exponentials / total, (row_max + np.log(total))[..., 0]


def for_each_query_head(x, heads):
    return np.repeat(swap_tokens_and_heads(x), heads // x.shape[-2], axis=-3)


def for_each_key_head(x, kv_heads):
    *batch, heads, tokens, dim = x.shape
    sums = x.reshape(*batch, kv_heads, heads // kv_heads, tokens, dim).sum(-3)
    return swap_tokens_and_heads(sums)


def sum_to_shape(x, shape):
    padded = (1,) * (x.ndim - len(shape)) + shape
    return x.sum(tuple(axis for axis, n in enumerate(padded) if n == 1)).reshape(shape)

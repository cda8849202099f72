"""Seeded arrays for tests."""

from typing import NamedTuple

import numpy as np


class Inputs(NamedTuple):
    """Attention's operands, and the cotangents of its results."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    d_out: np.ndarray
    d_lse: np.ndarray | None = None


def inputs(
    dtype, T, S=None, *, batch=(1,), heads=1, kv_heads=1, dim=64, value_dim=None, d_lse=False
):
    S, value_dim = T if S is None else S, value_dim or dim
    rng = np.random.default_rng(0)
    shapes = (T, heads, dim), (S, kv_heads, dim), (S, kv_heads, value_dim), (T, heads, value_dim)
    arrays = [rng.normal(size=(*batch, *shape)).astype(dtype) for shape in shapes]
    lse_cotangent = 4 * rng.normal(size=(*batch, T, heads)).astype(np.float32)
    return Inputs(*arrays, lse_cotangent if d_lse else None)


def with_offsets(x, q=0, k=0, v=0):
    """Trained models' tokens have much in common, and normal draws have nothing."""
    offsets = {"q": q, "k": k, "v": v}
    moved = {name: np.float32(getattr(x, name)) + by for name, by in offsets.items()}
    return x._replace(**{name: array.astype(x.q.dtype) for name, array in moved.items()})


def documents(*lengths, ids=None):
    """The ids of documents packed into one row: 0, 1, 2 and so on unless given."""
    return np.repeat(np.arange(len(lengths)) if ids is None else ids, lengths)


def integers(stop, *shape, seed=0):
    return np.random.default_rng(seed).integers(stop, size=shape)


def block_indices(*shape, size, n, seed=0):
    """For `(..., T, S)` pairs, with repeats and with -1."""
    *leading, T, S = shape
    rows, columns = map(int, np.broadcast_to(size, 2))
    return integers(-(-S // columns) + 1, *leading, -(-T // rows), n, seed=seed) - 1


def holes(*shape, seed=0):
    """False for about a fifth of the tokens."""
    return integers(5, *shape, seed=seed) > 0


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([1, seed]).normal(size=shape).astype(dtype)


def patches(*shape, size, seed=0):
    """Squares of pairs, each wholly hidden, wholly visible or random."""
    *leading, T, S = shape
    kinds = integers(3, *leading, -(-T // size), -(-S // size), seed=seed)
    kinds = kinds.repeat(size, -2).repeat(size, -1)[..., :T, :S]
    return kinds + integers(2, *shape, seed=seed + 1) > 1


def spoiled(x, q_real, kv_real):
    """The inputs, with NaN in the other tokens."""
    q, k, v = (
        np.where(real[..., None, None], tokens, np.nan).astype(tokens.dtype)
        for tokens, real in zip(x[:3], (q_real, kv_real, kv_real), strict=True)
    )
    return x._replace(q=q, k=k, v=v)

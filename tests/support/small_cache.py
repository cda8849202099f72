"""Two rows of six tokens, the second padded on the left, and a cache for them."""

import jax.numpy as jnp
import numpy as np

import jaxmask as jm
from tests.support import data, oracle
from tests.support.decoding import as_decoded, padded

N = 6
X = data.inputs(np.float32, N, batch=(2,), heads=2, dim=4)
VALID = np.stack([padded(N), padded(N, left=2)])


def empty(capacity=N, ring=False, batch=2):
    return jm.KVCache.empty(batch, capacity, 1, 4, jnp.float32, ring)


def attend(cache, operands, mask, valid=None, **options):
    return cache.attend(*operands, mask, valid, implementation="reference", **options)


def tokens(start, stop):
    return [a[:, start:stop] for a in X[:3]]


def full_pass(rule, valid=VALID, **options):
    visible = as_decoded(rule, valid, ((N, 1),)).visible(N, N, (2,), 2)
    return oracle.attention(*X[:3], visible, d_out=X.d_out, **options)


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-5, equal_nan=False)

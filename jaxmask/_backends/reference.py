"""Dense attention, written to be obviously right. Quadratic; differentiable to any order."""

import jax.numpy as jnp
from jax import lax

from jaxmask._backends.interface import (
    Key,
    Output,
    PerQuery,
    Query,
    Scoring,
    Value,
    accumulator_dtype,
    without_padding,
)
from jaxmask._masks.base import dense
from jaxmask._planning.plan import Visibility


def attend(
    query: Query, key: Key, value: Value, visibility: Visibility, scoring: Scoring
) -> tuple[Output, PerQuery]:
    dtype, group = accumulator_dtype(query.dtype), query.shape[2] // key.shape[2]
    q = without_padding(query.astype(dtype), visibility.by_query)
    k = without_padding(key.astype(dtype), visibility.by_key).repeat(group, axis=2)
    v = without_padding(value.astype(dtype), visibility.by_key).repeat(group, axis=2)

    scores = jnp.einsum("bthd,bshd->bhts", q, k, precision="highest") * scoring.scale(4)
    if scoring.softcap is not None:
        scores = scoring.softcap * jnp.tanh(scores / scoring.softcap)
    visible = dense(visibility.by_query, visibility.q_len, visibility.kv_len)[:, None]
    scores = jnp.where(visible, scores, -jnp.inf)

    peak = lax.stop_gradient(scores.max(-1, keepdims=True, initial=-jnp.inf))
    sees_nothing = peak == -jnp.inf
    exponentials = jnp.exp(scores - jnp.where(sees_nothing, 0, peak))
    total = jnp.where(sees_nothing, 1, exponentials.sum(-1, keepdims=True))

    out = jnp.einsum("bhts,bshd->bthd", exponentials / total, v, precision="highest")
    lse = jnp.where(sees_nothing, -jnp.inf, peak + jnp.log(total))
    return out.astype(query.dtype), lse[..., 0].swapaxes(1, 2)

"""`attention`: checks the call, picks a backend and runs it."""

import functools
import math
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmask import _call
from jaxmask._backends.choice import Choice, Implementation, choose
from jaxmask._device import device_of
from jaxmask._masks.base import Mask
from jaxmask._planning.plan import bind


@overload
def attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Mask | None = None,
    *,
    return_lse: Literal[False] = False,
    **options: Any,
) -> Array: ...
@overload
def attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Mask | None = None,
    *,
    return_lse: Literal[True],
    **options: Any,
) -> tuple[Array, Array]: ...
def attention(  # pyright: ignore[reportInconsistentOverload]
    query: Float[Array, "*batch T heads dim"],
    key: Float[Array, "*batch S kv_heads dim"],
    value: Float[Array, "*batch S kv_heads value_dim"],
    mask: Mask | None = None,
    *,
    scale: float | Float[Array, ""] | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    implementation: Implementation | None = None,
) -> (
    Float[Array, "*batch T heads value_dim"]
    | tuple[Float[Array, "*batch T heads value_dim"], Float[Array, "*batch T heads"]]
):
    """Exact softmax attention that costs only what `mask` leaves visible.

    Query head `h` uses key head `h // (heads // kv_heads)`. A query that sees nothing gives
    zeros, zero gradients and an lse of `-inf`.

    Args:
        query: The queries. All three arrays have the same float dtype.
        key: The keys.
        value: The values, whose last dim may differ from the keys'.
        mask: Which keys each query sees, or None for all.
        scale: Multiplies each product of a query and a key; `dim ** -0.5` by default.
        softcap: If given, a scaled score `s` becomes `softcap * tanh(s / softcap)`.
        return_lse: Whether to return the log of each query's sum of exponentials too, in float32.
        implementation: `"pallas"`, `"blockwise"` or `"reference"`. None takes the fastest that
            keeps the input's precision; `explain` says which that is.

    >>> import jaxmask as jm
    >>> q = k = jnp.zeros((4, 1, 8))
    >>> v = jnp.arange(4.0).reshape(4, 1, 1)
    >>> print(jm.attention(q, k, v, jm.sliding_window(2))[:, 0, 0])
    [0.  0.5 1.5 2.5]
    """
    _call.check_operands(query, key, value)
    dim, value_dim = query.shape[-1], value.shape[-1]
    choice = choose(implementation, device_of(query), _call.dtype_of(query), dim, value_dim)
    choice.warn_if_slow()
    scale, softcap = _call.checked_scale(scale, dim), _call.checked_softcap(softcap)
    traced, fixed = (None, scale) if isinstance(scale, float) else (scale, 1.0)
    out, lse = _attend(query, key, value, _call.as_mask(mask), traced, fixed, softcap, choice)
    return (out, lse) if return_lse else out


# One `jit` around everything: eager calls compile once, and equal layers are traced once.
@functools.partial(jax.jit, static_argnames=("fixed_scale", "softcap", "choice"))
def _attend(
    query: Array,
    key: Array,
    value: Array,
    mask: Mask,
    traced_scale: Array | None,
    fixed_scale: float,
    softcap: float | None,
    choice: Choice,
) -> tuple[Array, Array]:
    batch_shape, (q_len, heads, _) = query.shape[:-3], query.shape[-3:]
    visibility = bind(mask, batch_shape, q_len, key.shape[-3])
    query, scoring = _call.split_scale(query, fixed_scale, traced_scale, softcap)
    q, k, v = (x.reshape(math.prod(batch_shape), *x.shape[-3:]) for x in (query, key, value))
    if 0 in (q.size, k.size, v.size):  # There are no tiles to walk.
        choice = choice._replace(implementation="reference")
    out, lse = choice.backend()(q, k, v, visibility, scoring)
    lse = lse.astype(jnp.float32).reshape(*batch_shape, q_len, heads)
    return out.reshape(*batch_shape, *out.shape[1:]), lse

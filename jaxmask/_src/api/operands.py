"""Checks that a query, a key and a value fit together."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmask._src.core.limits import require_operand

_DIMS = {"query": "T, heads, dim", "key": "S, kv_heads, dim", "value": "S, kv_heads, value_dim"}


def dtype_of(x: Any) -> jnp.dtype:
    return jax.dtypes.canonicalize_dtype(x.dtype)


def check_operands(query: Any, key: Any, *value: Any) -> None:
    for (name, dims), x in zip(_DIMS.items(), (query, key, *value), strict=False):
        if not (hasattr(x, "shape") and hasattr(x, "dtype")):
            raise TypeError(f"{name} must be an array, got {type(x).__name__}.")
        if not isinstance(x.dtype, jnp.dtype) and not isinstance(x, jax.Array):
            raise TypeError(
                f"{name} must be a JAX or NumPy array, got {type(x).__name__} of dtype {x.dtype}."
            )
        if len(x.shape) < 3:
            raise ValueError(f"{name} must have shape (*batch, {dims}), got {x.shape}.")
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(f"{name} must have a float dtype, got {x.dtype}.")
        if dtype_of(x) != dtype_of(query):
            raise TypeError(f"{name} must have the query's dtype {query.dtype}, got {x.dtype}.")
        require_operand(name, tuple(x.shape))

    *batch, _, heads, dim = query.shape
    if list(key.shape[:-3]) != batch or key.shape[-1] != dim:
        expected = ", ".join(map(str, [*batch, "S", "kv_heads", dim]))
        raise ValueError(
            f"key must have shape ({expected}) to match query {query.shape}, got {key.shape}."
        )
    if value and value[0].shape[:-1] != key.shape[:-1]:
        expected = ", ".join(map(str, [*key.shape[:-1], "value_dim"]))
        raise ValueError(
            f"value must have shape ({expected}) to match key {key.shape}, got {value[0].shape}."
        )
    kv_heads = key.shape[-2]
    if heads % kv_heads if kv_heads else heads:
        raise ValueError(
            f"query has {heads} heads and key has {kv_heads}: expected the query's heads to be a "
            "multiple of the key's."
        )
    if dim == 0:
        raise ValueError(f"query must have a head dim of at least 1, got shape {query.shape}.")

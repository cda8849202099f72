"""Checks the arguments of an attention call, and brings them to the form that backends take."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxmask._arrays import is_traced
from jaxmask._backends.interface import Scoring, accumulator_dtype
from jaxmask._masks.base import Everything, Mask


def check_operands(query: Any, key: Any, value: Any) -> None:
    """Takes arrays, or anything else with a shape and a dtype."""
    for name, x, dims in (
        ("query", query, "T, heads, dim"),
        ("key", key, "S, kv_heads, dim"),
        ("value", value, "S, kv_heads, value_dim"),
    ):
        if not (hasattr(x, "shape") and hasattr(x, "dtype")):
            raise TypeError(f"{name} must be an array, got {type(x).__name__}.")
        if len(x.shape) < 3:
            raise ValueError(f"{name} must have shape (*batch, {dims}), got {x.shape}.")
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(f"{name} must have a float dtype, got {x.dtype}.")
        if dtype_of(x) != dtype_of(query):
            raise TypeError(f"{name} must have the query's dtype {query.dtype}, got {x.dtype}.")

    *batch, _, heads, dim = query.shape
    if list(key.shape[:-3]) != batch or key.shape[-1] != dim:
        expected = ", ".join(map(str, [*batch, "S", "kv_heads", dim]))
        raise ValueError(
            f"key must have shape ({expected}) to match query {query.shape}, got {key.shape}."
        )
    if value.shape[:-1] != key.shape[:-1]:
        expected = ", ".join(map(str, [*key.shape[:-1], "value_dim"]))
        raise ValueError(
            f"value must have shape ({expected}) to match key {key.shape}, got {value.shape}."
        )
    kv_heads = key.shape[-2]
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(
            f"query has {heads} heads and key has {kv_heads}: expected the query's heads to be a "
            "multiple of the key's."
        )
    if dim == 0:
        raise ValueError(f"query must have a head dim of at least 1, got shape {query.shape}.")


def dtype_of(x: Any) -> jnp.dtype:
    return jax.dtypes.canonicalize_dtype(x.dtype)


def as_mask(mask: Any) -> Mask:
    if mask is None:
        return Everything()
    if not isinstance(mask, Mask):
        raise TypeError(
            f"mask must be a Mask, such as jaxmask.causal(), or None, got {type(mask).__name__}."
        )
    return mask


def checked_scale(scale: Any, dim: int) -> float | Array:
    if scale is None:
        return dim**-0.5
    if isinstance(scale, jax.Array):
        if scale.shape:
            raise ValueError(f"scale must be a scalar, got shape {scale.shape}.")
        return scale
    return _finite_number("scale", scale)


def checked_softcap(softcap: Any) -> float | None:
    if softcap is None:
        return None
    if is_traced(softcap):
        raise TypeError("softcap must be a Python number, got a traced value.")
    if (cap := _finite_number("softcap", softcap)) <= 0:
        raise ValueError(f"softcap must be positive, or None for no cap, got {softcap}.")
    return cap


def _finite_number(name: str, value: Any) -> float:
    number = value.item() if isinstance(value, np.ndarray | Array) and not value.shape else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, got {value}.")
    return float(number)


def split_scale(
    query: Array, fixed: float, traced: Array | None, softcap: float | None
) -> tuple[Array, Scoring]:
    """Backends take a positive scale, so its sign moves into the query, which loses no bits.

    A traced scale gets its gradient the same way: through a factor whose value is 1, 0 or -1.
    """
    if traced is None:
        signed = query if fixed > 0 else query * (-1 if fixed else 0)
        return signed, Scoring(abs(fixed) or 1.0, None, softcap)
    wide = accumulator_dtype(query.dtype)
    traced = traced.astype(wide)
    constant = lax.stop_gradient(traced)
    size = jnp.where(constant == 0, 1, jnp.abs(constant))
    sign = jnp.sign(constant) + (traced - constant) / size
    return (query.astype(wide) * sign).astype(query.dtype), Scoring(fixed, size[None], softcap)

"""Keys and values in 8 bits, with a scale for each token and head."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from jaxmask._src.cache.fields import Contents, Fields

_GREATEST = {jnp.dtype(jnp.int8): 127.0, jnp.dtype(jnp.float8_e4m3fn): 448.0}


def checked_storage(storage: Any) -> jnp.dtype:
    if storage not in [*_GREATEST]:
        raise ValueError(f"storage must be None, jnp.int8 or jnp.float8_e4m3fn, got {storage!r}.")
    return jnp.dtype(storage)


def encoded(cache: Fields, key: Array, value: Array) -> Contents:
    if cache.key_scales is None:
        return {"key": key, "value": value}
    (key, key_scales), (value, value_scales) = (_narrowed(cache.key.dtype, x) for x in (key, value))
    return {"key": key, "value": value, "key_scales": key_scales, "value_scales": value_scales}


def _narrow(
    dtype: jnp.dtype, x: Float[Array, "*tokens dim"]
) -> tuple[Shaped[Array, "*tokens dim"], Float[Array, "*tokens"]]:
    x, most = x.astype(jnp.float32), _GREATEST[dtype]
    # A step above the rounded quotient would turn float32's greatest into inf.
    scales = jnp.abs(x).max(-1, initial=0) * ((1 - 2.0**-22) / most)
    scales = jnp.where(jnp.isnan(x).any(-1), jnp.nan, scales)
    scaled = jnp.clip(x / jnp.where(scales == 0, 1, scales)[..., None], -most, most)
    return (jnp.round(scaled) if dtype == jnp.int8 else scaled).astype(dtype), scales


_narrowed = jax.custom_jvp(_narrow, nondiff_argnums=(0,))


@_narrowed.defjvp
def _(dtype: jnp.dtype, *_: Any) -> NoReturn:
    raise TypeError(
        f"A cache with storage={dtype} rounds its keys and values, and so has no derivative by "
        "them. Make it without storage=, or pass them through jax.lax.stop_gradient."
    )

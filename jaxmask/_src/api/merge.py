"""`merge`: attention over several sets of keys, from the attention over each."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmask._src.core.arrays import accumulator_dtype, default_promotion


def merge(
    *parts: tuple[Float[Array, "*batch T heads value_dim"], Float[Array, "*batch T heads"]],
) -> tuple[Float[Array, "*batch T heads value_dim"], Float[Array, "*batch T heads"]]:
    """The `(out, lse)` over all the keys, from an `(out, lse)` for each disjoint set of them.

    It is differentiable. Where a part's lse is `-inf` it is empty, and its output may hold
    anything. Give `sinks` to one part only.

    >>> import jaxmask as jm
    >>> q, k, v = jnp.zeros((1, 1, 8)), jnp.zeros((4, 1, 8)), jnp.arange(4.0).reshape(4, 1, 1)
    >>> parts = (jm.attention(q, k[s], v[s], return_lse=True) for s in (slice(1), slice(1, 4)))
    >>> print(merge(*parts)[0].ravel().round(2))
    [1.5]
    """
    if not parts:
        raise ValueError("merge needs at least one (out, lse), got none.")
    for number, part in enumerate(parts):
        _check(f"merge: part {number}", part, parts[0])
    return merged(*map(tuple, parts))


@jax.jit
@default_promotion()
def merged(*parts: tuple[Array, Array]) -> tuple[Array, Array]:
    """The parts need only broadcast together."""
    dtype = jnp.result_type(*(out for out, _ in parts))
    lses = [lse.astype(accumulator_dtype(dtype)) for _, lse in parts]
    greatest = lax.stop_gradient(functools.reduce(jnp.maximum, lses))
    is_empty = greatest == -jnp.inf
    greatest = jnp.where(is_empty, 0, greatest)
    shares = [jnp.exp(lse - greatest) for lse in lses]
    total = jnp.where(is_empty, 1, sum(shares))
    out = sum(
        jnp.where((lse == -jnp.inf)[..., None], 0, out) * (share / total)[..., None]
        for (out, _), lse, share in zip(parts, lses, shares, strict=True)
    )
    lse = jnp.where(is_empty, -jnp.inf, greatest + jnp.log(total))
    return jnp.asarray(out, dtype), lse.astype(jnp.result_type(jnp.float32, *(x for _, x in parts)))


def _check(name: str, part: Any, first: Any) -> None:
    is_pair = isinstance(part, tuple | list) and len(part) == 2
    if not (is_pair and all(hasattr(x, "dtype") for x in part)):
        came = f" of {len(part)}" if isinstance(part, tuple | list) else ""
        raise TypeError(
            f"{name} must be two arrays, (out, lse), as from attention(..., return_lse=True), got "
            f"a {type(part).__name__}{came}."
        )
    out, lse = part
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in part) or out.dtype != first[0].dtype:
        raise TypeError(
            f"{name} must hold floats, with the first part's {first[0].dtype} for the output, got "
            f"{out.dtype} and {lse.dtype}."
        )
    if (out.shape, lse.shape) != (shape := first[0].shape, shape[:-1]):
        raise ValueError(
            f"{name} must have the shapes (*batch, T, heads, value_dim) = {shape} and "
            f"(*batch, T, heads) = {shape[:-1]}, got {out.shape} and {lse.shape}."
        )

"""The sizes of a call, and how the shapes of users' arrays must fit them."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int32, Shaped

from jaxmask._src.core.arrays import broadcasts_to, with_rank

INT_MIN, INT_MAX = -(2**31), 2**31 - 1


def saturating_add(a: Array, b: Array | int) -> Int32[Array, "..."]:
    """`a + b`, clipped to int32 where it would wrap."""
    b = jnp.asarray(b, jnp.int32)
    return jnp.clip(a, INT_MIN - jnp.minimum(b, 0), INT_MAX - jnp.maximum(b, 0)) + b


def require_batch(described: str, own: tuple[int, ...], batch: tuple[int, ...]) -> None:
    """Leading dims of size 1, as from Flax's `extra_batch_dims`, may be more than the batch has."""
    if broadcasts_to(own, (1,) * len(own) + batch):
        return
    cause = ""
    if batch and own[: len(batch)] == batch:
        extra = own[len(batch) :]
        cause = f" Its dims {extra} after the batch are too many"
        cause += ": squeeze them out." if math.prod(extra) == 1 else "."
    raise ValueError(
        f"{described}: expected its batch dims {own} to broadcast to the batch shape {batch}."
        + cause
    )


def batch_first_hint(name: str, shape: tuple[int, ...], batch: tuple[int, ...]) -> str:
    """For an array over pairs that does not fit, perhaps as it lacks dims after its batch."""
    if not batch or shape[: len(batch)] != batch:
        return ""
    if len(shape) == len(batch) + 1:
        meant = "padding(mask)" if name == "mask" else f"{name}[..., None, None, :]"
        return f" If it is (batch, S), with an entry for each key, pass {meant}."
    if len(shape) == len(batch) + 2:
        return f" If it leads with the batch, add a dim for the heads: {name}[..., None, :, :]."
    return ""


class Sizes(NamedTuple):
    """The sizes of one call's scores."""

    batch_shape: tuple[int, ...]
    heads: int
    q_len: int
    kv_len: int

    @property
    def batch(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.batch_shape, self.heads, self.q_len, self.kv_len

    def flatten_batch(self, name: str, x: Array, rest: int, shown: tuple[int, ...]) -> Array:
        """Turns all but the last `rest` dims into one, which has size 1 if all share `x`."""
        batch, tail = x.shape[:-rest], x.shape[-rest:]
        if math.prod(batch) == 1:
            return x.reshape(1, *tail)
        require_batch(f"{name} has shape {shown}", batch, self.batch_shape)
        x = with_rank(x, len(self.batch_shape) + rest)
        return jnp.broadcast_to(x, (*self.batch_shape, *tail)).reshape(self.batch, *tail)

    def unflatten(self, x: Shaped[Array, "#batch #heads m n"]) -> Shaped[Array, "*batch heads m n"]:
        """Undoes the flattening and the sharing. No batch dims become one of size 1."""
        full = jnp.broadcast_to(x, (self.batch, self.heads, *x.shape[2:]))
        return full.reshape(*(self.batch_shape or (1,)), *full.shape[1:])

    def per_pair(self, name: str, x: Array) -> Shaped[Array, "#batch #heads #T #S"]:
        """Checks that `x` broadcasts to the scores, and flattens its batch dims."""
        full = x.reshape((1,) * (3 - x.ndim) + x.shape)
        if not broadcasts_to(full.shape[-3:], self[1:]):
            raise ValueError(
                f"{name} has shape {x.shape}: expected it to broadcast to (*batch, heads, T, S) = "
                f"{self.shape}.{batch_first_hint(name, x.shape, self.batch_shape)}"
            )
        return self.flatten_batch(name, full, 3, x.shape)

"""`dot_product_attention`, with the signature and the conventions of `jax.nn`'s."""

import functools
import numbers
import operator
from typing import Any, Literal

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxmask._attention import attention
from jaxmask._backends.choice import Implementation
from jaxmask._call import as_mask
from jaxmask._masks import arguments
from jaxmask._masks.base import Mask
from jaxmask._masks.padding import Padding
from jaxmask._masks.positional import Window, causal

_COUNTERPARTS: dict[Any, Implementation] = {"xla": "blockwise", "cudnn": "pallas"}


def dot_product_attention(
    query: Float[ArrayLike, "*batch T heads dim"],
    key: Float[ArrayLike, "*batch S kv_heads dim"],
    value: Float[ArrayLike, "*batch S kv_heads dim"],
    bias: ArrayLike | None = None,
    mask: Mask | ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Implementation | Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> Any:
    """`jax.nn.dot_product_attention` on jaxmask's backends.

    There is one difference: a query that sees nothing gives zeros and a residual of `-inf`, where
    `jax.nn` gives the mean of all values.

    Args:
        query: The queries.
        key: The keys.
        value: The values.
        bias: Is added to the scaled scores. It broadcasts to `(*batch, heads, T, S)`.
        mask: True where visible, broadcast likewise; or any `Mask`.
        scale: `dim ** -0.5` by default.
        is_causal: Query `i` sees the keys up to `i`, whatever the lengths.
        query_seq_lengths: The real queries of each sequence. The others give zeros.
        key_value_seq_lengths: The real keys of each sequence.
        local_window_size: How many keys before and after its own index a query sees.
        implementation: As for `attention`. `"xla"` means `"blockwise"`, `"cudnn"` `"pallas"`.
        return_residual: Whether to return the lse too, in the input's dtype and with no gradient.

    >>> q = k = jnp.zeros((3, 1, 8))
    >>> v = jnp.arange(3.0).reshape(3, 1, 1)
    >>> print(dot_product_attention(q, k, v, is_causal=True).ravel())
    [0.  0.5 1. ]
    """
    masks = [] if mask is None else [as_mask(mask)]
    if is_causal:
        masks.append(causal(align="top_left"))
    if local_window_size is not None:
        masks.append(_local_window(local_window_size))
    if query_seq_lengths is not None:
        masks.append(Padding(q_lengths=_lengths("query_seq_lengths", query_seq_lengths)))
    if key_value_seq_lengths is not None:
        masks.append(Padding(kv_lengths=_lengths("key_value_seq_lengths", key_value_seq_lengths)))
    if bias is not None and jnp.issubdtype(arguments.as_array("bias", bias).dtype, jnp.integer):
        bias = jnp.asarray(bias, jnp.float32)

    out, lse = attention(
        *map(jnp.asarray, (query, key, value)),
        functools.reduce(operator.and_, masks) if masks else None,
        bias=bias,
        scale=scale,
        implementation=_COUNTERPARTS.get(implementation, implementation),
        return_lse=True,
    )
    return (out, lax.stop_gradient(lse).astype(out.dtype)) if return_residual else out


def _lengths(name: str, values: Any) -> arguments.Size:
    return arguments.size(name, values, least=0)


def _local_window(size: Any) -> Mask:
    sides = (size, size) if isinstance(size, numbers.Integral) else size
    if not isinstance(sides, tuple | list) or len(sides) != 2:
        raise TypeError(f"local_window_size must be an int or a pair of them, got {size!r}.")
    left, right = (arguments.size("local_window_size", side, least=0) for side in sides)
    return Window(left, right, "top_left")

"""`dot_product_attention`, with the signature and the conventions of `jax.nn`'s."""

import numbers
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxmask._src.api.attention import attention
from jaxmask._src.api.call import all_masks
from jaxmask._src.backends.registry import Implementation
from jaxmask._src.core.arrays import with_rank
from jaxmask._src.core.limits import require_tokens
from jaxmask._src.core.sizes import require_batch
from jaxmask._src.masks import arguments, mistakes
from jaxmask._src.masks.arbitrary import FromArray
from jaxmask._src.masks.base import Mask
from jaxmask._src.masks.padding import Padding
from jaxmask._src.masks.positional import causal, window
from jaxmask._src.scores.options import OnlyBroadcasts

# Those who name cuDNN want speed, on whatever card they have.
_COUNTERPARTS: dict[Any, Implementation | None] = {"xla": "blockwise", "cudnn": None}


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
        local_window_size: How many keys before and after its own index a query sees. A
            negative size is not open: it moves that edge past the query.
        implementation: As for `attention`. `"xla"` means `"blockwise"`, and `"cudnn"` None.
        return_residual: Whether to return the lse too, in the input's dtype and with no gradient.

    >>> q = k = jnp.zeros((3, 1, 8))
    >>> v = jnp.arange(3.0).reshape(3, 1, 1)
    >>> print(dot_product_attention(q, k, v, is_causal=True).ravel())
    [0.  0.5 1. ]
    """
    operands = [jnp.asarray(x) for x in (query, key, value)]
    tokens, rank = operands[0].shape[:-1], max(3, *(x.ndim for x in operands))
    q, k, v = (with_rank(x, rank) for x in operands)
    if isinstance(mask, bool | np.bool_):
        mask = np.asarray(mask)
    if isinstance(bias, Mask):
        raise TypeError(f"bias must be an array, got the Mask {bias!r}. Pass it as mask=.")
    if mistakes.is_array_like(mask):
        mask = FromArray(arguments.pair_flags("mask", mask), only_broadcasts=True)
    masks: list[Any] = [mask]
    if is_causal:
        masks.append(causal(align="top_left"))
    if local_window_size is not None:
        masks.append(_local_window(local_window_size, q.shape[-3], k.shape[-3]))
    if query_seq_lengths is not None:
        masks.append(Padding(q_lengths=_lengths("query_seq_lengths", query_seq_lengths, q)))
    if key_value_seq_lengths is not None:
        lengths = _lengths("key_value_seq_lengths", key_value_seq_lengths, k)
        masks.append(Padding(kv_lengths=lengths))
    if bias is not None and jnp.issubdtype(arguments.as_array("bias", bias).dtype, jnp.integer):
        bias = jnp.asarray(bias, jnp.float32)

    results: Any = attention(
        q,
        k,
        v,
        all_masks(*masks),
        bias=None if bias is None else OnlyBroadcasts(bias),
        scale=scale,
        implementation=_COUNTERPARTS.get(implementation, implementation),
        return_lse=return_residual,
    )
    out = results[0] if return_residual else results
    out = jnp.reshape(out, (*tokens, v.shape[-1]))
    if not return_residual:
        return out
    return out, lax.stop_gradient(results[1]).reshape(tokens).astype(out.dtype)


def _lengths(name: str, values: Any, operand: Array) -> arguments.Size:
    lengths = arguments.size(name, values, least=0)
    shape = getattr(lengths, "shape", ())
    require_batch(f"{name} has shape {shape}", shape, operand.shape[:-3])
    return lengths


def _local_window(size: Any, q_len: int, kv_len: int) -> Mask:
    sides = (size, size) if isinstance(size, numbers.Integral) else size
    if not isinstance(sides, tuple | list) or len(sides) != 2:
        raise TypeError(f"local_window_size must be an int or a pair of them, got {size!r}.")
    left, right = (arguments.integers("local_window_size", side) for side in sides)
    if all(isinstance(side, numbers.Integral) and int(side) >= 0 for side in sides):
        return window(int(left), int(right), align="top_left")
    if left.ndim or right.ndim:
        raise TypeError(f"local_window_size must hold scalars, got {size!r}.")
    # `window` would take a negative size as open, so each edge gets positions of its own.
    require_tokens("query or key", max(q_len, kv_len))
    index, far = jnp.arange(q_len, dtype=jnp.int32), q_len + kv_len
    left, right = (arguments.clip_to_int32(side).clip(-far, far) for side in (left, right))
    from_first = window(0, None).with_positions(q=jnp.maximum(index - left, 0))
    return from_first & causal().with_positions(q=index + right)

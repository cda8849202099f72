"""`attention`: checks the call, picks a backend and runs it."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxmask._src.api.call import Call
from jaxmask._src.api.merge import merged
from jaxmask._src.backends.protocol import Inputs
from jaxmask._src.backends.registry import Implementation
from jaxmask._src.core.arrays import default_promotion
from jaxmask._src.core.modes import checked_by_results
from jaxmask._src.masks.base import Mask
from jaxmask._src.scores.options import switch


@overload
def attention(  # pyright: ignore[reportOverlappingOverload]
    query: Any,
    key: Any,
    value: Any,
    mask: Mask | ArrayLike | None = None,
    *,
    return_lse: Literal[False] = False,
    return_max: Literal[False] = False,
    **options: Any,
) -> Array: ...
@overload
def attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Mask | ArrayLike | None = None,
    *,
    return_lse: bool = False,
    return_max: bool = False,
    **options: Any,
) -> tuple[Array, ...]: ...
@checked_by_results
def attention(  # pyright: ignore[reportInconsistentOverload]
    query: Float[Array, "*batch T heads dim"],
    key: Float[Array, "*batch S kv_heads dim"],
    value: Float[Array, "*batch S kv_heads value_dim"],
    mask: Mask | ArrayLike | None = None,
    *,
    scale: float | Float[Array, ""] | None = None,
    softcap: float | None = None,
    bias: Float[ArrayLike, "..."] | None = None,
    score_fn: Callable[[Array, Array, Array, Array, Array], Array] | None = None,
    sinks: Float[ArrayLike, "heads"] | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: Array | None = None,
    broadcast_dropout: bool = False,
    return_lse: bool = False,
    return_max: bool = False,
    reproducible: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: Implementation | None = None,
) -> Float[Array, "*batch T heads value_dim"] | tuple[Array, ...]:
    """Exact softmax attention that costs only what `mask` leaves visible.

    Query head `h` uses key head `h // (heads // kv_heads)`. A query that sees nothing gives
    zeros, zero gradients and an lse of `-inf`.

    Args:
        query: The queries. All three arrays have the same float dtype.
        key: The keys.
        value: The values, whose last dim may differ from the keys'.
        mask: Which keys each query sees: a `Mask`, an array as for `from_array`, or None for all.
        scale: Multiplies each product of a query and a key; `dim ** -0.5` by default.
        softcap: If given, a scaled score `s` becomes `softcap * tanh(s / softcap)`.
        bias: Is added next. It broadcasts to `(*batch, heads, T, S)`; a shape that would also fit
            as `(*batch, S)` or `(*batch, T, S)` raises.
        score_fn: Then `score_fn(s, b, h, i, j)` replaces each score, where `i` and `j` index the
            query and the key. It is elementwise jnp code; the JAX arrays that it closes over get
            their gradients. The mask acts last.
        sinks: For each head one more score in the softmax, which has no value.
        dropout_rate: The share of the weights to zero. The others grow to make up for it.
        dropout_rng: The random key that sets the pattern, which is the same on every backend.
        broadcast_dropout: Whether all sequences and heads share one pattern.
        return_lse: Whether to return the log of each query's sum of exponentials too, in float32.
        return_max: Whether to return each query's largest visible score too, after the lse: in
            float32, `-inf` if it sees nothing, and without a gradient. A sink does not count.
        reproducible: Makes the gradients bitwise equal from run to run; the kernels take longer.
        precision: As for `jnp.einsum`; None follows `jax.default_matmul_precision`. The products
            are at least as accurate as XLA's at that setting.
        implementation: `"pallas"`, `"pallas_mma"`, `"blockwise"` or `"reference"`. None takes the
            fastest that keeps the precision; `explain` says which that is.

    >>> import jaxmask as jm
    >>> q = k = jnp.zeros((4, 1, 8))
    >>> v = jnp.arange(4.0).reshape(4, 1, 1)
    >>> print(jm.attention(q, k, v, jm.sliding_window(2))[:, 0, 0])
    [0.  0.5 1.5 2.5]
    """
    call = Call.check((query, key, value), mask, locals()).ready()
    asked = switch("return_lse", return_lse), switch("return_max", return_max)
    results = _attend(call, switch("reproducible", reproducible), *asked)
    return results if any(asked) else results[0]


# One `jit` around everything: eager calls compile once, and equal layers are traced once.
@functools.partial(jax.jit, static_argnums=(1, 2, 3))
@default_promotion()
def _attend(call: Call, reproducible: bool, wants_lse: bool, wants_max: bool) -> tuple[Array, ...]:
    attend = call.backend(reproducible).attend

    def compute(inputs: Inputs) -> tuple[Array, ...]:
        scoring, sinks = inputs.scoring, inputs.scoring.sinks
        if wants_max:  # A sink joins afterwards, as it would be counted in the max.
            inputs = inputs._replace(scoring=replace(scoring, sinks=None, wants_max=True))
        out, lse, greatest = attend(inputs)
        if wants_max and sinks is not None:
            out, lse = merged((out, lse), (jnp.zeros((), out.dtype), sinks[:, None]))
        asked = [lse] * wants_lse + [lax.stop_gradient(greatest)] * wants_max
        return out, *(x.astype(jnp.float32) for x in asked)

    return call.run(compute, "out", *("lse",) * (wants_lse + wants_max))

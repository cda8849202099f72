"""The functions whose results have an entry for every pair: scores and weights."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxmask._src.api.call import Call, as_mask
from jaxmask._src.backends import reference
from jaxmask._src.backends.protocol import Inputs
from jaxmask._src.backends.registry import Implementation
from jaxmask._src.core.arrays import default_promotion
from jaxmask._src.core.mesh import specs_of, with_auto_axes
from jaxmask._src.core.modes import checked_by_results
from jaxmask._src.core.sizes import Sizes
from jaxmask._src.masks.arguments import as_array
from jaxmask._src.masks.base import Mask
from jaxmask._src.masks.context import MaskContext
from jaxmask._src.masks.padding import with_traced_lengths
from jaxmask._src.masks.sizing import require_one_reading
from jaxmask._src.scores.options import static_number
from jaxmask._src.terms.terms import dense


@checked_by_results
def masked_scores(
    query: Float[Array, "*batch T heads dim"],
    key: Float[Array, "*batch S kv_heads dim"],
    mask: Mask | ArrayLike | None = None,
    *,
    scale: float | Float[Array, ""] | None = None,
    softcap: float | None = None,
    fill: float = -jnp.inf,
    precision: lax.PrecisionLike = None,
    implementation: Implementation | None = None,
) -> Float[Array, "*batch heads T S"]:
    """The float32 scores, with `fill` where `mask` hides them. Only live tiles are multiplied.

    The other arguments are `attention`'s.

    >>> import jaxmask as jm
    >>> x = jnp.ones((2, 1, 4))
    >>> print(jm.masked_scores(x, x, jm.causal())[0])
    [[  2. -inf]
     [  2.   2.]]
    """
    call = Call.check((query, key), mask, locals()).ready()
    return _masked_scores(call, static_number("fill", fill, finite=False))


@functools.partial(jax.jit, static_argnums=1)
@default_promotion()
def _masked_scores(call: Call, fill: float) -> Array:
    score = call.backend().score
    return call.run(lambda inputs: (score(fill, inputs).astype(jnp.float32),), "pairs")[0]


@checked_by_results
def attention_weights(
    query: Float[Array, "*batch T heads dim"],
    key: Float[Array, "*batch S kv_heads dim"],
    mask: Mask | ArrayLike | None = None,
    *,
    scale: float | Float[Array, ""] | None = None,
    softcap: float | None = None,
    bias: Float[ArrayLike, "..."] | None = None,
    score_fn: Any = None,
    sinks: Float[ArrayLike, "heads"] | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: Array | None = None,
    broadcast_dropout: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: Implementation | None = None,
) -> Float[Array, "*batch heads T S"]:
    """The float32 weights that `attention` gives the values, dropout included.

    They are all zero for a query that sees nothing, and leave out a sink's share.
    """
    call = Call.check((query, key), mask, locals()).ready()
    return _attention_weights(call)


@jax.jit
@default_promotion()
def _attention_weights(call: Call) -> Array:
    score = call.backend().score

    def compute(inputs: Inputs) -> tuple[Array]:
        visibility, scoring = inputs.visibility, inputs.scoring
        plain = replace(scoring, score_mod=None, sinks=None, dropout=None)
        scores = score(-jnp.inf, inputs._replace(scoring=plain))
        if scoring.score_mod is not None:
            scores = reference.finish(scores, visibility, replace(scoring, softcap=None), -jnp.inf)
        weights, total, _ = reference.unnormalised(scores, scoring)
        return ((weights / total).astype(jnp.float32),)

    return call.run(compute, "pairs")[0]


def apply_mask(
    scores: Float[ArrayLike, "*batch heads T S"],
    mask: Mask | ArrayLike | None,
    *,
    fill: float | Float[Array, ""] = -jnp.inf,
) -> Float[Array, "*batch heads T S"]:
    """Puts `fill` where `mask` hides a score. The dtype stays.

    The batch may be left out, and then the heads too, unless a function in the mask reads them.

    >>> import jaxmask as jm
    >>> print(jm.apply_mask(jnp.ones((2, 3)), jm.causal(), fill=0))
    [[1. 1. 0.]
     [1. 1. 1.]]
    """
    array = as_array("scores", scores)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"scores must have a float dtype, got {array.dtype}.")
    if array.ndim < 2:
        raise ValueError(f"scores must have shape (*batch, heads, T, S), got {array.shape}.")
    if not isinstance(fill, jax.Array):
        fill = static_number("fill", fill, finite=False)
    elif fill.shape:
        raise ValueError(f"fill must be a scalar, got shape {fill.shape}.")
    mask, sizes = as_mask(mask), _sizes_of(array)
    for index, dims, rank in (("b", "a batch", 4), ("h", "heads", 3)):
        if array.ndim < rank and mask._reads(index):
            raise ValueError(
                f"scores has shape {array.shape}, without {dims}, but the mask's function reads "
                f"{index}: expected (*batch, heads, T, S)."
            )
    require_one_reading(mask, sizes)
    if array.ndim == 3:  # The scores' own first dim may be a batch.
        for pairs in (x for x in mask._pair_arrays() if len(x.shape) == 2):
            pairs.require_one_reading(sizes._replace(batch_shape=(sizes.heads,), heads=1))
    return with_auto_axes(
        _apply_mask, array, with_traced_lengths(mask), fill, like=lambda: specs_of(array)
    )


def _sizes_of(scores: Any) -> Sizes:
    *batch, heads, q_len, kv_len = (1,) * (3 - scores.ndim) + scores.shape
    return Sizes(tuple(batch), heads, q_len, kv_len)


@jax.jit
@default_promotion()
def _apply_mask(scores: Array, mask: Mask, fill: Array) -> Array:
    sizes = _sizes_of(scores)
    visible = dense(mask._term(MaskContext.of(sizes)), *sizes[2:])
    masked = jnp.where(sizes.unflatten(visible).reshape(scores.shape), scores, fill)
    return mask._nan_if_unsound(masked.astype(scores.dtype), -2, -1)

"""What keeps 16-bit gradients accurate where keys or values share an offset, as trained ones do.

A row of dS has a known sum, mostly zero, so an offset of the keys should cancel out of dQ. Rounding
leaves the sum a little off, and the offset multiplies that *drift*. There are two cures:

- Most drift comes from taking `delta` from a rounded output. So the forward pass keeps six more
  bits of the output, its *remainder*. For those it normalises by the sum of the weights as they
  were rounded, though Hopper's kernels do that only where the sums are not known.
- The backward pass sums the drift that is left, and takes it out of dQ, times the query's *anchor*:
  a key at its row max. Unlike a mean of the keys, that depends on no hidden token.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int8, Int32

from jaxmask._src.scores.scoring import Scoring
from jaxmask._src.tracing.program import Program

SMALLEST_REFINED = 2.0**-125  # A step below zero's bits is NaN.


class Correction(NamedTuple):
    """What a forward pass gives besides, if its `Scoring` asks for it."""

    remainder: Int8[Array, "batch T heads value_dim"]
    anchors: Int32[Array, "batch T heads"]  # Indices of keys, or -1 for a query that has none.


def rounded(x: Float[Array, "*shape"], dtype: DTypeLike) -> Float[Array, "*shape"]:
    """With only the bits of `dtype`. XLA may leave out a cast there and back."""
    return lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(dtype).nmant)


def remainder_of(precise: Float[Array, "*shape"], dtype: DTypeLike) -> Int8[Array, "*shape"]:
    """The last two bits that `dtype` has of a float32, and the six after them."""
    # ptxas takes a left shift of a product's bits for one more factor, and gives nonsense. LLVM
    # would make one if this were fused with `refined`.
    return lax.optimization_barrier(leading_bits(precise, dtype).astype(jnp.int8))


def leading_bits(x: Float[Array, "*shape"], dtype: DTypeLike) -> Int32[Array, "*shape"]:
    """Those of a float32, rounded so that they end in its remainder."""
    dropped = _bits_dropped(dtype)
    return (lax.bitcast_convert_type(x, jnp.int32) + 2 ** (dropped - 1)) >> dropped


def refined(
    out: Float[Array, "*shape"], remainder: Int8[Array, "*shape"], factor: Array | float = 1.0
) -> Float[Array, "*shape"]:
    """The float32 nearest to `out` that has this remainder, at most two steps of its dtype away.

    It is multiplied by `factor`, but a zero stays zero whatever that holds.
    """
    wide, spare = out.astype(jnp.float32), spare_bits(out.dtype)
    bits = lax.bitcast_convert_type(wide, jnp.int32)
    bits += ((remainder.astype(jnp.int32) << 24) - (bits << spare)) >> spare
    precise = lax.bitcast_convert_type(bits, jnp.float32) * factor
    return jnp.where(jnp.abs(wide) > SMALLEST_REFINED, precise, wide)


def spare_bits(dtype: DTypeLike) -> int:
    """Those of a float32 that lie above its remainder."""
    return 24 - _bits_dropped(dtype)


def _bits_dropped(dtype: DTypeLike) -> int:
    return jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant - 6


def keys_at(
    key: Float[Array, "batch S kv_heads dim"], anchors: Int32[Array, "batch T heads"]
) -> Float[Array, "batch T heads dim"]:
    """Zeros for an anchor that is not among the keys."""
    (batch, kv_len, kv_heads, _), heads = key.shape, anchors.shape[2]
    sequence = jnp.arange(batch, dtype=jnp.int32)[:, None, None]
    kv_head = jnp.arange(heads, dtype=jnp.int32) // (heads // kv_heads)
    found = key.at[sequence, anchors, kv_head].get(mode="clip")
    return jnp.where(((anchors >= 0) & (anchors < kv_len))[..., None], found, 0)


def has_known_sums(scoring: Scoring) -> bool:
    """Whether a row of dS sums to what the softmax makes it, as each score's slope is 1.

    Otherwise the drift that can be told from the true sum is that of rounding dS itself.
    """
    function = scoring.score_mod and scoring.score_mod.per_pair
    return scoring.softcap is None and (function is None or _only_adds(function))


def _only_adds(function: Program) -> bool:
    """Whether it gives its first input, the score, plus terms that do not depend on that."""
    score = function.inputs[0]
    for step in function.steps:
        readers = [x for x in step.inputs if 0 in function.sources(x)]
        if not readers:
            continue
        name = step.primitive.name
        if readers != [score] or not (name == "add" or (name, step.inputs[0]) == ("sub", score)):
            return False
        (score,) = step.outputs
    return function.outputs[0] == score

"""Dropout from one random odd word for each query and one for each key.

A pair is kept if the product of its words, modulo 2**32, is large enough. So any tile can be made
anywhere, with one multiplication a pair. Odd words form a group, so the pairs of a row are exactly
independent, as are those of a column.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxmask._src.core.pytree import pytree, static
from jaxmask._src.core.sizes import Sizes


@pytree
class Dropout:
    rate: float = static()
    query_words: Int32[Array, "#batch #heads T 1"]
    key_words: Int32[Array, "#batch #heads 1 S"]

    @classmethod
    def of(cls, rate: float, rng: Array, sizes: Sizes, *, broadcast: bool) -> "Dropout":
        shape = *((1, 1) if broadcast else (sizes.batch, sizes.heads)), sizes.q_len + sizes.kv_len
        words = lax.bitcast_convert_type(jax.random.bits(rng, shape, jnp.uint32), jnp.int32) | 1
        return cls(rate, words[..., : sizes.q_len, None], words[..., None, sizes.q_len :])

    @property
    def gain(self) -> float:
        """What a weight that is kept is multiplied by."""
        return 1 / (1 - self.rate)

    def kept(self) -> Bool[Array, "..."]:
        return self.query_words * self.key_words >= int(self.rate * 2**32) - 2**31

    def apply(self, weights: Array) -> Array:
        return jnp.where(self.kept(), weights * self.gain, 0)

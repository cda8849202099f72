"""Dropout as a hash of one random word for each query and one for each key.

Any tile of the pattern can so be made anywhere, in any order, with a few integer operations.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxmask._src.core.pytree import pytree, static
from jaxmask._src.core.sizes import Sizes

# Odd constants with well-spread bits: the multipliers of MurmurHash3's last stage.
_FIRST, _SECOND = np.array([0x85EBCA6B, 0xC2B2AE35], np.uint32).view(np.int32).tolist()


@pytree
class Dropout:
    rate: float = static()
    query_words: Int32[Array, "#batch #heads T 1"]
    key_words: Int32[Array, "#batch #heads 1 S"]

    @classmethod
    def of(cls, rate: float, rng: Array, sizes: Sizes, *, broadcast: bool) -> "Dropout":
        shape = *((1, 1) if broadcast else (sizes.batch, sizes.heads)), sizes.q_len + sizes.kv_len
        words = lax.bitcast_convert_type(jax.random.bits(rng, shape, jnp.uint32), jnp.int32)
        return cls(rate, words[..., : sizes.q_len, None], words[..., None, sizes.q_len :])

    @property
    def gain(self) -> float:
        """What a weight that is kept is multiplied by."""
        return 1 / (1 - self.rate)

    def kept(self) -> Bool[Array, "..."]:
        mixed = (self.query_words ^ self.key_words) * _FIRST
        mixed = (mixed ^ ((mixed >> 16) & 0xFFFF)) * _SECOND
        return mixed >= int(self.rate * 2**32) - 2**31

    def apply(self, weights: Array) -> Array:
        return jnp.where(self.kept(), weights * self.gain, 0)

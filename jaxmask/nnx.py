"""Flax NNX modules on jaxmask's attention."""

from typing import Any

from flax import nnx
from jaxtyping import Array, Float

from jaxmask._attention import attention
from jaxmask._backends.choice import Implementation
from jaxmask._call import as_mask
from jaxmask._masks.base import Mask
from jaxmask._masks.positional import causal
from jaxmask._scores.options import checked_softcap

__all__ = ["MultiHeadAttention"]


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`flax.nnx.MultiHeadAttention` for training, which takes a `Mask` as well as a dense array.

    It has Flax's constructor arguments and parameter tree, so checkpoints load either way.
    Decoding, attention dropout, `sow_weights` and `attention_fn` are not supported, and raise.

    Args:
        *args: As in Flax: `num_heads`, `in_features` and so on.
        mask: Applies to every call, together with any mask that the call brings.
        scale: See `jaxmask.attention`.
        softcap: See `jaxmask.attention`.
        implementation: See `jaxmask.attention`.
        **kwargs: As in Flax: `num_kv_heads`, `dtype`, `normalize_qk`, `rngs` and so on.

    >>> import jax.numpy as jnp, jaxmask as jm
    >>> layer = MultiHeadAttention(4, 32, mask=jm.sliding_window(3), rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((1, 6, 32)), mask=jm.segments([[0, 0, 0, 0, 1, 1]])).shape
    (1, 6, 32)
    """

    def __init__(
        self,
        *args: Any,
        mask: Mask | Array | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        implementation: Implementation | None = None,
        **kwargs: Any,
    ) -> None:
        if "attention_fn" in kwargs:
            raise TypeError(
                f"attention_fn must not be given, as this module is its own, got "
                f"{kwargs['attention_fn']!r}."
            )
        super().__init__(*args, **kwargs)
        self.mask = nnx.data(None if mask is None else as_mask(mask))
        self.scale = scale
        self.softcap = checked_softcap(softcap)
        self.implementation: Implementation | None = implementation

    def __call__(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        inputs_q: Float[Array, "*batch T features"],
        inputs_k: Float[Array, "*batch S kv_features"] | None = None,
        inputs_v: Float[Array, "*batch S kv_features"] | None = None,
        *,
        mask: Mask | Array | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        sow_weights: bool = False,
        decode: bool | None = None,
        is_causal: bool = False,
        out_sharding: Any = None,
        qkv_sharding: Any = None,
    ) -> Float[Array, "*batch T out_features"]:
        """Attends from `inputs_q` to `inputs_k` and `inputs_v`, each defaulting to the one before.

        The arguments are Flax's; `is_causal` lines up the first query and key, as it does there.
        """
        self._reject_unsupported(deterministic, sow_weights, decode)
        if inputs_k is None and inputs_v is not None:
            raise ValueError("inputs_k must be given if inputs_v is, got None.")
        if inputs_q.shape[-1] != self.in_features:
            raise ValueError(
                f"inputs_q must have shape (*batch, T, {self.in_features}), got {inputs_q.shape}."
            )
        inputs_k = inputs_q if inputs_k is None else inputs_k
        inputs_v = inputs_k if inputs_v is None else inputs_v

        query = self.query(inputs_q, out_sharding=qkv_sharding)
        key = self.key(inputs_k, out_sharding=qkv_sharding)
        value = self.value(inputs_v, out_sharding=qkv_sharding)
        if self.query_ln is not None and self.key_ln is not None:
            query, key = self.query_ln(query), self.key_ln(key)
        query, key, value = self.qkv_promote_dtype((query, key, value), dtype=self.dtype)

        for extra in (self.mask, causal(align="top_left") if is_causal else None):
            if extra is not None:
                mask = extra if mask is None else extra & as_mask(mask)
        options: dict[str, Any] = {"scale": self.scale, "softcap": self.softcap}
        out = attention(query, key, value, mask, implementation=self.implementation, **options)
        return self.out(out, out_sharding=out_sharding)

    def _reject_unsupported(
        self, deterministic: bool | None, sow_weights: bool, decode: bool | None
    ) -> None:
        if self.decode if decode is None else decode:
            raise NotImplementedError("decode must be False: this module has no cache, got True.")
        if sow_weights:
            raise NotImplementedError("sow_weights must be False: no weights are built, got True.")
        is_deterministic = self.deterministic if deterministic is None else deterministic
        if self.dropout_rate > 0 and not is_deterministic:
            raise NotImplementedError(
                f"dropout_rate must be 0 unless deterministic=True, got {self.dropout_rate}."
            )

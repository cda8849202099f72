"""Flax Linen modules on jaxmask's attention."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from flax import linen as nn
from flax.linen.dtypes import promote_dtype
from flax.typing import Initializer
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from jaxmask._src.api.call import as_flax_mask
from jaxmask._src.backends.registry import Implementation
from jaxmask._src.cache.base import Cache
from jaxmask._src.cache.kinds import empty_cache
from jaxmask._src.flax import closures, layer, serialization  # noqa: F401
from jaxmask._src.flax.attribute import Attribute
from jaxmask._src.masks.arguments import Values
from jaxmask._src.masks.base import Mask
from jaxmask._src.scores.options import checked_softcap, switch

__all__ = ["MultiHeadAttention", "MultiHeadDotProductAttention"]


class MultiHeadDotProductAttention(nn.MultiHeadDotProductAttention):
    """Linen's module of this name, but it takes a `Mask`, and decodes through a `Cache`.

    It has Flax's attributes and parameter tree, so checkpoints load either way. As in Flax, the
    first call with `decode=True` makes an empty cache, as long as its input.

    Attributes:
        num_kv_heads: The number of key and value heads; `num_heads` by default.
        ring: Whether the cache is a ring. `keep_first`, `pages`, `page_size` and `storage` are
            those of `jaxmask.nnx.MultiHeadAttention.init_cache` too.
        mask: See `jaxmask.nnx.MultiHeadAttention`, as for the rest.

    >>> import jax, jax.numpy as jnp, jaxmask as jm
    >>> layer = MultiHeadDotProductAttention(num_heads=4, mask=jm.sliding_window(3))
    >>> layer.init_with_output(jax.random.key(0), jnp.ones((1, 6, 32)))[0].shape
    (1, 6, 32)
    """

    num_kv_heads: int | None = None
    ring: bool = False
    mask: Mask | ArrayLike | Attribute | None = None
    rotary: layer.Rotary | Attribute | None = None
    sinks: bool = False
    sinks_init: Initializer = nn.initializers.zeros
    scale: float | None = None
    softcap: float | None = None
    score_fn: Callable[..., Array] | Attribute | None = None
    reproducible: bool = False
    implementation: Implementation | None = None
    self_attention: bool = False
    keeps_memory: bool = False
    keep_first: int = 0
    pages: int | None = None
    page_size: int = 64
    storage: DTypeLike | None = None

    def __post_init__(self) -> None:
        layer.refuse(layer.OWN, nn.dot_product_attention, attention_fn=self.attention_fn)
        layer.refuse(layer.FUSED, qk_attn_weights_einsum_cls=self.qk_attn_weights_einsum_cls)
        layer.refuse(layer.FUSED, attn_weights_value_einsum_cls=self.attn_weights_value_einsum_cls)
        for name in ("sinks", "ring", "self_attention", "keeps_memory"):
            switch(name, getattr(self, name))
        checked_softcap(self.softcap)
        layer.check_rotary(_inside(self.rotary))
        for name in ("rotary", "score_fn"):
            if callable(function := getattr(self, name)) and not isinstance(function, nn.Module):
                object.__setattr__(self, name, Attribute(function))
        if not isinstance(self.mask, Attribute | None):
            object.__setattr__(self, "mask", Attribute(as_flax_mask(self.mask)))
        super().__post_init__()

    @nn.compact
    def __call__(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        inputs_q: Float[Array, "*batch T features"],
        inputs_k: Float[Array, "*batch S kv_features"] | None = None,
        inputs_v: Float[Array, "*batch S kv_features"] | None = None,
        *,
        inputs_kv: Float[Array, "*batch S kv_features"] | None = None,
        mask: Mask | ArrayLike | None = None,
        deterministic: bool | None = None,
        dropout_rng: Array | None = None,
        sow_weights: bool = False,
        input_positions: Values | None = None,
        valid: Values | None = None,
        bias: Float[ArrayLike, "..."] | None = None,
        parents: Values | None = None,
        memory_valid: Values | None = None,
    ) -> Float[Array, "*batch T out_features"]:
        """Flax's arguments, and the last five of `jaxmask.nnx.MultiHeadAttention`'s."""
        if inputs_kv is not None and (inputs_k is not None or inputs_v is not None):
            raise ValueError("inputs_kv must be None if inputs_k or inputs_v is given.")
        _warn_as_flax_does(inputs_kv, inputs_v)
        inputs_k = inputs_k if inputs_kv is None else inputs_kv
        sources, has_memory = layer.sources(inputs_q, inputs_k, inputs_v), inputs_k is not None
        recalls = layer.recalls(self.keeps_memory, self.decode, has_memory, memory_valid)
        operands = self._project(inputs_q, *(sources if has_memory or not recalls else ()))

        options = {name: _inside(option) for name, option in layer.options_of(self).items()}
        options |= self._dropout(deterministic, dropout_rng) | {"bias": bias}
        closures.make_linen_parameters(self, options["score_fn"], operands[0].dtype)
        if self.sinks:
            options["sinks"] = self.param(
                "sinks", self.sinks_init, (self.num_heads,), self.param_dtype
            )
        out, cache, weights = (layer.recall if recalls else layer.attend)(
            operands,
            layer.joined(options.pop("mask"), mask, decode=self.decode and not recalls),
            options,
            layer.Tokens(valid, input_positions, parents, memory_valid),
            is_cross=sources[0] is not inputs_q and not self.self_attention,
            cache=self._cache(operands) if self.decode else None,
            with_weights=sow_weights,
        )
        if cache is not None and len(operands) > 1:
            self.put_variable("cache", "cache", cache)
        out = out.astype(layer.softmax_dtype(out.dtype, self.force_fp32_for_softmax))
        if weights is not None:
            self.sow("intermediates", "attention_weights", weights.astype(out.dtype))
        return self._dense(
            features=self.out_features or inputs_q.shape[-1],
            axis=(-2, -1),
            kernel_init=self.out_kernel_init or self.kernel_init,
            bias_init=self.out_bias_init or self.bias_init,
            dot_general=self.out_dot_general,
            dot_general_cls=self.out_dot_general_cls,
            name="out",
        )(out)

    @nn.nowrap
    def _project(self, inputs_q: Array, *sources: Array) -> list[Array]:
        features = self.qkv_features or inputs_q.shape[-1]
        kv_heads = self.num_heads if self.num_kv_heads is None else self.num_kv_heads
        if features % self.num_heads or kv_heads < 1 or self.num_heads % kv_heads:
            raise ValueError(
                f"num_heads must divide qkv_features ({features}) and be a multiple of "
                f"num_kv_heads ({kv_heads}), got {self.num_heads}."
            )

        def project(name: str, heads: int, inputs: Array) -> Array:
            return self._dense(
                features=(heads, features // self.num_heads),
                kernel_init=self.kernel_init,
                bias_init=self.bias_init,
                dot_general=self.qkv_dot_general,
                dot_general_cls=self.qkv_dot_general_cls,
                name=name,
            )(inputs)

        sides = ("query", self.num_heads), ("key", kv_heads), ("value", kv_heads)
        operands = [project(*side, x) for side, x in zip(sides, (inputs_q, *sources), strict=False)]
        if self.normalize_qk:
            norm = functools.partial(
                nn.LayerNorm, use_bias=False, dtype=self.dtype, param_dtype=self.param_dtype
            )
            names = "query_ln", "key_ln"
            operands[:2] = (norm(name=name)(x) for name, x in zip(names, operands, strict=False))
        return promote_dtype(*operands, dtype=self.dtype)

    @nn.nowrap
    def _dense(self, **own: Any) -> nn.DenseGeneral:
        dtypes = {"dtype": self.dtype, "param_dtype": self.param_dtype}
        return nn.DenseGeneral(use_bias=self.use_bias, precision=self.precision, **dtypes, **own)

    @nn.nowrap
    def _cache(self, operands: list[Array]) -> Cache | None:
        """The cache, or None in the call that makes it, unless that is to fill it with a memory."""
        if self.has_variable("cache", "cache") or len(operands) == 1:
            return self.get_variable("cache", "cache")
        *batch, capacity, kv_heads, dim = (key := operands[1]).shape
        names = "ring", "keep_first", "pages", "page_size", "storage"
        kind = {name: getattr(self, name) for name in names}
        empty = empty_cache(tuple(batch), capacity, kv_heads, dim, key.dtype, **kind)
        self.put_variable("cache", "cache", empty)
        return empty if self.keeps_memory else None

    @nn.nowrap
    def _dropout(self, deterministic: bool | None, rng: Array | None) -> dict[str, Any]:
        if not self.dropout_rate or nn.merge_param(
            "deterministic", self.deterministic, deterministic
        ):
            return {}
        rng = self.make_rng("dropout") if rng is None else rng
        return layer.dropout_options(self.dropout_rate, rng, self.broadcast_dropout)


class MultiHeadAttention(MultiHeadDotProductAttention):
    """The same module under Linen's other name, from which it names parameters in a parent."""


def _warn_as_flax_does(inputs_kv: Array | None, inputs_v: Array | None) -> None:
    if inputs_kv is not None:
        text = "inputs_kv is deprecated in Flax. Pass inputs_k, which inputs_v defaults to."
    elif inputs_v is not None and inputs_v.shape[-1] == inputs_v.shape[-2]:
        text = f"inputs_v has shape {inputs_v.shape}, as a mask might. A mask goes in mask=."
    else:
        return
    warnings.warn(text, DeprecationWarning, stacklevel=2)


def _inside(attribute: Any) -> Any:
    return attribute.tree if isinstance(attribute, Attribute) else attribute

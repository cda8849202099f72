"""The Llama architecture, for decoding. Names follow Hugging Face's checkpoints."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int32

import jaxmask as jm


@dataclass(frozen=True)
class LlamaConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    rope_theta: float
    tie_word_embeddings: bool


@dataclass(frozen=True)
class Rotary:
    """Turns each pair of features `(i, i + dim / 2)` by an angle that grows with the position."""

    theta: float

    def __call__(
        self, x: Float[Array, "batch T heads dim"], positions: Int32[Array, "batch T"]
    ) -> Float[Array, "batch T heads dim"]:
        dim = x.shape[-1]
        frequencies = self.theta ** (-jnp.arange(0, dim, 2, dtype=jnp.float32) / dim)
        angles = positions[..., None, None] * frequencies
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        low, high = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        shared = {"dtype": dtype, "param_dtype": dtype, "rngs": rngs}
        norm = partial(nnx.RMSNorm, width, epsilon=config.rms_norm_eps, **shared)
        linear = partial(nnx.Linear, use_bias=False, **shared)

        self.input_layernorm = norm()
        self.self_attn = jm.nnx.MultiHeadAttention(
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            in_features=width,
            qkv_features=config.num_attention_heads * config.head_dim,
            use_bias=False,
            mask=jm.causal(),
            rotary=Rotary(config.rope_theta),
            decode=True,
            **shared,
        )
        self.post_attention_layernorm = norm()
        self.gate_proj = linear(width, inner)
        self.up_proj = linear(width, inner)
        self.down_proj = linear(inner, width)

    def __call__(
        self, x: Float[Array, "batch T width"], **tokens: Any
    ) -> Float[Array, "batch T width"]:
        x = x + self.self_attn(self.input_layernorm(x), **tokens)
        normed = self.post_attention_layernorm(x)
        return x + self.down_proj(nnx.silu(self.gate_proj(normed)) * self.up_proj(normed))


class Llama(nnx.Module):
    def __init__(self, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        width, vocab = config.hidden_size, config.vocab_size
        shared = {"dtype": dtype, "param_dtype": dtype, "rngs": rngs}
        self.config = config
        self.embed_tokens = nnx.Embed(vocab, width, **shared)
        self.layers = nnx.List(Block(config, dtype, rngs) for _ in range(config.num_hidden_layers))
        self.norm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, **shared)
        if not config.tie_word_embeddings:
            self.lm_head = nnx.Linear(width, vocab, use_bias=False, **shared)

    def init_cache(self, batch: int, capacity: int, **kind: Any) -> None:
        for layer in self.layers:
            layer.self_attn.init_cache((batch, capacity, self.config.hidden_size), **kind)

    def __call__(
        self, tokens: Int32[Array, "batch T"], valid: Bool[Array, "batch T"]
    ) -> Float[Array, "batch vocab"]:
        """Adds the valid tokens to the caches, and gives the logits of what follows the last."""
        return self.logits(self.states(tokens, valid=valid)[:, -1])

    def states(self, ids: Int32[Array, "batch T"], **tokens: Any) -> Float[Array, "batch T width"]:
        """`tokens` may have the attention layers' `valid` and `parents`."""
        x = self.embed_tokens(ids)
        for layer in self.layers:
            x = layer(x, **tokens)
        return x

    def logits(self, states: Float[Array, "*batch width"]) -> Float[Array, "*batch vocab"]:
        head = self.embed_tokens.attend if self.config.tie_word_embeddings else self.lm_head
        return head(self.norm(states))

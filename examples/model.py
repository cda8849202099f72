"""A byte-level transformer whose layers alternate between a window and the whole document."""

import itertools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Float32, Int32

import jaxmask as jm
from examples.config import Config, ModelConfig
from examples.packing import PAD_ID, Rows

Attention = Literal["jaxmask", "dense"]

_BYTE_VALUES = 256
# The two have the same constructor and parameters, so one model runs on either.
_MODULES = {"jaxmask": jm.nnx.MultiHeadAttention, "dense": nnx.MultiHeadAttention}


def layer_masks(document_ids: Int32[Array, "rows T"], window: int) -> tuple[jm.Mask, jm.Mask]:
    """The masks that the layers take in turn."""
    same_document = jm.segments(document_ids, pad_id=PAD_ID)
    return jm.sliding_window(window) & same_document, jm.causal() & same_document


def compute_dtype(config: ModelConfig) -> DTypeLike:
    """The dtype of the products. Parameters and the residual stream stay in float32."""
    return jnp.dtype(config.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16"))


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, attention: Attention, rngs: nnx.Rngs) -> None:
        width, dtype = config.width, compute_dtype(config)
        self.attention_norm = nnx.RMSNorm(width, dtype=dtype, rngs=rngs)
        self.attention = _MODULES[attention](
            num_heads=config.heads,
            num_kv_heads=config.kv_heads,
            in_features=width,
            qkv_features=config.heads * config.head_dim,
            use_bias=False,
            decode=False,
            dtype=dtype,
            rngs=rngs,
        )
        self.mlp_norm = nnx.RMSNorm(width, dtype=dtype, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, use_bias=False, dtype=dtype, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, use_bias=False, dtype=dtype, rngs=rngs)

    def __call__(
        self, x: Float[Array, "rows T width"], mask: jm.Mask | Bool[Array, "rows 1 T T"]
    ) -> Float[Array, "rows T width"]:
        x = x + self.attention(self.attention_norm(x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class LanguageModel(nnx.Module):
    def __init__(self, config: Config, attention: Attention) -> None:
        model, rngs = config.model, nnx.Rngs(config.training.seed)
        self.window, self.shards = model.window, config.mesh.balanced_shards
        self.is_dense = attention == "dense"
        self.embed_token = nnx.Embed(_BYTE_VALUES, model.width, rngs=rngs)
        self.embed_position = nnx.Embed(config.training.row_length, model.width, rngs=rngs)
        self.blocks = nnx.List([Block(model, attention, rngs) for _ in range(model.layers)])
        self.norm = nnx.RMSNorm(model.width, rngs=rngs)
        self.head = nnx.Linear(model.width, _BYTE_VALUES, dtype=compute_dtype(model), rngs=rngs)

    def __call__(self, rows: Rows) -> Float32[Array, "rows T 256"]:
        """The logits of the byte that follows each token, in the order of `jaxmask.balance`."""
        T, rows = rows.tokens.shape[-1], _balanced(rows, self.shards)
        positions = jm.balanced_positions(T, self.shards) if self.shards > 1 else None
        masks = [
            m.with_positions(positions, positions)
            for m in layer_masks(rows.document_ids, self.window)
        ]
        # A plan does a mask's tile work once, for all the layers that share it.
        masks = [mask.to_array(T, T) if self.is_dense else mask.plan(T, T) for mask in masks]
        x = self.embed_token(rows.tokens.astype(jnp.int32)) + self.embed_position(rows.positions)
        for block, mask in zip(self.blocks, itertools.cycle(masks)):
            x = block(x, mask)
        return self.head(self.norm(x)).astype(jnp.float32)


def next_byte_loss(
    logits: Float32[Array, "rows T 256"], rows: Rows, shards: int = 1
) -> Float32[Array, ""]:
    """The mean cross-entropy, in nats, over the tokens that have a next one in their document."""
    tokens, ids = rows.tokens.astype(jnp.int32), rows.document_ids
    targets, next_ids = (
        jnp.pad(x[:, 1:], ((0, 0), (0, 1)), constant_values=PAD_ID) for x in (tokens, ids)
    )
    targets, counted = _balanced((targets, (ids == next_ids) & (ids != PAD_ID)), shards)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return jnp.sum(losses, where=counted) / jnp.maximum(counted.sum(), 1)


def _balanced(arrays: Any, shards: int) -> Any:
    return jm.balance(arrays, shards) if shards > 1 else arrays

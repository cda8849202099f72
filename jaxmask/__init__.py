"""Masked attention for JAX that costs only what is visible."""

import importlib as _importlib
import types as _types

from jaxmask import tiling
from jaxmask._src.api import mask_methods as _mask_methods  # noqa: F401
from jaxmask._src.api.attention import attention
from jaxmask._src.api.dense import apply_mask, attention_weights, masked_scores
from jaxmask._src.api.explain import Explanation, explain
from jaxmask._src.api.jax_nn import dot_product_attention
from jaxmask._src.api.merge import merge
from jaxmask._src.api.paged import paged_attention
from jaxmask._src.api.plan import Plan
from jaxmask._src.cache.base import Cache, map_caches
from jaxmask._src.cache.kinds import KVCache, PagedKVCache
from jaxmask._src.flax.attention_fn import attention_fn
from jaxmask._src.masks.arbitrary import from_array, from_fn
from jaxmask._src.masks.base import Mask
from jaxmask._src.masks.blocks import blocks
from jaxmask._src.masks.packed import PackedMask
from jaxmask._src.masks.padding import padding
from jaxmask._src.masks.positional import causal, chunked, prefix, sliding_window, window
from jaxmask._src.masks.preprocess import from_attention_mask, preprocess_causal_mask
from jaxmask._src.masks.segments import segments
from jaxmask._src.scores.alibi import alibi
from jaxmask._src.scores.function import score_fn
from jaxmask._src.sharding.balance import balance, balanced_positions, unbalance

__all__ = [
    "Cache",
    "Explanation",
    "KVCache",
    "Mask",
    "PackedMask",
    "PagedKVCache",
    "Plan",
    "alibi",
    "apply_mask",
    "attention",
    "attention_fn",
    "attention_weights",
    "balance",
    "balanced_positions",
    "blocks",
    "causal",
    "chunked",
    "dot_product_attention",
    "explain",
    "from_array",
    "from_attention_mask",
    "from_fn",
    "map_caches",
    "masked_scores",
    "merge",
    "padding",
    "paged_attention",
    "prefix",
    "preprocess_causal_mask",
    "score_fn",
    "segments",
    "sliding_window",
    "tiling",
    "unbalance",
    "window",
]


def __getattr__(name: str) -> _types.ModuleType:
    if name in ("linen", "nnx"):  # Loaded on first use: importing jaxmask does not import Flax.
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

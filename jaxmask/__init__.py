"""Masked attention for JAX that costs only what is visible."""

import importlib as _importlib
import types as _types

from jaxmask._attention import attention
from jaxmask._explain import Explanation, explain
from jaxmask._masks.base import Mask
from jaxmask._masks.padding import padding
from jaxmask._masks.positional import causal, chunked, prefix, sliding_window, window
from jaxmask._masks.segments import segments
from jaxmask._planning.plan import Plan

__all__ = [
    "Explanation",
    "Mask",
    "Plan",
    "attention",
    "causal",
    "chunked",
    "explain",
    "padding",
    "prefix",
    "segments",
    "sliding_window",
    "window",
]


def __getattr__(name: str) -> _types.ModuleType:
    if name == "nnx":  # Loaded on first use, so that importing jaxmask does not import Flax.
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

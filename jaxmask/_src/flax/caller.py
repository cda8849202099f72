"""Finds the module of Flax's that is calling an `attention_fn`.

Flax passes a step of decoding exactly as it passes one query of cross-attention, and without its
index. Only the module knows, so it is read from the stack, by the names of its public arguments
and variables.
"""

import sys
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int32

_NNX, _LINEN = "flax.nnx.nn.attention", "flax.linen.attention"


class Caller(NamedTuple):
    module: Any
    is_nnx: bool
    is_cross: bool
    slot: Int32[Array, ""] | None  # Where a decoding module has just stored its token.


def calling_module() -> Caller | None:
    """None if there is none, or behind a JAX transform, whose trace may serve other calls too."""
    frame = sys._getframe()
    while (frame := frame.f_back) is not None:
        home = frame.f_globals.get("__name__", "")
        if home.startswith("jax."):
            break
        if home in (_NNX, _LINEN) and {"self", "inputs_q", "inputs_k"} <= frame.f_locals.keys():
            return _of_call(frame.f_locals, is_nnx=home == _NNX)
    return None


def _of_call(arguments: Any, *, is_nnx: bool) -> Caller:
    module, slot = arguments["self"], None
    decode = arguments["decode"] if is_nnx else None
    if module.decode if decode is None else decode:
        stored = module.cache_index[...] if is_nnx else module.get_variable("cache", "cache_index")
        slot = jnp.asarray(stored, jnp.int32) - 1
    inputs_k = arguments["inputs_k"]
    is_cross = inputs_k is not None and inputs_k is not arguments["inputs_q"]
    return Caller(module, is_nnx, is_cross, slot)

"""Names the likely cause when a mask is not what was expected."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def is_array_like(value: Any) -> bool:
    """Whether it is meant as an array of at least one dim, or is a real array of none."""
    if isinstance(value, type | np.generic):
        return False
    if isinstance(value, list | tuple):
        return not any(map(_is_mask, value))
    return hasattr(value, "__array__") or hasattr(value, "__jax_array__")


def not_a_mask(value: Any) -> str:
    """What came in a mask's place, and what may have been meant."""
    kind = type(value).__name__
    if is_array_like(value):
        return f"{'an array' if hasattr(value, 'shape') else kind}. Wrap it in from_array()."
    if isinstance(value, list | tuple):
        return f"a {kind} of masks. Join them with & or |."
    if isinstance(value, bool | np.bool_):
        return f"the bool {value}, which is no switch here. Use causal(), or None for no mask."
    if isinstance(value, Mapping):
        return f"{kind}. For a tokenizer's output, use padding(output['attention_mask'])."
    if callable(value):
        name, kind = getattr(value, "__name__", kind), "class" if isinstance(value, type) else kind
        return f"the {kind} {name}. Call it, or wrap a function of (b, h, p, r) in from_fn()."
    return f"{kind}."


def not_an_array(value: Any, array: Any) -> str:
    """What came in the place of an array of numbers, given what NumPy made of it."""
    if _is_mask(value):
        return f"the Mask {value!r}. Pass it as mask=, and join masks with & or |."
    if array.ndim or hasattr(value, "dtype"):
        return f"dtype {array.dtype}."
    return not_a_mask(value) if isinstance(value, Mapping) else f"{value!r}."


def _is_mask(value: Any) -> bool:
    return hasattr(type(value), "_term")  # `Mask` itself is defined on top of this module.

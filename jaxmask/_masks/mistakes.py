"""Names the likely cause when a mask is not what was expected, or may be read as another."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxmask._arrays import is_traced
from jaxmask._masks.frame import Sizes
from jaxmask._warnings import warn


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


def warn_if_misread(array: Any, sizes: Sizes) -> None:
    """A mask's first dim may have been meant as the batch, and fit another dim by chance."""
    if len(sizes.batch_shape) != 1 or sizes.batch < 2 or array.shape[:1] != sizes.batch_shape:
        return
    if array.ndim == 3 and sizes.heads == sizes.batch:
        warn(
            f"mask has shape {array.shape} and is read as (heads, T, S), but the batch has that "
            "size too. Pass mask[:, None] if it is for each sequence, or mask[None] if for each "
            "head."
        )
    is_known = not is_traced(array) and getattr(array, "is_fully_addressable", False)
    if array.shape == sizes[2:] and is_known and _looks_padded(np.asarray(array)):
        warn(
            f"mask has shape {array.shape} and is read as (T, S), but looks like (batch, S) "
            "padding. Pass padding(mask) if it is, or mask[None, None] if not."
        )


def _looks_padded(rows: np.ndarray) -> bool:
    """Whether all rows are runs from one end, that do not grow steadily as a causal mask's do."""
    for x in (rows, rows[::-1, ::-1]):
        lengths = x.sum(-1)
        if (x[:, :-1] >= x[:, 1:]).all() and (np.diff(lengths[lengths > 0]) < 0).any():
            return True
    return False


def _is_mask(value: Any) -> bool:
    return hasattr(type(value), "_term")  # `Mask` itself is defined on top of this module.

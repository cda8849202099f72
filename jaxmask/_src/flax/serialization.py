"""Once imported, lets `flax.serialization` store a cache as a dict of its arrays."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from flax import serialization

from jaxmask._src.cache.base import Cache
from jaxmask._src.cache.fields import arrays_of
from jaxmask._src.cache.kinds import KVCache, PagedKVCache
from jaxmask._src.cache.storage import checked_layout


def _from_dict(target: Cache, stored: dict[str, Any]) -> Cache:
    expected, kind = arrays_of(replace(target, draft=stored.get("draft"))), type(target).__name__
    if stored.keys() != expected.keys():
        raise ValueError(
            f"A stored {kind} must hold {', '.join(expected)}, got {', '.join(stored)}."
        )
    for name, array in expected.items():
        if hasattr(array, "shape") and np.shape(stored[name]) != array.shape:
            raise ValueError(
                f"A stored {kind}'s {name} must have the target's shape {array.shape}, got "
                f"{np.shape(stored[name])}."
            )
    restored = replace(target, **{"draft": None} | stored)
    if all(isinstance(array, np.ndarray | jax.Array) for array in stored.values()):
        checked_layout(restored)
    return restored


for _kind in (KVCache, PagedKVCache):
    serialization.register_serialization_state(_kind, arrays_of, _from_dict, override=True)

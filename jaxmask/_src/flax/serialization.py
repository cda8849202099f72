"""Once imported, lets `flax.serialization` store a `KVCache` as a dict of its arrays."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from flax import serialization

from jaxmask._src.cache.kv_cache import KVCache
from jaxmask._src.cache.storage import checked_layout


def _to_dict(cache: KVCache) -> dict[str, Any]:
    return {path[0].name: array for path, array in jax.tree.leaves_with_path(cache)}


def _from_dict(target: KVCache, stored: dict[str, Any]) -> KVCache:
    expected = _to_dict(target)
    if stored.keys() != expected.keys():
        raise ValueError(
            f"A stored KVCache must hold {', '.join(expected)}, got {', '.join(stored)}."
        )
    for name, array in expected.items():
        if hasattr(array, "shape") and np.shape(stored[name]) != array.shape:
            raise ValueError(
                f"A stored KVCache's {name} must have the target's shape {array.shape}, got "
                f"{np.shape(stored[name])}."
            )
    restored = replace(target, **stored)
    if all(isinstance(array, np.ndarray | jax.Array) for array in stored.values()):
        checked_layout(restored)
    return restored


serialization.register_serialization_state(KVCache, _to_dict, _from_dict, override=True)

"""Lets `flax.serialization` store a `KVCache`, as a dict of its arrays."""

from dataclasses import replace
from typing import Any

import jax
from flax import serialization

from jaxmask._cache import KVCache


def _to_dict(cache: KVCache) -> dict[str, Any]:
    return {path[0].name: array for path, array in jax.tree.leaves_with_path(cache)}


def _from_dict(target: KVCache, stored: dict[str, Any]) -> KVCache:
    return replace(target, **stored)


def register() -> None:
    serialization.register_serialization_state(KVCache, _to_dict, _from_dict, override=True)

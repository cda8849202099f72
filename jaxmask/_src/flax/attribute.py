"""`Attribute`: a pytree in a form that can be a static attribute of a Flax module."""

import dataclasses
import functools
import hashlib
import types
import uuid
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from jaxmask._src.core.arrays import is_traced

_tokens: dict[int, uuid.UUID] = {}


class Attribute:
    """Compares and hashes by content.

    Linen's `jit` reuses a trace whenever the hashes are equal, so all that matters must be in the
    hash. This is no dataclass, as Linen would then iterate over the arrays inside.
    """

    def __init__(self, tree: Any) -> None:
        self.tree = tree

    @functools.cached_property
    def _identity(self) -> tuple[Hashable, ...]:
        leaves, structure = jax.tree.flatten(self.tree)
        # A structure's own hash leaves out its static fields.
        return structure, str(structure), *map(_content, leaves)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Attribute) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return repr(self.tree)


def _content(leaf: Any) -> Hashable:
    if isinstance(leaf, jax.Array | np.ndarray):
        if is_traced(leaf) or not getattr(leaf, "is_fully_addressable", True):
            return _token(leaf)
        return leaf.shape, leaf.dtype, hashlib.blake2b(np.asarray(leaf).tobytes()).digest()
    if isinstance(leaf, types.MethodType):
        return _token(leaf.__self__), _token(leaf.__func__)
    is_linen_module = hasattr(leaf, "is_initializing")
    if is_linen_module or type(leaf).__eq__ is object.__eq__:
        return _token(leaf)
    if dataclasses.is_dataclass(leaf):
        values = [getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)]
        return type(leaf), Attribute(values)._identity
    if not isinstance(leaf, Hashable):
        return _token(leaf)
    return (leaf, repr(leaf)) if isinstance(leaf, int | float) else leaf  # hash(-1) == hash(-2)


def _token(x: Any) -> Hashable:
    """As `id(x)`, but a later object at the same address, such as a new closure, gets another."""
    if id(x) not in _tokens:
        try:
            weakref.finalize(x, _tokens.pop, id(x))
        except TypeError:
            return uuid.uuid4()
        _tokens[id(x)] = uuid.uuid4()
    return _tokens[id(x)]

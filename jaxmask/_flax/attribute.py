"""`Attribute`: a pytree in a form that can be a static attribute of a Flax module."""

import functools
import hashlib
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from jaxmask._arrays import is_traced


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
    if not isinstance(leaf, jax.Array | np.ndarray):
        return leaf
    if is_traced(leaf) or not getattr(leaf, "is_fully_addressable", True):
        return id(leaf)
    return leaf.shape, leaf.dtype, hashlib.blake2b(np.asarray(leaf).tobytes()).digest()

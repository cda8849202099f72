"""A mask as an NNX module holds it. Masks are immutable, and `nnx.update` must set their arrays."""

from typing import Any

import jax
from flax import nnx

from jaxmask._src.flax.closures import Remade


class _Node(nnx.Pytree):
    """One node of a mask, with its children under the names that the mask has for them."""

    def __init__(self, node: Any) -> None:
        children, structure = jax.tree.flatten_with_path(node, lambda child: child is not node)
        self.layout = nnx.static((tuple(key.name for (key,), _ in children), structure))
        for (key,), child in children:
            setattr(self, key.name, nnx.data(mutable(child)))


def mutable(part: Any) -> Any:
    if isinstance(part, nnx.Pytree | nnx.Variable | Remade) or not jax.tree.leaves(part):
        return part
    if isinstance(part, tuple):
        return nnx.List(map(mutable, part))
    return part if jax.tree_util.all_leaves([part]) else _Node(part)


def frozen(part: Any) -> Any:
    if isinstance(part, nnx.List):
        return tuple(map(frozen, part))
    if not isinstance(part, _Node):
        return part
    names, structure = part.layout
    return structure.unflatten(frozen(getattr(part, name)) for name in names)

"""An order of the tokens in which every shard has the same causal work."""

from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Int32

from jaxmask._src.core.mesh import specs_of, with_auto_axes
from jaxmask._src.masks.arguments import length

_Tree = TypeVar("_Tree")


def balanced_positions(tokens: int, shards: int) -> Int32[np.ndarray, "tokens"]:
    """The position of each token after `balance`, for `Mask.with_positions`.

    Under a causal mask late tokens have the most work. So the first shard gets the earliest and
    the latest tokens, the second those next to them, and so on.

    >>> print(balanced_positions(8, 2))
    [0 1 6 7 2 3 4 5]
    """
    if length("shards", shards) == 0 or length("tokens", tokens) % shards:
        raise ValueError(f"shards must be at least 1 and divide the {tokens} tokens, got {shards}.")
    early, positions = tokens // shards // 2, np.arange(tokens, dtype=np.int32)
    first, second = (
        x.reshape(shards, len(x) // shards) for x in np.split(positions, [early * shards])
    )
    return np.concatenate([first, second[::-1]], axis=1).ravel()


def balance(arrays: _Tree, shards: int, axis: int = 1) -> _Tree:
    """Puts the tokens of each array, along `axis`, in the order of `balanced_positions`.

    It moves data between devices, so it is cheapest on token ids, before they are sharded.

    >>> import numpy as np
    >>> print(balance(np.array([list("abcdefgh")]), 2))
    [['a' 'b' 'g' 'h' 'c' 'd' 'e' 'f']]
    """
    return jax.tree.map(lambda x: _reordered(x, shards, axis, undo=False), arrays)


def unbalance(arrays: _Tree, shards: int, axis: int = 1) -> _Tree:
    """Undoes `balance`."""
    return jax.tree.map(lambda x: _reordered(x, shards, axis, undo=True), arrays)


def _reordered(x: Any, shards: int, axis: int, undo: bool) -> Any:
    if not isinstance(x, np.ndarray | jax.Array):
        raise TypeError(f"arrays must hold JAX or NumPy arrays, got {type(x).__name__}.")
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis must be the tokens' axis in shape {x.shape}, got {axis}.")
    order = balanced_positions(x.shape[axis], shards)
    order = np.argsort(order) if undo else order
    if isinstance(x, np.ndarray):
        return x.take(order, axis)
    return with_auto_axes(lambda x: x.take(order, axis), x, like=lambda: specs_of(x))

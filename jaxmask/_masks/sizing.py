"""The sizes and the sharding at which a mask is evaluated, if it means just one thing there."""

from typing import TYPE_CHECKING, Any

import jax
from jax.sharding import PartitionSpec

from jaxmask._masks import arguments
from jaxmask._masks.frame import Sizes
from jaxmask._mesh import AxisNames, explicit_axes

if TYPE_CHECKING:
    from jaxmask._masks.base import Mask


def require_one_reading(mask: "Mask", sizes: Sizes, *, is_free: bool = False) -> None:
    """`is_free` says that the sizes are the mask's own, and not those of any scores."""
    for array in mask._pair_arrays():
        if is_free and sizes.batch == 1:
            array.require_one_reading_at_any_batch()
        array.require_one_reading(sizes)


def evaluated_at(mask: "Mask", method: str, T: Any, S: Any, batch: Any, heads: Any) -> Sizes:
    """The sizes for a method whose result no longer knows the mask's arrays and functions."""
    sizes = arguments.sizes(mask._shape(), T, S, batch, heads)
    defaults = ("b", "batch", batch, sizes.batch), ("h", "heads", heads, sizes.heads)
    for index, name, given, size in defaults:
        if given is None and size == 1 and mask._reads(index):
            raise ValueError(
                f"{method} needs {name}=, got None: the mask's function reads {index}, and the "
                f"pairs for {index} = 0 would stand for all."
            )
    require_one_reading(mask, sizes, is_free=batch is None and heads is None)
    return sizes


def spec_of(mask: "Mask", sizes: Sizes) -> PartitionSpec:
    """Along which Explicit axes the mask's arrays split their first batch dim and their heads.

    It goes by their sizes. A mistake would cost only communication.
    """

    def axes(dim: int, size: int, taken: AxisNames) -> AxisNames:
        arrays = (x for x in jax.tree.leaves(mask) if x.ndim >= max(-dim, 1))
        found = (explicit_axes(x)[dim] for x in arrays if x.shape[dim] == size)
        return next((own for own in found if own and not set(own) & set(taken)), ())

    first, *others = sizes.batch_shape or (1,)
    batch = axes(0, first, ())
    return PartitionSpec(batch or None, *[None] * len(others), axes(-3, sizes.heads, batch) or None)

"""Refuses sizes at which a mask could mean two things."""

from typing import TYPE_CHECKING, Any

from jaxmask._masks import arguments
from jaxmask._masks.frame import Sizes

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
    for index, name, given, size in (
        ("b", "batch", batch, sizes.batch),
        ("h", "heads", heads, sizes.heads),
    ):
        if given is None and size == 1 and mask._reads(index):
            raise ValueError(
                f"{method} needs {name}=, got None: the mask's function reads {index}, and the "
                f"pairs for {index} = 0 would stand for all."
            )
    require_one_reading(mask, sizes, is_free=batch is None and heads is None)
    return sizes

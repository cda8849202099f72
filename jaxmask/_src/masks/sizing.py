"""The sizes and the sharding at which a mask is evaluated, if it means just one thing there.

The dims of an array over pairs line up with the last of `(*batch, heads, T, S)`. But one that lacks
some may have been meant to lead with the batch, and then fit by chance. That is refused. Only
shapes decide, so `jit` changes nothing.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import jax
from jax.sharding import PartitionSpec

from jaxmask._src.core.arrays import broadcasts_to
from jaxmask._src.core.mesh import AxisNames, explicit_axes
from jaxmask._src.core.sizes import Sizes
from jaxmask._src.core.symbolic import at_most
from jaxmask._src.masks import arguments


class PairArray(NamedTuple):
    name: str
    shape: tuple[int, ...]

    def require_one_reading(self, sizes: Sizes) -> None:
        count = len(sizes.batch_shape)
        lead, rest = self.shape[:count], self.shape[count:]
        if (
            len(rest) not in (1, 2)
            or at_most(math.prod(lead), 1)
            or lead[0] != sizes.batch_shape[0]
        ):
            return
        if broadcasts_to(self.shape, sizes.shape) and broadcasts_to(lead, sizes.batch_shape):
            self._refuse(count, f"= {sizes.shape} in two ways")

    def require_one_reading_at_any_batch(self) -> None:
        """For a mask that is evaluated with neither a batch nor heads to go by."""
        if len(self.shape) == 3 and not at_most(self.shape[0], 1):
            self._refuse(1, "in two ways without batch= or heads=")

    def _refuse(self, batch_rank: int, how: str) -> NoReturn:
        rank = len(self.shape)
        dims = ["batch"] * batch_rank + ["heads", "T", "S"]
        missing = batch_rank + 3 - rank
        if rank == batch_rank + 1:
            other, index = [*dims[:batch_rank], "S"], "..., None, None, :"
        else:
            other, index = [*dims[:batch_rank], "T", "S"], "..., None, :, :"
        also = " or padding(a)" * (self.name == "mask" and rank == batch_rank + 1)
        new_dims = ", ".join(["None"] * missing)
        raise ValueError(
            f"{self.name} has shape {self.shape}, which fits (*batch, heads, T, S) {how}: "
            f"expected all its dims. Of that array `a`, pass a[{new_dims}] if it is "
            f"({', '.join(dims[missing:])}), and a[{index}]{also} if it is ({', '.join(other)})."
        )


if TYPE_CHECKING:
    from jaxmask._src.masks.base import Mask


def require_one_reading(
    mask: "Mask", sizes: Sizes, kv_heads: int | None = None, *, is_free: bool = False
) -> None:
    """`is_free` says that the sizes are the mask's own, and not those of any scores."""
    mask._require_fit(sizes, kv_heads)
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

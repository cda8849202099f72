"""Refuses an array over pairs whose dims fit the scores' in two ways.

Its dims line up with the last of `(*batch, heads, T, S)`. But one that lacks some may have been
meant to lead with the batch, and then fit by chance. Only shapes decide, so `jit` changes nothing.
"""

import math
from typing import NamedTuple, NoReturn

from jaxmask._arrays import broadcasts_to
from jaxmask._masks.frame import Sizes


class PairArray(NamedTuple):
    name: str
    shape: tuple[int, ...]

    def require_one_reading(self, sizes: Sizes) -> None:
        count = len(sizes.batch_shape)
        lead, rest = self.shape[:count], self.shape[count:]
        if len(rest) not in (1, 2) or math.prod(lead) < 2 or lead[0] != sizes.batch_shape[0]:
            return
        if broadcasts_to(self.shape, sizes.shape) and broadcasts_to(lead, sizes.batch_shape):
            self._refuse(count, f"= {sizes.shape} in two ways")

    def require_one_reading_at_any_batch(self) -> None:
        """For a mask that is evaluated with neither a batch nor heads to go by."""
        if len(self.shape) == 3 and self.shape[0] > 1:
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

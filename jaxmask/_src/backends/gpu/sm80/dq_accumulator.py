"""The float32 sums of dQ, which the blocks of backward dKV add to in no fixed order."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jaxmask._src.backends.gpu.common.fragments import Ref
from jaxmask._src.backends.gpu.common.layout import BackwardInputs
from jaxmask._src.backends.gpu.common.tile import Tile
from jaxmask._src.backends.gpu.sm80 import mma
from jaxmask._src.backends.protocol import PerQuery, Query


class DqAccumulator(NamedTuple):
    blocks: Ref  # `(batch, heads, T / 8, 8 * dim)`, as `mma.add_to_global` fills it.
    row_sums: Ref  # `(batch, heads, T)`: they show the drift. Both are in whole tiles.

    @classmethod
    def of(cls, inputs: BackwardInputs, dim: int) -> Self:
        batch, heads, _, tokens = inputs.stats.shape
        shapes = (batch, heads, tokens // 8, 8 * dim), (batch, heads, tokens)
        return cls(*(jax.new_ref(jnp.zeros(shape, jnp.float32)) for shape in shapes))

    def blocks_of(self, tile: Tile) -> Ref:
        """Those of a transposed tile's queries."""
        return self.blocks.at[*tile.where, pl.ds(tile.first_column >> 3, tile.width >> 3)]

    def sums_of(self, tile: Tile) -> Ref:
        return self.row_sums.at[*tile.where, tile.columns]

    def collect(self, q: Query) -> tuple[Float[Array, "batch T heads dim"], PerQuery]:
        """dQ without the scale, and the sums."""
        dq, row_sums = mma.from_blocks(jax.freeze(self.blocks)), jax.freeze(self.row_sums)
        return dq[:, :, : q.shape[1], : q.shape[3]].swapaxes(1, 2), row_sums[..., : q.shape[1]].mT

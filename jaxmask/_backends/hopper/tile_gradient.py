"""What the backward kernels share: a tile's gradient, and the buffers for the operands' ones."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._arrays import round_up, shared_index
from jaxmask._backends.hopper.fragments import Ref
from jaxmask._backends.hopper.launch import CONSUMERS
from jaxmask._backends.hopper.scorer import Scorer
from jaxmask._backends.hopper.tile import Tile, TileMask
from jaxmask._planning.tile_shapes import TileShape

# A row's threads hold 8 columns between them, so summing down to 8 needs no exchange.
_LANES = 8


class BackwardInputs(NamedTuple):
    """Padded for the kernels. `lse`, as a level, and `delta` are `(batch, heads, T)`."""

    q: Ref
    k: Ref
    v: Ref
    d_out: Ref
    lse: Ref
    delta: Ref


class OperandGradients(NamedTuple):
    """Float32 buffers in a kernel's orientation, by the place of their operand in the `Change`.

    An operand that varies along the columns gets a gradient for each pair, and any other gets a
    few partial sums for each row. Only a buffer of pairs that sequences or heads share is added
    to by several threads, in no fixed order.
    """

    wanted: dict[int, Array]  # In the operands' own shapes.
    buffers: dict[int, Ref]
    shape: TileShape

    @classmethod
    def of(
        cls, wanted: dict[int, Array], sizes: tuple[int, ...], shape: TileShape, reproducible: bool
    ) -> "OperandGradients":
        """`sizes` are the batch, the heads, and the kernel's rows and columns."""
        rows, columns = round_up(sizes[2], shape.rows), round_up(sizes[3], shape.columns)

        def buffer(like: Array) -> Ref:
            full = *(sizes[:2] if reproducible else like.shape[:2]), rows, columns
            by_row = *sizes[:2], rows, CONSUMERS * _LANES
            return jax.new_ref(jnp.zeros(by_row if _is_per_row(like, shape) else full, jnp.float32))

        return cls(wanted, {place: buffer(like) for place, like in wanted.items()}, shape)

    def add(self, place: int, gradient: Array, tile: Tile, consumer: Array) -> None:
        buffer, columns = self.buffers[place], tile.columns
        if _is_per_row(self.wanted[place], self.shape):
            pieces = (gradient[:, n : n + _LANES] for n in range(0, tile.width, _LANES))
            gradient = functools.reduce(operator.add, pieces)
            columns = pl.ds(consumer * _LANES, _LANES)
        plgpu.atomic_add(buffer.at[*shared_index(buffer, tile.where), tile.rows, columns], gradient)

    def collect(self) -> dict[int, Array]:
        def to_shape(buffer: Ref, like: Array) -> Array:
            total = jax.freeze(buffer).swapaxes(2, 3) if self.shape.by_key else jax.freeze(buffer)
            shared = [axis for axis, size in enumerate(like.shape) if size == 1]
            return total.sum(shared, keepdims=True)[*map(slice, like.shape)]

        return {place: to_shape(self.buffers[place], like) for place, like in self.wanted.items()}


def _is_per_row(operand: Array, shape: TileShape) -> bool:
    return operand.shape[2 if shape.by_key else 3] == 1


class TileGradient(NamedTuple):
    scorer: Scorer
    operands: OperandGradients
    consumer: Array

    def __call__(
        self,
        products: Ref,
        d_weights: Ref,
        tile: Tile,
        mask: TileMask,
        lse: Callable[[], Array],
        delta: Callable[[], Array],
    ) -> tuple[Array, Array]:
        """Takes two products under way; gives the weights, and the scaled products' gradient.

        `lse` and `delta` are loaded only when needed, as registers are short.
        """
        scorer, wanted = self.scorer, list(self.operands.wanted)
        finished = plgpu.wgmma_accumulator_load(products, wait_n=1)
        scores, pull_back = scorer.masked_scores_and_pull_back(finished, tile, mask, wanted)
        weights, drop = scorer.exponential(scores * scorer.to_level - lse()), scorer.dropper(tile)
        d_scaled, *d_operands = pull_back(weights * (drop(d_weights[...]) - delta()))
        for place, gradient in zip(wanted, d_operands, strict=True):
            self.operands.add(place, gradient, tile, self.consumer)
        return drop(weights), d_scaled

"""What the backward kernels share: a tile's gradient, and the buffers for the operands' ones."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from jaxmask._src.backends.gpu.common import fragments, thread_order
from jaxmask._src.backends.gpu.common.fragments import LANES, ROWS, Ref
from jaxmask._src.backends.gpu.common.query_stats import SHIFT
from jaxmask._src.backends.gpu.common.scorer import SLACK, Scorer
from jaxmask._src.backends.gpu.common.tables import Lookup, Table
from jaxmask._src.backends.gpu.common.tile import Tile
from jaxmask._src.backends.gpu.common.tile_mask import TileMask
from jaxmask._src.backends.protocol import ArrayGradients
from jaxmask._src.core.arrays import round_up
from jaxmask._src.planning.block_list import TileShape

BIAS = 0  # Its place in a `ScoreMod` that has one.
_ROW_WRITERS = 2  # So many warpgroups may add to a row, each to partial sums of its own.
# A smaller buffer that all sequences share gets copies, or their adds would queue at a few lines.
_LEAST_SUMS = 1 << 19


class OperandGradients(NamedTuple):
    """Float32 sums, turned and in `thread_order`, by their operand's place in the `ScoreMod`.

    An operand that varies along the columns gets a gradient for each pair, and any other gets a
    few partial sums for each row. Several threads add to a number, in no fixed order, only in a
    buffer of pairs that sequences or heads share, or where a row is split over blocks.
    """

    wanted: dict[int, Any]  # Tables, and arrays in the operands' own shapes.
    buffers: dict[int, Ref]
    shape: TileShape
    is_halved: bool = False  # Whether two blocks compute each gradient.
    allows_splits: bool = True

    @classmethod
    def of(
        cls,
        wanted: dict[int, Array],
        sizes: tuple[int, ...],
        shape: TileShape,
        reproducible: bool,
        is_halved: bool = False,
    ) -> "OperandGradients":
        """`sizes` are `(batch, heads, T, S)`."""
        rows, columns = reversed(sizes[2:]) if shape.by_key else sizes[2:]
        rows, columns = round_up(rows, shape.rows), round_up(columns, shape.columns)

        def buffer(like: Array | Table) -> Ref:
            if isinstance(like, Table):
                return jax.new_ref(like.zero_sums())
            if _is_per_row(like, shape):
                lead, width = sizes[:2], _ROW_WRITERS * LANES
            else:
                copies = _LEAST_SUMS // (like.shape[1] * rows * columns)
                shared = min(sizes[0], max(len(like), copies)), like.shape[1]
                lead, width = sizes[:2] if reproducible else shared, columns
            strips = rows // ROWS, width // LANES, thread_order.STRIP
            return jax.new_ref(jnp.zeros((*lead, *strips), jnp.float32))

        buffers = {place: buffer(like) for place, like in wanted.items()}
        needs_order = reproducible and any(_is_per_row(x, shape) for x in wanted.values())
        return cls(wanted, buffers, shape, is_halved, allows_splits=not needs_order)

    def add(self, place: int, gradient: Array, of: "TileGradient") -> None:
        is_first = not self.is_halved or lax.axis_index("half") == 0
        pl.when(is_first)(lambda: self._add(place, gradient, of))

    def _add(self, place: int, gradient: Array, of: "TileGradient") -> None:
        like, tile = self.wanted[place], of.tile
        if isinstance(like, Table):
            known = of.scorer.known(tile, place) if isinstance(like, Lookup) else ()
            return like.add(self.buffers[place], gradient, tile, known)
        if _is_per_row(like, self.shape):
            gradient = fragments.lane_sums(gradient)
            tile = tile._replace(first_column=jnp.int32(of.consumer * LANES), width=LANES)
        self.add_pairs(place, gradient, tile)

    def add_pairs(self, place: int, gradient: Array, tile: Tile) -> None:
        buffer, (sequence, head) = self.buffers[place], tile.where
        tile = tile._replace(where=(lax.rem(sequence, jnp.int32(buffer.shape[0])), head))
        thread_order.add(tile.strips(buffer), gradient, tile.by_warp)

    def collect(self) -> dict[int, Array]:
        def to_shape(buffer: Ref, like: Array | Table) -> Array:
            if isinstance(like, Table):
                return like.collect(jax.freeze(buffer))
            shared = [axis for axis, size in enumerate(like.shape) if size == 1]
            total = jax.freeze(buffer).sum([n for n in shared if n < 2], keepdims=True)
            total = thread_order.from_sums(total)
            total = total.swapaxes(2, 3) if self.shape.by_key else total
            return total.sum(shared, keepdims=True)[*map(slice, like.shape)]

        return {place: to_shape(self.buffers[place], like) for place, like in self.wanted.items()}


def by_query_and_by_key(wanted: ArrayGradients) -> tuple[dict[int, Array], dict[int, Array]]:
    """The gradient of an operand that varies only by query is a sum along the keys, like dQ."""
    given = {place: like for place, like in enumerate(wanted) if like is not None}
    operands = {n: x for n, x in given.items() if not isinstance(x, Table)}
    by_query = {n: x for n, x in operands.items() if x.shape[2] > 1 and x.shape[3] == 1}
    return by_query, {n: x for n, x in given.items() if n not in by_query}


def _is_per_row(operand: Array, shape: TileShape) -> bool:
    return operand.shape[2 if shape.by_key else 3] == 1


class TileGradient(NamedTuple):
    """One tile's gradient in two halves, as the weights' gradient arrives after the scores."""

    scorer: Scorer
    operands: OperandGradients
    consumer: Array | int
    tile: Tile
    stats: Ref  # `(stats, queries)`.

    def at(self, tile: Tile, bias: Array | None = None) -> "TileGradient":
        """For `weigh`. Make it before waiting for the products."""
        return self._replace(scorer=self.scorer.loading(tile, bias), tile=tile)

    def stat(self, index: int) -> Array:
        load = fragments.load_per_column if self.tile.by_key else fragments.load_per_row
        return self.tile.spread(load(self.stats.at[index]), int(self.tile.by_key))

    def is_shifted(self) -> Array | None:
        return self.stats[SHIFT, 0] != jnp.inf if self.scorer.may_be_far else None

    def weigh(
        self, products: Array, mask: TileMask, level: Array, is_shifted: Array | None
    ) -> tuple[Array, list[Array]]:
        """The weights after dropout, and their slopes by the scaled products and the operands."""
        scorer, wanted = self.scorer, list(self.operands.wanted)
        scores, pull_back = scorer.masked_scores_and_pull_back(products, self.tile, mask, wanted)

        def shifted(scores: Array) -> Array:
            # Computed again, a large score may round to far above its row max.
            shift = self.stat(SHIFT)
            is_near, moved = shift == 0, scores - shift
            return jnp.where(is_near, scores, jnp.minimum(moved, SLACK / scorer.to_level))

        if is_shifted is not None:
            scores = lax.cond(is_shifted, shifted, lambda same: same, scores)
        weights = jnp.exp2(scores * scorer.to_level - level)
        if not (scorer.drops and scorer.has_known_sums):
            return scorer.drop(weights, self.tile), list(pull_back(weights))
        # A negative sign marks the dropped pairs, which spares `of_inputs` their hash.
        slopes = list(pull_back(scorer.drop(weights, self.tile, -weights)))
        return self.weights_from(slopes), slopes

    def weights_from(self, slopes: list[Array]) -> Array:
        """Where the sums are known, the first slopes are the weights too."""
        return jnp.maximum(slopes[0], 0) if self.scorer.drops else slopes[0]

    def of_products(
        self, slopes: list[Array], centred: Array, minus_delta: Callable[[], Array]
    ) -> Array:
        """From `d_weights - delta`, gives the scaled products' gradient and adds the operands'."""
        d_products, d_operands = self.of_inputs(slopes, centred, minus_delta)
        self.add(d_operands)
        return d_products

    def of_inputs(
        self, slopes: list[Array], centred: Array, minus_delta: Callable[[], Array]
    ) -> tuple[Array, dict[int, Array]]:
        """As `of_products`, but it gives the operands' too, for a later `add`."""
        if self.scorer.drops and self.scorer.has_known_sums:  # Dropout acts on `d_weights` alone.
            centred = jnp.where(slopes[0] > 0, centred, -minus_delta())
        elif self.scorer.drops:
            centred = self.scorer.drop(centred, self.tile, minus_delta())
        d_products, *others = (slope * centred for slope in slopes)
        return d_products, dict(zip(self.operands.wanted, others, strict=True))

    def add(self, d_operands: dict[int, Array]) -> None:
        for place, gradient in d_operands.items():
            self.operands.add(place, gradient, self)

"""Each query's statistics, for the backward kernels. XLA makes them, but perhaps for `delta`.

A block that has all keys sees a query once, and so sums `delta` as the query's tile arrives.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jaxtyping import Array, Float

from jaxmask._src.backends.correction import SMALLEST_REFINED, rounded, spare_bits
from jaxmask._src.backends.gpu.common import layout, query_stats, threads
from jaxmask._src.backends.gpu.common.fragments import Ref
from jaxmask._src.backends.gpu.common.intrinsics import INPUT, REF, inline, run, scalar
from jaxmask._src.backends.gpu.common.query_stats import MINUS_DELTA, STATS
from jaxmask._src.backends.gpu.common.threads import Memory, Number, address, value
from jaxmask._src.backends.gpu.sm80.copies import Copy
from jaxmask._src.backends.protocol import BackwardArgs
from jaxmask._src.scores.scoring import Scoring

# A `DqWriter` gets the anchors too, as floats, and the true sums unless they are zero.
ANCHOR, TRUE_SUM = range(len(STATS), len(STATS) + 2)


def make_stats(
    saved: BackwardArgs, scoring: Scoring, tile: int, *, on_chip: bool
) -> Float[Array, "batch heads stats T"]:
    """In whole tiles. With the work `on_chip`, `MINUS_DELTA` has only the lse's gradient."""

    def by_head(x: Array) -> Array:
        return layout.by_head(x, tile).astype(jnp.float32)

    level, shift = query_stats.levels_in_tiles(saved.normaliser, scoring, tile)
    if not on_chip:
        # Fused into the stack, the sum would be a loop in each thread, and twenty times as slow.
        minus_delta, more = by_head(-lax.optimization_barrier(_as_multiplied(saved).delta())), []
    else:
        assert saved.correction is not None
        d_lse = 0 if saved.d_lse is None else by_head(saved.d_lse)
        minus_delta = jnp.where(by_head(saved.normaliser.log_sum) == -jnp.inf, 0, d_lse).astype(
            jnp.float32
        )
        more = [*map(by_head, jax.tree.leaves((saved.correction.anchors, saved.true_sums)))]
    return jnp.stack([minus_delta * (1 / scoring.gain), level, shift, *more], axis=2)


def _as_multiplied(saved: BackwardArgs) -> BackwardArgs:
    """A float32 dO as its two terms. An offset of the values cancels only if `delta` has those."""
    if (x := saved.d_out).dtype != jnp.float32:
        return saved
    leading = rounded(x, jnp.bfloat16)
    both = leading + rounded(x - leading, jnp.bfloat16)
    return saved._replace(d_out=jnp.where(jnp.isfinite(leading), both, x))


class StatsWithDelta(NamedTuple):
    """Stands for the `Copy` of a tile's statistics. A thread multiplies what it has copied."""

    stats: Copy
    d_out: Copy  # Others start this one.
    out: Copy
    remainder: Copy
    gain: float
    has_d_lse: bool

    @property
    def destination(self) -> Ref:
        return self.stats.destination

    def start(self, copiers: int) -> None:
        rest = {name: getattr(self.stats, name).at[1:] for name in ("source", "destination")}
        for copy in (self.stats._replace(**rest), self.out, self.remainder):
            copy.start(copiers)

    def settle(self, copiers: int) -> None:
        share, spare = self.out.share(copiers), spare_bits(self.out.source.dtype)

        def add_up(_: Any, given: Memory, stats: Memory, *tiles: Memory) -> None:
            with share.place() as (first, byte):
                for row in (first + down for down in share.downs):
                    parts = (_products(tiles, row, byte + n, spare) for n in share.acrosses)
                    total = value(functools.reduce(operator.add, parts) * (-1 / self.gain))
                    for distance in (1 << n for n in range(share.in_row.bit_length() - 1)):
                        total = arith.addf(total, mgpu_utils.shfl_bfly(total, distance))
                    if self.has_d_lse:
                        load, own = "ld.global.nc.f32 $0, [$1];", address(given, 0, row * 4)
                        total = arith.addf(total, run(load, own, result_types=total.type))
                    own = address(stats, MINUS_DELTA, row * 4)
                    threads.run_if(byte == 0, "st.shared.f32 [$0], $1;", own, total)

        tiles = (copy.destination for copy in (self.d_out, self.out, self.remainder))
        inline(add_up, (INPUT, *[REF] * 4))(self.stats.source, self.destination, *tiles)


def _products(tiles: tuple[Memory, ...], row: Number, byte: Number, spare: int) -> Number:
    """The sum over a thread's 8 dims, of `correction.refined` times dO."""
    (d_out, out, remainder), word, f32 = tiles, threads.word(), ir.F32Type.get()

    def floats(tile: Memory) -> list[Number]:
        load = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
        words = run(load, address(tile, row, byte), result_types=[word] * 4)
        two, wide = (ir.VectorType.get((2,), x) for x in (tile.type.element_type, f32))
        pairs = (arith.extf(wide, mgpu_utils.bitcast(x, two)) for x in words)
        return [
            mgpu.FragmentedArray.splat(vector.extract(x, [], [n]), ())
            for x in pairs
            for n in (0, 1)
        ]

    load, own = "ld.shared.v2.b32 {$0, $1}, [$2];", address(remainder, row, byte >> 1)
    words = map(scalar, run(load, own, result_types=[word] * 2))
    tops = [x << 24 - 8 * n & -1 << 24 for x in words for n in range(4)]

    def product(d: Number, x: Number, top: Number) -> Number:
        bits = x.bitcast(word, output_is_signed=True)
        precise = (bits + (top - (bits << spare) >> spare)).bitcast(f32)
        return (x.abs() > SMALLEST_REFINED).select(precise * d, x)

    return functools.reduce(operator.add, map(product, floats(d_out), floats(out), tops))

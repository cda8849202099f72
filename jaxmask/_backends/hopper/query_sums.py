"""The float32 buffer that dQ is summed in, and the kernel that rounds it.

It holds a tile of 64 queries as strips of 8 columns, one after another. That is how the threads of
a warpgroup hold it, so they store it with no shuffling, and the copy engine moves it in one run.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxmask._arrays import Where, shared_index, tile_count
from jaxmask._backends.hopper import intrinsics
from jaxmask._backends.hopper.anchors import Anchors
from jaxmask._backends.hopper.buffers import finish_sending, matrices, send
from jaxmask._backends.hopper.fragments import LANES, MATRIX, ROWS, Ref, load_per_row, matrix_of
from jaxmask._backends.hopper.launch import CONSUMERS, launch_plain
from jaxmask._backends.interface import Query

_RUN = 256  # The most elements that the copy engine moves as one row.
_RUNS_PER_STRIP = ROWS * LANES // _RUN
_ZEROED = 1 << 30


class QuerySums(NamedTuple):
    """The first block to need a tile zeroes it, which saves two passes over the whole buffer."""

    tiles: Ref  # `(batch, heads, tiles, runs, _RUN)`: a kernel's output.
    states: Ref  # For the queries of each step: how often they were asked for, plus `_ZEROED`.
    row_sums: Ref  # `(batch, heads, consumers, T)`, in whole steps: of `anchors.drift`.

    @classmethod
    def of(cls, q: Query, queries: int) -> "QuerySums":
        """A step has so many `queries`."""
        batch, tokens, heads, dim = q.shape
        steps, runs = tile_count(tokens, queries), dim // LANES * _RUNS_PER_STRIP
        shape = batch, heads, steps * queries // ROWS, runs, _RUN
        tiles = jax.ShapeDtypeStruct(shape, jnp.float32)
        states = jnp.zeros((batch, heads, steps), jnp.int32)
        row_sums = jnp.zeros((batch, heads, CONSUMERS, steps * queries), jnp.float32)
        return cls(tiles, jax.new_ref(states), jax.new_ref(row_sums))

    @property
    def tiles_per_step(self) -> int:
        return self.tiles.shape[2] // self.states.shape[2]

    def prepare(self, zeros: Ref, where: Where, column: Array) -> None:
        """A warp returns once a step's tiles may be added to. The first to ask waits for nobody."""
        state = self.states.at[*where, pl.ds(column, 1)]
        seen = intrinsics.warp_acquire_add(state, 1)

        @pl.when(seen == 0)
        def _() -> None:
            for tile in range(self.tiles_per_step):
                own = self.tiles.at[*where, column * self.tiles_per_step + tile]
                for run in range(0, own.shape[0], len(zeros)):
                    plgpu.copy_smem_to_gmem(zeros, own.at[pl.ds(run, len(zeros))])
            plgpu.wait_smem_to_gmem(0)
            intrinsics.warp_release_add(state, _ZEROED)

        pl.when((seen > 0) & (seen < _ZEROED))(lambda: intrinsics.wait_for(state, _ZEROED))

    def rounded(self, anchors: Anchors, scale: Float[Array, "#batch"], like: Query) -> Query:
        (batch, tokens, heads, dim), per_step = like.shape, self.tiles_per_step
        strips = self.tiles.reshape(batch, heads, -1, dim // LANES, ROWS, LANES)

        def body(
            place: Any, sums: QuerySums, anchors: Anchors, scale: Ref, dq: Ref, staged: Ref
        ) -> None:
            (sequence, tile, head), (strips, states, row_sums) = place, sums
            where, rows = (sequence, head), pl.ds(tile * ROWS, ROWS)

            def load() -> Array:
                own = (strips.at[*where, tile, n] for n in range(dim // LANES))
                loaded = [plgpu.load(x, layout=MATRIX, optimized=False) for x in own]
                return jnp.concatenate(loaded, axis=1)

            # The loads that need no other come first, so that they wait together.
            found = anchors.find(where, tile * ROWS)
            parts = [load_per_row(row_sums.at[*where, n, rows]) for n in range(CONSUMERS)]
            is_used = states[*where, lax.div(tile, jnp.int32(per_step))] != 0
            correct = anchors.load(where, tile * ROWS, found)
            total = lax.cond(is_used, load, lambda: matrix_of(0, dim))
            total = correct(total, functools.reduce(jnp.add, parts))
            destination = dq.at[sequence, rows, head]
            send(total * scale[shared_index(scale, (sequence,))], staged, destination)
            finish_sending()

        sizes, staged = (batch, tile_count(tokens, ROWS), heads), matrices((ROWS, dim), like.dtype)
        output = jax.ShapeDtypeStruct(like.shape, like.dtype)
        run = launch_plain(body, "jaxmask_round_sums", sizes, output, staged)
        return run(
            QuerySums(strips, *map(jax.freeze, (self.states, self.row_sums))), anchors, scale
        )


def zeros() -> Any:
    """Room for the zeros of 32 columns, of which any padded head has a whole number."""
    return plgpu.SMEM((32 // LANES * _RUNS_PER_STRIP, _RUN), jnp.float32)


def staging(consumers: int, columns: int) -> Any:
    return plgpu.SMEM((consumers, columns // LANES, ROWS, LANES), jnp.float32)


def stage(dq: Float[Array, "rows columns"], staged: Ref) -> None:
    for strip in range(staged.shape[0]):
        staged[strip] = dq[:, strip * LANES : (strip + 1) * LANES]


def add(staged: Ref, tile: Ref, first_strip: Array, when: Array) -> None:
    """Starts adding staged strips, which must be committed, to a tile of the sums."""
    runs = staged.shape[0] * _RUNS_PER_STRIP
    destination = tile.at[pl.ds(first_strip * _RUNS_PER_STRIP, runs)]
    plgpu.copy_smem_to_gmem(staged.reshape(runs, _RUN), destination, when, reduction_op="add")

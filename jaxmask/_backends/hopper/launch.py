"""How a kernel is started: its warpgroups, their registers, and operands that it can tile."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int32, Shaped

from jaxmask._arrays import pad_axis, round_up
from jaxmask._planning.tile_shapes import LONGEST_TILE
from jaxmask.tiling import Traversal

CONSUMERS = 2
# For each number of consumers, the registers of a thread of the producer and of a consumer. They
# share what the block starts with; a consumer that asks for more waits forever.
_REGISTERS = {2: (24, 240), 3: (32, 160), 4: (32, 112)}


def launch(
    body: Callable[..., None],
    name: str,
    blocks: int,
    outputs: Any,
    scratch: Any,
    consumers: int = CONSUMERS,
) -> Callable[..., Any]:
    """Calls `body(*inputs, *outputs, scratch)` on references, in `blocks` thread blocks."""
    kernel = plgpu.kernel(
        body,
        out_type=outputs,
        scratch_types=[scratch],
        grid=(blocks,),
        grid_names=("block",),
        num_threads=consumers + 1,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
        ),
    )
    return lambda *inputs: kernel(*jax.tree.map(_aligned, inputs))


def _aligned(x: Any) -> Any:
    """Mosaic refuses a misaligned buffer, and XLA passes a slice in place wherever it starts.

    No shape shows that. A barrier makes XLA copy a slice, and leaves a whole array where it is.
    """
    return x if isinstance(x, jax.Ref) else lax.optimization_barrier(x)


def launch_plain(
    body: Callable[..., None], name: str, sizes: tuple[int, ...], outputs: Any, scratch: Any = ()
) -> Callable[..., Any]:
    """Calls `body(place, *inputs, *outputs, scratch)` in a warpgroup for each place in `sizes`."""
    order = Traversal(sizes)

    def placed(*refs: Any) -> None:
        body(tuple(map(jnp.int32, order[lax.axis_index("block")])), *refs)

    return launch(placed, name, len(order), outputs, scratch, consumers=0)


def specialise(
    produce: Callable[[], None], consume: Callable[[Array], None], consumers: int = CONSUMERS
) -> None:
    """Runs `produce()` in the last warpgroup, and `consume(index)` in the others."""
    warpgroup, (few, many) = lax.axis_index("warpgroup"), _REGISTERS[consumers]

    @pl.when(warpgroup == consumers)
    def _() -> None:
        plgpu.set_max_registers(few, action="decrease")
        produce()

    @pl.when(warpgroup < consumers)
    def _() -> None:
        plgpu.set_max_registers(many, action="increase")
        consume(warpgroup)


def padded_dim(x: Float[Array, "batch tokens heads dim"]) -> int:
    return max(64, round_up(x.shape[3], 32))


def tileable(x: Float[Array, "batch tokens heads dim"], tile: int, dim: int) -> Array:
    """Pads the head dim to `dim`, and the tokens only as far as the copy engine needs.

    It moves groups of 8 tokens. Past an array's end it reads zeros and writes nothing.
    """
    return pad_axis(pad_axis(x, 3, dim), 1, max(tile, round_up(x.shape[1], 8)))


def by_head(x: Shaped[Array, "batch T heads"]) -> Shaped[Array, "batch heads tokens"]:
    """In whole tiles of any backward kernel."""
    return pad_axis(x.swapaxes(1, 2), 2, round_up(x.shape[1], LONGEST_TILE))


def bundled(tables: Any) -> tuple[Int32[Array, "n"], Callable[[Any], Any]]:
    """Joins a tree of int32 arrays into one. The function splits a reference to that up again.

    XLA then makes them all in one kernel, not in one each, which saves microseconds.
    """
    arrays, structure = jax.tree.flatten(tables)
    flat = [pad_axis(x.ravel(), 0, round_up(x.size, 4)) for x in arrays]  # Aligned for vectors.
    starts = [0, *itertools.accumulate(x.size for x in flat)]
    places = [(pl.ds(start, x.size), x.shape) for start, x in zip(starts, arrays, strict=False)]

    def split(bundle: Any) -> Any:
        return structure.unflatten(bundle.at[part].reshape(shape) for part, shape in places)

    return jnp.concatenate(flat), split

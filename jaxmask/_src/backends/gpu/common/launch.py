"""Starts a kernel on one named record of all that it reads, writes and keeps in shared memory."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask.tiling import Traversal

_Refs = TypeVar("_Refs")


def launch(
    body: Callable[[_Refs], None],
    refs: _Refs,
    name: str,
    blocks: int,
    warpgroups: int = 1,
    *,
    exact_math: bool = False,
    in_pairs: bool = False,
) -> _Refs:
    """Calls `body` with a reference in place of each leaf of `refs`. Gives them with the outputs.

    An array is an input, a `ShapeDtypeStruct` an output, and shared memory or a barrier is scratch.
    A `jax.Ref` stays as it is. `in_pairs`, each block is a cluster of two, along the axis "half".
    """
    leaves, structure = jax.tree.flatten(refs)

    def places_of(kind: Any) -> list[int]:
        return [n for n, x in enumerate(leaves) if isinstance(x, kind)]

    def replaced(places: list[int], values: Sequence[Any]) -> _Refs:
        new = dict(zip(places, values, strict=True))
        return structure.unflatten(new.get(n, x) for n, x in enumerate(leaves))

    outputs, scratch = places_of(jax.ShapeDtypeStruct), places_of((pl.MemoryRef, plgpu.Barrier))
    inputs = sorted({*range(len(leaves))} - {*outputs, *scratch, *places_of(jax.Ref)})
    kernel = plgpu.kernel(
        lambda *references: body(replaced(inputs + outputs + scratch, references)),
        out_type=[leaves[n] for n in outputs],
        scratch_types=[leaves[n] for n in scratch],
        grid=(blocks,),
        grid_names=("block",),
        cluster=(2,) * in_pairs,
        cluster_names=("half",) * in_pairs,
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=not exact_math, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
        ),
    )
    # Mosaic refuses a misaligned buffer, and XLA passes a slice in place wherever it starts. No
    # shape shows that. A barrier makes XLA copy a slice, and leaves a whole array where it is.
    return replaced(outputs, kernel(*(lax.optimization_barrier(leaves[n]) for n in inputs)))


def place_in(grid: tuple[int, ...]) -> tuple[Array, ...]:
    """The running block's place, if one was launched for each. The last axis runs fastest."""
    return tuple(map(jnp.int32, Traversal(grid)[lax.axis_index("block")]))

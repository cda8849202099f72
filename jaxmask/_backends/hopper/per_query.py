"""The kernel that makes `BackwardInputs.per_query`. XLA would take three kernels, and longer."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxmask._backends.hopper.buffers import matrices
from jaxmask._backends.hopper.fragments import MATRIX, ROWS, Ref, load_per_row
from jaxmask._backends.hopper.launch import launch_plain
from jaxmask._backends.interface import Output

ByHead = Float[Array, "batch heads T"]


def per_query(
    out: Output, d_out: Output, lse: ByHead, d_lse: ByHead
) -> Float[Array, "batch heads 2 T"]:
    """`lse`, and `d_lse - out . d_out`. `T` must hold whole tiles, and may exceed `out`'s."""
    batch, heads, tokens = lse.shape

    def body(
        place: Any, out: Ref, d_out: Ref, lse: Ref, d_lse: Ref, both: Ref, scratch: Any
    ) -> None:
        (sequence, tile, head), (*buffers, arrived) = place, scratch
        rows = pl.ds(tile * ROWS, ROWS)
        for source, buffer in zip((out, d_out), buffers, strict=True):
            plgpu.copy_gmem_to_smem(source.at[sequence, rows, head], buffer, arrived)
        level, shift = (load_per_row(x.at[sequence, head, rows]) for x in (lse, d_lse))
        plgpu.barrier_wait(arrived)
        left, right = (plgpu.load(x, layout=MATRIX).astype(jnp.float32) for x in buffers)
        both[sequence, head, 0, rows] = level
        both[sequence, head, 1, rows] = shift - (left * right).sum(axis=1)

    output = jax.ShapeDtypeStruct((batch, heads, 2, tokens), jnp.float32)
    scratch = *[matrices((ROWS, out.shape[3]), out.dtype)] * 2, plgpu.Barrier(num_arrivals=2)
    run = launch_plain(body, "jaxmask_per_query", (batch, tokens // ROWS, heads), output, scratch)
    return run(out, d_out, lse, d_lse)

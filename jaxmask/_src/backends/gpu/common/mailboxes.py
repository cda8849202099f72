"""Shared memory through which a warpgroup gets a band of float32 from another."""

from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxtyping import Array, Float

from jaxmask._src.backends.gpu.common import threads
from jaxmask._src.backends.gpu.common.fragments import LANES, MATRIX, ROWS, Ref
from jaxmask._src.backends.gpu.common.intrinsics import (
    REF,
    array_type,
    filled,
    inline,
    run,
    thread_in_block,
)
from jaxmask._src.backends.gpu.common.threads import CHUNK, Memory, Register, address, pitch


def of(count: int, columns: int) -> Any:
    """Each holds a band in the order of the threads' registers."""
    return plgpu.SMEM((count, columns // LANES, ROWS * LANES), jnp.float32)


def own_place(mailbox: Memory) -> Register:
    """In inline code: a thread's address in the first strip."""
    return address(mailbox, 0, (thread_in_block() & 127) * CHUNK)


def post(x: Float[Array, "rows columns"], mailbox: Ref) -> None:
    """For `collect`, in the same thread of another warpgroup."""

    def store(_: Any, x: Any, mailbox: Memory) -> None:
        own = own_place(mailbox)
        for n, pairs in enumerate(x.registers.reshape(-1, 2)):
            ptx = f"st.shared.v4.f32 [$0 + {n * pitch(mailbox)}], {{$1, $2, $3, $4}};"
            run(ptx, own, *threads.elements(pairs[0]), *threads.elements(pairs[1]))

    inline(store, (MATRIX, REF))(x, mailbox)


def collect(mailbox: Ref) -> Float[Array, "rows columns"]:
    shape = ROWS, mailbox.shape[0] * LANES

    def load(_: Any, mailbox: Memory) -> Any:
        own, f32 = own_place(mailbox), ir.F32Type.get()
        ptx = "ld.shared.v4.f32 {{$0, $1, $2, $3}}, [$4 + {}];"
        offsets = (n * pitch(mailbox) for n in range(shape[1] // LANES))
        strips = [run(ptx.format(n), own, result_types=[f32] * 4) for n in offsets]
        return filled(f32, shape, MATRIX, [x[n : n + 2] for x in strips for n in (0, 2)])

    return inline(load, (REF,), array_type(shape, jnp.float32, MATRIX))(mailbox)

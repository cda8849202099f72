"""What Pallas lacks, in PTX: counters and flags between blocks, a vote and a thread's place."""

from typing import Any

import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Int32

from jaxmask._backends.hopper.fragments import MATRIX, PER_ROW, ROWS, Ref


def draw(counter: Ref, mailbox: Ref) -> Int32[Array, ""]:
    """Adds one to a counter, and gives a warpgroup the value before, by way of shared memory."""
    ptx = "{ .reg .b32 n; atom.relaxed.gpu.add.u32 n, [$0], 1; st.shared.b32 [$1], n; }"

    def fetch_and_add(_: Any, *refs: Any) -> None:
        mgpu.warpgroup_barrier()  # Every warp has read the last number.
        with mgpu.single_thread(scope=mgpu.ThreadSubset.WARPGROUP):
            mgpu_utils.inline_ptx(ptx, *map(mgpu_utils.memref_ptr, refs), has_side_effects=True)
        mgpu.warpgroup_barrier()

    inline: Any = plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
    inline(fetch_and_add)(counter, mailbox)
    return mailbox[0]


# The next three hand memory that a copy has written to another block's copies. Those go through the
# async proxy, and flags through the generic one, so each side needs a proxy fence as well.
_PROXY_FENCE = "fence.proxy.async.global;"
_FIRST_LANE = ".reg .pred p; .reg .b32 n; mov.u32 n, %laneid; setp.eq.u32 p, n, 0;"
_WARP_BARRIER = "bar.warp.sync 0xffffffff;"  # Unlike a shuffle, it orders the lanes' accesses.


def warp_release_add(counter: Ref, amount: int) -> None:
    """A single warp adds to a counter. Whoever acquires the sum sees the warp's finished copies."""
    add = f"@p red.release.gpu.add.u32 [$0], {amount};"
    _on_counter(f"{{ {_FIRST_LANE} {_PROXY_FENCE} {_WARP_BARRIER} {add} }}", counter)


def warp_acquire_add(counter: Ref, amount: int) -> Int32[Array, ""]:
    """A single warp adds to a counter, and acquires the value before, for copies that follow."""
    ptx = (
        f"{{ {_FIRST_LANE} @p atom.acquire.gpu.add.u32 n, [$1], {amount}; {_WARP_BARRIER} "
        f"{_PROXY_FENCE} shfl.sync.idx.b32 $0, n, 0, 31, 0xffffffff; }}"
    )

    def fetch_and_add(_: Any, counter: Any) -> Any:
        pointer, int32 = mgpu_utils.memref_ptr(counter), counter.type.element_type
        before = mgpu_utils.inline_ptx(
            ptx, pointer, result_types=int32, has_side_effects=True, convergent=True
        )
        return mgpu.FragmentedArray.splat(before, (), is_signed=True)

    inline: Any = plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=_scalar())
    return inline(fetch_and_add)(counter)


def wait_for(counter: Ref, least: int) -> None:
    """Spins until a counter reaches `least`, and acquires it. A warp has no `while_loop`."""
    spin = f"again: ld.acquire.gpu.u32 n, [$0]; setp.lt.u32 p, n, {least}; @p bra again;"
    _on_counter(f"{{ .reg .pred p; .reg .b32 n; {spin} {_PROXY_FENCE} }}", counter)


def _on_counter(ptx: str, counter: Ref) -> None:
    def run(_: Any, counter: Any) -> None:
        pointer = mgpu_utils.memref_ptr(counter)
        mgpu_utils.inline_ptx(ptx, pointer, has_side_effects=True, convergent=True)

    inline: Any = plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
    inline(run)(counter)


def any_in_warp(flags: Bool[Array, "rows"]) -> Bool[Array, ""]:
    """Whether one of a warp's 16 rows is flagged. A branch on this must hold no barrier."""
    ptx = (
        "{ .reg .pred p; setp.ne.s32 p, $1, 0; setp.ne.or.s32 p, $2, 0, p; "
        "vote.sync.any.pred p, p, 0xffffffff; selp.s32 $0, 1, 0, p; }"
    )

    def vote(_: Any, x: Any) -> Any:
        rows = (mgpu_utils.bitcast(register, x.mlir_dtype) for register in x.registers.flat)
        result = mgpu_utils.inline_ptx(ptx, *rows, result_types=x.mlir_dtype, convergent=True)
        return mgpu.FragmentedArray.splat(result, (), is_signed=True)

    inline: Any = plgpu.inline_mgpu(arg_types=(PER_ROW,), return_type=_scalar())
    return inline(vote)(jnp.where(flags, jnp.int32(1), jnp.int32(0))) != 0


def column_of_thread(width: int) -> Int32[Array, "rows columns"]:
    """Of every 8 columns, the first of the two that a thread holds.

    Taken from an iota, it would not be seen to be the same for both, and cost twice the registers.
    """

    def read(_: Any) -> Any:
        thread = mgpu_utils.thread_idx()
        return mgpu.FragmentedArray.splat(thread, (), is_signed=True)

    inline: Any = plgpu.inline_mgpu(return_type=_scalar())
    return plgpu.layout_cast(jnp.full((ROWS, width), (inline(read)() & 3) * 2), MATRIX)


def _scalar() -> Any:
    return plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), plgpu.Layout.WG_SPLAT(()))

"""What Pallas lacks, in PTX: an atomic add that gives a result, and a vote."""

from typing import Any

import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Int32

from jaxmask._backends.hopper.fragments import PER_ROW, Ref


def fetch_add(
    counter: Ref, mailbox: Ref, amount: int = 1, *, publish: bool = False
) -> Int32[Array, ""]:
    """Adds to a counter, and gives a whole warpgroup the value before, by way of shared memory.

    With `publish`, the warpgroup's stores reach the copy engines of all blocks before the sum does.
    """
    fence = "fence.proxy.async.global; fence.acq_rel.gpu;" if publish else ""
    fetch = f"atom.relaxed.gpu.add.u32 n, [$0], {amount}; st.shared.b32 [$1], n;"

    def fetch_and_add(_: Any, counter: Any, mailbox: Any) -> None:
        mgpu.warpgroup_barrier()  # Every warp has read the last number, and made its stores.
        with mgpu.single_thread(scope=mgpu.ThreadSubset.WARPGROUP):
            pointers = map(mgpu_utils.memref_ptr, (counter, mailbox))
            mgpu_utils.inline_ptx(
                f"{{ .reg .b32 n; {fence} {fetch} }}", *pointers, has_side_effects=True
            )
        mgpu.warpgroup_barrier()

    inline: Any = plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
    inline(fetch_and_add)(counter, mailbox)
    return mailbox[0]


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

    scalar = plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), plgpu.Layout.WG_SPLAT(()))
    inline: Any = plgpu.inline_mgpu(arg_types=(PER_ROW,), return_type=scalar)
    return inline(vote)(jnp.where(flags, jnp.int32(1), jnp.int32(0))) != 0

"""Counters in global memory. Pallas's own atomics return nothing, hence the PTX."""

from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int32

from jaxmask._backends.hopper.fragments import Ref


def add(counter: Ref, mailbox: Ref, amount: int = 1, *, publish: bool = False) -> Int32[Array, ""]:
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

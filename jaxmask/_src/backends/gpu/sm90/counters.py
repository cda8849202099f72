"""Counters in global memory, for one warp. Call these through the module, as with `intrinsics`.

They can hand memory that TMA has written to another block's TMA. That goes through the async proxy,
and a counter through the generic one, so each side needs a proxy fence as well.
"""

from typing import Any

from jax.experimental.mosaic.gpu.utils import memref_ptr
from jaxtyping import Array, Int32

from jaxmask._src.backends.gpu.common.fragments import Ref
from jaxmask._src.backends.gpu.common.intrinsics import REF, SCALAR, inline, run, scalar

_PROXY_FENCE = "fence.proxy.async.global;"
_FIRST_LANE = ".reg .pred p; .reg .b32 n; mov.u32 n, %laneid; setp.eq.u32 p, n, 0;"
_WARP_BARRIER = "bar.warp.sync 0xffffffff;"  # Unlike a shuffle, it orders the lanes' accesses.


def release_add(counter: Ref, amount: int) -> None:
    """Adds to a counter. Whoever acquires the sum sees the warp's finished copies."""
    add = f"@p red.release.gpu.add.u32 [$0], {amount};"
    _on_counter(f"{{ {_FIRST_LANE} {_PROXY_FENCE} {_WARP_BARRIER} {add} }}", counter)


def acquire_add(counter: Ref, amount: int) -> Int32[Array, ""]:
    """Adds to a counter, and acquires the value before, for copies that follow."""
    ptx = (
        f"{{ {_FIRST_LANE} @p atom.acquire.gpu.add.u32 n, [$1], {amount}; {_WARP_BARRIER} "
        f"{_PROXY_FENCE} shfl.sync.idx.b32 $0, n, 0, 31, 0xffffffff; }}"
    )

    def add(_: Any, counter: Any) -> Any:
        return scalar(run(ptx, memref_ptr(counter), result_types=counter.type.element_type))

    return inline(add, (REF,), SCALAR)(counter)


def wait_for(counter: Ref, least: int) -> None:
    """Spins until a counter reaches `least`, and acquires it. A warp has no `while_loop`."""
    spin = f"again: ld.acquire.gpu.u32 n, [$0]; setp.lt.u32 p, n, {least}; @p bra again;"
    _on_counter(f"{{ .reg .pred p; .reg .b32 n; {spin} {_PROXY_FENCE} }}", counter)


def _on_counter(ptx: str, counter: Ref) -> None:
    def execute(_: Any, counter: Any) -> None:
        run(ptx, memref_ptr(counter))

    inline(execute, (REF,))(counter)

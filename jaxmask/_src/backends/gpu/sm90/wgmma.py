"""Hopper's MMA, which runs beside the warpgroup that starts it."""

from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu.utils import memref_ptr
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxtyping import Array, Float

from jaxmask._src.backends.gpu.common import intrinsics
from jaxmask._src.backends.gpu.common.fragments import LANES, MATRIX, PER_ROW, ROWS, Ref
from jaxmask._src.backends.gpu.common.intrinsics import REF, array_type, filled, inline, run

ONES = 1536  # Two groups of 8 rows of 64, as far apart as in a matrix of 128 columns.
_SWIZZLES = {128: 1, 64: 2, 32: 3}  # As a descriptor has them.


def accumulator(columns: int) -> Any:
    return plgpu.ACC((ROWS, columns), jnp.float32)


def mma(left: Ref, right: Ref) -> Float[Array, "rows columns"]:
    """Multiplies, and waits for the result."""

    def multiply(result: Ref) -> Array:
        plgpu.wgmma(result, left, right)
        return result[...]

    return pl.run_scoped(multiply, accumulator(right.shape[1]))


def start_transposed(
    left: Ref, right: Ref, transforms: tuple[Any, ...], ones: Ref | None
) -> tuple[Float[Array, "rows ..."], ...]:
    """Starts `left.T @ right`, for `matrices` with the same `transforms`. `left` has 64 columns.

    With `ones`, which must lie later in shared memory, it also gives the sums of `left`'s columns:
    the MMA is 8 columns wider, and the stride in `right`'s descriptor leads to the ones for
    those. So `right` must be one panel. `wgmma_wait` must come before the results are stored.
    """
    kind = "bf16" if left.dtype == jnp.bfloat16 else "f16"
    shape, swizzle = (ROWS, right.shape[1]), transforms[1].swizzle
    width = shape[1] if ones is None else shape[1] + LANES
    count = width // 2
    results = ", ".join(f"${n}" for n in range(count))

    def start(_: Any, *matrices: Any) -> Any:
        # A descriptor has an address, a stride between groups of columns and one between groups of
        # 8 rows, each in units of 16 bytes and in 16 bits, and then the swizzle.
        downs, acrosses = zip(*(intrinsics.strides(x)[:2] // 8 for x in matrices[:2]), strict=True)
        ptx = ["{ .reg .b32 first<2>, low; .reg .b64 descriptor<2>;"]
        ptx += [f"bfe.u32 first{n}, ${count + n}, 4, 14;" for n in range(2)]
        if ones is not None:
            ptx += [f"sub.u32 low, ${count + 2}, ${count + 1};"]
            ptx += ["mad.lo.u32 first1, low, 4096, first1;"]
        ptx += ["wgmma.fence.sync.aligned;"]
        for group in range(0, left.shape[0] // 8, 2):
            for n, (down, across) in enumerate(zip(downs, acrosses, strict=True)):
                across = -group * down if n == 1 and ones is not None else across
                ptx += [f"add.s32 low, first{n}, {group * down + (across << 16)};"]
                ptx += [f"mov.b64 descriptor{n}, {{low, {down | _SWIZZLES[swizzle] << 30}}};"]
            ptx += [f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{kind}.{kind} {{{results}}},"]
            ptx += [f"descriptor0, descriptor1, {int(group > 0)}, 1, 1, 1, 1;"]
        ptx += ["wgmma.commit_group.sync.aligned; }"]
        f32, pointers = ir.F32Type.get(), map(memref_ptr, matrices)
        words = run(" ".join(ptx), *pointers, result_types=[f32] * count)
        pairs = [words[n : n + 2] for n in range(0, count, 2)]
        sums = [] if ones is None else [filled(f32, (ROWS,), PER_ROW, [x[:1] for x in pairs[-2:]])]
        return filled(f32, shape, MATRIX, pairs), *sums

    tiled, product = plgpu.RefType(transforms), array_type(shape, jnp.float32, MATRIX)
    if ones is None:
        return inline(start, (tiled, tiled), (product,))(left, right)
    types = product, array_type((ROWS,), jnp.float32, PER_ROW)
    return inline(start, (tiled, tiled, REF), types)(left, right, ones)

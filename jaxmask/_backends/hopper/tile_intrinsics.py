"""What Pallas lacks for whole tiles, in PTX: sums along columns, two casts and a gather."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int8, Int32

from jaxmask._backends.hopper.fragments import LANES, MATRIX, PER_ROW, ROWS, Ref

ONES = 1536  # Two groups of 8 rows of 64, as far apart as in a matrix of 128 columns.
# Newer JAX refuses to pass a kernel's input to inline code that does not say so.
_READ_ONLY: Any = {"write": False} if hasattr(plgpu.RefType, "write") else {}


def start_product(
    left: Ref, right: Ref, transforms: tuple[Any, ...], ones: Ref | None
) -> tuple[Float[Array, "rows 64"], Float[Array, "rows"]]:
    """Starts `left.T @ right`, for 64 columns each of `matrices` with the same `transforms`.

    With `ones`, which must lie later in shared memory, it also gives the sums of `left`'s columns:
    the product is 8 columns wider, and the stride in `right`'s descriptor leads to the ones for
    those. That needs a swizzle of 128 bytes. `wgmma_wait` must come before the results are stored.
    """
    kind = "bf16" if left.dtype == jnp.bfloat16 else "f16"
    width, swizzle = ROWS if ones is None else ROWS + LANES, transforms[1].swizzle
    count = width // 2
    results = ", ".join(f"${n}" for n in range(count))

    def start(_: Any, *matrices: Any) -> Any:
        # A descriptor has an address, a stride between groups of columns and one between groups of
        # 8 rows, each in units of 16 bytes and in 16 bits, and then the swizzle.
        downs, acrosses = zip(*(_strides(x)[:2] // 8 for x in matrices[:2]), strict=True)
        ptx = ["{ .reg .b32 first<2>, low; .reg .b64 descriptor<2>;"]
        ptx += [f"bfe.u32 first{n}, ${count + n}, 4, 14;" for n in range(2)]
        if ones is not None:
            ptx += [
                f"sub.u32 low, ${count + 2}, ${count + 1}; mad.lo.u32 first1, low, 4096, first1;"
            ]
        ptx += ["wgmma.fence.sync.aligned;"]
        for group in range(0, left.shape[0] // 8, 2):
            for n, (down, across) in enumerate(zip(downs, acrosses, strict=True)):
                across = -group * down if n == 1 and ones is not None else across
                ptx += [f"add.s32 low, first{n}, {group * down + (across << 16)};"]
                ptx += [f"mov.b64 descriptor{n}, {{low, {down | 128 // swizzle << 30}}};"]
            ptx += [f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{kind}.{kind} {{{results}}},"]
            ptx += [f"descriptor0, descriptor1, {int(group > 0)}, 1, 1, 1, 1;"]
        ptx += ["wgmma.commit_group.sync.aligned; }"]
        f32, pointers = ir.F32Type.get(), map(mgpu_utils.memref_ptr, matrices)
        words = _run(" ".join(ptx), *pointers, result_types=[f32] * count)
        pairs = [words[n : n + 2] for n in range(0, count, 2)]
        sums = [pair[:1] for pair in pairs[-2:]]
        return _filled(f32, (ROWS, ROWS), MATRIX, pairs), _filled(f32, (ROWS,), PER_ROW, sums)

    tiled, more = plgpu.RefType(transforms), () if ones is None else (ones,)
    likes = _like((ROWS, ROWS), jnp.float32, MATRIX), _like((ROWS,), jnp.float32, PER_ROW)
    return _inline(start, (tiled, tiled, *(plgpu.RefType() for _ in more)), likes)(
        left, right, *more
    )


def add_column_sums(x: Float[Array, "rows columns"], totals: Ref) -> None:
    """Adds the sum of each column to global memory, a warp's 16 rows at a time.

    Eight threads share a column. In each of three rounds they swap half of the columns that they
    have left, which takes 14 shuffles for 64 columns where a plain reduction takes 48.
    """

    def add(_: Any, x: Any, totals: Any) -> None:
        lane, strips = _lane(), [arith.addf(*rows) for rows in x.registers.reshape(-1, 2)]
        for first in range(0, len(strips), LANES):
            own = strips[first : first + LANES]
            for distance in (16, 8, 4):
                is_upper, half = ((lane & distance) != 0).registers.item(), len(own) // 2
                own = [
                    arith.addf(
                        arith.select(is_upper, upper, lower),
                        mgpu_utils.shfl_bfly(arith.select(is_upper, lower, upper), distance),
                    )
                    for lower, upper in zip(own[:half], own[half:], strict=True)
                ]
            column = (first * LANES + lane * 2).registers.item()
            place = mgpu_utils.getelementptr(mgpu_utils.memref_ptr(totals), [column], x.mlir_dtype)
            pair = (vector.extract(own[0], [], [n]) for n in range(2))
            _run("red.relaxed.gpu.global.add.v2.f32 [$0], {$1, $2};", place, *pair)

    _inline(add, (MATRIX, plgpu.RefType()))(x, totals)


def widened(x: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
    """16-bit floats as float32. After a plain cast, LLVM would round them again, one by one."""
    ptx = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    if x.dtype == jnp.bfloat16:
        ptx = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"

    def widen(_: Any, x: Any) -> Any:
        f32, i32 = ir.F32Type.get(), ir.IntegerType.get_signless(32)
        words = (mgpu_utils.bitcast(pair, i32) for pair in x.registers.flat)
        return _filled(f32, x.shape, MATRIX, [_run(ptx, n, result_types=[f32] * 2) for n in words])

    return _inline(widen, (MATRIX,), _like(x.shape, jnp.float32, MATRIX))(x)


def low_bytes(x: Int32[Array, "rows columns"]) -> Int8[Array, "rows columns"]:
    """One instruction for two, where a plain cast takes three."""
    ptx = "{ .reg .b32 n; prmt.b32 n, $1, $2, 0x40; cvt.u16.u32 $0, n; }"

    def pack(_: Any, x: Any) -> Any:
        result = x.astype(ir.IntegerType.get_signless(8), is_signed=True)
        for n, pair in enumerate(x.registers.flat):
            words = (vector.extract(pair, [], [place]) for place in range(2))
            both = _run(ptx, *words, result_types=ir.IntegerType.get_signless(16))
            result.registers.flat[n] = mgpu_utils.bitcast(both, result.registers.flat[n].type)
        return result

    return _inline(pack, (MATRIX,), _like(x.shape, jnp.int8, MATRIX))(x)


def gather_rows(table: Ref, indices: Int32[Array, "rows"]) -> Float[Array, "rows columns"]:
    """Rows of a 16-bit matrix in global memory, and zeros for a negative index."""
    shape = ROWS, table.shape[1]

    def gather(_: Any, table: Any, indices: Any) -> Any:
        i32, start = indices.mlir_dtype, mgpu_utils.memref_ptr(table)
        start = mgpu_utils.getelementptr(start, [(_lane() & 3).registers.item()], i32)
        zero = mgpu.c(0, table.type.element_type)
        result = mgpu.FragmentedArray.splat(zero, shape, MATRIX.to_mgpu())
        strips: Any = result.registers.reshape(-1, 2)
        for strip, row in np.ndindex(strips.shape):
            ptx = (
                "{ .reg .pred p; .reg .b64 place; setp.ge.s32 p, $2, 0; mov.b32 $0, 0; "
                f"mad.wide.s32 place, $2, {2 * _strides(table)[0]}, $1; "
                f"@p ld.global.nc.b32 $0, [place + {2 * LANES * strip}]; }}"
            )
            index = mgpu_utils.bitcast(indices.registers.flat[row], i32)
            word = _run(ptx, start, index, result_types=i32)
            strips[strip, row] = mgpu_utils.bitcast(word, strips[strip, row].type)
        return result

    rows = _like(shape, table.dtype, MATRIX)
    return _inline(gather, (plgpu.RefType(**_READ_ONLY), PER_ROW), rows)(table, indices)


def _inline(function: Callable[..., Any], arguments: tuple[Any, ...], results: Any = None) -> Any:
    inline: Any = plgpu.inline_mgpu(arg_types=arguments, return_type=results)
    return inline(function)


def _run(ptx: str, *operands: Any, result_types: Any = ()) -> Any:
    """As volatile, it stays where it is written: hoisted out of a loop, results would spill."""
    options: Any = {"result_types": result_types, "has_side_effects": True, "convergent": True}
    return mgpu_utils.inline_ptx(ptx, *operands, **options)


def _lane() -> Any:
    lane = _run("mov.u32 $0, %laneid;", result_types=ir.IntegerType.get_signless(32))
    return mgpu.FragmentedArray.splat(lane, (), is_signed=True)


def _strides(ref: Any) -> np.ndarray:
    return np.array(ref.type.get_strides_and_offset()[0])


def _like(shape: tuple[int, ...], dtype: DTypeLike, layout: Any) -> Any:
    return plgpu.ShapeDtypeStruct(shape, jnp.dtype(dtype), layout)


def _filled(dtype: Any, shape: tuple[int, ...], layout: Any, elements: Sequence[Any]) -> Any:
    """An array whose registers, in order, hold the first of `elements`."""
    result = mgpu.FragmentedArray.splat(mgpu.c(0, dtype), shape, layout.to_mgpu())
    for n, register in enumerate(result.registers.flat):
        result.registers.flat[n] = vector.from_elements(register.type, elements[n])
    return result

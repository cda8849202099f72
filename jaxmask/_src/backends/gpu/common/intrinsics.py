"""What Pallas lacks, in PTX. Call these through the module, where tests put stand-ins."""

import functools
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
from jaxtyping import Array, Bool, Float, Int8, Int32

from jaxmask._src.backends.gpu.common.fragments import LANES, MATRIX, PER_ROW, ROWS, Ref

REF = plgpu.RefType()
# Newer JAX refuses to pass a kernel's input to inline code that does not say so.
_READ_ONLY: Any = {"write": False} if hasattr(plgpu.RefType, "write") else {}
INPUT = plgpu.RefType(**_READ_ONLY)
SCALAR = plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), plgpu.Layout.WG_SPLAT(()))


def fetch_increment(counter: Ref, mailbox: Ref) -> Int32[Array, ""]:
    """Adds one to a counter, and gives a warpgroup the value before, by way of shared memory."""
    ptx = "{ .reg .b32 n; atom.relaxed.gpu.add.u32 n, [$0], 1; st.shared.b32 [$1], n; }"

    def increment(_: Any, counter: Any, mailbox: Any) -> None:
        mgpu.warpgroup_barrier()  # Every warp has read the last number.
        with mgpu.single_thread(scope=mgpu.ThreadSubset.WARPGROUP):
            pointers = map(mgpu_utils.memref_ptr, (counter, mailbox))
            mgpu_utils.inline_ptx(ptx, *pointers, has_side_effects=True)
        mgpu.warpgroup_barrier()

    inline(increment, (REF, REF))(counter, mailbox)
    return mailbox[0]


def any_in_warp(flags: Bool[Array, "rows"]) -> Bool[Array, ""]:
    """Whether one of a warp's 16 rows is flagged. A branch on this must hold no barrier."""
    ptx = (
        "{ .reg .pred p; setp.ne.s32 p, $1, 0; setp.ne.or.s32 p, $2, 0, p; "
        "vote.sync.any.pred p, p, 0xffffffff; selp.s32 $0, 1, 0, p; }"
    )

    def vote(_: Any, x: Any) -> Any:
        rows = (mgpu_utils.bitcast(register, x.mlir_dtype) for register in x.registers.flat)
        return scalar(mgpu_utils.inline_ptx(ptx, *rows, result_types=x.mlir_dtype, convergent=True))

    return inline(vote, (PER_ROW,), SCALAR)(jnp.where(flags, jnp.int32(1), jnp.int32(0))) != 0


def column_of_thread(width: int) -> Int32[Array, "rows columns"]:
    """Of every 8 columns, the first of the two that a thread holds.

    Taken from an iota, it would not be seen to be the same for both, and cost twice the registers.
    """
    thread = inline(lambda _: scalar(mgpu_utils.thread_idx()), (), SCALAR)()
    return plgpu.layout_cast(jnp.full((ROWS, width), (thread & 3) * 2), MATRIX)


def store_column_sums(x: Float[Array, "rows columns"], totals: Ref) -> None:
    """Each warp sums the columns of its 16 rows, into its own row of `totals` in shared memory.

    Eight threads share a column. In each of three rounds they swap half of the columns that they
    have left, which takes 14 shuffles for 64 columns where a plain reduction takes 48.
    """

    def store(_: Any, x: Any, totals: Any) -> None:
        thread, strips = _thread(), [arith.addf(*rows) for rows in x.registers.reshape(-1, 2)]
        start = (thread >> 5) * x.shape[1] + (thread & 31) * 2
        for first in range(0, len(strips), LANES):
            own = strips[first : first + LANES]
            for distance in (16, 8, 4):
                is_upper, half = ((thread & distance) != 0).registers.item(), len(own) // 2
                own = [
                    arith.addf(
                        arith.select(is_upper, upper, lower),
                        mgpu_utils.shfl_bfly(arith.select(is_upper, lower, upper), distance),
                    )
                    for lower, upper in zip(own[:half], own[half:], strict=True)
                ]
            column = (start + first * LANES).registers.item()
            place = mgpu_utils.getelementptr(mgpu_utils.memref_ptr(totals), [column], x.mlir_dtype)
            pair = (vector.extract(own[0], [], [n]) for n in range(2))
            run("st.shared.v2.f32 [$0], {$1, $2};", place, *pair)

    inline(store, (MATRIX, REF))(x, totals)


def store_strips(x: Float[Array, "rows columns"], last: Float[Array, "rows"], strips: Ref) -> None:
    """Fills `(columns + 1, 64)` with strips of 8 columns, one after another, and then `last`."""

    def store(_: Any, x: Any, last: Any, strips: Any) -> None:
        for first in range(0, x.shape[1], LANES):
            x[:, first : first + LANES].store_untiled(_strip(strips, first), optimized=False)
        last.store_untiled(mgpu.memref_slice(strips, x.shape[1]), optimized=False)

    inline(store, (MATRIX, PER_ROW, REF))(x, last, strips)


def load_strips(strips: Ref) -> tuple[Float[Array, "rows columns"], Float[Array, "rows"]]:
    """What `store_strips` was given."""
    columns = strips.shape[0] - 1

    def load(_: Any, strips: Any) -> Any:
        read: Any = functools.partial(mgpu.FragmentedArray.load_untiled, optimized=False)
        parts = [read(_strip(strips, n), layout=MATRIX.to_mgpu()) for n in range(0, columns, LANES)]
        last = read(mgpu.memref_slice(strips, columns), layout=PER_ROW.to_mgpu())
        return mgpu.concatenate(parts, axis=1), last

    whole = array_type((ROWS, columns), strips.dtype, MATRIX)
    last = array_type((ROWS,), strips.dtype, PER_ROW)
    return inline(load, (INPUT,), (whole, last))(strips)


def _strip(strips: Any, first: int) -> Any:
    return mgpu.memref_reshape(mgpu.memref_slice(strips, mgpu.ds(first, LANES)), (ROWS, LANES))


def widened(x: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
    """16-bit floats as float32. After a plain cast, LLVM would round them again, one by one."""
    ptx = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    if x.dtype == jnp.bfloat16:
        ptx = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"

    def widen(_: Any, x: Any) -> Any:
        f32, i32 = ir.F32Type.get(), ir.IntegerType.get_signless(32)
        words = (mgpu_utils.bitcast(pair, i32) for pair in x.registers.flat)
        return filled(f32, x.shape, MATRIX, [run(ptx, n, result_types=[f32] * 2) for n in words])

    return inline(widen, (MATRIX,), array_type(x.shape, jnp.float32, MATRIX))(x)


def low_bytes(x: Int32[Array, "rows columns"]) -> Int8[Array, "rows columns"]:
    """One instruction for two, where a plain cast takes three."""
    ptx = "{ .reg .b32 n; prmt.b32 n, $1, $2, 0x40; cvt.u16.u32 $0, n; }"

    def pack(_: Any, x: Any) -> Any:
        result = x.astype(ir.IntegerType.get_signless(8), is_signed=True)
        for n, pair in enumerate(x.registers.flat):
            words = (vector.extract(pair, [], [place]) for place in range(2))
            both = run(ptx, *words, result_types=ir.IntegerType.get_signless(16))
            result.registers.flat[n] = mgpu_utils.bitcast(both, result.registers.flat[n].type)
        return result

    return inline(pack, (MATRIX,), array_type(x.shape, jnp.int8, MATRIX))(x)


def gather_rows(
    table: Ref, indices: Int32[Array, "rows"], width: int
) -> Float[Array, "rows width"]:
    """Rows of a 16-bit matrix in global memory. Past its edge, or for a negative index, zeros."""
    shape, columns = (ROWS, width), table.shape[1]

    def gather(_: Any, table: Any, indices: Any) -> Any:
        i32, start = indices.mlir_dtype, mgpu_utils.memref_ptr(table)
        start = mgpu_utils.getelementptr(start, [(_thread() & 3).registers.item()], i32)
        zero = mgpu.c(0, table.type.element_type)
        result = mgpu.FragmentedArray.splat(zero, shape, MATRIX.to_mgpu())
        strips: Any = result.registers.reshape(-1, 2)
        for strip, row in np.ndindex(columns // LANES, 2):
            ptx = (
                "{ .reg .pred p; .reg .b64 place; setp.ge.s32 p, $2, 0; mov.b32 $0, 0; "
                f"mad.wide.s32 place, $2, {2 * strides(table)[0]}, $1; "
                f"@p ld.global.nc.b32 $0, [place + {2 * LANES * strip}]; }}"
            )
            index = mgpu_utils.bitcast(indices.registers.flat[row], i32)
            word = run(ptx, start, index, result_types=i32)
            strips[strip, row] = mgpu_utils.bitcast(word, strips[strip, row].type)
        return result

    rows = array_type(shape, table.dtype, MATRIX)
    return inline(gather, (INPUT, PER_ROW), rows)(table, indices)


def inline(function: Callable[..., Any], arguments: tuple[Any, ...], results: Any = None) -> Any:
    """Makes a function of Mosaic's own values callable in a kernel, given their layouts."""
    decorator: Any = plgpu.inline_mgpu(arg_types=arguments, return_type=results)
    return decorator(function)


def run(ptx: str, *operands: Any, result_types: Any = ()) -> Any:
    """As volatile, it stays where it is written: hoisted out of a loop, results would spill."""
    options: Any = {"result_types": result_types, "has_side_effects": True, "convergent": True}
    return mgpu_utils.inline_ptx(ptx, *operands, **options)


def scalar(value: Any) -> Any:
    return mgpu.FragmentedArray.splat(value, (), is_signed=True)


def thread_in_block() -> Any:
    """Its place in the block, read anew: hoisted out of a loop, addresses would spill."""
    return scalar(run("mov.u32 $0, %tid.x;", result_types=ir.IntegerType.get_signless(32)))


def _thread() -> Any:
    """Its place in the warpgroup."""
    return thread_in_block() & 127


def strides(ref: Any) -> np.ndarray:
    return np.array(ref.type.get_strides_and_offset()[0])


def array_type(shape: tuple[int, ...], dtype: DTypeLike, layout: Any) -> Any:
    return plgpu.ShapeDtypeStruct(shape, jnp.dtype(dtype), layout)


def filled(dtype: Any, shape: tuple[int, ...], layout: Any, elements: Sequence[Any]) -> Any:
    """An array whose registers, in order, hold the first of `elements`."""
    is_signed = isinstance(dtype, ir.IntegerType) or None
    result = mgpu.FragmentedArray.splat(
        mgpu.c(0, dtype), shape, layout.to_mgpu(), is_signed=is_signed
    )
    for n, register in enumerate(result.registers.flat):
        result.registers.flat[n] = vector.from_elements(register.type, elements[n])
    return result

"""The emulator agrees with Mosaic on the tensor cores' layouts, and notices each kind of fault."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import backends, cards, data
from tests.support.emulator import machine
from tests.support.emulator.memory import Fault, GlobalMemory, SharedMemory
from tests.support.emulator.program import Program

# Two warps copy 16 bytes a thread, and each writes out what the other has copied.
SWAP = """
.entry swap(.param .u64 source, .param .u64 out) .maxntid 64, 1, 1 {
    ld.param.b64 %rd1, [source];  // Buffer 0 is %rd1
    ld.param.b64 %rd2, [out];  // Buffer 1 is %rd2
    mul.wide.u32 %rd3, %tid.x, 16;
    add.s64 %rd4, %rd1, %rd3;
    cp.async.cg.shared.global [%rd3], [%rd4], 16;
    cp.async.commit_group;
    cp.async.wait_group 0;
    bar.sync 0;
    xor.b64 %rd5, %rd3, 512;
    ld.shared.v4.b32 {%r1, %r2, %r3, %r4}, [%rd5];
    add.s64 %rd6, %rd2, %rd3;
    st.global.v4.b32 [%rd6], {%r1, %r2, %r3, %r4};
    ret;
}
"""
NUMBERS = np.arange(256, dtype=np.float32)


def run(ptx):
    memory = GlobalMemory([NUMBERS], [NUMBERS], ())
    machine.run(Program.of(ptx), 1, 1024, memory)
    return memory.outputs()[0]


def test_a_sound_kernel():
    np.testing.assert_array_equal(run(SWAP), np.roll(NUMBERS, 128))


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("bar.sync 0;", "", "race"),
        ("wait_group 0", "wait_group 1", "under way"),
        ("[%rd4]", "[%rd4+16]", "global memory is out of bounds"),
        ("[%rd5]", "[%rd5+16]", "shared memory is out of bounds"),
        ("%tid.x, 16", "%tid.x, 8", "not a multiple of 16"),
        ("%rd6, %rd2", "%rd6, %rd1", "input is written"),
        ("bar.sync", "setp.lt.u32 %p1, %tid.x, 32; @%p1 ret; bar.sync", "never come"),
    ],
)
def test_a_fault(right, wrong, message):
    with pytest.raises(Fault, match=message):
        run(SWAP.replace(right, wrong))


def test_a_copy_lands_only_at_its_wait():
    wait = "cp.async.wait_group 0;"
    late = SWAP.replace(wait, "").replace("ret;", f"bar.sync 0; {wait} ret;")
    assert np.isnan(run(late)).all()


@pytest.mark.emulator
@pytest.mark.skipif(
    cards.ARCHITECTURE >= 90, reason="Mosaic would use stmatrix, unlike the kernels"
)
def test_mosaics_own_ldmatrix_and_mma():
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jaxmask._src.backends.gpu.common import threads
    from jaxmask._src.backends.gpu.common.fragments import matrices

    layouts = plgpu.Layout.MMA_LHS, plgpu.Layout.MMA_RHS, plgpu.Layout.MMA_ACC
    left, right, total = (layout(jnp.dtype("bfloat16")) for layout in layouts)

    def body(a, b, out, *tiles):
        for source, tile in zip((a, b), tiles, strict=True):
            tile[...] = plgpu.load(source, layout=plgpu.Layout.WGMMA, optimized=False)
        threads.meet()
        zeros = plgpu.layout_cast(jnp.zeros((64, 64), jnp.float32), total)
        out[...] = plgpu.mma(
            zeros, plgpu.load(tiles[0], layout=left), plgpu.load(tiles[1], layout=right)
        )

    kernel = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((64, 64), jnp.float32),
        scratch_types=[matrices((64, 64), jnp.bfloat16)] * 2,
        num_threads=1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True),
    )
    a, b = data.normal(2, 64, 64, dtype=jnp.bfloat16)
    with backends.without_gpu("pallas_mma"):
        np.testing.assert_allclose(jax.jit(kernel)(a, b), np.float32(a) @ np.float32(b), atol=1e-4)


def test_warps_may_store_to_one_word_only_if_they_agree():
    threads, word = np.arange(128), np.zeros(128, int)
    SharedMemory(1, 128, 16).write(threads, word, np.full(128, 7, np.int32))
    with pytest.raises(Fault, match="race"):
        SharedMemory(1, 128, 16).write(threads, word, np.int32(threads // 32))

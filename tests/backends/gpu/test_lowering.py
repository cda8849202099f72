"""Every kernel lowers for CUDA. The interpreter skips that step, whose rules change with jax."""

import jax
import numpy as np
import pytest

import jaxmask as jm
from tests.tools import stress
from tests.tools.fuzz import trial

pytestmark = pytest.mark.slow
if jax.__version_info__ < (0, 11, 2):  # Before the cases are made, which takes a while.
    pytest.skip("the kernels need jax 0.11.2", allow_module_level=True)


@pytest.mark.parametrize(
    ("family", "name"),
    [(family, name) for family in stress.KERNELS for name in stress.cases(family)],
)
def test_ragged_shapes_lower(family, name):
    dtype = "float32" if name in ("window", "every-option") else "bfloat16"
    function, arguments = trial.program(stress.cases(family, np.dtype(dtype))[name])
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()


@pytest.mark.parametrize("family", stress.KERNELS)
def test_decoding_lowers_where_every_table_is_large(family):
    def step(q, kv, lengths):
        return jm.attention(q, kv, kv, jm.padding(kv_lengths=lengths), implementation=family)

    batch = 2**18 + 1
    q, kv = (jax.ShapeDtypeStruct((batch, n, 1, 32), "bfloat16") for n in (1, 32))
    traced = jax.jit(step).trace(q, kv, jax.ShapeDtypeStruct((batch,), "int32"))
    assert "decode" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("kibibytes", "dtype", "dim"),
    [(99, "bfloat16", 256), (99, "float32", 128), (163, "bfloat16", 128)],
)
def test_the_portable_kernels_leave_room_for_mosaics_own_byte(monkeypatch, kibibytes, dtype, dim):
    """Without a card, Mosaic would allow an H100's shared memory."""
    from jax.experimental.mosaic.gpu.core import artificial_shared_memory_limit

    def train_and_decode(x):
        def attend(q, kv=x):
            return jm.attention(q, kv, kv, implementation="pallas_mma").sum()

        tiny = jax.grad(lambda y: attend(y, y))(x[:, :16])
        return jax.grad(attend)(x), jax.jvp(attend, (x,), (x,)), attend(x[:, :1]), tiny

    monkeypatch.setattr("jaxmask._src.backends.gpu.sm80.backend._room", lambda: kibibytes << 10)
    jax.clear_caches()
    with artificial_shared_memory_limit((kibibytes << 10) - 1):
        traced = jax.jit(train_and_decode).trace(jax.ShapeDtypeStruct((1, 512, 1, dim), dtype))
        assert "jaxmask_mma_decode" in traced.lower(lowering_platforms=("cuda",)).as_text()
    jax.clear_caches()

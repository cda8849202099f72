"""Every kernel lowers for CUDA. The interpreter skips that step, whose rules change with jax."""

import jax
import numpy as np
import pytest

from tests.tools import stress
from tests.tools.fuzz import trial

pytestmark = pytest.mark.slow
if jax.__version_info__ < (0, 11, 2):  # Before the cases are made, which takes a while.
    pytest.skip("the kernels need jax 0.11.2", allow_module_level=True)


@pytest.mark.parametrize("name", stress.cases())
@pytest.mark.parametrize("family", stress.KERNELS)
def test_ragged_shapes_lower(family, name):
    dtype = "float32" if name in ("window", "every-option") else "bfloat16"
    function, arguments = trial.program(stress.cases(family, np.dtype(dtype))[name])
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()

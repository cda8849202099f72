"""Every kernel lowers for CUDA. The interpreter skips that step, whose rules change with jax."""

import jax
import pytest

from tests import stress
from tests.fuzz import trial

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need jax 0.11.2"),
]


@pytest.mark.parametrize("name", stress.cases())
def test_ragged_shapes_lower(name):
    function, arguments = trial.program(stress.cases()[name])
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()

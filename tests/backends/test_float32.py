"""How far float32 is off where scores are large or tokens share an offset."""

import numpy as np
import pytest

from tests.support import data, oracle, rules

EPSILON = np.finfo(np.float32).eps
# How the inputs are made, and the most epsilons with all 24 bits and with the kernels' two terms.
INPUTS = {
    "normal": (lambda x: x, 10, 100),
    "large_scores": (lambda x: x._replace(q=8 * x.q), 50, 300),
    "offsets": (lambda x: data.with_offsets(x, 4, 4, 4), 500, 1000),
}


@pytest.mark.slow
@pytest.mark.tiled_only
@pytest.mark.not_interpreted
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("name", INPUTS)
def test_errors(backend, name, dim):
    if backend.dtype != np.float32:
        pytest.skip("for float32")
    make, *bounds = INPUTS[name]
    x, rule = make(backend.inputs(512, dim=dim)), rules.causal()
    got = backend.run(x, rule.mask())
    exact = oracle.attention(*x[:3], rule.visible(512, 512), d_out=x.d_out)
    pairs = ((getattr(got, part), getattr(exact, part)) for part in ("out", "dq", "dk", "dv"))
    worst = max(np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs) / EPSILON
    backend.record_property(f"{name}_error_in_epsilons[{backend.name}]", float(worst))
    assert worst <= bounds[backend.needs_cuda]

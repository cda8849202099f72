"""What a ring needs of a backend for one block of keys."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmask._src.api.call import Call
from jaxmask._src.backends.protocol import BackwardArgs
from tests.support import data, oracle, rules
from tests.support.checks import kernels_only, tiled_only


@tiled_only
@pytest.mark.parametrize(
    ("rule", "dim"),
    [
        pytest.param(rules.causal(), 64, id="one_pass"),
        pytest.param(rules.sliding_window(50), 64, id="banded", marks=kernels_only),
        pytest.param(rules.causal(), 192, id="wide", marks=kernels_only),
    ],
)
def test_a_part_of_dq_is_not_rounded(backend, rule, dim):
    """Parts may be far larger than their sum."""
    x = data.inputs(jnp.bfloat16, 140, dim=dim)

    @jax.jit
    def part_of_dq(q, k, v, d_out):
        call = Call.check((q, k, v), rule.mask(), {"implementation": backend.name})
        inputs, passes = call.bind(), call.choice.passes()
        scoring = replace(inputs.scoring, wants_correction=True)
        out, *rest = passes.forward(inputs._replace(scoring=scoring))
        return passes.backward(inputs, BackwardArgs(out, d_out, *rest, None, (), anchor_keys=k))[0]

    got = np.asarray(part_of_dq(*x[:4]))
    right = oracle.attention(*x[:3], rule.visible(140, 140), d_out=x.d_out).dq
    assert np.linalg.norm(got - right) < 0.01 * np.linalg.norm(right)
    assert (got != got.astype(jnp.bfloat16)).mean() > 0.9

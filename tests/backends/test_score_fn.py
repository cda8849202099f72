"""`score_fn` and `alibi`, with the gradients of the arrays that a function reads."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support import score_mods
from tests.support.checks import Backend, not_interpreted
from tests.support.compiling import quick_jit
from tests.support.rules import EVERYTHING, causal, padding, window
from tests.support.score_mods import NOT_FUSED, ScoreMod

T, S = 150, 260


def test_values_for_each_head_query_and_key(backend):
    x = backend.inputs(T, S, heads=2, d_lse=True)
    rule = causal() & padding(q_valid=np.arange(T) != 5)
    backend.check(rule, x, score_fn=score_mods.gated(1, 2, T, S))


@not_interpreted
def test_nan_on_hidden_pairs_harms_nothing(backend):
    score_mod = ScoreMod(
        lambda numpy, s, i, j: s * numpy.log(i - j + 2.0) / 4 - numpy.log(i - j + 1.0)
    )
    backend.check(causal(), backend.inputs(S, d_lse=True), score_fn=score_mod)


@pytest.mark.parametrize("name", ["reference", "blockwise"])
def test_nan_on_hidden_pairs_stays_out_of_a_tables_gradient(name, record_property):
    table = score_mods.relative_table(1, reach=3)
    score_mod = replace(table, formula=lambda numpy, s, i, j, w: s - w * numpy.log(i - j + 1.0) / 4)
    backend = Backend(name, jnp.float32, record_property)
    backend.check(causal(), backend.inputs(40), score_fn=score_mod)


@not_interpreted
@pytest.mark.slow_without_kernels
def test_division_and_powers(backend):
    def formula(numpy, s, i, j, cap):
        return cap * numpy.tanh(s / cap) - abs(i - j) ** 0.5 / 4 + ((i - j) / 200) ** 3.0

    score_mod = ScoreMod(formula, (np.float32([1.5, 4]),), (lambda b, h, i, j: h,))
    backend.check(EVERYTHING, backend.inputs(T, S, heads=2), score_fn=score_mod)


@not_interpreted
def test_a_function_may_hide_pairs_itself(backend):
    score_mod = ScoreMod(lambda numpy, s, i, j: numpy.where(j > i + 5, s, -numpy.inf))
    backend.check(EVERYTHING, backend.inputs(S), score_fn=score_mod)


@pytest.mark.filterwarnings("ignore:.*Pallas")
def test_the_automatic_choice_serves_what_the_kernels_cannot(record_property):
    automatic = Backend(None, jnp.bfloat16, record_property)
    x = automatic.inputs(T, 270, heads=2, d_lse=True)
    automatic.check(causal(), x, score_fn=NOT_FUSED)


def test_alibi_lines_the_last_query_up_with_the_last_key(backend):
    score_mod = score_mods.alibi([2**-4, 2**-8], shift=S - T)
    backend.check(window(200, 30), backend.inputs(T, S, heads=2, dim=128), score_fn=score_mod)


@not_interpreted
@pytest.mark.slow_without_kernels
def test_alibi_with_an_offset(backend):
    score_mod = score_mods.alibi([2**-4, 2**-8, 2**-2], shift=7, offset=7)
    backend.check(EVERYTHING, backend.inputs(40, 70, heads=3), score_fn=score_mod)


@pytest.mark.parametrize(
    "halvings",
    [[8], [2, 4, 6, 8, 1, 3], [*range(1, 9)], [*range(1, 9), 0.5, 1.5, 2.5, 3.5]],
    ids=len,
)
def test_alibi_has_the_papers_slopes(halvings):
    alibi, heads = jm.alibi(len(halvings), offset=1), jnp.arange(len(halvings))
    got = quick_jit(lambda h: [alibi(jnp.float32(1), 0, h, 4, j) for j in (2, 8)])(heads)
    np.testing.assert_allclose(got, [1 - 3 * 0.5 ** np.array(halvings)] * 2, atol=1e-6)

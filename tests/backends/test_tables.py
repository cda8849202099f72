"""A `score_fn` that looks tables up by the query and the key together, with their gradients."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import oracle
from tests.support.checks import for_a_gpu, large, not_interpreted, with_gradients
from tests.support.compiling import quick_jit
from tests.support.data import normal
from tests.support.rules import EVERYTHING, causal, window
from tests.support.score_mods import WAVES, ScoreMod, gated, grid_table, relative_table

pytestmark = pytest.mark.slow_without_kernels


@pytest.mark.parametrize(
    ("T", "S", "dim"),
    [(70, 135, 64), large(300, 257, 128), large(3, 300, 64), for_a_gpu(65, 70, 256)],
)
def test_a_table_of_distances(backend, T, S, dim):
    x = backend.inputs(T, S, heads=2, dim=dim, d_lse=True)
    backend.check(window(100, 50), x, score_fn=relative_table(2, reach=60))


@pytest.mark.parametrize(("T", "S"), [(66, 130), large(2, 130)])
def test_a_table_of_rows_and_columns(backend, T, S):
    x = backend.inputs(T, S, heads=2)
    backend.check(EVERYTHING, x, score_fn=grid_table(2, width=11, reach=3))


@not_interpreted
def test_both_kinds_beside_every_other_option(backend):
    T, S = 70, 140
    parts = relative_table(2, 9), grid_table(2, 7, 2), gated(2, 2, T, S)
    of_query = normal(2, T, 5), lambda b, h, i, j: (b, i, (j - i).clip(-2, 2) + 2)

    def formula(numpy, s, i, j, by_distance, by_grid, *others):
        return (
            parts[2].formula(numpy, s * (1 + by_distance / 4), i, j, *others[:3])
            + by_grid * others[3]
        )

    tables = *(x for part in parts for x in part.tables), of_query[0]
    lookups = *(x for part in parts for x in part.lookups), of_query[1]
    options = {"bias": normal(1, 2, T, S), "sinks": normal(2), "softcap": 4.0}
    options |= {"dropout_rate": 0.2, "dropout_rng": jax.random.key(0)}
    x = backend.inputs(T, S, batch=(2,), heads=2)
    backend.check(causal(), x, score_fn=ScoreMod(formula, tables, lookups), **options)


@not_interpreted
@pytest.mark.parametrize("table", [relative_table(1, 3), grid_table(1, 5, 2)], ids=["1d", "2d"])
def test_nan_on_hidden_pairs_stays_out_of_the_gradient(backend, table):
    score_mod = replace(table, formula=lambda numpy, s, i, j, w: s - w * numpy.log(i - j + 1.0) / 4)
    backend.check(causal(), backend.inputs(70), score_fn=score_mod)


@not_interpreted
@pytest.mark.tiled_only
@pytest.mark.parametrize("table", [relative_table(1, 1), grid_table(1, 1, 1)], ids=["1d", "2d"])
def test_a_16_bit_tables_gradient_is_summed_in_float32(backend, table):
    """Each far entry gets thousands of terms of one sign, from the lse."""
    x = backend.inputs(400, dim=16, d_lse=True)
    x = x._replace(d_out=0 * x.d_out, d_lse=np.ones_like(x.d_lse))
    table = replace(table, tables=(table.tables[0].astype(jnp.bfloat16),))
    got = backend.run(x, None, score_fn=table).dtables[0]
    np.testing.assert_allclose(got.astype(np.float32).sum(), 400, rtol=0.005)


@not_interpreted
def test_sines_and_cosines(backend):
    backend.check(causal(), backend.inputs(70, 140), score_fn=WAVES)


@not_interpreted
@pytest.mark.parametrize("table", [relative_table(2, 9), grid_table(2, 5, 2)], ids=["1d", "2d"])
def test_a_gradient_for_each_example_of_a_table_that_all_share(backend, table):
    x = backend.inputs(40, batch=(2,), heads=2, dim=16)

    def of_example(x):
        return with_gradients(backend.attend(None), x, score_fn=table).dtables[0]

    for n, got in enumerate(quick_jit(jax.vmap(of_example))(x)):
        own = jax.tree.map(lambda array, n=n: array[n], x)
        nothing = oracle.Result(None, None)._replace(dtables=(got,))
        backend.assert_accurate(nothing, EVERYTHING, own, score_fn=table)

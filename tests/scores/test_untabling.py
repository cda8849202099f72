"""However a lookup is spelled, the kernels get the same scalars."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxmask as jm
from examples.recipes import t5_bias
from jaxmask._src.core.sizes import Sizes
from jaxmask._src.scores.function import for_call
from jaxmask._src.scores.score_mod import ScoreMod
from jaxmask._src.scores.untabling import untabled
from tests.support.data import integers, normal

SIZES = Sizes((1,), 2, 3, 4)
TABLE, PAIRS = normal(8, 2), integers(8, 3, 4)

# Each takes the table, an entry and the head.
PICKS = {
    "both": lambda table, n, h: table[n, h],
    "row_first": lambda table, n, h: table[n][h],
    "head_first": lambda table, n, h: table[:, h][n],
    "transposed": lambda table, n, h: table.T[h][n],
    "flat": lambda table, n, h: table.ravel()[2 * n + h],
    "take": lambda table, n, h: jnp.take(table, n, axis=0)[h],
    "clipped": lambda table, n, h: table.at[n, h].get(mode="clip"),
    "filled": lambda table, n, h: table.at[n + 3, h].get(mode="fill", fill_value=7),
    "negative": lambda table, n, h: table[n - 8, h],
    "past_the_end": lambda table, n, h: table[n + 5, h],
    "sliced": lambda table, n, h: lax.dynamic_slice(table, (n, 0), (2, 2)).T.ravel()[1:][h] * 2,
    "scaled_row": lambda table, n, h: jnp.tanh(table[n] * 3)[1] + h,
    "embed": lambda table, n, h: nnx.Embed(8, 2, embedding_init=lambda *_: table, rngs=RNGS)(n)[h],
}
RNGS = type("Keys", (), {"params": lambda _: None})()


def planned(fn):
    function = for_call(fn, jax.ShapeDtypeStruct((), "float32"), SIZES)
    cut = function.cut()
    return untabled(cut.per_pair, cut.per_token), ScoreMod.of(None, function, SIZES)


@pytest.mark.parametrize("name", PICKS)
def test_any_spelling_by_a_table_of_pairs_is_one_more_lookup(name):
    def fn(s, b, h, i, j):
        return s + PICKS[name](jnp.asarray(TABLE), jnp.asarray(PAIRS)[i, j], h)

    plan, mod = planned(fn)
    assert not plan.terms
    assert len(plan.picks) == 2

    def replayed(h, i, j):
        spread = (jnp.broadcast_to(mod.arrays[n], (1, 2, 3, 4)) for n in plan.operands)
        known = [i, j, *(x[0, h, i, j] for x in spread)]
        for pick in plan.picks:
            flat, (index,) = mod.arrays[pick.table].ravel(), pick.entry(*known)
            known.append(flat.at[index].get(mode="fill", wrap_negative_indices=False))
        return plan.per_pair(jnp.float32(1), *known)[0], fn(1, 0, h, i, j)

    pairs = np.int32([*itertools.product(range(2), range(3), range(4))]).T
    np.testing.assert_allclose(*jax.jit(jax.vmap(replayed))(*pairs), rtol=1e-6)


def logarithmic(distance):
    return jnp.log(abs(distance) + 1.0).astype(jnp.int32)


BY_DISTANCE = {
    "clipped": lambda table, h, i, j: table[jnp.clip(j - i, -3, 4) + 3, h],
    "offset_first": lambda table, h, i, j: table[(j + 3) - (i - h), h],
    "compared": lambda table, h, i, j: table[logarithmic(i - j) + 4 * (j > i)][h],
    "one_hot": lambda table, h, i, j: (jax.nn.one_hot(logarithmic(-i + j), 8) @ table)[h],
    "recipe": lambda table, h, i, j: t5_bias(table, h, j - i, two_sided=True),
}


@pytest.mark.parametrize("name", BY_DISTANCE)
def test_what_goes_by_the_distance_is_computed_ahead(name):
    plan, _ = planned(lambda s, b, h, i, j: s + BY_DISTANCE[name](jnp.asarray(TABLE), h, i, j))
    assert (len(plan.terms), plan.picks, plan.operands) == (1, (), ())
    assert [step.primitive.name for step in plan.per_pair.steps] == ["add"]


@pytest.mark.parametrize(
    "entry",
    [
        lambda i, j: i + j,
        lambda i, j: 2 * i - j,
        lambda i, j: i // 2 - j,
        lambda i, j: (i > -j) * 1,
    ],
)
def test_other_pairs_are_not_taken_for_a_distance(entry):
    plan, _ = planned(lambda s, b, h, i, j: s + jnp.asarray(TABLE)[entry(i, j), h])
    assert (plan.terms, len(plan.picks)) == ((), 1)


def test_a_function_without_tables_stays_as_it_is():
    assert planned(jm.alibi(2))[0] is None

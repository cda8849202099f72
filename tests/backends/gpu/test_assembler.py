"""Before CUDA 13.4, ptxas drops the minus in `min(min(a, -b), c)`. No program may hold that."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support.cards import ptx
from tests.tools.fuzz import cases, trial

pytestmark = pytest.mark.compile

TABLE, X = np.zeros(256, np.int32), np.zeros((1, 256, 1, 64), jnp.bfloat16)


def has_negated_chain(code):
    for kernel in code.split(".entry"):
        negated, inner = set(re.findall(r"neg\.s32\s+(%r\d+)", kernel)), {}
        for kind, result, *operands in re.findall(r"(min|max)\.s32\s+(\S+), (\S+), (\S+);", kernel):
            if kind in map(inner.get, operands):
                return True
            if negated.intersection(operands):
                inner[result] = kind
    return False


def by_maxima(p, r, table):
    return jnp.maximum(jnp.maximum(p - r, -(p - r)), table[r])


def by_choices(p, r, table):
    def lesser(a, b):
        return jnp.where(a < b, a, b)

    return lesser(lesser(p * r, -(r ^ p)), table[p])


@pytest.mark.parametrize("rule", [by_maxima, by_choices])
def test_a_users_functions_are_kept_clear_of_it(rule):
    def attend(x, table):
        mask = jm.from_fn(lambda b, h, p, r: rule(p, r, table) < 5)
        options = {"score_fn": lambda s, b, h, i, j: s + rule(i, j, table)}
        return jm.attention(x, x, x, mask, implementation="pallas", **options)

    assert has_negated_chain(ptx(lambda table: rule(table[:, None], table, table), TABLE))
    assert not has_negated_chain(ptx(attend, X, TABLE))


def test_negated_arguments_do_not_make_it():
    def attend(x, size, ids):
        mask = jm.window(-size, -size * size) & jm.prefix(-size) & jm.chunked(-size)
        mask &= jm.padding(q_lengths=-size, kv_lengths=-size) & jm.segments(-ids)
        mask |= jm.sliding_window(-size).with_positions(-ids, -ids)
        return jm.attention(x, x, x, mask, implementation="pallas")

    assert not has_negated_chain(ptx(attend, X, np.zeros((), np.int32), TABLE))


@pytest.mark.parametrize("T", [17, 256])
def test_a_length_joined_to_several_ids_does_not_make_it(T):
    """LLVM turns `min(size - 1, ~a, ~b)` into `~max(-size, a, b)`."""

    def attend(x, size, a, b):
        mask = jm.prefix(size) & jm.segments(a[:T], a) & jm.segments(b[:T], b) & ~jm.causal()
        return jm.attention(x[:, :T], x, x, mask, implementation="pallas")

    assert not has_negated_chain(ptx(attend, X, np.zeros((), np.int32), TABLE, TABLE))


@pytest.mark.parametrize(("number", "family"), list(enumerate(["pallas"] * 3 + ["pallas_mma"])))
def test_random_calls_do_not_hold_it(number, family):
    function, arguments = trial.program(cases.draw(0, number, family))
    assert not has_negated_chain(ptx(function, *arguments))

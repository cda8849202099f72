"""Traced values cannot be checked. Out of range, they mean what docs/masks.md's table says."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support import rules
from tests.support.compiling import quick_jit
from tests.support.data import integers

INT_MIN, INT_MAX = -(2**31), 2**31 - 1
NEAR_THE_ENDS = [INT_MIN, INT_MIN + 1, -2, -1, 0, 1, 3, 2**30, INT_MAX - 1, INT_MAX]
VALUES = {
    "int32": NEAR_THE_ENDS,
    "int8": [-128, -1, 0, 3, 127],
    "uint32": [0, 3, INT_MAX, 2**31, 2**32 - 1],
    # Some would be small if they were cut to 32 bits.
    "int64": [-(2**63), -(2**32) + 2, -1, 0, 3, 2**31, 2**32, 2**32 + 2, 2**63 - 1],
    "uint64": [0, 3, 2**32 + 2, 2**63, 2**64 - 1],
}


def nearest_int32(values):
    return np.clip(np.asarray(values).astype(object), INT_MIN, INT_MAX).astype(np.int64)


class Table:
    """jaxmask's constructors, as the rules that the table gives them for any int32."""

    causal, prefix, padding = map(staticmethod, (rules.causal, rules.prefix, rules.padding))

    @staticmethod
    def window(left, right):
        return rules.window(np.maximum(left, -1), np.maximum(right, -1))

    @staticmethod
    def sliding_window(size):
        return rules.sliding_window(np.maximum(size, -1))

    @staticmethod
    def chunked(size):
        return rules.chunked(np.maximum(size, 1)) & rules.prefix(np.where(size < 1, 0, 2**40))


def one_of_each(m, n):
    return [
        m.window(n, n[::-1]),
        m.window(n, n),
        m.sliding_window(n),
        m.chunked(n),
        m.prefix(n),
        m.padding(q_lengths=n),
        m.padding(kv_lengths=n),
    ]


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    "name",
    [n if n in ("int32", "int64") else pytest.param(n, marks=pytest.mark.slow) for n in VALUES],
)
def test_sizes_and_positions_of_every_integer_dtype(name):
    values = np.array(VALUES[name], name)
    tokens = len(values)

    def cases(m, n):
        for mask in one_of_each(m, n):
            yield from ((mask, 7, 4), (mask, 4, 7), (mask.with_positions(n, n), tokens, tokens))

    with jax.enable_x64(values.itemsize == 8):
        got = quick_jit(lambda n: [mask.to_array(T, S) for mask, T, S in cases(jm, n)])(values)
    for array, (rule, T, S) in zip(got, cases(Table, nearest_int32(values)), strict=True):
        np.testing.assert_array_equal(array, rule.visible(T, S), err_msg=repr(rule))


@pytest.mark.usefixtures("on_cpu")
def test_cache_positions():
    real, at = np.array([[0, 1, 1, 0, 1]]), np.array(NEAR_THE_ENDS, np.int32)
    got = quick_jit(lambda at: jm.from_attention_mask(real, at).to_array(len(at), 5))(at)
    np.testing.assert_array_equal(got[0, 0], (np.arange(5) <= at[:, None]) & (real == 1))


def one_span(m, v, q_at, kv_at):
    """The planner finds its tiles by arithmetic alone."""
    near = m.window(v["left"], v["right"]) & m.chunked(v["chunk"]) & m.prefix(v["prefix"])
    return near & m.padding(q_lengths=v["q_lengths"], kv_lengths=v["kv_lengths"])


def a_union(m, v, q_at, kv_at):
    """The planner searches for its tiles."""
    return one_span(m, v, q_at, kv_at) | m.sliding_window(v["size"])


def by_position(m, v, q_at, kv_at):
    return a_union(m, v, q_at, kv_at).with_positions(q_at, kv_at)


def draws(T, S):
    """Each size in turn takes every value while the others hide nothing; then all vary at once."""
    extremes = np.array([*NEAR_THE_ENDS, 129, S - 1, S + 1])
    idle = {"left": -1, "right": -1, "size": 0}
    idle |= dict.fromkeys(("chunk", "prefix", "q_lengths", "kv_lengths"), INT_MAX)
    for name, default in idle.items():
        values = {other: np.full(len(extremes), n) for other, n in idle.items()}
        yield values | {name: extremes} | ({"prefix": 0 * extremes} if default == 0 else {})
    for seed in range(2):
        picks = integers(len(extremes), len(idle), len(extremes), seed=seed)
        yield dict(zip(idle, extremes[picks], strict=True))


def far_positions(tokens, S, rows):
    """Rows that end at the last int32, start at 0, or cross it, with a few strays in each."""
    first = np.resize([INT_MAX - S + 1, 0, -S // 2], rows)[:, None]
    positions = first + np.arange(S - tokens, S)
    positions[:, 3::61] = np.resize(NEAR_THE_ENDS, positions[:, 3::61].shape)
    return positions


@pytest.mark.not_interpreted
@pytest.mark.parametrize(("T", "S"), [(5, 300), (270, 261)], ids=["short", "long"])
@pytest.mark.parametrize("make", [one_span, a_union, by_position], ids=lambda f: f.__name__)
def test_one_program_for_all_values(backend, make, T, S, request):
    is_routine = backend.name == "blockwise" and (make, T) == (a_union, 5)
    if not (backend.needs_cuda or is_routine or request.config.option.slow):
        pytest.skip("needs --slow")
    all_values = list(draws(T, S))
    rows = len(all_values[0]["left"])
    x = backend.inputs(T, S, batch=(rows,))
    positions = far_positions(T, S, rows), far_positions(S, S, rows)
    for values in all_values:
        # JAX arrays are not checked, and `run` traces them.
        on_device = jax.tree.map(lambda n: jnp.asarray(n.astype(np.int32)), (values, *positions))
        got = backend.run(x, make(jm, *on_device))
        backend.assert_accurate(got, make(Table, values, *positions), x)

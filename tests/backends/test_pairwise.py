"""Every pair of options together, in a few calls: any two columns hold all pairs of values."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import data, rules, score_mods
from tests.support.checks import not_interpreted
from tests.support.decoding import slow_without_kernels
from tests.tools.fuzz import trial
from tests.tools.fuzz.cases import Case, Sizes

TABLE = """
mask      scale    bias  dropout dim T   group half softcap score_fn sinks d_lse repro plan nan
ranges    -        pairs -       128 270 4     f16  -       -        -     -     -     -    -
ranges    negative keys  shared  64  9   1     bf16 -       -        x     x     -     x    x
ranges    traced   -     own     256 270 1     bf16 x       x        -     x     x     -    -
ids       -        keys  own     128 9   4     bf16 -       -        x     x     x     x    x
ids       negative -     -       256 270 1     f16  -       x        -     -     x     x    -
ids       traced   pairs shared  64  9   4     bf16 x       x        x     -     -     -    x
positions -        keys  shared  256 9   4     bf16 -       x        -     -     x     x    x
positions negative pairs own     64  270 4     f16  -       -        x     x     x     -    -
positions traced   -     -       128 9   1     f16  x       -        x     x     -     -    -
array     -        -     shared  64  270 4     f16  x       x        x     x     x     x    -
array     negative keys  own     128 270 1     f16  x       x        -     -     -     -    x
array     traced   pairs -       256 9   4     bf16 -       -        x     -     -     x    x
function  -        pairs shared  128 270 1     bf16 x       x        x     x     x     -    x
function  negative -     own     256 9   4     f16  x       x        x     -     -     x    x
function  traced   keys  -       64  9   1     bf16 -       -        -     -     x     -    -
"""
COLUMNS, *ROWS = (line.split() for line in TABLE.strip().splitlines())
S = 300


def _bands(b, h, p, r):
    return (p - r + b) % (200 + h) < 150


def make_rule(kind, T):
    ids, positions = np.stack([data.documents(170, 130), data.integers(2, S)]), np.r_[:160, :140]
    return {
        "ranges": rules.sliding_window(np.array([40, 200])) | rules.prefix(3),
        "ids": rules.causal() & rules.segments(ids[:, -T:], ids),
        "positions": rules.causal().with_positions(positions[-T:], positions),
        "array": rules.from_array(data.patches(2, 1, T, S, size=128)),
        "function": rules.from_fn(_bands),
    }[kind]


def make_options(row, T, heads):
    dropout = {"dropout_rate": 0.25, "dropout_rng": np.uint32([0, 1])}
    meanings = {
        ("scale", "negative"): {"scale": -0.1},
        ("scale", "traced"): {"scale": np.float32(0.1)},
        ("bias", "pairs"): {"bias": data.normal(heads, T, S)},
        ("bias", "keys"): {"bias": data.normal(2, 1, 1, S)},
        ("dropout", "own"): dropout,
        ("dropout", "shared"): dropout | {"broadcast_dropout": True},
        ("softcap", "x"): {"softcap": 3.0},
        ("score_fn", "x"): {"score_fn": score_mods.gated(2, heads, T, S)},
        ("sinks", "x"): {"sinks": 2 + data.normal(heads)},
        ("repro", "x"): {"reproducible": True},
    }
    return {name: x for cell in row.items() for name, x in meanings.get(cell, {}).items()}


def make_case(row, implementation):
    T, heads, dim = (int(row[name]) for name in ("T", "group", "dim"))
    dtype = {"bf16": jnp.bfloat16, "f16": jnp.float16}[row["half"]]
    x = data.inputs(dtype, T, S, batch=(2,), heads=heads, dim=dim, d_lse=row["d_lse"] == "x")
    rule, padding = make_rule(row["mask"], T), ()
    if row["nan"] == "x":
        real = data.holes(2, S)
        rule &= rules.padding(real, q_valid=real[:, -T:])
        padding = np.nan, real[:, -T:], real
    sizes, form = Sizes((2,), T, S, heads, 1, dim, dim), "plan" if row["plan"] == "x" else None
    options = make_options(row, T, heads)
    return Case("attention", implementation, sizes, x, rule, form, options, *padding)


def test_the_table_holds_every_pair():
    for first, second in itertools.combinations(zip(*ROWS, strict=True), 2):
        assert {*zip(first, second, strict=True)} == {*itertools.product(first, second)}


@not_interpreted
@pytest.mark.parametrize("index", range(len(ROWS)))
def test_options_together(backend, pytestconfig, index):
    if backend.is_dense or index % 8:
        slow_without_kernels(backend, pytestconfig)
    case = make_case(dict(zip(COLUMNS, ROWS[index], strict=True)), backend.name)
    errors = trial.check(case)
    assert errors[0].ratio <= 1, "\n".join(map(str, [case, *errors]))

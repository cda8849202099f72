"""Small cases of every kind, and their inputs."""

from pathlib import Path

import numpy as np

from benchmarks.cases import Case
from tests.support.compiling import quick_jit

CONFIGS = Path(__file__).parents[2] / "configs"
SIZES = {"batch": 2, "tokens": 24, "heads": 4, "kv_heads": 2, "dim": 8, "dtype": "float32"}
CASES = {
    name: Case(name, **SIZES | options)
    for name, options in {
        "full": {"causal": False},
        "softcap": {"window": 5, "softcap": 2.0},
        "first": {"window": 5, "first": 2},
        "prefix": {"prefix": 7},
        "docs": {"docs": (7, 3), "window": 5},
        "padded": {"lengths": (24, 9)},
        "blocks": {"blocks": (2, 4), "docs": (12,)},
        "dilated": {"window": 6, "dilation": 2},
        "cross": {"causal": False, "keys": 11},
        "bias": {"bias": True},
        "table": {"causal": False, "table": 3},
        "decode": {"batch": 3, "lengths": (20, 9), "causal": False, "decode": True},
    }.items()
}
SUITE = """
[[cases]]
name = "small"
batch = 1
tokens = 16
heads = 2
kv_heads = 1
dim = 8
dtype = "float32"
"""


def visible(case):
    shape = case.batch, case.queries, case.kv_tokens
    return np.broadcast_to(quick_jit(case.visible)(*np.indices(shape, sparse=True)), shape)


def operands(case):
    rng = np.random.default_rng(0)
    return tuple(rng.standard_normal(x.shape, np.float32) for x in case.operands())

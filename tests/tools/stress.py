"""Runs every kernel on ragged shapes: `python -m tests.tools.stress --runs 1000`.

All runs get the same input, and must give what the oracle does. Under NVIDIA's sanitizer, each
buffer needs an allocation of its own, or an overrun would go unseen:

    XLA_PYTHON_CLIENT_ALLOCATOR=platform compute-sanitizer python -m tests.tools.stress --runs 1
"""

import argparse
import dataclasses
import faulthandler
import functools
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import backends, data, rules, score_mods
from tests.tools.fuzz import trial
from tests.tools.fuzz.cases import Case, Sizes

_OF_BOTH = "forward", "decode", "scores", "tangent", "backward_dkv", "backward_dq"
KERNELS = {
    "pallas": {"combine", *_OF_BOTH}
    | {"backward_preprocess", "backward_postprocess", "backward_dkv_wide"},
    "pallas_mma": {"combine", *(f"mma_{x}" for x in _OF_BOTH)},
}
_SECONDS_TO_HANG = 600


def _case(implementation, dtype, sizes, rule, function="attention", **options):
    batch, T, S, heads, kv_heads, dim, value_dim = sizes = Sizes(*sizes)
    dtype = dtype if backends.serves(implementation, dtype, max(dim, value_dim)) else jnp.bfloat16
    shape = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "dim": dim}
    x = data.inputs(dtype, T, S, value_dim=value_dim, **shape)
    if function == "masked_scores":
        x = x._replace(d_out=data.normal(*sizes.pairs))
    return Case(function, implementation, sizes, x, rule, None, options)


def cases(implementation="pallas", dtype=jnp.bfloat16):
    """In bfloat16, where the kernels do not serve `dtype`. Only Hopper's have "halves"."""
    case = functools.partial(_case, implementation, dtype)
    causal, real = rules.causal(), data.holes(3, 777)
    made = {
        "padded": case(
            ((3,), 777, 777, 8, 4, 128, 128),
            causal
            & rules.segments(data.documents(300, 5, 472))
            & rules.padding(real, q_valid=real),
        ),
        "four-consumers": case(((2,), 1001, 1001, 12, 3, 64, 64), rules.sliding_window(100)),
        "window": case(((2,), 1001, 1001, 12, 3, 64, 64), rules.sliding_window(300)),
        "banded": case(((5,), 1001, 777, 6, 2, 128, 96), rules.window(200, 30)),
        "three-consumers": case(((1,), 201, 333, 3, 1, 40, 24), causal),
        "splits": case(((1,), 1100, 130, 9, 1, 96, 96), rules.window(20, 20) | rules.prefix(4)),
        "every-option": case(
            ((2,), 193, 129, 2, 1, 64, 128),
            rules.from_array(data.patches(2, 2, 193, 129, size=50)),
            **score_mods.every_option(2, 2, 193, 129),
        ),
        "one-key-head": case(((9,), 1030, 1030, 5, 1, 72, 72), causal),
        "wide": case(((2,), 135, 263, 2, 1, 256, 192), causal & rules.padding(data.holes(263))),
        "reproducible": case(
            ((2,), 301, 333, 4, 2, 128, 64),
            rules.from_array(data.patches(2, 4, 301, 333, size=50)),
            reproducible=True,
        ),
        "short": case(
            ((5,), 203, 197, 4, 2, 40, 56),
            rules.padding(data.holes(5, 197), q_valid=np.arange(203) < 50 * np.arange(5)[:, None]),
        ),
        "tiny": case(
            ((67,), 13, 15, 6, 3, 40, 56),
            causal & rules.padding(kv_lengths=np.arange(67) % 16),
            bias=data.normal(1, 6, 13, 15),
        ),
        "bias": case(
            ((3,), 301, 333, 2, 2, 32, 32), causal, bias=data.normal(1, 2, 301, 333, dtype=dtype)
        ),
        "shared-bias": case(
            ((67,), 381, 250, 2, 2, 32, 32),
            rules.padding(data.holes(67, 250)),
            bias=data.normal(1, 2, 381, 250, dtype=dtype),
        ),
        "many-queries": dataclasses.replace(
            case(((3,), 1100, 77, 4, 2, 64, 64), rules.padding(data.holes(3, 77))), is_tiled=False
        ),
        "few-keys": dataclasses.replace(
            case(((70,), 197, 197, 2, 2, 64, 64), rules.EVERYTHING), is_tiled=False
        ),
        "whole-groups": case(((3,), 1000, 1000, 8, 8, 128, 128), causal),
        "halves": case(((2,), 203, 301, 2, 1, 512, 320), causal & rules.padding(data.holes(301))),
        "formula": case(
            ((2,), 777, 777, 2, 1, 64, 64),
            rules.segments(data.documents(300, 5, 472))
            & rules.from_fn(lambda b, h, p, r: (p - r) % 3 == 0),
        ),
        "tables": case(
            ((2,), 131, 270, 2, 1, 64, 64), causal, score_fn=score_mods.both_tables(heads=2)
        ),
        "tangents": case(((3,), 777, 777, 8, 4, 128, 96), causal & rules.padding(real), "tangents"),
        "decode": case(
            ((3,), 3, 2345, 10, 2, 128, 128), rules.padding(kv_lengths=np.array([0, 2345, 1111]))
        ),
        "long-decode": case(((1,), 1, 8201, 4, 1, 64, 64), rules.sliding_window(8100)),
        "scores": case(((2,), 259, 391, 2, 1, 64, 64), rules.sliding_window(90), "masked_scores"),
    }
    return {name: x for name, x in made.items() if name != "halves" or implementation == "pallas"}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--implementation", choices=KERNELS, default="pallas")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join(cases()))
    runs, implementation, dtype, names = vars(parser.parse_args()).values()
    calls = cases(implementation, jnp.dtype(dtype))
    faulthandler.enable()
    faulthandler.dump_traceback_later(_SECONDS_TO_HANG, exit=True)

    jobs, seen, failures = [], set(), 0
    with ThreadPoolExecutor(8) as pool:
        for name in names or calls:
            call = calls[name]
            function, arguments = trial.program(call)
            lowered = jax.jit(function).lower(*arguments)
            seen |= set(re.findall(r"jaxmask_([a-z_]+)", lowered.as_text()))
            jobs.append((name, call, pool.submit(lowered.compile), jax.device_put(arguments)))
    assert names or not (missing := KERNELS[implementation] - seen), f"not run: {missing}"

    for name, call, compiled, arguments in jobs:
        first = compiled.result()(*arguments)
        worst = trial.judge(call, *jax.device_get(first))[0]
        strays = sum(_strays(compiled.result()(*arguments), first) for _ in range(runs - 1))
        failures += worst.ratio > 1 or int(strays) > 0
        print(f"{name}: {strays} of {runs} runs stray; {worst}", flush=True)
    return failures > 0


@jax.jit
def _strays(results, first):
    """Sums in another order may round the other way. The output and the lse have no such sums."""

    def differs(name, x, y):
        x, y = x.astype(jnp.float32), y.astype(jnp.float32)
        slack = 0 if name in ("out", "lse") else 2**-7 * abs(y) + 1e-5 * abs(y).max()
        return ~((x == y) | (abs(x - y) <= slack)).all()

    flags = [
        differs(name, x, y)
        for name, new, old in zip(first[0]._fields, results[0], first[0], strict=True)
        for x, y in zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
    ]
    return jnp.stack(flags).any().astype(jnp.int32)


if __name__ == "__main__":
    sys.exit(main())

"""Times the cold compilation of forward plus backward, for one layer and for many equal layers.

Each figure comes from a fresh process. Nothing runs on the device. Keep the machine idle.
"""

import argparse
import dataclasses
import functools
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jaxtyping import Array

from benchmarks import command, jobs, ours
from benchmarks.cases import Case
from benchmarks.contender import Contender
from benchmarks.report import machine

_CAUSAL = Case("causal", batch=2, tokens=8192, heads=32, kv_heads=8, dim=128)
CASES = (_CAUSAL, dataclasses.replace(_CAUSAL, name="window-docs", window=1024, docs=(3000,)))

_CORES_PER_PROCESS = 4  # XLA compiles on several threads.


class Seconds(NamedTuple):
    trace: float
    lower: float
    compile: float


def main(argv: Sequence[str] | None = None) -> int:
    jobs.share_the_device()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compiling", description=__doc__)
    parser.add_argument("--layers", type=int, default=32, help="(default: %(default)s)")
    layers = parser.parse_args(argv).layers
    if layers < 2:
        parser.error("--layers must be at least 2.")

    stacks = {f"{case.name} {n}": (case, n) for case in CASES for n in (1, layers)}
    side_by_side = _CORES_PER_PROCESS * len(stacks) <= (os.cpu_count() or 1)
    work = {name: functools.partial(_job, *args, side_by_side) for name, args in stacks.items()}
    first = CASES[0]
    print(
        f"{machine()}, {ours.implementation(first)}\n"
        f"Seconds to compile forward plus backward, {first.batch} x {first.tokens:,} tokens, "
        f"{first.heads} query and {first.kv_heads} key heads of {first.dim}, {first.dtype}\n"
        f"{'mask':<12}{'layers':>8}"
        + "".join(f"{title:>9}" for title in (*Seconds._fields, "total", "ratio")),
        flush=True,
    )
    totals: dict[tuple[Case, int], float] = {}
    for name, outcome in command.successes(jobs.run_in_processes(work)):
        case, n = stacks[name]
        total = totals[case, n] = sum(outcome)
        ratio = f"{total / totals[case, 1]:>8.2f}x" if n > 1 and (case, 1) in totals else ""
        cells = "".join(f"{seconds:>9.2f}" for seconds in (*outcome, total))
        print(f"{case.name:<12}{n:>8}{cells}{ratio}", flush=True)
    return 0 if len(totals) == len(stacks) else 1


def stack(case: Case, layers: int) -> Contender:
    """Each layer's output is the next one's query. They are unrolled, and each builds its mask."""
    layer = ours.contender(case)

    def attend(query: Array, key: Array, value: Array, inputs: Any) -> Array:
        for _ in range(layers):
            query = layer.attend(query, key, value, inputs)
        return query

    return layer._replace(attend=attend)


def seconds_to_compile(case: Case, layers: int) -> Seconds:
    contender = stack(case, layers)
    arguments = case.operands(), jax.eval_shape(contender.mask_inputs)
    began = time.perf_counter()
    traced = jax.jit(contender.forward_backward).trace(*arguments)
    after_tracing = time.perf_counter()
    lowered = traced.lower()
    after_lowering = time.perf_counter()
    lowered.compile()
    ended = time.perf_counter()
    return Seconds(after_tracing - began, after_lowering - after_tracing, ended - after_lowering)


def _job(case: Case, layers: int, side_by_side: bool) -> list[Callable[[], Seconds]]:
    jax.config.update("jax_enable_compilation_cache", False)
    jax.devices()  # Starting the backend is no part of compiling.
    measure = functools.cache(functools.partial(seconds_to_compile, case, layers))
    if side_by_side:
        measure()
    return [measure]


if __name__ == "__main__":
    sys.exit(main())

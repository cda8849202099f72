"""Compares random calls with a float64 oracle. To rerun case N, add `--first N --cases 1`."""

import argparse
import collections
import contextlib
import functools
import gc
import itertools
import math
import os
import time

import jax

from tests.support import backends
from tests.tools.fuzz import cases, trial, workers

_cases_run = itertools.count(1)


def main(arguments=None):
    flags = _parser().parse_args(arguments)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers share a GPU.
    if flags.interpret:  # The interpreter's threads deadlock in a small pool.
        os.environ.setdefault("PJRT_NPROC", "32")
    draw = functools.partial(
        cases.draw,
        flags.seed,
        implementation=flags.implementation,
        longest=flags.longest,
        with_trained=flags.trained,
    )
    count = flags.cases or (None if flags.minutes else 100)
    outcomes = workers.run_all(
        functools.partial(_run, draw, flags.interpret),
        itertools.islice(itertools.count(flags.first), count),
        workers=flags.workers,
        timeout=flags.timeout,
        seconds=60 * (flags.minutes or math.inf),
    )
    start, failed, worst = time.monotonic(), [], collections.defaultdict(list)
    for done, (number, result, mishap) in enumerate(outcomes, 1):
        path, errors = result or (None, [])
        if errors:
            worst[path].append((errors[0].ratio, errors[0].name, number))
        has_failed = bool(mishap) or errors[0].ratio > 1
        failed += [number] * has_failed
        if has_failed or flags.verbose:
            heading = f"{'FAILED' if has_failed else 'passed'} case {number}: {draw(number)}"
            print(heading, *([mishap] if mishap else errors), sep="\n    ", flush=True)
        if done % 25 == 0:  # So that a run which is killed shows how far it came.
            print(f"{done} done, {len(failed)} failed", flush=True)

    for path, ratios in sorted(worst.items()):
        ratio, name, number = max(ratios)
        print(f"{len(ratios):5} {path}: at worst {ratio:.2f} of the limit, {name} of case {number}")
    judged = {number for ratios in worst.values() for *_, number in ratios}
    print(
        f"seed {flags.seed}: {len(judged | {*failed})} cases in {time.monotonic() - start:.0f} s, "
        f"{len(failed)} failed {sorted(failed) or ''}"
    )
    return 1 if failed else 0


def _parser():
    parser = argparse.ArgumentParser("python -m tests.tools.fuzz", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--first", type=int, default=0, help="the number of the first case")
    add("--cases", type=int, help="how many to run: 100, or with --minutes no limit")
    add("--minutes", type=float, help="start no case after so long")
    add("--workers", type=int, default=1, help="processes side by side")
    add("--timeout", type=int, default=120, help="seconds after which a case counts as hung")
    add(
        "--implementation",
        choices=backends.names(),
        help="by default mostly blockwise, and sometimes reference",
    )
    add(
        "--interpret",
        action="store_true",
        help="run the kernels on a CPU: interpreted, or emulated",
    )
    add("--longest", type=int, default=700, help="the most tokens in a sequence")
    add("--trained", action="store_true", help="also draw tokens from models that it downloads")
    add("--verbose", action="store_true", help="print the cases that pass too")
    return parser


def _run(draw, interpret, number):
    gc.set_threshold(50_000)  # Tracing makes many objects, and little garbage.
    if next(_cases_run) % 25 == 0:  # No program runs twice, and they would fill the memory.
        jax.clear_caches()
    case = draw(number)
    with backends.without_gpu(case.implementation) if interpret else contextlib.nullcontext():
        return case.path, trial.check(case)

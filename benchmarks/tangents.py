"""Times a `jvp` along the queries, keys and values beside the forward pass, checking it first."""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jaxtyping import Array

from benchmarks import command, jobs, oracle, ours
from benchmarks.cases import Case
from benchmarks.checker import Checker, Result, judge
from benchmarks.contender import Entry
from benchmarks.measure import measure
from benchmarks.programs import start
from benchmarks.report import machine
from configs import require


def main(argv: Sequence[str] | None = None) -> int:
    jobs.share_the_device()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tangents", description=__doc__)
    command.add_cases(parser)
    jobs.add_flags(parser)
    args = parser.parse_args(argv)
    with command.usage_errors(parser):
        cases = [x for x in command.chosen_cases(args) if args.cases or _is_served(x)]
        for case in cases:
            require(_is_served(case), f"{case.name} decodes, drops or learns: expected none.")

    print(f"{machine()}\n{'case':<20}{'forward':>10}{'jvp':>10}{'ratio':>8}{'error':>10}")
    work, right = {case.name: functools.partial(prepare, case) for case in cases}, 0
    for name, result in command.successes(jobs.run(work, args)):
        if result.status != "ok":
            print(f"{name:<20}{result.status}: {result.reason}", flush=True)
            continue
        forward, jvp = (result.milliseconds[which] for which in ("forward", "jvp"))
        error, right = max(result.errors.values()), right + 1
        print(
            f"{name:<20}{forward:>10.3f}{jvp:>10.3f}{jvp / forward:>8.2f}{error:>10.1e}", flush=True
        )
    return 0 if right == len(work) else 1


def _is_served(case: Case) -> bool:
    return not (case.decode or case.dropout or case.learned())


def prepare(case: Case) -> list[Callable[[], Result]]:
    contender, shapes = ours.contender(case), case.operands()
    inputs = contender.mask_inputs()

    def jvp(operands: tuple[Array, ...], along: tuple[Array, ...], inputs: Any) -> Any:
        return jax.jvp(lambda *qkv: contender.attend(*qkv, inputs), operands[:3], along[:3])

    def errors(operands: tuple[Array, ...], along: tuple[Array, ...], got: Any) -> Array:
        return oracle.errors(case, got, oracle.expected_with_tangent(case, operands, along), True)

    with ThreadPoolExecutor() as pool:
        alone, both = (
            start(pool, contender.forward, shapes, inputs),
            start(pool, jvp, shapes, shapes, inputs),
        )
        draw = start(pool, case.random_operands, jax.random.key(0), timed=False)
        compare = start(pool, errors, shapes, shapes, (shapes[0],) * 2, timed=False)

    def run() -> Result:
        operands, along = (draw.result()(jax.random.key(n)) for n in range(2))
        given = jax.device_put(inputs)
        calls = {
            "forward": functools.partial(alone.result(), operands, given),
            "jvp": functools.partial(both.result(), operands, along, given),
        }

        def check(*_: object) -> Result:
            (out,), (_, tangent) = calls["forward"](), calls["jvp"]()
            found = compare.result()(operands, along, (out, tangent)).tolist()
            return judge(dict(zip(("output", "tangent"), found, strict=True)), case)

        entries = {ours.NAME: Entry(lambda _: calls)}
        return measure(case, entries, Checker(operands, check)).results[ours.NAME]

    return [run]


if __name__ == "__main__":
    sys.exit(main())

"""Shows how jaxmask's temporaries grow with the tokens and, on a GPU, how its time does."""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

import jax
from jax.stages import Compiled
from jaxtyping import Array, Float32

from benchmarks import command, oracle, ours
from benchmarks.cases import Case
from benchmarks.checker import Checker, Result, judge
from benchmarks.contender import Entry
from benchmarks.measure import measure
from benchmarks.programs import compile_ours, start
from benchmarks.report import machine
from configs import checking

_HEADS, _KV_HEADS, _DIM = 8, 2, 128
# The ids and indices are traced, so the documents' lengths cannot change the program.
_MASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "window": ("a window of 1,024", {"window": 1024, "docs": (3000,)}),
    "function": (
        "a function under a window of 1,024",
        {"window": 1024, "dilation": 2, "docs": (3000,)},
    ),
    "blocks": ("16 chosen blocks of 128", {"blocks": (16, 128), "docs": (8192,)}),
}


def packed_case(tokens: int, mask: str = "window") -> Case:
    dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    sizes = {"batch": 1, "tokens": tokens, "heads": _HEADS, "kv_heads": _KV_HEADS, "dim": _DIM}
    with checking(Case):
        return Case(mask, **sizes, dtype=dtype, **_MASKS[mask][1])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument(
        "--tokens", type=int, nargs=2, default=(100_000, 1_000_000), metavar=("FEW", "MANY")
    )
    parser.add_argument(
        "--time",
        action=argparse.BooleanOptionalAction,
        default=jax.default_backend() == "gpu",
        help="also run, check and time it (default: on a GPU)",
    )
    parser.add_argument("--mask", choices=_MASKS, default="window")
    args = parser.parse_args(argv)
    with command.usage_errors(parser):
        few, many = cases = [packed_case(n, args.mask) for n in args.tokens]

    print(f"{machine()}, {ours.implementation(many)}")
    print(
        f"Forward plus backward, {_MASKS[args.mask][0]} over packed documents, "
        f"{_HEADS} query and {_KV_HEADS} key heads of {_DIM}, {many.dtype}"
    )
    print(f"{'tokens':>10}{'temporaries':>16}{'in float32 queries':>21}{'compile s':>11}{'ms':>10}")
    sizes, times = [], []
    for case in cases:
        with ThreadPoolExecutor() as pool:
            helpers = _start_helpers(pool, case) if args.time else None
            program, cost = compile_ours(case)
        sizes.append(cost.temporary_bytes)
        if helpers:
            result = _run(case, program, *(helper.result() for helper in helpers))
            if result.status != "ok":
                verdict = result.status.capitalize()
                print(f"{verdict} at {case.tokens:,} tokens: {result.reason}", file=sys.stderr)
                return 1
            times.append(result.milliseconds["forward_backward"])
        print(
            f"{case.tokens:>10,}{sizes[-1] / 1e6:>13,.1f} MB{cost.float32_queries(case):>21.2f}"
            + f"{cost.compile_seconds:>11.1f}"
            + (f"{times[-1]:>10.2f}" if times else f"{'-':>10}"),
            flush=True,
        )
    print(
        f"{many.tokens / few.tokens:g} times the tokens take "
        f"{sizes[1] / sizes[0]:.2f} times the temporaries"
        + (f" and {times[1] / times[0]:.2f} times the time." if times else ".")
    )
    return 0


def _start_helpers(pool: Executor, case: Case) -> tuple[Future[Compiled], ...]:
    query, key, value, _ = operands = case.operands()
    errors = functools.partial(_errors_at_the_end, case)
    return (
        start(pool, case.random_operands, jax.random.key(0), timed=False),
        start(pool, errors, operands, (query, query, key, value), timed=False),
    )


def _errors_at_the_end(
    case: Case, operands: tuple[Array, ...], got: tuple[Array, ...]
) -> Float32[Array, " parts"]:
    """The oracle is quadratic, so it gets the last two documents, where the offsets are largest."""
    first = int(case.document_edges()[-3:][0])
    end = dataclasses.replace(case, tokens=case.tokens - first)
    operands, got = (tuple(x[:, first:] for x in arrays) for arrays in (operands, got))
    return oracle.errors(end, got, oracle.expected(end, operands), True)


def _run(case: Case, program: Compiled, draw: Compiled, compare: Compiled) -> Result:
    operands = draw(jax.random.key(0))
    call = functools.partial(program, operands, jax.device_put(ours.contender(case).mask_inputs()))

    def check(*_: object) -> Result:
        return judge(
            dict(zip(oracle.PARTS[:4], compare(operands, call()).tolist(), strict=True)), case
        )

    entries = {ours.NAME: Entry(lambda _: {"forward_backward": call})}
    return measure(case, entries, Checker(operands, check)).results[ours.NAME]


if __name__ == "__main__":
    sys.exit(main())

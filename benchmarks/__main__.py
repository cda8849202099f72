"""Times jaxmask beside its peers, forward and forward plus backward, checking each result first."""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

from benchmarks import command, jobs
from benchmarks.cases import Case, Suite
from benchmarks.checker import Result
from benchmarks.measure import Outcome, prepare
from benchmarks.peers import PEERS
from benchmarks.report import Table, to_json
from configs import read, require
from jaxmask._src.backends.registry import Implementation


@command.stopwatch()
def main(argv: Sequence[str] | None = None) -> int:
    jobs.share_the_device()
    parser = _parser()
    args = parser.parse_args(argv)
    with command.usage_errors(parser):
        cases = _chosen_cases(args.config, args.cases)
        if args.implementation:
            cases = [dataclasses.replace(x, implementation=args.implementation) for x in cases]
        command.save(args.json, to_json([]))

    table, rows = Table(cases, args.peers), []
    print("Compiling...", file=sys.stderr, flush=True)
    print(table.header(), flush=True)
    for _, outcome in command.successes(_outcomes(cases, args)):
        rows.append(outcome)
        print(table.lines(outcome), flush=True)
        rows.sort(key=lambda row: cases.index(row.case))
        command.save(args.json, to_json(rows))
    print(table.footer(rows), flush=True)

    good = {row.case.name for row in rows if row.is_sound()}
    bad = [case.name for case in cases if case.name not in good]
    if bad:
        print(f"jaxmask failed or was wrong on {', '.join(bad)}.", file=sys.stderr)
    return 1 if bad else 0


def _outcomes(
    cases: Sequence[Case], args: argparse.Namespace
) -> Iterator[tuple[str, Outcome | jobs.JobFailed]]:
    """A peer that takes its case's process down is left out, and the case runs again."""
    waiting = {case.name: case for case in cases}
    lost: dict[str, dict[str, Result]] = {name: {} for name in waiting}
    run = functools.partial(jobs.run, flags=args)
    while waiting:
        work = {
            name: functools.partial(
                prepare, case, {peer: PEERS[peer] for peer in args.peers if peer not in lost[name]}
            )
            for name, case in waiting.items()
        }
        for name, outcome in run(work):
            if isinstance(outcome, Outcome):
                outcome.results.update(lost[name])
                outcome = outcome._replace(peers=tuple(args.peers))
            elif outcome.culprit in args.peers:
                lost[name][outcome.culprit] = Result("failed", str(outcome))
                print(f"{name} will run again without {outcome.culprit}: {outcome}", flush=True)
                continue
            del waiting[name]
            yield name, outcome
        run = functools.partial(jobs.run_in_processes, patience=args.patience)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    command.add_config(parser, gpu="benchmark-gpu.toml", cpu="benchmark-cpu.toml")
    parser.add_argument("--cases", nargs="+", metavar="NAME", help="run only these")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=list(PEERS),
        default=list(PEERS),
        help="run only these; with no name, jaxmask runs alone",
    )
    parser.add_argument("--implementation", choices=get_args(Implementation), help="jaxmask's")
    command.add_json(parser)
    jobs.add_flags(parser)
    return parser


def _chosen_cases(config: Path, names: Sequence[str] | None) -> list[Case]:
    cases = {case.name: case for case in read(Suite, config).cases}
    for name in names or ():
        require(name in cases, f"there is no case {name}. The suite has {', '.join(cases)}.")
    return [cases[name] for name in names or cases]


if __name__ == "__main__":
    sys.exit(main())

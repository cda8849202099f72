"""Times jaxmask beside its peers, forward and forward plus backward, checking each result first."""

import argparse
import functools
import sys
from collections.abc import Iterator, Sequence

from benchmarks import command, jobs
from benchmarks.cases import Case
from benchmarks.checker import Result
from benchmarks.measure import Outcome, prepare
from benchmarks.peers import PEERS
from benchmarks.report import Table, to_json


@command.stopwatch()
def main(argv: Sequence[str] | None = None) -> int:
    jobs.share_the_device()
    parser = _parser()
    args = parser.parse_args(argv)
    with command.usage_errors(parser):
        cases = command.chosen_cases(args)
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
    command.add_cases(parser)
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=list(PEERS),
        default=list(PEERS),
        help="run only these; with no name, jaxmask runs alone",
    )
    command.add_json(parser)
    jobs.add_flags(parser)
    return parser


if __name__ == "__main__":
    sys.exit(main())

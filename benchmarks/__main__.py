"""Times jaxmask beside its peers, forward and forward plus backward, checking each result first."""

import argparse
import functools
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

from benchmarks import jobs, ours
from benchmarks.cases import Case, Suite
from benchmarks.measure import Outcome, Result, prepare
from benchmarks.peers import PEERS
from benchmarks.report import Table, to_json
from configs.reader import ConfigError, read, require

_CONFIGS = Path(__file__).parent.parent / "configs"


def main(argv: Sequence[str] | None = None) -> int:
    start = time.perf_counter()
    jobs.share_the_device()
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        cases = _chosen_cases(args.config, args.cases)
        if args.json:  # A bad path should fail now, not after minutes of compiling.
            args.json.write_text(to_json([]))
    except (ConfigError, OSError) as error:
        parser.error(str(error))

    table, rows = Table(cases, args.peers), []
    print("Compiling...", file=sys.stderr, flush=True)
    print(table.header(), flush=True)
    for name, outcome in _outcomes(cases, args):
        if isinstance(outcome, jobs.JobFailed):
            print(f"{name} failed: {outcome}", flush=True)
            continue
        rows.append(outcome)
        print(table.lines(outcome), flush=True)
        rows.sort(key=lambda row: cases.index(row.case))
        if args.json:  # After every row, so that a run which is cut short leaves its results.
            args.json.write_text(to_json(rows))
    print(table.footer(rows), flush=True)
    print(f"Took {time.perf_counter() - start:.0f} s.", file=sys.stderr)

    good = {row.case.name for row in rows if row.results[ours.NAME].status == "ok"}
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
            elif outcome.culprit in args.peers:
                lost[name][outcome.culprit] = Result("failed", str(outcome))
                print(f"{name} will run again without {outcome.culprit}: {outcome}", flush=True)
                continue
            del waiting[name]
            yield name, outcome
        run = functools.partial(jobs.run_in_processes, patience=args.patience)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "config",
        type=Path,
        nargs="?",
        help="a suite (default: configs/benchmark-gpu.toml, or benchmark-cpu.toml with no GPU)",
    )
    parser.add_argument("--cases", nargs="+", metavar="NAME", help="run only these")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=list(PEERS),
        default=list(PEERS),
        help="run only these; with no name, jaxmask runs alone",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    jobs.add_flags(parser)
    return parser


def _chosen_cases(config: Path | None, names: Sequence[str] | None) -> list[Case]:
    platform = "gpu" if jax.default_backend() == "gpu" else "cpu"
    suite = read(Suite, config or _CONFIGS / f"benchmark-{platform}.toml")
    cases = {case.name: case for case in suite.cases}
    for name in names or ():
        require(name in cases, f"there is no case {name}. The suite has {', '.join(cases)}.")
    return [cases[name] for name in names or cases]


if __name__ == "__main__":
    sys.exit(main())

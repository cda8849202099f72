"""Times arbitrary masks and the score options, checking each result first.

plan          a causal mask as from_fn and from_array, beside the built-in one
scores        masked_scores, on half the tokens, beside XLA and beside writing the output
reproducible  whether reproducible=True gives equal bits, and its cost
flex          the recipes and ALiBi beside FlexAttention, if torch is installed
"""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks import jobs
from benchmarks.cases import Case
from benchmarks.features import flex, plan, report, reproducible, scores
from benchmarks.features.trial import Row
from configs.reader import ConfigError, require

_SECTIONS = {"plan": plan, "scores": scores, "reproducible": reproducible, "flex": flex}


def main(argv: Sequence[str] | None = None) -> int:
    start = time.perf_counter()
    jobs.share_the_device()
    parser = _parser()
    args = parser.parse_args(argv)
    rows: dict[str, list[Row]] = {name: [] for name in args.sections or _SECTIONS}
    failures: dict[str, str] = {}
    try:
        case = _checked_case(args)
        if args.json:  # A bad path should fail now, not after compiling.
            args.json.write_text(report.to_json(case, rows, failures))
    except (ConfigError, OSError) as error:
        parser.error(str(error))

    print(report.header(case), flush=True)
    for name, outcome in _outcomes(case, list(rows), args):
        section = name.partition(":")[0]
        if isinstance(outcome, jobs.JobFailed):
            failures[name] = str(outcome)
            print(f"{name} failed: {outcome}", flush=True)
        else:
            rows[section].append(outcome)
            print(report.lines(section, outcome), flush=True)
        if args.json:  # After every row, so that a run which is cut short leaves its results.
            args.json.write_text(report.to_json(case, rows, failures))
    if "flex" in rows:
        print(report.flex_summary(rows["flex"]), flush=True)
    print(f"Took {time.perf_counter() - start:.0f} s.", file=sys.stderr)
    is_sound = all(row.is_sound() for section in rows.values() for row in section)
    return 0 if is_sound and not failures else 1


def _outcomes(
    case: Case, sections: Sequence[str], args: argparse.Namespace
) -> Iterator[tuple[str, Any]]:
    work = {
        f"{section}: {name}": job
        for section in sections
        for name, job in _SECTIONS[section].jobs(case).items()
    }
    return jobs.run(work, args)


def _checked_case(args: argparse.Namespace) -> Case:
    for name in args.sections:
        require(name in _SECTIONS, f"there is no section {name}. There are {', '.join(_SECTIONS)}.")
    is_valid = args.tokens >= 64 and args.tokens.bit_count() == 1
    require(is_valid, f"--tokens must be a power of two of at least 64, got {args.tokens}.")
    return Case("causal", 1, args.tokens, args.heads, args.heads, dim=128)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.features",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="run only these")
    parser.add_argument("--tokens", type=int, default=16384, help="default: %(default)s")
    parser.add_argument("--heads", type=int, default=16, help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    jobs.add_flags(parser)
    return parser


if __name__ == "__main__":
    sys.exit(main())

"""Times arbitrary masks and the score options, checking each result first.

plan          a causal mask as from_fn and from_array, beside the built-in one
scores        masked_scores, on half the tokens, beside XLA and beside writing the output
reproducible  whether reproducible=True gives equal bits, and its cost
flex          the recipes and ALiBi beside FlexAttention, if torch is installed
"""

import argparse
import sys
from collections.abc import Sequence

from benchmarks import command, jobs
from benchmarks.cases import Case
from benchmarks.features import flex, plan, reproducible, scores
from benchmarks.report import Sections
from configs import checking, require

_SECTIONS = {"plan": plan, "scores": scores, "reproducible": reproducible, "flex": flex}


@command.stopwatch()
def main(argv: Sequence[str] | None = None) -> int:
    jobs.share_the_device()
    parser = _parser()
    args = parser.parse_args(argv)
    with command.usage_errors(parser):
        case = _checked_case(args)
        report = Sections(case, args.sections or _SECTIONS)
        command.save(args.json, report.to_json())

    print(report.header(), flush=True)
    work = {
        f"{section}: {name}": job
        for section in report.rows
        for name, job in _SECTIONS[section].jobs(case).items()
    }
    for name, outcome in jobs.run(work, args):
        section = name.partition(":")[0]
        if isinstance(outcome, jobs.JobFailed):
            report.failures[name] = str(outcome)
            print(f"{name} failed: {outcome}", flush=True)
        else:
            report.rows[section].append(outcome)
            print(report.lines(section, outcome), flush=True)
        command.save(args.json, report.to_json())
    if "flex" in report.rows:
        print(report.flex_summary(), flush=True)
    is_sound = all(row.is_sound() for rows in report.rows.values() for row in rows)
    return 0 if is_sound and not report.failures else 1


def _checked_case(args: argparse.Namespace) -> Case:
    for name in args.sections:
        require(name in _SECTIONS, f"there is no section {name}. There are {', '.join(_SECTIONS)}.")
    is_valid = args.tokens >= 64 and args.tokens.bit_count() == 1
    require(is_valid, f"--tokens must be a power of two of at least 64, got {args.tokens}.")
    require(args.heads > 0, f"--heads must be positive, got {args.heads}.")
    with checking(Case):
        return Case("causal", 1, tokens=args.tokens, heads=args.heads, kv_heads=args.heads, dim=128)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.features",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="run only these")
    parser.add_argument("--tokens", type=int, default=16384, help="default: %(default)s")
    parser.add_argument("--heads", type=int, default=16, help="default: %(default)s")
    command.add_json(parser)
    jobs.add_flags(parser)
    return parser


if __name__ == "__main__":
    sys.exit(main())

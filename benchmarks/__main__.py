"""Times jaxmask beside its peers, forward and forward plus backward, checking each result first."""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import jax

from benchmarks import ours
from benchmarks.cases import Case, Suite
from benchmarks.measure import measure
from benchmarks.peers import PEERS
from benchmarks.programs import compile_all
from benchmarks.report import Row, Table, to_json
from configs.reader import ConfigError, read, require

_CONFIGS = Path(__file__).parent.parent / "configs"


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        cases = _chosen_cases(args.config, args.cases)
        if args.json:  # A bad path should fail now, not after minutes of compiling.
            args.json.write_text(to_json([]))
    except (ConfigError, OSError) as error:
        parser.error(str(error))

    peers = {name: PEERS[name] for name in args.peers}
    start = time.perf_counter()
    print("Compiling...", end=" ", file=sys.stderr, flush=True)
    compiled = compile_all(cases, {ours.NAME: ours.contender, **peers})
    print(f"took {time.perf_counter() - start:.0f} s.", file=sys.stderr, flush=True)

    table, rows = Table(cases, list(peers)), []
    print(table.header(), flush=True)
    for programs in compiled:
        results = measure(programs)
        has_run = bool(results[ours.NAME].errors)
        rows.append(
            Row(programs.case, ours.implementation(programs.case) if has_run else "-", results)
        )
        print(table.row(rows[-1]), flush=True)
        if args.json:  # After every row, so that a run which is cut short leaves its results.
            args.json.write_text(to_json(rows))
    print(table.footer(rows), flush=True)

    bad = [row.case.name for row in rows if row.results[ours.NAME].status != "ok"]
    if bad:
        print(f"jaxmask failed or was wrong on {', '.join(bad)}.", file=sys.stderr)
    return 1 if bad else 0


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

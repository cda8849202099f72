"""What the commands share: their flags, their complaints about bad input, and their endings."""

import argparse
import contextlib
import dataclasses
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

import jax

from benchmarks.cases import Case, Suite
from benchmarks.jobs import JobFailed
from configs import ConfigError, read, require
from jaxmask._src.backends.registry import Implementation

_CONFIGS = Path(__file__).parent.parent / "configs"


def add_config(parser: argparse.ArgumentParser, gpu: str, cpu: str) -> None:
    """An optional config, with a default from configs/ for each kind of machine."""
    parser.add_argument(
        "config",
        type=Path,
        nargs="?",
        default=_CONFIGS / (gpu if jax.default_backend() == "gpu" else cpu),
        help=f"default: configs/{gpu}, or {cpu} with no GPU",
    )


def add_cases(parser: argparse.ArgumentParser) -> None:
    add_config(parser, gpu="benchmark-gpu.toml", cpu="benchmark-cpu.toml")
    parser.add_argument("--cases", nargs="+", metavar="NAME", help="run only these")
    parser.add_argument("--implementation", choices=get_args(Implementation), help="jaxmask's")


def chosen_cases(args: argparse.Namespace) -> list[Case]:
    """By the flags of `add_cases`."""
    cases = {case.name: case for case in read(Suite, args.config).cases}
    for name in args.cases or ():
        require(name in cases, f"there is no case {name}. The suite has {', '.join(cases)}.")
    changes = {"implementation": args.implementation} if args.implementation else {}
    return [dataclasses.replace(cases[name], **changes) for name in args.cases or cases]


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")


def save(path: Path | None, text: str) -> None:
    """Called before compiling, so that a bad path fails at once, and then after every row, so
    that a run which is cut short leaves its results."""
    if path:
        path.write_text(text)


@contextlib.contextmanager
def usage_errors(parser: argparse.ArgumentParser) -> Iterator[None]:
    try:
        yield
    except (ConfigError, OSError) as error:
        parser.error(str(error))


@contextlib.contextmanager
def stopwatch() -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"Took {time.perf_counter() - start:.0f} s.", file=sys.stderr)


def successes(outcomes: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """What `jobs.run` gives, less the jobs that failed, which are printed."""
    for name, outcome in outcomes:
        if isinstance(outcome, JobFailed):
            print(f"{name} failed: {outcome}", flush=True)
        else:
            yield name, outcome

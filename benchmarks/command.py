"""What the commands share: their flags, their complaints about bad input, and their endings."""

import argparse
import contextlib
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax

from benchmarks.jobs import JobFailed
from configs import ConfigError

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

"""Runs one case: checks every contender's result, then times them.

A peer's wrong pass is timed too, and marked: leaving it out could only flatter jaxmask.
"""

import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp

from benchmarks import ours
from benchmarks.cases import Case
from benchmarks.checker import Checker, Result, start_oracle
from benchmarks.contender import CannotRun, Entered, Entrant, Entry
from benchmarks.jobs import announce, describe
from benchmarks.programs import Cost, enter_ours, enter_peer
from benchmarks.timing import dispatch_milliseconds, median_milliseconds


class Outcome(NamedTuple):
    case: Case
    results: dict[str, Result]
    peers: tuple[str, ...] = ()  # The contenders that are not jaxmask.
    implementation: str = "-"  # jaxmask's backend.
    cost: Cost | None = None

    def is_sound(self) -> bool:
        return all(r.status == "ok" for name, r in self.results.items() if name not in self.peers)


def prepare(case: Case, peers: Mapping[str, Entrant]) -> list[Callable[[], Outcome]]:
    """A job with one measurement: jaxmask beside the peers."""
    # Tracing holds the GIL, so it stays on this thread; compiling releases it.
    with ThreadPoolExecutor() as pool:
        own, cost = enter_ours(pool, case)  # First, with nothing else under way or cached.
        entries: dict[str, Entered] = {ours.NAME: own}
        checker = start_oracle(pool, case)
        for name, entrant in peers.items():
            announce(name)
            entries[name] = enter_peer(pool, case, entrant)
        announce(None)
    known = {"implementation": ours.implementation(case), "cost": cost} if cost else {}
    return [lambda: measure(case, entries, checker(), tuple(peers))._replace(**known)]


def measure(
    case: Case, entries: Mapping[str, Entered], checker: Checker, peers: Sequence[str] = ()
) -> Outcome:
    """A contender that raises at any step gets a reason in place of a time; the others go on."""
    ways = {name: e if isinstance(e, Mapping) else {"": e} for name, e in entries.items()}
    results: dict[str, dict[str, Result]] = {name: {} for name in entries}
    timed = {}
    for name in entries:
        announce(name)
        for way, entry in ways[name].items():
            try:
                if isinstance(entry, Exception):
                    raise entry
                calls = entry.calls(checker.operands)
                result = checker.check(name, entry, calls)
            except Exception as error:
                result = _failure(error, name in peers)
                # A kernel's fault spoils the device for the process. Then this raises too.
                jnp.ones(1).tolist()
            notes = entry.notes if isinstance(entry, Entry) else ()
            results[name][way] = replace(result, notes=notes + result.notes)
            if result.status == "ok" or (result.status == "wrong" and name in peers):
                timed |= {(name, way, which): call for which, call in calls.items()}
    announce(None)
    for (name, way, which), outcome in median_milliseconds(timed).items():
        result = results[name][way]
        if isinstance(outcome, Exception):
            results[name][way] = replace(_failure(outcome, name in peers), notes=result.notes)
        elif result.status != "failed":
            steps = ways[name][way].steps
            result.milliseconds[which] = outcome / steps
            if case.decode:
                result.dispatch_milliseconds = (
                    dispatch_milliseconds(timed[name, way, which]) / steps
                )
    return Outcome(case, {name: best_of(results[name], case) for name in entries}, tuple(peers))


def best_of(ways: dict[str, Result], case: Case) -> Result:
    """Each pass's least time among the ways, right or wrong. If it has none, the first failure."""
    if len(ways) == 1:
        return next(iter(ways.values()))
    fastest = {}
    for which in case.passes:
        timed = [way for way in ways.values() if which in way.milliseconds]
        if not timed:
            return replace(next(way for way in ways.values() if not way.milliseconds), ways=ways)
        fastest[which] = min(timed, key=lambda way: way.milliseconds[which])
    times = {which: way.milliseconds[which] for which, way in fastest.items()}
    wrong = tuple(which for which, way in fastest.items() if which in way.wrong_passes)
    shown = fastest[(wrong or case.passes)[-1]]
    if not wrong:  # Its wrong pass, if it has one, lost to another way's.
        shown = replace(shown, status="ok", reason="")
    return replace(shown, milliseconds=times, wrong_passes=wrong, ways=ways)


def _failure(error: Exception, is_peer: bool) -> Result:
    if isinstance(error, CannotRun):
        return Result("cannot run", str(error))
    if not is_peer:
        traceback.print_exception(error)
    elif isinstance(error, ModuleNotFoundError):
        return Result("cannot run", f"{error.name} is not installed")
    return Result("failed", describe(error))

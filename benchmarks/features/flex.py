"""The recipes and ALiBi beside PyTorch's FlexAttention, each with its tile work done ahead."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jaxmask as jm
from benchmarks import ours, peers
from benchmarks.cases import Case
from benchmarks.checker import start_oracle
from benchmarks.jobs import Job
from benchmarks.measure import Outcome, measure
from benchmarks.programs import attempt, entry_with_mask
from benchmarks.variants import VARIANTS, Variant


def jobs(case: Case) -> dict[str, Job]:
    return {make.__name__: functools.partial(_prepare, make, case) for make in VARIANTS}


def _prepare(make: Callable[[Case], Variant], sizes: Case) -> list[Callable[[], Outcome]]:
    case = make(sizes)
    options = {"score_fn": jm.alibi(case.heads)} if case.alibi else {}

    def plan() -> jm.Mask:
        return case.mask().plan(case.tokens, case.tokens)

    with ThreadPoolExecutor() as pool:
        checker = start_oracle(pool, case)
        entries = {
            ours.NAME: attempt(entry_with_mask, pool, case, plan, **options),
            "flex": attempt(peers.flex, case),  # torch compiles here while XLA does in the pool.
        }
    shown = dataclasses.replace(sizes, name=case.name)  # A variant cannot be pickled.
    return [lambda: measure(shown, entries, checker(), peers=("flex",))]

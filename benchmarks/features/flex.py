"""The recipes and ALiBi beside PyTorch's FlexAttention, each with its tile work done ahead."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jaxmask as jm
from benchmarks import ours
from benchmarks.cases import Case
from benchmarks.features.trial import AttentionTrial, Row, Runner
from benchmarks.features.variants import VARIANTS, Variant
from benchmarks.jobs import Job
from benchmarks.peers import import_flex_attention

PEER = "flex"


def jobs(case: Case) -> dict[str, Job]:
    return {make.__name__: functools.partial(_prepare, make, case) for make in VARIANTS}


def _prepare(make: Callable[[Case], Variant], sizes: Case) -> list[Callable[[], Row]]:
    case = make(sizes)
    options = {"score_fn": jm.alibi(case.heads)} if case.alibi else {}
    with ThreadPoolExecutor() as pool:
        trial = AttentionTrial(case.name, case, pool, peers=(PEER,))
        trial.enter_ours(ours.NAME, lambda: case.mask().plan(case.tokens, case.tokens), **options)
        trial.enter(PEER, _peer, trial, case)  # torch compiles here while XLA does in the pool.
    trial.check()
    return [trial.time]


def _peer(trial: AttentionTrial, case: Variant) -> Runner:
    peer = import_flex_attention()
    from benchmarks.features.flex_attention import attention

    tensors = peer.to_torch(trial.operands)
    call = peer.forward_backward(attention(case, "cuda"), tensors)
    call().block_until_ready()
    trial.row.notes[PEER].append(peer.VERSION)
    return Runner(call, lambda results: trial.errors(tuple(results)))

"""`masked_scores` beside XLA's product and `where`, and beside only writing an output as large."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32

import jaxmask as jm
from benchmarks import ours
from benchmarks.cases import Case
from benchmarks.checker import Checker, Result, judge
from benchmarks.contender import Calls, Entry
from benchmarks.jobs import Job
from benchmarks.measure import Outcome, measure
from benchmarks.programs import UNTUNED, attempt, start
from benchmarks.variants import causal_and_window

Operand = Float[Array, "batch T heads dim"]
Scores = Float32[Array, "batch heads T T"]

_PEERS = "xla", "write"


def jobs(case: Case) -> dict[str, Job]:
    # One job for both masks, so that only one process holds outputs.
    half = dataclasses.replace(case, tokens=case.tokens // 2)
    return {"masked_scores": functools.partial(_prepare, half)}


def error(case: Case, got: Scores, query: Operand, key: Operand) -> Float32[Array, ""]:
    """The relative error of the first and last heads; inf if any head hides the wrong pairs."""
    visible, heads = _visible(case), [0, case.heads - 1]
    query, key = (x[:, :, heads].astype(jnp.float32) for x in (query, key))
    want = jnp.einsum("bthd,bshd->bhts", query, key, precision="highest") * case.dim**-0.5
    sample = jnp.stack([got[:, 0], got[:, -1]], axis=1)
    wrong, size = (jnp.sum(jnp.where(visible, x, 0) ** 2) for x in (sample - want, want))
    is_masked = jnp.where(visible, jnp.isfinite(got), jnp.isneginf(got)).all()
    return jnp.where(is_masked, jnp.sqrt(wrong / size), jnp.inf)


def _prepare(half: Case) -> list[Callable[[], Outcome]]:
    query, key = jax.jit(half.random_operands)(jax.random.key(0))[:2]
    unfinished: list[Scores] = []

    def entry(pool: Executor, case: Case, function: Callable[..., Scores]) -> Entry:
        program = start(pool, functools.partial(function, case), query, key)

        def call() -> Scores:
            # One call is queued behind the running one: no gap, and only two outputs at once.
            unfinished.append(program.result()(query, key))
            if len(unfinished) > 1:
                unfinished.pop(0).block_until_ready()
            return unfinished[0]

        return Entry(lambda _: {"scores": call})

    def check(case: Case, name: str, _: Entry, calls: Calls) -> Result:
        got = jax.block_until_ready(calls["scores"]())
        errors = {} if name == "write" else {"scores": float(_error(case, got, query, key))}
        return judge(errors, case)

    functions, measurements = {ours.NAME: _ours, "xla": _xla, "write": _write}, []
    # Autotuning allocates outputs, so these programs compile one at a time.
    with ThreadPoolExecutor(1) as queue:
        for case in causal_and_window(half):
            shown = dataclasses.replace(case, name=f"{case.name}, {case.tokens:,} tokens")
            entries = {name: attempt(entry, queue, case, f) for name, f in functions.items()}
            checker = Checker((), functools.partial(check, case))
            measurements.append(functools.partial(measure, shown, entries, checker, _PEERS))
    return measurements


_error = jax.jit(error, static_argnums=0, compiler_options=UNTUNED)


def _ours(case: Case, query: Operand, key: Operand) -> Scores:
    return jm.masked_scores(query, key, ours.mask(case, {}))


def _xla(case: Case, query: Operand, key: Operand) -> Scores:
    products = jnp.einsum("bthd,bshd->bhts", query, key, preferred_element_type=jnp.float32)
    return jnp.where(_visible(case), products * case.dim**-0.5, -jnp.inf)


def _write(case: Case, query: Operand, key: Operand) -> Scores:
    # A value that is known only at run time, so that no constant is folded.
    shape = case.batch, case.heads, case.tokens, case.tokens
    return jnp.full(shape, query[0, 0, 0, 0], jnp.float32)


def _visible(case: Case) -> Bool[Array, "T T"]:
    tokens = jnp.arange(case.tokens)
    return case.visible(jnp.int32(0), tokens[:, None], tokens)

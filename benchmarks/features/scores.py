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
from benchmarks.features import positional
from benchmarks.features.trial import Row, Runner, Trial
from benchmarks.jobs import Job
from benchmarks.programs import UNTUNED, start

Operand = Float[Array, "batch T heads dim"]
Scores = Float32[Array, "batch heads T T"]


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


def _prepare(half: Case) -> list[Callable[[], Row]]:
    query, key = jax.jit(half.random_operands)(jax.random.key(0))[:2]
    unfinished: list[Scores] = []

    def runner(pool: Executor, case: Case, function: Callable[..., Scores]) -> Runner:
        program = start(pool, functools.partial(function, case), query, key)

        def call() -> Scores:
            # One call is queued behind the running one: no gap, and only two outputs at once.
            unfinished.append(program.result()(query, key))
            if len(unfinished) > 1:
                unfinished.pop(0).block_until_ready()
            return unfinished[0]

        def errors(got: Scores) -> dict[str, float]:
            return {} if function is _write else {"scores": float(_error(case, got, query, key))}

        return Runner(call, errors)

    trials = []
    # Autotuning allocates outputs, so these programs compile one at a time.
    with ThreadPoolExecutor(1) as queue:
        for case in positional.causal_and_window(half):
            trial = Trial(f"{case.name}, {case.tokens:,} tokens", case, peers=("xla", "write"))
            for name, function in {ours.NAME: _ours, "xla": _xla, "write": _write}.items():
                trial.enter(name, runner, queue, case, function)
            trials.append(trial)
    for trial in trials:
        trial.check()
    return [trial.time for trial in trials]


_error = jax.jit(error, static_argnums=0, compiler_options=UNTUNED)


def _ours(case: Case, query: Operand, key: Operand) -> Scores:
    return jm.masked_scores(query, key, positional.mask(case))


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

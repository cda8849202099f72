"""Runs a case as one program, and judges its results by the oracle's."""

import functools
from typing import NamedTuple

import jax
import numpy as np

import jaxmask as jm
from tests.support import oracle
from tests.support.backends import always_tiled, needs_cuda, no_handing_over
from tests.support.checks import directions, dropout_pattern, with_gradients, with_tangents
from tests.support.compiling import quick_jit
from tests.tools.fuzz import noise

# The most that an error may be, in units of its noise. Rounding errors that are uniform within
# their bounds have a deviation of at most 0.58 of those units, so this is seven deviations.
LIMIT = 4


class Error(NamedTuple):
    """The worst element of one result."""

    ratio: float  # Above 1 is a failure.
    name: str
    details: str

    def __str__(self):
        return f"{self.name}: {self.ratio:.3g} of the limit {self.details}"


def check(case):
    """The error of each result, the worst first."""
    function, arguments = program(case)
    return judge(case, *jax.device_get(quick_jit(function)(*arguments)))


def program(case):
    """A function that gives the results and dropout's pattern, and its arguments."""
    batch, T, S, heads, *_ = case.sizes
    fixed = {name: x for name, x in case.options.items() if type(x) in (bool, int, float)}
    traced = {name: x for name, x in case.options.items() if name not in fixed}

    def run(x, mask, traced):
        with always_tiled() if case.is_tiled else no_handing_over():
            return results(x, mask, traced)

    def results(x, mask, traced):
        if case.form:
            mask = getattr(mask, case.form)(T, S, batch=batch, heads=heads)
        options, kept = fixed | traced, None
        if rate := options.get("dropout_rate"):
            shared = {"broadcast_dropout": "broadcast_dropout" in options}
            kept = dropout_pattern(case.sizes.pairs, rate, options["dropout_rng"], **shared)
        if case.function == "tangents":
            options |= {"implementation": case.implementation}
            along = spoiled(*directions(case.x))
            return oracle.Result(*with_tangents(x[:3], along, mask, **options)), kept
        options |= {"mask": mask, "implementation": case.implementation}
        return with_gradients(_FUNCTIONS[case.function], x, **options), kept

    def spoiled(q, k, v):
        garbage = np.asarray(case.garbage or 0, q.dtype)
        pairs = (q, case.q_real), (k, case.kv_real), (v, case.kv_real)
        return tuple(np.where(real[..., None, None], tokens, garbage) for tokens, real in pairs)

    q, k, v = spoiled(*case.x[:3])
    return run, (case.x._replace(q=q, k=k, v=v), case.rule.mask(), traced)


_FUNCTIONS = {
    "attention": functools.partial(jm.attention, return_lse=True),
    "masked_scores": lambda q, k, _, **options: (jm.masked_scores(q, k, **options), None),
}


def judge(case, got, kept):
    exact, noises = _EXPECTED[case.function](case, kept)
    if needs_cuda(case.implementation) and case.x.q.dtype == np.float32:
        noises = jax.tree.map(lambda x: x * (noise.TERMS_ERROR / noise.FLOAT32_ERROR), noises)
    errors = []
    for name, results, rights, units in zip(got._fields, got, exact, noises, strict=True):
        if results is None or rights is None:
            continue
        if name != "dtables":
            results, rights, units = [results], [rights], [units]
        for result, right, unit in zip(results, rights, units, strict=True):
            errors.append(_compare(name, np.asarray(result), right, unit, _dtype_of(name, case)))
    return sorted(errors, reverse=True)


def _has_fast_tanh(case):
    return needs_cuda(case.implementation) and case.x.q.dtype.itemsize == 2


def _oracle_options(case, kept=None):
    names = "scale", "softcap", "bias", "score_fn", "sinks"
    options = {name: case.options[name] for name in names if name in case.options}
    if kept is not None:
        options["dropout"] = kept / (1 - case.options["dropout_rate"])
    return options


def _expected_attention(case, kept):
    x, visible, options = case.x, case.visible, _oracle_options(case, kept)
    exact = oracle.attention(*x[:3], visible, d_out=x.d_out, d_lse=x.d_lse, **options)
    is_fast = _has_fast_tanh(case)
    return exact, noise.of_attention(x, exact, visible, has_fast_tanh=is_fast, **options)


def _expected_scores(case, _):
    x, visible, is_fast = case.x, case.visible, _has_fast_tanh(case)
    scores = oracle.Scores(x.q, x.k, **_oracle_options(case))
    exact = scores.pull_back(np.where(visible, x.d_out.astype(np.float64), 0))
    noises = noise.of_scores(scores, exact, visible, x.d_out, x.q.dtype, has_fast_tanh=is_fast)
    filled = np.where(visible, exact.out, case.options.get("fill", -np.inf))
    return exact._replace(out=filled), noises


def _expected_tangents(case, kept):
    x, along, options = case.x, directions(case.x), _oracle_options(case, kept)
    exact = oracle.Result(*oracle.tangents(x[:3], along, case.visible, **options))
    is_fast = _has_fast_tanh(case)
    return exact, noise.of_tangents(x, along, exact, case.visible, has_fast_tanh=is_fast, **options)


_EXPECTED = {
    "attention": _expected_attention,
    "masked_scores": _expected_scores,
    "tangents": _expected_tangents,
}


def _dtype_of(name, case):
    if name == "dbias":
        return case.options["bias"].dtype
    is_like_operands = name in ("dq", "dk", "dv") or (
        name == "out" and case.function != "masked_scores"
    )
    return case.x.q.dtype if is_like_operands else np.dtype(np.float32)


def _compare(name, result, right, unit, dtype):
    if (result.shape, result.dtype) != (right.shape, dtype):
        details = f"as it is {result.dtype}{result.shape}, expected {dtype}{right.shape}"
        return Error(np.inf, name, details)
    result = result.astype(np.float64)
    with np.errstate(invalid="ignore", divide="ignore"):
        ratios = np.where(result == right, 0, abs(result - right) / (LIMIT * unit))
    ratios[np.isnan(ratios)] = np.inf
    worst = tuple(map(int, np.unravel_index(ratios.argmax(), ratios.shape)))
    details = (
        f"at {worst}, got {result[worst]:.6g}, expected {right[worst]:.6g} "
        f"+- {LIMIT * unit[worst]:.2g}; mean {ratios.mean():.2g}"
    )
    if len(wrong := np.argwhere(ratios > 1)):
        box = ", ".join(f"{axis.min()}:{axis.max() + 1}" for axis in wrong.T)
        details += f"; {len(wrong)} of {ratios.size} wrong, within [{box}] of {ratios.shape}"
    return Error(float(ratios[worst]), name, details)

"""Runs a backend forward and backward, and holds its results against the oracle's."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support import backends, data, oracle
from tests.support.compiling import quick_jit

not_interpreted, kernels_only = pytest.mark.not_interpreted, pytest.mark.kernels_only
tiled_only = pytest.mark.tiled_only

# With 16-bit inputs, the most that errors may be as multiples of dense attention's.
ERROR_RATIO = 2  # In the Frobenius norm.
WORST_ELEMENT_RATIO = 4  # So that one wrong row cannot hide among many right ones.


STATIC_OPTIONS = "implementation", "scale", "softcap", "dropout_rate", "reproducible"


def large(*values):
    return pytest.param(*values, marks=not_interpreted)


def for_a_gpu(*values):
    """A case that only the kernels treat differently from the others."""
    return pytest.param(*values, marks=[not_interpreted, kernels_only])


def with_gradients(attend, x, **options):
    """Runs `attend(q, k, v, **options)`, which gives the output and the lse, forward and backward.

    `bias`, `sinks` and the tables of `score_fn`, a `score_mods.ScoreMod`, get gradients too, as
    does a traced `scale`.
    """
    names = ["bias", "sinks", "score_fn", *["scale"] * isinstance(options.get("scale"), jax.Array)]
    learned = {name: options.pop(name) for name in names if name in options}

    def run(q, k, v, learned):
        if "score_fn" in learned:
            learned = learned | {"score_fn": learned["score_fn"].score_fn()}
        out, lse = attend(q, k, v, **learned, **options)
        return (out, None if x.d_lse is None else lse), lse

    (out, _), pull_back, lse = jax.vjp(run, *x[:3], learned, has_aux=True)
    *d_operands, d = pull_back((x.d_out, x.d_lse))
    dtables = d["score_fn"].tables if "score_fn" in d else None
    return oracle.Result(out, lse, *d_operands, *map(d.get, ("scale", "bias", "sinks")), dtables)


@functools.partial(quick_jit, static_argnames=STATIC_OPTIONS)
def _run(x, mask, **options):
    return with_gradients(jm.attention, x, mask=mask, return_lse=True, **options)


def with_tangents(operands, along, mask, score_fn=None, **options):
    """Those of the output and the lse. `score_fn` is a `score_mods.ScoreMod`."""
    options |= {"mask": mask, "score_fn": score_fn and score_fn.score_fn(), "return_lse": True}
    return jax.jvp(functools.partial(jm.attention, **options), operands, along)[1]


def directions(x):
    return tuple(data.normal(*a.shape, seed=n, dtype=a.dtype) for n, a in enumerate(x[:3]))


def dropout_pattern(shape, rate, rng, **options):
    """Which of `(*batch, heads, T, S)` pairs survive dropout, as the reference shows them."""
    *batch, heads, T, S = shape
    q, k = jnp.zeros((*batch, T, heads, 1)), jnp.zeros((*batch, S, 1, 1))
    options |= {"dropout_rate": rate, "dropout_rng": rng, "implementation": "reference"}
    return jm.attention_weights(q, k, **options) > 0


kept_pairs = quick_jit(dropout_pattern, static_argnums=(0, 1))


def for_the_oracle(rule, x, *, dropout_rate=0.0, dropout_rng=None, reproducible=False, **options):
    """Turns a rule and attention's options into the oracle's."""
    *batch, T, heads, _ = x.q.shape
    S = x.k.shape[-3]
    if dropout_rate:
        kept = kept_pairs((*batch, heads, T, S), dropout_rate, dropout_rng)
        options["dropout"] = np.asarray(kept) / (1 - dropout_rate)
    return options | {"visible": rule.visible(T, S, tuple(batch), heads)}


@dataclass(frozen=True)
class Backend:
    name: str | None
    dtype: np.dtype
    record_property: Callable

    @property
    def needs_cuda(self):
        return backends.needs_cuda(self.name)

    @property
    def is_dense(self):
        return backends.is_dense(self.name)

    def inputs(self, *lengths, **sizes):
        x = data.inputs(self.dtype, *lengths, **sizes)
        dim = max(x.k.shape[-1], x.v.shape[-1])
        if self.name and 128 < dim <= 256 and not backends.serves(self.name, self.dtype, dim):
            pytest.skip("such heads do not fit the card's shared memory")
        return x

    def attend(self, mask, **options):
        """A function of q, k and v that gives the output and the lse."""
        return functools.partial(
            jm.attention, mask=mask, return_lse=True, implementation=self.name, **options
        )

    def run(self, x, mask, **options):
        """Forward and backward, in one `jit` that traces the mask's arrays."""
        return jax.device_get(_run(x, mask, implementation=self.name, **options))

    def check(self, rule, x, **options):
        self.assert_accurate(self.run(x, rule.mask(), **options), rule, x, **options)

    def assert_accurate(self, got, rule, x, **options):
        """Judges those of `got`'s output, lse and gradients that are not None."""
        options = for_the_oracle(rule, x, **options)
        expect = functools.partial(
            oracle.attention, *x[:3], d_out=x.d_out, d_lse=x.d_lse, **options
        )
        dtype, exact = x.q.dtype, expect()
        dense = expect(round_to=dtype) if dtype.itemsize == 2 else None
        if got.lse is not None:
            may_use_tanh = "softcap" in options or "score_fn" in options
            _assert_lse(got.lse, exact.lse, is_capped=may_use_tanh and dense is not None)
        assert_score_gradients(got, exact, dtype, **options)

        live_queries, live_keys = _live_tokens(options["visible"], kv_heads=x.k.shape[-2])
        for name in ("out", "dq", "dk", "dv"):
            if getattr(got, name) is None:
                continue
            result, right = np.asarray(getattr(got, name)), getattr(exact, name)
            assert (result.shape, result.dtype) == (right.shape, dtype), name
            result = result.astype(np.float64)
            live = live_queries if name in ("out", "dq") else live_keys
            assert not np.where(live, 0, result).any(), f"{name} is not 0 for a hidden token"
            if dense is None:
                self._assert_like_float32(name, result, exact, 200 * np.finfo(dtype).eps)
            else:
                self._assert_like_dense(name, result, getattr(dense, name), right)

    def check_tangents(self, rule, x, along=None, *, real=True, float32_bound=0, **options):
        """The tokens that are not `real` hold NaN, and so do their tangents."""
        given = x[:3], along or directions(x)
        spoiled = jax.tree.map(lambda a: jnp.where(np.reshape(real, (-1, 1, 1)), a, np.nan), given)
        run = quick_jit(with_tangents, static_argnames=STATIC_OPTIONS)
        got = run(*spoiled, rule.mask(), implementation=self.name, **options)
        exact = oracle.tangents(*given, **for_the_oracle(rule, x, **options))
        bound = 0.01 if x.q.dtype.itemsize == 2 else float32_bound or 200 * np.finfo(np.float32).eps
        for name, result, right in zip(("d_out", "d_lse"), got, exact, strict=True):
            result = np.asarray(result, np.float64)
            error = float(np.linalg.norm(result - right) / np.linalg.norm(right))
            self.record_property(f"tangent_error[{self.name}, {x.q.dtype}]", error)
            assert error <= bound, f"{name} is {error:.1e} off"
            _assert_close(name, result, right, 2 * bound)

    def assert_gradients_within(self, bound, got, rule, x, **options):
        """Bounds the relative errors of dQ, dK and dV, in the Frobenius norm."""
        options = for_the_oracle(rule, x, **options)
        exact = oracle.attention(*x[:3], d_out=x.d_out, d_lse=x.d_lse, **options)
        for name in ("dq", "dk", "dv"):
            result, right = np.asarray(getattr(got, name), np.float64), getattr(exact, name)
            error = float(np.linalg.norm(result - right) / np.linalg.norm(right))
            self.record_property(f"{name}_error[{self.name}]", error)
            assert error <= bound, f"{name} is {error:.2%} off"

    def _assert_like_float32(self, name, result, exact, bound):
        """The kernels' two terms meet the bound in the norm, and the others in each element."""
        right = getattr(exact, name)
        if not (self.name and self.needs_cuda):
            _assert_close(name, result, right, bound)
            return
        is_zero = np.abs(right).max(initial=0) <= 1e-9
        _assert_close(name, result, right, 2 * bound)
        if not is_zero:
            error = float(np.linalg.norm(result - right) / np.linalg.norm(right))
            self.record_property(f"float32_error[{self.name}]", error)
            assert error <= bound, f"{name} is {error:.1e} off"

    def _assert_like_dense(self, name, result, dense, right):
        error, dense_error = np.abs(result - right), np.abs(dense - right)
        if dense_error.max(initial=0) < 1e-9:  # As with one key, whose weight is exactly 1.
            _assert_close(name, result, right, 1e-4)
            return
        ratio = float(np.linalg.norm(error) / np.linalg.norm(dense_error))
        self.record_property(f"error_ratio[{self.name or 'automatic'}]", ratio)
        assert ratio <= ERROR_RATIO, f"{name} has {ratio:.2f} times dense attention's error"
        worst = tuple(map(int, np.unravel_index(error.argmax(), error.shape)))
        assert error[worst] <= WORST_ELEMENT_RATIO * dense_error.max(), f"{name} at {worst}"


def assert_score_gradients(got, exact, dtype, *, bias=None, sinks=None, **_):
    """These are sums that may have too few elements to compare with dense attention's errors."""
    for name, primal in {"dbias": bias, "dsinks": sinks}.items():
        if (result := getattr(got, name)) is not None:
            assert result.dtype == primal.dtype, name
            assert_near(name, result, getattr(exact, name), dtype)
    for index, result in enumerate(got.dtables or ()):
        assert_near(f"the gradient of table {index}", result, exact.dtables[index], dtype)


def assert_near(name, result, right, operand_dtype):
    """Bounds the relative error by what the coarser of the two dtypes allows."""
    tolerance = 0.015 if 2 in (result.dtype.itemsize, np.dtype(operand_dtype).itemsize) else 1e-4
    assert result.shape == right.shape, name
    result = np.asarray(result, np.float64)
    _assert_close(name, result, right, 2 * tolerance)
    assert np.linalg.norm(result - right) <= tolerance * np.linalg.norm(right), name


def _live_tokens(visible, kv_heads):
    """Which queries see a key and which keys are seen, shaped to broadcast as the operands do."""
    queries, keys = visible.any(-1), visible.any(-2)
    if keys.shape[-2] > 1:
        keys = keys.reshape(*keys.shape[:-2], kv_heads, -1, keys.shape[-1]).any(-2)
    return queries.mT[..., None], keys.mT[..., None]


def _assert_close(name, result, right, tolerance):
    atol = tolerance * np.abs(right).max(initial=1)
    np.testing.assert_allclose(result, right, rtol=0, atol=atol, err_msg=name)


def _assert_lse(lse, right, is_capped):
    assert (lse.shape, lse.dtype) == (right.shape, jnp.float32)
    atol = 2e-3 if is_capped else 1e-4  # A GPU's own tanh has about 11 bits.
    np.testing.assert_allclose(lse, right, rtol=1e-5, atol=atol, err_msg="lse")

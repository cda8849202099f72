"""Runs a backend forward and backward, and holds its results against the oracle's."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests import data, oracle
from tests.compiling import quick_jit

not_interpreted = pytest.mark.not_interpreted

# With 16-bit inputs, the most that errors may be as multiples of dense attention's.
ERROR_RATIO = 2  # In the Frobenius norm.
WORST_ELEMENT_RATIO = 4  # So that one wrong row cannot hide among many right ones.


def with_gradients(attend, x):
    """Runs `attend(q, k, v)`, which gives the output and the lse, forward and backward."""
    if x.d_lse is None:
        out, pull_back, lse = jax.vjp(attend, x.q, x.k, x.v, has_aux=True)
        return oracle.Result(out, lse, *pull_back(x.d_out))
    (out, lse), pull_back = jax.vjp(attend, x.q, x.k, x.v)
    return oracle.Result(out, lse, *pull_back((x.d_out, x.d_lse)))


@functools.partial(quick_jit, static_argnames=("implementation", "scale", "softcap"))
def _run(x, mask, **options):
    return with_gradients(functools.partial(jm.attention, mask=mask, return_lse=True, **options), x)


@dataclass(frozen=True)
class Backend:
    name: str | None
    dtype: np.dtype
    record_property: Callable

    def inputs(self, *lengths, **sizes):
        return data.inputs(self.dtype, *lengths, **sizes)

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
        visible = rule.visible(x.q.shape[-3], x.k.shape[-3])
        expect = functools.partial(
            oracle.attention, *x[:3], visible, d_out=x.d_out, d_lse=x.d_lse, **options
        )
        dtype, exact = x.q.dtype, expect()
        dense = expect(round_to=dtype) if dtype.itemsize == 2 else None
        if got.lse is not None:
            _assert_lse(got.lse, exact.lse, is_capped="softcap" in options and dense is not None)

        live_queries, live_keys = _live_tokens(visible)
        for name in ("out", "dq", "dk", "dv"):
            if getattr(got, name) is None:
                continue
            result, right = np.asarray(getattr(got, name)), getattr(exact, name)
            assert (result.shape, result.dtype) == (right.shape, dtype), name
            result = result.astype(np.float64)
            live = live_queries if name in ("out", "dq") else live_keys
            assert not np.where(live, 0, result).any(), f"{name} is not 0 for a hidden token"
            if dense is None:
                _assert_close(name, result, right, 200 * np.finfo(dtype).eps)
            else:
                self._assert_like_dense(name, result, getattr(dense, name), right)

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


def _live_tokens(visible):
    """Which queries see a key and which keys are seen, shaped to broadcast as the operands do."""
    return (visible.any(axis).mT[..., None] for axis in (-1, -2))


def _assert_close(name, result, right, tolerance):
    atol = tolerance * np.abs(right).max(initial=1)
    np.testing.assert_allclose(result, right, rtol=0, atol=atol, err_msg=name)


def _assert_lse(lse, right, is_capped):
    assert (lse.shape, lse.dtype) == (right.shape, jnp.float32)
    atol = 2e-3 if is_capped else 1e-4  # A GPU's own tanh has about 11 bits.
    np.testing.assert_allclose(lse, right, rtol=1e-5, atol=atol, err_msg="lse")

"""Keeps JAX's debugging and checking switches from raising alarms about sound work."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
import jax.core

from jaxmask._src.core.derivatives import with_derivatives_of

_Function = TypeVar("_Function", bound=Callable[..., Any])
_checks_infs = jax.make_user_context(False)  # `jax_debug_infs`, outside `checked_by_results`.


def checked_by_results(function: _Function) -> _Function:
    """Shows `jax_debug_nans` and `jax_debug_infs` only what `function` gives.

    Hidden scores are `-inf`, and so is the residual of a query that sees nothing.
    """

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if not (jax.debug_nans.value or jax.debug_infs.value):
            return function(*args, **kwargs)
        with (
            _checks_infs(jax.debug_infs.value),
            jax.debug_nans(False),
            jax.debug_infs(False),
        ):
            results = function(*args, **kwargs)
        return jax.tree.map(lambda x: jax.lax.neg(jax.lax.neg(x)), results)

    return cast(_Function, checked)


def sealed(function: _Function) -> _Function:
    """Hides a function of arrays from `checkify`, and keeps its derivatives."""
    return cast(_Function, functools.wraps(function)(with_derivatives_of(function, function)))


def with_hidden_residuals(function: _Function) -> _Function:
    """They may be -inf, which `jax_debug_infs` reports where they leave a `jit` or a `scan`."""
    if not _checks_infs.value or jax.config.values["jax_disable_jit"]:
        return function
    return cast(_Function, jax.checkpoint(sealed(function)))


@contextlib.contextmanager
def at_once() -> Iterator[None]:
    """Works on what is not traced there and then, even under `jit` or a transfer guard."""
    with jax.core.eval_context(), jax.transfer_guard("allow"):
        yield


def with_own_transfers(function: _Function) -> _Function:
    """For code that makes small arrays outside `jit`, which a transfer guard would refuse."""
    return cast(_Function, jax.transfer_guard("allow")(function))

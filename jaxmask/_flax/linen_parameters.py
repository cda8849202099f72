"""Lets a `score_fn` use Linen modules, which make their parameters when they are first called."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxmask._arrays import accumulator_dtype


def make(module: Any, score_fn: Any, dtype: DTypeLike) -> None:
    """Calls `score_fn` during `init`, as what its own trace made would leak out as tracers."""
    if not (callable(score_fn) and module.is_initializing()):
        return
    from flax import errors  # Loaded by now, as a module was passed.

    def count_after_a_call() -> int:
        with contextlib.suppress(IndexError):  # Its tables may be empty.
            score_fn(jnp.zeros((), accumulator_dtype(dtype)), *[jnp.zeros((), jnp.int32)] * 4)
        return len(jax.tree.leaves(module.variables.get("params")))

    first = count_after_a_call()
    with contextlib.suppress(errors.NameInUseError):
        if count_after_a_call() == first:
            return
    raise TypeError(
        "score_fn makes a new parameter or module in every call: expected it to use those that "
        "are made outside it, or to be a module itself."
    )

"""Lets jaxmask run in programs that forbid implicit promotion in their own code."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def default_promotion() -> Iterator[None]:
    """NumPy's broadcasting and JAX's standard dtypes, which the index arithmetic is written for.

    It decorates the places where tracing enters that arithmetic. A user's functions are traced
    outside them, under the user's own rules.
    """
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield

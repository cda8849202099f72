"""What more than one peer needs."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from benchmarks.cases import Case
from benchmarks.contender import CannotRun


def require_16_bits(case: Case) -> None:
    if case.dtype == "float32":
        raise CannotRun("has no float32")


def dense_mask(case: Case) -> Bool[Array, "1 1 T T"]:
    """One mask for the whole batch: rows differ only in their lengths, which are passed apart."""
    tokens, longest = jnp.arange(case.tokens), jnp.asarray(case.row_lengths().argmax())
    return case.visible(longest, tokens[:, None], tokens)[None, None]

"""What more than one peer needs."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool

from benchmarks.cases import Case
from benchmarks.contender import CannotRun


def require_16_bits(case: Case) -> None:
    if case.dtype == "float32":
        raise CannotRun("has no float32")


def require_no(case: Case, *fields: str, why: str = "has no") -> None:
    for field in fields:
        if getattr(case, field):
            raise CannotRun(f"{why} {field}")


def as_bias(case: Case, learned: Any, arange: Any = jnp.arange) -> Any:
    """The bias or the table as `(1, heads, T, S)`, for JAX or torch."""
    heads, queries, keys = (arange(n) for n in (case.heads, case.queries, case.kv_tokens))
    if case.table:
        learned = case.added(learned, heads[:, None, None], queries[:, None], keys)
    return learned[None]


def dense_mask(case: Case) -> Bool[Array, "1 1 T T"]:
    """One mask for the whole batch: rows differ only in their lengths, which are passed apart."""
    tokens, longest = jnp.arange(case.tokens), jnp.asarray(case.row_lengths().argmax())
    return case.visible(longest, tokens[:, None], tokens)[None, None]

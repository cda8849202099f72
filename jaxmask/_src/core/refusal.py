"""What goes wrong for some rows raises if it can be seen, and flags them where tracing hides it."""

from collections.abc import Callable

from jaxtyping import Array, Bool

from jaxmask._src.core.arrays import is_traced


def refused(rows: Bool[Array, "*batch"], message: Callable[[], str]) -> Bool[Array, "*batch"]:
    """The same rows, which the caller must flag."""
    if not is_traced(rows) and rows.any():
        raise ValueError(message())
    return rows

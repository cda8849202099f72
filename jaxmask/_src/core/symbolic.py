"""Sizes may be symbolic, as in `jax.export`. Most comparisons of those cannot be decided."""

from typing import Any

import jax


def is_symbolic(*sizes: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def exceeds(size: Any, limit: Any) -> bool:
    """Whether that is known."""
    return not is_symbolic(size, limit) and size > limit


def at_most(size: Any, limit: Any) -> bool:
    """Whether that is known."""
    return not is_symbolic(size, limit) and size <= limit


def least(size: Any, bound: Any) -> Any:
    """The smaller of the two, or `bound` where that is not known."""
    return size if at_most(size, bound) else bound

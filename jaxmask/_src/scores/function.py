"""Traces a `score_fn`, and settles what its `i` and `j` count."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmask._src.core.arrays import accumulator_dtype
from jaxmask._src.core.sizes import Sizes
from jaxmask._src.scores.score_mod import PositionPair, ScoreFunction
from jaxmask._src.tracing.functions import trace
from jaxmask._src.tracing.lookups import By, checked_by

ScoreFn = Callable[[Array, Array, Array, Array, Array], Array]


def score_fn(fn: ScoreFn, by: By | None = None) -> "Counted":
    """`fn` as a `score_fn`, with what `i` and `j` are where a cache or `valid` makes that matter.

    Args:
        fn: A function of `(s, b, h, i, j)`.
        by: `"position"` counts the real tokens, and `"index"` all of them, padding included. None
            is positions, as for a bare function, but raises there if `fn` looks an array up by
            `i` or `j` alone.

    >>> import jaxmask as jm
    >>> gate, zeros = jnp.log(jnp.array([9.0, 1.0, 3.0])), jnp.zeros((3, 1, 1))
    >>> gated = jm.score_fn(lambda s, b, h, i, j: s + gate[j], by="index")
    >>> v, cache = jnp.arange(3.0).reshape(3, 1, 1), jm.KVCache.empty((), 4, 1, 1, jnp.float32)
    >>> print(cache.attend(zeros, zeros, v, None, [0, 1, 1], score_fn=gated)[0].ravel().round(2))
    [0.   1.75 1.75]
    """
    if not callable(fn):
        raise TypeError(f"score_fn: fn must be a function, got {type(fn).__name__}.")
    return Counted(fn, checked_by("score_fn", by))


@dataclass(frozen=True)
class Counted:
    fn: ScoreFn
    by: By | None

    def __call__(self, score: Array, b: Array, h: Array, i: Array, j: Array) -> Array:
        if self.by and (call := current_call()) and call.by not in (None, self.by):
            raise ValueError(
                f"score_fn holds a function that goes by {self.by}, inside one that goes by "
                f"{call.by}: expected one for both. Wrap the outer one in "
                f'jaxmask.score_fn(fn, by="{self.by}").'
            )
        return self.fn(score, b, h, i, j)


class Renumbered(NamedTuple):
    """A `score_fn` that gets these numbers as `i` and `j`, in place of the call's own indices."""

    score_fn: Any
    numbers: PositionPair
    skips_padding: tuple[bool, bool]  # Whether a query's, or a key's, position is not its index.
    has_empty_slots: bool


@dataclass(frozen=True)
class TracedCall:
    """What a function inside the `score_fn` that is being traced may need to know."""

    heads: int
    offset: int  # What to add to `i` to line the queries up with the keys, as masks do.
    by: By | None  # None where positions and indices are the same.
    _arguments: tuple[int, ...] = field(default=(), compare=False)

    def gave(self, **values: Any) -> bool:
        """Whether these are the function's arguments of the same names, untouched."""
        return all(self._arguments["sbhij".index(name)] == id(x) for name, x in values.items())


# JAX keeps the traces of branches and checkpoints. They depend on this, so it must know of it.
_call = jax.make_user_context(None)


def current_call() -> TracedCall | None:
    return _call.value


def counts_by(score_fn: Any) -> By | None:
    return score_fn.by if isinstance(score_fn, Counted | ScoreFunction) else None


def for_call(score_fn: Any, query: Any, sizes: Sizes) -> ScoreFunction:
    ranges = {name: (0, n) for name, n in zip("bhij", (sizes.batch, *sizes[1:]), strict=True)}
    if not isinstance(score_fn, Renumbered):
        call = TracedCall(sizes.heads, sizes.kv_len - sizes.q_len, None)
        function = _traced(score_fn, query.dtype, call)
    else:
        function = for_renumbering(score_fn.score_fn, query.dtype, sizes.heads)
        function = replace(function, positions=score_fn.numbers)
        for name, given, skips in zip("ij", score_fn.numbers, score_fn.skips_padding, strict=True):
            if skips and function.by is None and name in function.lookups.alone:
                raise ValueError(
                    f"score_fn looks an array up by {name}, but with a cache or valid=, a token's "
                    "position may not be its index: expected jaxmask.score_fn(fn, by=...). Pass "
                    '"index" if the array has entries for padding too, and "position" if not.'
                )
            if given is not None or score_fn.has_empty_slots:
                del ranges[name]  # `PositionedCall` has checked its values.
    if 0 not in sizes.shape:
        function.lookups.require_within("score_fn", ranges)
    return function


def for_renumbering(score_fn: Any, dtype: Any, heads: int) -> ScoreFunction:
    """The numbers that it will get need no offset."""
    return _traced(score_fn, dtype, TracedCall(heads, 0, counts_by(score_fn) or "position"))


def _traced(score_fn: Any, dtype: Any, call: TracedCall) -> ScoreFunction:
    if isinstance(score_fn, ScoreFunction):
        return score_fn

    def within(*arguments: Any) -> contextlib.AbstractContextManager[Any]:
        return _call(replace(call, _arguments=tuple(map(id, arguments))))

    score = accumulator_dtype(jax.dtypes.canonicalize_dtype(dtype))
    dtypes = {"s": score} | dict.fromkeys("bhij", jnp.int32)
    program, captured, lookups = trace("score_fn", score_fn, dtypes, within)
    if not jnp.issubdtype(dtype := program.outputs[0].dtype, jnp.floating):
        raise TypeError(f"score_fn must return a float, got {dtype}. For a mask, use from_fn().")
    return ScoreFunction(program, captured, lookups, counts_by(score_fn))

"""Turns a hand-written forward and backward pass into a backend that JAX can transform."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxmask._backends.interface import (
    Key,
    Output,
    PerQuery,
    Query,
    Scoring,
    Value,
    without_padding,
)
from jaxmask._planning.plan import Visibility


class Upstream(NamedTuple):
    """What the backward pass needs of the output. `d_scores = weights * (d_weights - delta)`."""

    d_out: Output
    lse: PerQuery  # Zero for a query that sees nothing.
    delta: PerQuery


Forward: TypeAlias = Callable[[Query, Key, Value, Visibility, Scoring], tuple[Output, PerQuery]]
Backward: TypeAlias = Callable[
    [Query, Key, Value, Visibility, Scoring, Upstream], tuple[Query, Key, Value]
]


class Passes(NamedTuple):
    forward: Forward
    backward: Backward


def on_cuda_else(cuda: Passes, default: Passes) -> Passes:
    """Leaves the choice to lowering: tracing cannot tell that a `jit` is bound for the CPU."""

    def choose(first: Callable[..., Any], second: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: lax.platform_dependent(*args, cuda=first, default=second)

    return Passes(choose(cuda.forward, default.forward), choose(cuda.backward, default.backward))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(
    passes: Passes, query: Query, key: Key, value: Value, visibility: Visibility, scoring: Scoring
) -> tuple[Output, PerQuery]:
    return _forward(passes, query, key, value, visibility, scoring)[0]


def _forward(
    passes: Passes, query: Query, key: Key, value: Value, visibility: Visibility, scoring: Scoring
) -> tuple[tuple[Output, PerQuery], Any]:
    # Padding in queries and keys only reaches scores here, and the mask replaces those.
    value = without_padding(value, visibility.by_key)
    out, lse = _vmap_as_batch(passes.forward)(query, key, value, visibility, scoring)
    return (out, lse), (query, key, value, visibility, scoring, out, lse)


def _backward(passes: Passes, residuals: Any, cotangents: tuple[Output, PerQuery]) -> Any:
    query, key, value, visibility, scoring, out, lse = residuals
    d_out, d_lse = cotangents
    sees_nothing = lse == -jnp.inf
    delta = (out.astype(lse.dtype) * d_out.astype(lse.dtype)).sum(-1) - d_lse
    upstream = Upstream(d_out, jnp.where(sees_nothing, 0, lse), jnp.where(sees_nothing, 0, delta))
    query = without_padding(query, visibility.by_query)
    key = without_padding(key, visibility.by_key)
    gradients = _vmap_as_batch(passes.backward)(query, key, value, visibility, scoring, upstream)
    return *gradients, None, None


attend.defvjp(_forward, _backward)


def _vmap_as_batch(run_pass: Callable[..., Any]) -> Callable[..., Any]:
    """Under `vmap`, folds the mapped axis into the batch.

    JAX's own rule would run every sequence for as many steps as the longest, and cannot map a
    kernel that adds into a buffer.
    """
    folded = jax.custom_batching.custom_vmap(run_pass)

    @folded.def_vmap
    def _(size: int, is_mapped: list[Any], *args: Any) -> tuple[Any, Any]:
        batch = args[0].shape[1 if is_mapped[0] else 0]

        def fold(x: Array, mapped: bool, *, may_share: bool) -> Array:
            if not mapped and may_share and len(x) == 1:
                return x
            rest = x.shape[2 if mapped else 1 :]
            return jnp.broadcast_to(x, (size, batch, *rest)).reshape(size * batch, *rest)

        def fold_argument(argument: Any, mapped: Any) -> Any:
            may_share = isinstance(argument, Visibility | Scoring)
            return jax.tree.map(functools.partial(fold, may_share=may_share), argument, mapped)

        results = folded(*map(fold_argument, args, is_mapped))
        results = jax.tree.map(lambda x: x.reshape(size, batch, *x.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return folded

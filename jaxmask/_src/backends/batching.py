"""Runs a backend's passes under `vmap`."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmask._src.backends.protocol import BackwardArgs, Inputs, Passes, Scores
from jaxmask._src.backends.stored import Stored
from jaxmask._src.core.arrays import default_promotion
from jaxmask._src.core.mesh import unvarying
from jaxmask._src.planning.visibility import Visibility
from jaxmask._src.scores.scoring import Scoring


def vmap_as_batch(passes: Passes, folded: Passes | None = None) -> Passes:
    """Under `vmap`, folds the mapped axis into the batch, and runs `folded` or the same passes.

    JAX's own rule would run every sequence for as many steps as the longest, and cannot map a
    kernel that adds into a buffer.
    """
    both = passes, folded or passes

    def score(fill: float, inputs: Inputs) -> Scores:
        return _folding(*(functools.partial(x.score, fill) for x in both))(inputs)

    forward, backward, tangent = map(_folding, *(x[:3] for x in both))
    return passes._replace(forward=forward, backward=backward, tangent=tangent, score=score)


def _folding(run_pass: Callable[..., Any], run_folded: Callable[..., Any]) -> Callable[..., Any]:
    @jax.custom_batching.custom_vmap
    @jax.jit  # It keeps the pass's constants, which a mapped `cond` would otherwise map too.
    @default_promotion()
    def mappable(*args: Any) -> Any:
        return run_pass(*unvarying(args))

    @mappable.def_vmap
    def _(size: int, is_mapped: list[Any], *args: Any) -> tuple[Any, Any]:
        (inputs, *saved), (inputs_mapped, *saved_mapped) = args, is_mapped
        batch = inputs.query.shape[1 if inputs_mapped.query else 0]

        def fold(x: Array, mapped: bool, *, may_share: bool) -> Array:
            if not mapped and may_share and x.shape[0] == 1:
                return x
            rest = x.shape[2 if mapped else 1 :]
            return jnp.broadcast_to(x, (size, batch, *rest)).reshape(size * batch, *rest)

        def fold_argument(argument: Any, mapped: Any) -> Any:
            if isinstance(argument, Stored) and argument.page_table is not None:
                table = fold(argument.page_table, mapped.page_table, may_share=False)
                return _with_one_pool(replace(argument, page_table=table), mapped, size)
            may_share = isinstance(argument, Visibility | Scoring)
            return jax.tree.map(functools.partial(fold, may_share=may_share), argument, mapped)

        def share_again(gradient: Array, like: Array, mapped: bool) -> Array:
            return gradient.sum(1, keepdims=True) if like.shape[int(mapped)] == 1 else gradient

        folded = Inputs._make(map(fold_argument, inputs, inputs_mapped))
        results = _folding(run_folded, run_folded)(folded, *map(fold_argument, saved, saved_mapped))
        results = jax.tree.map(lambda x: x.reshape(size, batch, *x.shape[1:]), results)
        if saved and isinstance(saved[0], BackwardArgs):
            *gradients, more = results
            more = jax.tree.map(share_again, more, saved[0].wanted, saved_mapped[0].wanted)
            results = *gradients, more
        return results, jax.tree.map(lambda _: True, results)

    return mappable


def _with_one_pool(stored: Stored, mapped: Any, size: int) -> Stored:
    """Joins the pools, if they are mapped. The table is folded already."""
    if not (mapped.data or mapped.scales):
        return stored

    def joined(x: Array, is_mapped: bool) -> Array:
        whole = x if is_mapped else jnp.broadcast_to(x, (size, *x.shape))
        return whole.reshape(-1, *whole.shape[2:])

    data, scales = jax.tree.map(joined, (stored.data, stored.scales), (mapped.data, mapped.scales))
    table: Any = stored.page_table
    pages, pool = len(data) // size, jnp.arange(size, dtype=jnp.int32).repeat(len(table) // size)
    table = jnp.where(table < 0, -1, table.clip(max=pages - 1) + pages * pool[:, None])
    return Stored(data, scales, table, stored.dtype)

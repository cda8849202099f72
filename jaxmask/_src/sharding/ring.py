"""Brings each shard of queries together with the shards of keys that its mask can reach.

The keys travel from device to device, with their values and all else that is stored for each key.
In the backward pass their gradients travel with them, and then go home.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jaxmask._src.backends.protocol import Inputs
from jaxmask._src.core.mesh import AxisNames
from jaxmask._src.sharding.blocks import Block
from jaxmask._src.sharding.dims import Dims
from jaxmask._src.sharding.split import Split
from jaxmask._src.terms.terms import band

# `visit(totals, block, *arguments)` gives the totals with the block's share.
Visit: TypeAlias = Callable[..., Any]


class Ring(NamedTuple):
    split: Split
    dims: tuple[Any, ...]
    arguments: tuple[Inputs, *tuple[Any, ...]]  # Of a pass, as this device holds them.

    def fold(self, visit: Visit, totals: Any, dims: Any) -> Any:
        """Visits every block of this device. The `totals` for each key must start at zero."""
        for first, step, count in self._legs():
            totals = self._travel(visit, totals, dims, first, step, count)
        return totals

    def _legs(self) -> list[tuple[int, int, int]]:
        """Runs of shards, counted from the own one: the first, the step to the next, how many."""
        if not (self.split.queries and self.split.keys):
            return [(0, 0, 1)]
        shards, (q_len, kv_len) = lax.axis_size(self.split.keys), self._lengths
        low, high = band(self.arguments[0].visibility.by_query)
        distances = [0] + [
            theirs - mine
            for mine in range(shards)
            for theirs in range(shards)
            if low < (theirs + 1) * kv_len - mine * q_len
            and high > theirs * kv_len - (mine + 1) * q_len
        ]
        behind, ahead = -min(distances), max(distances)
        if behind + ahead + 1 >= shards:
            return [(0, -1, shards)]
        return [leg for leg in [(0, 0, 1), (-1, -1, behind), (1, 1, ahead)] if leg[2]]

    def _travel(
        self, visit: Visit, totals: Any, dims: Any, first: int, step: int, count: int
    ) -> Any:
        def stop(carry: tuple[Any, Any], distance: Array | int) -> tuple[tuple[Any, Any], None]:
            arguments, totals = carry
            following = self._fetch(arguments, self.dims, step)  # Can overlap with the visit.
            totals = self._visit(visit, totals, arguments, distance)
            return (following, self._fetch(totals, dims, step)), None

        at_home = totals
        totals = jax.tree.map(lambda d, x: jnp.zeros_like(x) if _travels(d) else x, dims, totals)
        carry, last = (self._fetch(self.arguments, self.dims, first), totals), first
        if count > 1:
            last += step * (count - 1)
            carry, _ = lax.scan(stop, carry, jnp.arange(first, last, step, dtype=jnp.int32))
        totals = self._fetch(self._visit(visit, carry[1], carry[0], last), dims, -last)
        return jax.tree.map(lambda d, x, y: x + y if _travels(d) else x, dims, totals, at_home)

    def _fetch(self, tree: Any, dims: Any, distance: int) -> Any:
        """Replaces what is stored for each key by that of the device `distance` further on."""
        if distance == 0:
            return tree
        axes, numbers = _numbered_as_in_the_mesh(self.split.keys)
        routes = list(zip(np.roll(numbers, -distance).tolist(), numbers.tolist(), strict=True))
        return jax.tree.map(
            lambda d, x: lax.ppermute(x, axes, routes) if _travels(d) else x, dims, tree
        )

    def _visit(self, visit: Visit, totals: Any, arguments: Any, distance: Array | int) -> Any:
        (q_len, kv_len), (queries, keys) = self._lengths, self.split[-2:]
        mine, theirs = (lax.axis_index(axes) if axes else jnp.int32(0) for axes in (queries, keys))
        theirs = (theirs + distance) % lax.axis_size(keys)
        # Shards that have come round from the far end are hidden, so any lead is right for them.
        is_known = isinstance(distance, int) and queries == keys and q_len == kv_len
        is_known = is_known and self._legs()[0][2] == 1
        lead: Any = distance * kv_len if is_known else None
        block = Block(mine * q_len, theirs * kv_len, q_len, kv_len, lead)
        inputs, *saved = jax.tree.map(
            lambda d, x: block.pairs(x) if has_all_keys(d) else x, self.dims, arguments
        )
        visibility, scoring = block.visibility(inputs.visibility), inputs.scoring
        inputs = inputs._replace(visibility=visibility, scoring=scoring and block.scoring(scoring))
        return visit(totals, block, inputs, *saved)

    @property
    def _lengths(self) -> tuple[int, int]:
        return self.arguments[0].query.shape[1], self.arguments[0].key.shape[1]


def _numbered_as_in_the_mesh(axes: AxisNames) -> tuple[AxisNames, Int[np.ndarray, "shards"]]:
    """`ppermute` numbers devices by the order of axes in the mesh, and a spec by its own order."""
    in_mesh = tuple(x for x in jax.sharding.get_abstract_mesh().axis_names if x in axes) or axes
    numbers = np.arange(lax.axis_size(axes)).reshape([lax.axis_size(axis) for axis in in_mesh])
    return in_mesh, numbers.transpose([in_mesh.index(axis) for axis in axes]).ravel()


def _travels(dims: Dims) -> bool:
    return "keys" in dims.names


def has_all_keys(dims: Dims) -> bool:
    return "all_keys" in dims.names

"""`Split`: which axes of a mesh divide which dims of a call."""

import math
from typing import Any, NamedTuple

from jax.sharding import PartitionSpec

from jaxmask._src.core.mesh import AxisNames, axes_of, explicit_axes
from jaxmask._src.sharding.dims import Dims


class Split(NamedTuple):
    batch: AxisNames
    heads: AxisNames
    kv_heads: AxisNames  # The first few of `heads`: those that the key heads suffice for.
    queries: AxisNames
    keys: AxisNames  # The same as `queries`, or one of the two is empty.

    @classmethod
    def of(cls, query: Any, key: Any) -> "Split":
        """Follows the query, and the key where the query is whole. Both have a `NamedSharding`."""
        sizes, taken = query.sharding.mesh.shape, set[str]()
        q, k = (axes_of(x.sharding.spec, x.ndim) for x in (query, key))

        def dividing(axes: AxisNames, size: int) -> AxisNames:
            while axes and (size == 0 or size % math.prod(sizes[axis] for axis in axes)):
                axes = axes[:-1]
            return axes

        def take(axes: AxisNames, size: int) -> AxisNames:
            axes = dividing(tuple(a for a in axes if a not in taken and sizes[a] > 1), size)
            taken.update(axes)
            return axes

        queries = take(q[-3], query.shape[-3])
        heads = take(q[-2], query.shape[-2])
        batch = take(sum(q[:-3], ()) or sum(k[:-3], ()), math.prod(query.shape[:-3]))
        heads = heads or take(k[-2], query.shape[-2])
        if queries:
            keys = queries if dividing(queries, key.shape[-3]) == queries else ()
        else:
            keys = take(k[-3], key.shape[-3])
        return cls(batch, heads, dividing(heads, key.shape[-2]), queries, keys)

    def axes(self, dims: Dims) -> list[AxisNames]:
        return [getattr(self, name or "", ()) for name in dims.names]

    def spec(self, dims: Dims) -> PartitionSpec:
        return PartitionSpec(*(axes or None for axes in self.axes(dims)))

    def sharing(self, dims: Dims) -> AxisNames:
        """The axes along which shards have the same array, and so each a share of its gradient."""
        used = sum(self.axes(dims), ())
        return tuple(axis for axis in dict.fromkeys(sum(self, ())) if axis not in used)


def spec_of_result(query: Any, key: Any, of_pairs: bool = False) -> PartitionSpec:
    """On Explicit axes, as `Split.of` takes them. Scores and weights are results `of_pairs`."""
    *batch, queries, heads = following(query, key)
    return PartitionSpec(*batch, *((heads, queries) if of_pairs else (queries, heads)))


def following(x: Any, other: Any) -> list[AxisNames | None]:
    """The axes of an operand's batch, tokens and heads. Whole batches and heads follow `other`."""
    own, others = (explicit_axes(operand)[:-1] for operand in (x, other))
    taken, others[-2] = set(sum(own, ())), ()
    free = (tuple(axis for axis in axes if axis not in taken) for axes in others)
    return [mine or theirs or None for mine, theirs in zip(own, free, strict=True)]

"""A mask bound to one call's sizes, with whatever tile work was done ahead."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import jax
from jax.sharding import PartitionSpec

from jaxmask._device import default_device
from jaxmask._masks.base import Mask, Reach, method_repr
from jaxmask._masks.frame import Frame, Sizes
from jaxmask._masks.selection import Selection
from jaxmask._masks.sizing import spec_of
from jaxmask._masks.terms import Span, Term, is_regular
from jaxmask._mesh import mesh_of, no_mesh, with_auto_axes
from jaxmask._planning.tile_shapes import LONG, Kind, TileShape, shapes_for
from jaxmask._planning.walk import Walk, make_walk
from jaxmask._pytree import pytree, static


@pytree
class Visibility:
    """All that a backend knows of a mask. Every array leads with the flattened batch, or 1."""

    by_query: Term
    by_key: Term
    walks: dict[TileShape, Walk]
    q_len: int = static()
    kv_len: int = static()

    @property
    def is_same_for_all_heads(self) -> bool:
        return all(x.shape[1] == 1 for x in jax.tree.leaves(self.by_query))

    def kind(self, group: int, plain: bool) -> Kind:
        """For a call with `group` query heads to a key head, and perhaps `plain` scores."""
        low, high = self.by_query.band if isinstance(self.by_query, Span) else (0, 0)
        is_long = min(high - low + 1, self.kv_len) >= LONG
        return Kind(
            group if self.is_same_for_all_heads else 1, is_long, plain and is_regular(self.by_query)
        )

    def walk(self, shape: TileShape) -> Walk:
        if shape in self.walks:
            return self.walks[shape]
        if shape.by_key:
            return make_walk(self.by_key, self.kv_len, self.q_len, shape)
        return make_walk(self.by_query, self.q_len, self.kv_len, shape)


@pytree
class Plan(Mask):
    """A mask with its tile work done for fixed lengths; see `Mask.plan`.

    It is accepted wherever a mask is. Combined with another mask, it is planned anew.
    """

    _mask: Mask
    _visibility: Visibility

    def _term(self, frame: Frame) -> Term:
        self._require_lengths(frame.queries.count, frame.keys.count)
        return self._mask._term(frame)

    def _shapes(self) -> Iterator[tuple[int, ...]]:
        return self._mask._shapes()

    def _select(self, selection: Selection) -> Mask:
        return self._mask._select(selection)

    def _reach(self) -> Reach:
        return self._mask._reach()

    def _require_lengths(self, q_len: int, kv_len: int) -> None:
        planned = self._visibility
        if (q_len, kv_len) != (planned.q_len, planned.kv_len):
            raise ValueError(
                f"mask was planned for {planned.q_len} queries and {planned.kv_len} keys, but is "
                f"used with {q_len} queries and {kv_len} keys."
            )

    def __repr__(self) -> str:
        return method_repr(self._mask, "plan", self._visibility.q_len, self._visibility.kv_len)


def bind(mask: Mask, sizes: Sizes) -> Visibility:
    """Checks `mask` against a call's sizes and translates it, reusing a plan's work if it can."""

    def translate() -> tuple[Term, Term]:
        return mask._term(Frame.of(sizes, by_key=False)), mask._term(Frame.of(sizes, by_key=True))

    if isinstance(mask, Plan):
        planned = mask._visibility
        needed, ready = jax.eval_shape(translate), (planned.by_query, planned.by_key)
        if [x.shape for x in jax.tree.leaves(needed)] == [x.shape for x in jax.tree.leaves(ready)]:
            return planned
    return Visibility(*translate(), {}, sizes.q_len, sizes.kv_len)


def make_plan(mask: Mask, sizes: Sizes) -> Plan:
    if isinstance(mask, Plan):
        mask._require_lengths(sizes.q_len, sizes.kv_len)
        mask = mask._mask
    where = {"platform": default_device().platform, "on_a_mesh": mesh_of(mask).size > 1}
    plan = functools.partial(_plan_ahead, sizes=sizes, **where)

    def specs() -> Visibility:
        (batch, *_, heads), bare = spec_of(mask, sizes), jax.tree.map(_without_sharding, mask)
        with no_mesh():
            shapes = jax.eval_shape(plan, bare)
        return jax.tree.map(
            lambda x: PartitionSpec(
                *(a if n > 1 else None for a, n in zip((batch, heads), x.shape, strict=False))
            ),
            shapes,
        )

    return Plan(mask, with_auto_axes(plan, mask, like=specs))


def _without_sharding(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


@functools.partial(jax.jit, static_argnames=("sizes", "platform", "on_a_mesh"))
def _plan_ahead(mask: Mask, sizes: Sizes, platform: str, on_a_mesh: bool) -> Visibility:
    # The heads are not known yet, so every shape is planned; `jit` drops the unused ones.
    visibility = bind(mask, sizes)
    kinds = [visibility.kind(n, plain=plain) for n in (1, 2, 3, 4) for plain in (True, False)]
    shapes = shapes_for(platform, sizes.q_len, sizes.kv_len, kinds) if 0 not in sizes.shape else ()
    if on_a_mesh and not visibility.is_same_for_all_heads:
        shapes = [shape for shape in shapes if shape.heads == 1]  # Others would join shards.
    return replace(visibility, walks={shape: visibility.walk(shape) for shape in shapes})

"""A mask bound to one call's sizes, with whatever tile work was done ahead."""

import functools
from dataclasses import replace

import jax
from jax.sharding import PartitionSpec

from jaxmask._src.backends import registry
from jaxmask._src.core.arrays import default_promotion
from jaxmask._src.core.device import default_device
from jaxmask._src.core.mesh import mesh_of, no_mesh, with_auto_axes
from jaxmask._src.core.modes import sealed
from jaxmask._src.core.pytree import pytree
from jaxmask._src.core.sizes import Sizes
from jaxmask._src.masks import arguments
from jaxmask._src.masks.base import Batch, Mask, Reach
from jaxmask._src.masks.combinations import Everything
from jaxmask._src.masks.context import MaskContext
from jaxmask._src.masks.printing import method_repr
from jaxmask._src.masks.selection import Selection
from jaxmask._src.masks.sizing import require_one_reading, spec_of
from jaxmask._src.planning.visibility import Visibility
from jaxmask._src.terms.terms import Term


@pytree
class Plan(Mask):
    """A mask with its tile work done for fixed lengths; see `Mask.plan`.

    It is accepted wherever a mask is. Combined with another mask, it is planned anew.
    """

    _mask: Mask
    _visibility: Visibility

    def _term(self, context: MaskContext) -> Term:
        self._require_lengths(context.queries.count, context.keys.count)
        return self._mask._term(context)

    def _select(self, selection: Selection) -> Mask:
        return self._mask._select(selection)

    def _reach(self, first: int) -> Reach:
        return self._mask._reach(first)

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
        return mask._term(MaskContext.of(sizes)), mask._term(MaskContext.of(sizes, by_key=True))

    if isinstance(mask, Plan):
        planned = mask._visibility
        needed, ready = jax.eval_shape(translate), (planned.by_query, planned.by_key)
        if [x.shape for x in jax.tree.leaves(needed)] == [x.shape for x in jax.tree.leaves(ready)]:
            return planned
    hides_nothing = isinstance(mask, Everything)
    return Visibility(*translate(), (), sizes.q_len, sizes.kv_len, hides_nothing=hides_nothing)


@default_promotion()
def make_plan(mask: Mask, T: int, S: int, batch: Batch | None, heads: int | None) -> Plan:
    sizes = arguments.sizes(mask._shape(), T, S, batch, heads)
    require_one_reading(mask, sizes)
    mask._require_room_for_bits(sizes)
    if isinstance(mask, Plan):
        mask._require_lengths(sizes.q_len, sizes.kv_len)
        mask = mask._mask
    where = {"platform": default_device().platform, "on_a_mesh": mesh_of(mask).size > 1}
    plan = functools.partial(_plan_ahead, sizes=sizes, **where)

    def specs() -> Visibility:
        batch, *_, heads = spec_of(mask, sizes)
        bare = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), mask)
        with no_mesh():
            shapes = jax.eval_shape(plan, bare)
        return jax.tree.map(
            lambda x: PartitionSpec(
                *(a if n > 1 else None for a, n in zip((batch, heads), x.shape, strict=False))
            ),
            shapes,
        )

    return Plan(mask, with_auto_axes(plan, mask, like=specs))


@functools.partial(jax.jit, static_argnames=("sizes", "platform", "on_a_mesh"))
def _plan_ahead(mask: Mask, sizes: Sizes, platform: str, on_a_mesh: bool) -> Visibility:
    # The heads are not known yet, so every shape is planned; `jit` drops the unused ones.
    visibility = bind(mask, sizes)
    backends = () if 0 in sizes.shape else registry.BACKENDS
    shapes = {shape for x in backends for shape in x.tiles_to_plan(platform, visibility)}
    if on_a_mesh and not visibility.is_same_for_all_heads:
        shapes = {shape for shape in shapes if shape.heads == 1}  # Others would join shards.

    def with_block_lists(bare: Visibility) -> Visibility:
        return replace(bare, block_lists=tuple(map(bare.block_list, sorted(shapes))))

    return sealed(with_block_lists)(visibility)

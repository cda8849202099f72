"""A call whose tokens form a tree. They are stored in the call's order, until `keep` picks."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from jaxmask._src.api.positioned_call import Positions, count_real
from jaxmask._src.cache.fields import Fields
from jaxmask._src.core.arrays import default_promotion
from jaxmask._src.core.mesh import specs_of, with_auto_axes
from jaxmask._src.core.refusal import refused
from jaxmask._src.masks import arguments


class Tree(NamedTuple):
    positions: Positions
    sees: Bool[Array, "*batch T T"]  # A token's ancestors, and itself.
    draft: Int32[Array, "*batch 2 T"]  # As a cache keeps it.
    is_broken: Bool[Array, "*batch"]

    @classmethod
    def of(cls, parents: Any, real: Bool[Array, "*batch T"], lengths: Array) -> "Tree":
        given = arguments.positions("parents", parents)
        given = arguments.broadcast("parents", given, real.shape)
        specs = Tree._make([specs_of(lengths)] * 4)
        tree = with_auto_axes(_grown, given, real, lengths, like=lambda: specs)
        refused(
            tree.is_broken,
            lambda: (
                "parents must give each real token an earlier real token of this call, or -1 for "
                f"the last stored one, got {given[tree.is_broken][0]}."
            ),
        )
        return tree


@jax.jit
@default_promotion()
def _grown(parents: Array, real: Array, lengths: Array) -> Tree:
    own = jnp.arange(tokens := real.shape[-1], dtype=jnp.int32)
    places, above = (
        count_real(real, lengths),
        jnp.where(parents < 0, own, jnp.minimum(parents, own)),
    )
    of_parents = jnp.take_along_axis(places, above, -1)
    is_broken = real & ((parents < -1) | (parents >= own) | (of_parents < 0))
    of_parents = jnp.where(parents < 0, lengths[..., None] - 1, of_parents)
    sees = jnp.broadcast_to(own == own[:, None], (*real.shape, tokens))
    for _ in range(max(tokens - 1, 0).bit_length()):  # Each round doubles how far up a token sees.
        sees |= jnp.take_along_axis(sees, above[..., None], -2)
        above = jnp.take_along_axis(above, above, -1)
    positions = jnp.where(real, lengths[..., None] + sees.sum(-1, dtype=jnp.int32) - 1, -1)
    return Tree(positions, sees, jnp.stack([places, of_parents], -2), is_broken.any(-1))


def next_positions(cache: Fields, real: Bool[Array, "*batch T"], parents: Any) -> Positions:
    if parents is None:
        return count_real(real, cache.lengths)
    return Tree.of(parents, real, cache.lengths).positions


@default_promotion()
def branching_rows(cache: Fields, lengths: Array) -> Bool[Array, "*batch"] | bool:
    """The rows whose first tokens, so many, are no sequence. Raises if that is not traced."""
    if cache.draft is None:
        return False
    own, parents = jnp.unstack(cache.draft, axis=-2)
    return refused(
        ((own >= 0) & (own < lengths[..., None]) & (parents != own - 1)).any(-1),
        lambda: (
            "The cache holds the branches of a draft tree: expected one path. Call keep(accepted) "
            "after attend(parents=), or rewind the whole tree."
        ),
    )

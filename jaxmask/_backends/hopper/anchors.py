"""Takes the drift out of a tile of dQ, along its queries' anchors. `correction.py` says why."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxmask._arrays import Where
from jaxmask._backends.hopper import tile_intrinsics
from jaxmask._backends.hopper.fragments import Ref, by_row
from jaxmask._backends.hopper.launch import by_head, padded_dim, tileable
from jaxmask._backends.hopper.scorer import Scorer
from jaxmask._backends.hopper.tile import load_rows
from jaxmask._backends.passes import Upstream

# From a tile of dQ, and what its rows of dS have summed to.
Correct: TypeAlias = Callable[
    [Float[Array, "rows dim"], Float[Array, "rows"]], Float[Array, "rows dim"]
]


class Anchors(NamedTuple):
    keys: Ref  # `(batch, tokens, heads, dim)`, with the heads of the keys or of the queries.
    indices: Ref  # This and the next are `(batch, heads, T)`, in whole tiles.
    true_sums: Ref | None

    @classmethod
    def of(cls, upstream: Upstream, key: Array) -> "Anchors":
        """The key must be `tileable`."""
        assert upstream.correction is not None
        if upstream.anchor_keys is not None:
            key = tileable(upstream.anchor_keys, 1, padded_dim(key))
        return cls(key, *jax.tree.map(by_head, (upstream.correction.anchors, upstream.true_sums)))

    def find(self, where: Where, first_row: Array) -> Int32[Array, "rows"]:
        return load_rows(self.indices, where, first_row)

    def load(self, where: Where, first_row: Array, indices: Int32[Array, "rows"]) -> Correct:
        """Starts loading the anchors that `find` gave for 64 queries."""
        (sequence, head), group = where, self.indices.shape[1] // self.keys.shape[2]
        own = self.keys.at[sequence, :, lax.div(jnp.int32(head), jnp.int32(group))]
        keys = tile_intrinsics.gather_rows(own, indices)
        true = 0 if self.true_sums is None else load_rows(self.true_sums, where, first_row)
        return lambda dq, sums: dq - by_row(sums - true, dq) * keys.astype(dq.dtype)


def drift(scorer: Scorer, d_scores: Array, rounded: Array) -> Array:
    """Along the keys, this sums to a query's drift plus its `Upstream.true_sums`."""
    counted = tile_intrinsics.widened(rounded)
    return counted if scorer.has_known_sums else counted - d_scores

"""Takes the drift out of a tile of dQ, along its queries' anchors. `correction.py` says why."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxmask._src.backends.gpu.common import intrinsics, layout
from jaxmask._src.backends.gpu.common.fragments import Ref, by_row
from jaxmask._src.backends.gpu.common.scorer import Scorer
from jaxmask._src.backends.gpu.common.tile import load_rows
from jaxmask._src.backends.protocol import BackwardArgs
from jaxmask._src.core.arrays import Where, pad_axis

# From a tile of dQ, and what its rows of dS have summed to.
Correct = Callable[[Float[Array, "rows dim"], Float[Array, "rows"]], Float[Array, "rows dim"]]


class Anchors(NamedTuple):
    keys: Ref  # `(batch, tokens, heads, dim)`, with the heads of the keys or of the queries.
    indices: Ref  # This and the next are `(batch, heads, T)`, in whole tiles.
    true_sums: Ref | None

    @classmethod
    def of(cls, saved: BackwardArgs, key: Array) -> "Anchors":
        assert saved.correction is not None
        if saved.anchor_keys is not None:
            key = pad_axis(saved.anchor_keys, 3, key.shape[3])
        return cls(key, *jax.tree.map(layout.by_head, (saved.correction.anchors, saved.true_sums)))

    def find(self, where: Where, first_row: Array) -> Int32[Array, "rows"]:
        return load_rows(self.indices, where, first_row)

    def load(
        self, where: Where, first_row: Array, indices: Int32[Array, "rows"], dims: Any, width: int
    ) -> Correct:
        """Starts loading some `dims` of the anchors that `find` gave, for a tile of this width."""
        (sequence, head), group = where, self.indices.shape[1] // self.keys.shape[2]
        own = self.keys.at[sequence, :, lax.div(jnp.int32(head), jnp.int32(group)), dims]
        keys = intrinsics.gather_rows(own, indices, width)
        true = 0 if self.true_sums is None else load_rows(self.true_sums, where, first_row)
        return lambda dq, sums: dq - by_row(sums - true, dq) * keys.astype(dq.dtype)


def drift(scorer: Scorer, d_scores: Array, rounded: Array) -> Array:
    """Along the keys, this sums to a query's drift plus its `BackwardArgs.true_sums`."""
    counted = intrinsics.widened(rounded)
    return counted if scorer.has_known_sums else counted - d_scores

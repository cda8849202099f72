"""`Scene`: one call's keys, values, mask and options, when its tokens are not the plain sequence.

A cache, or padding that takes no position, moves tokens away from where `attention` assumes them.
Whatever the user wrote for the whole sequence is restated here: positional masks and functions
get each token's position, and arrays are read at each token's index.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from jaxmask._attention import attention
from jaxmask._dense import attention_weights
from jaxmask._masks.arguments import as_array
from jaxmask._masks.base import Mask
from jaxmask._masks.selection import Selection
from jaxmask._mesh import specs_of, with_auto_axes
from jaxmask._promotion import default_promotion
from jaxmask._scores.alibi import Alibi
from jaxmask._scores.options import ByPosition, OnlyBroadcasts

Positions = Int32[Array, "*batch tokens"]


def count_real(valid: Bool[Array, "*batch T"], before: Int32[Array, "*batch"]) -> Positions:
    """Positions that count on from `before` over the real tokens, and are -1 for the others."""

    def count(valid: Array, before: Array) -> Array:
        return jnp.where(valid, before + jnp.cumsum(valid, -1, dtype=jnp.int32) - 1, -1)

    operands = valid, before[..., None]
    return with_auto_axes(count, *operands, like=lambda: specs_of(jnp.where(*operands, -1)))


class Scene(NamedTuple):
    key: Array
    value: Array
    mask: Mask
    options: dict[str, Any]
    failed: Bool[Array, "*batch"] | bool = False  # The rows whose results must be NaN.

    @default_promotion()
    def selected(self, selection: Selection) -> "Scene":
        mask, options = self.mask._select(selection), dict(self.options)
        if (bias := options.get("bias")) is not None:
            bias = bias.bias if isinstance(bias, OnlyBroadcasts) else bias
            options["bias"] = selection.of_pairs("bias", jnp.asarray(as_array("bias", bias)))
        return self._replace(mask=mask, options=options, failed=self.failed | selection.uncovered)

    def positioned(self, q: Positions, kv: Positions | None, heads: int) -> "Scene":
        """Keys without positions keep their index as one."""
        options = dict(self.options)
        if isinstance(score_fn := options.get("score_fn"), Alibi):
            score_fn = score_fn.for_call(heads, 0, 0)  # Positions need no offset.
        if callable(score_fn):
            present = jax.tree.map(lambda positions: jnp.maximum(positions, 0), (q, kv))
            options["score_fn"] = ByPosition(score_fn, present)
        return self._replace(mask=self.mask.with_positions(q, kv), options=options)

    def within(self, mask: Mask) -> "Scene":
        return self._replace(mask=self.mask & mask)

    def attend(self, query: Array) -> Any:
        return self._nan_if_failed(
            attention(query, self.key, self.value, self.mask, **self.options)
        )

    def weights(self, query: Array) -> Array:
        """The weights before dropout, as Flax sows them."""
        left_out = "dropout_rate", "dropout_rng", "reproducible"
        options = {name: x for name, x in self.options.items() if name not in left_out}
        weights = attention_weights(query, self.key, self.mask, **options)
        return self._nan_if_failed(weights.astype(query.dtype))

    def _nan_if_failed(self, results: Any) -> Any:
        if isinstance(failed := self.failed, bool):
            return results

        def spoil(x: Array) -> Array:
            return jnp.where(jnp.expand_dims(failed, range(failed.ndim, x.ndim)), jnp.nan, x)

        return jax.tree.map(spoil, results)

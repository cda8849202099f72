"""One call's keys, values, mask and options, when its tokens are not the plain sequence.

A cache, or padding that takes no position, moves tokens away from where `attention` assumes them.
Whatever the user wrote for the whole sequence is restated here: positional masks and functions
get each token's position, and arrays are read at each token's index. A function may ask for that.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from jaxmask._src.api.attention import attention
from jaxmask._src.api.dense import attention_weights
from jaxmask._src.core.arrays import default_promotion, is_traced
from jaxmask._src.core.mesh import specs_of, with_auto_axes
from jaxmask._src.core.modes import checked_by_results
from jaxmask._src.masks.arbitrary import by_position
from jaxmask._src.masks.base import Mask
from jaxmask._src.masks.combinations import Positioned
from jaxmask._src.masks.selection import Selection
from jaxmask._src.scores.function import Renumbered, counts_by, for_renumbering
from jaxmask._src.scores.options import OnlyBroadcasts, checked_bias
from jaxmask._src.scores.score_mod import PositionPair
from jaxmask._src.tracing.lookups import Lookups

Positions = Int32[Array, "*batch tokens"]


def count_real(valid: Bool[Array, "*batch T"], before: Int32[Array, "*batch"]) -> Positions:
    """Positions that count on from `before` over the real tokens, and are -1 for the others."""

    def count(valid: Array, before: Array) -> Array:
        return jnp.where(valid, before + jnp.cumsum(valid, -1, dtype=jnp.int32) - 1, -1)

    operands = valid, before[..., None]
    return with_auto_axes(count, *operands, like=lambda: specs_of(jnp.where(*operands, -1)))


def _uncovered(
    function: str, lookups: Lookups, arguments: str, numbers: PositionPair, are_real: bool
) -> Bool[Array, "*batch"] | bool:
    """The rows with a token past the end of a function's table, where tracing cannot raise.

    If the queries `are_real` even where their numbers are negative, those are outside it too.
    """
    failed = False
    for argument, given in zip(arguments, numbers, strict=True):
        if given is None or (length := lookups.length(argument)) is None:
            continue
        lowest = given.min(-1, initial=0) * (are_real and argument == arguments[0])
        if is_traced(highest := given.max(-1, initial=-1)):
            failed |= (highest >= length) | (lowest < 0)
        else:
            taken = int(lowest.min(initial=0)), int(highest.max(initial=-1)) + 1
            lookups.require_within(function, {argument: taken})
    return failed


class PositionedCall(NamedTuple):
    key: Any  # Arrays, or `Stored`.
    value: Any
    mask: Mask
    options: dict[str, Any]
    failed: Bool[Array, "*batch"] | bool = False  # The rows whose results must be NaN.
    indices: PositionPair = (None, None)  # In the whole sequence, if the tokens were selected.
    has_all_queries: bool = False  # True if a negative position does not mark padding.

    @default_promotion()
    def selected(self, selection: Selection) -> "PositionedCall":
        mask, options = self.mask._select(selection), dict(self.options)
        arrays = list(self.mask._pair_arrays())
        if (bias := options.get("bias")) is not None:
            bias, doubtful = checked_bias(bias)
            options["bias"] = OnlyBroadcasts(selection.of_pairs("bias", jnp.asarray(bias)))
            arrays += doubtful
        for array in arrays:
            array.require_one_reading(selection.sizes_for(array.shape))
        failed, indices = self.failed | selection.uncovered, (selection.queries, selection.keys)
        return self._replace(mask=mask, options=options, failed=failed, indices=indices)

    @default_promotion()
    def positioned(self, q: Positions, kv: Positions | None, heads: int) -> "PositionedCall":
        """Keys without positions keep their index as one."""
        is_selected = self.indices[1] is not None
        differs = q is not self.indices[0]  # In Flax's own cache, the positions are the indices.
        skips_padding = differs, differs and (is_selected or kv is not None)
        # A cache's slots past its last query are empty, and so need no entry in a table.
        positions = q, q if kv is None and is_selected else kv
        failed, options = self.failed, dict(self.options)
        for function in by_position(self.mask):
            failed |= _uncovered(
                "from_fn: fn", function.lookups, "pr", positions, self.has_all_queries
            )
        if (score_fn := options.get("score_fn")) is not None:
            by_index = counts_by(score_fn) == "index"
            if 0 not in (*q.shape, *self.key.shape):
                score_fn = for_renumbering(score_fn, self.key.dtype, heads)
                numbers = self.indices if by_index else positions
                failed |= _uncovered(
                    "score_fn", score_fn.lookups, "ij", numbers, self.has_all_queries
                )
            numbers = self.indices if by_index else (q, kv)
            present = jax.tree.map(lambda n: jnp.maximum(n, 0), numbers)
            present = (numbers[0], present[1]) if self.has_all_queries else present
            options["score_fn"] = Renumbered(score_fn, present, skips_padding, is_selected)
        mask = Positioned(self.mask, q, kv, skips_padding, -q.shape[-1] * self.has_all_queries)
        return self._replace(mask=mask, options=options, failed=failed)

    def within(self, mask: Mask) -> "PositionedCall":
        return self._replace(mask=self.mask & mask)

    @checked_by_results
    def attend(self, query: Array) -> Any:
        return self._nan_if_failed(
            attention(query, self.key, self.value, self.mask, **self.options)
        )

    @checked_by_results
    def weights(self, query: Array) -> Array:
        """The float32 weights before dropout, which are what Flax sows."""
        left_out = "dropout_rate", "dropout_rng", "reproducible"
        options = {name: x for name, x in self.options.items() if name not in left_out}
        weights = attention_weights(query, self.key, self.mask, **options)
        return self._nan_if_failed(weights)

    def _nan_if_failed(self, results: Any) -> Any:
        if isinstance(failed := self.failed, bool):
            return results

        def spoil(x: Array) -> Array:
            return jnp.where(jnp.expand_dims(failed, range(failed.ndim, x.ndim)), jnp.nan, x)

        return jax.tree.map(spoil, results)

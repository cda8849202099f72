"""What a backend is, and what its passes take and give."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeAlias

import chex
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmask._src.backends.correction import Correction, keys_at, refined
from jaxmask._src.core.arrays import accumulator_dtype, pad_axis
from jaxmask._src.core.device import Device
from jaxmask._src.core.limits import MOST_TOKENS
from jaxmask._src.core.symbolic import is_symbolic
from jaxmask._src.planning.block_list import TileShape
from jaxmask._src.planning.visibility import Visibility
from jaxmask._src.scores.score_mod import Cut
from jaxmask._src.scores.scoring import Scoring

RESIDUALS = "jaxmask"  # Their name, for checkpoint policies.

Query: TypeAlias = Float[Array, "batch T heads dim"]
Key: TypeAlias = Float[Array, "batch S kv_heads dim"]
Value: TypeAlias = Float[Array, "batch S kv_heads value_dim"]
Output: TypeAlias = Float[Array, "batch T heads value_dim"]
PerQuery: TypeAlias = Float[Array, "batch T heads"]
Scores: TypeAlias = Float[Array, "batch heads T S"]
# One for each of `ScoreMod.arrays`, or None where no gradient is wanted.
ArrayGradients: TypeAlias = tuple[Array | None, ...]
Gradients: TypeAlias = tuple[Query, Key, Value, ArrayGradients]
Tangents: TypeAlias = tuple[Output, PerQuery]  # Of the output and the lse.


class Inputs(NamedTuple):
    """What every pass takes."""

    query: Query
    key: Key
    value: Value  # None for the pass that gives scores.
    visibility: Visibility
    scoring: Scoring


class Normaliser(NamedTuple):
    """A weight is `exp(score - row_max * unit - log_sum)`. One lse would round the last away."""

    row_max: PerQuery  # Near the greatest score.
    log_sum: PerQuery  # -inf for a query that sees nothing.

    def log_weight(self, sinks: Float[Array, "#batch heads"]) -> PerQuery:
        """For a unit of 1. An extreme sink does not survive a change of unit, and is capped."""
        own = sinks[:, None]
        alone = jnp.where(own == -jnp.inf, -jnp.inf, 0)
        log = jnp.where(self.log_sum == -jnp.inf, alone, (own - self.row_max) - self.log_sum)
        return log - jax.lax.stop_gradient(jnp.maximum(log, 0))


Attended: TypeAlias = tuple[Output, Normaliser, Correction | None]


class BackwardArgs(NamedTuple):
    """What the backward pass needs of the output. `d_scores = weights * (d_weights - delta)`."""

    out: Output
    d_out: Output
    normaliser: Normaliser
    correction: Correction | None
    d_lse: PerQuery | None
    wanted: ArrayGradients  # Zeros, in the shapes of the gradients to give.
    true_sums: PerQuery | None = None  # Of the rows of dS, where they are known and not zero.
    anchor_keys: Query | None = None  # What the anchors index, if not the call's own keys.

    def delta(self) -> PerQuery:
        """`out . d_out - d_lse`. The gradients that arrive for an empty row may hold anything."""
        is_empty, wide = self.normaliser.log_sum == -jnp.inf, self.normaliser.log_sum.dtype
        d_out = jnp.where((self.out == 0) & ~jnp.isfinite(self.d_out), 0, self.d_out)
        correction = self.correction
        out = refined(self.out, correction.remainder) if correction else self.out.astype(wide)
        total = (out * d_out.astype(wide)).sum(-1)
        return total if self.d_lse is None else total - jnp.where(is_empty, 0, self.d_lse)

    def dq_dtype(self, query: Query) -> jnp.dtype:
        """With `anchor_keys`, dQ is one of several parts, which may be larger than their sum."""
        return query.dtype if self.anchor_keys is None else accumulator_dtype(query.dtype)

    def without_drift(self, dq: Query, row_sums: PerQuery, key: Key) -> Query:
        """Corrects a dQ that lacks the scale, given what its rows of dS have summed to."""
        if self.correction is None:
            return dq
        drift = row_sums if self.true_sums is None else row_sums - self.true_sums
        keys = key if self.anchor_keys is None else pad_axis(self.anchor_keys, 3, key.shape[3])
        return dq - drift[..., None] * keys_at(keys, self.correction.anchors)


class TangentArgs(NamedTuple):
    """What the pass for `jvp` needs: the operands' tangents, and the forward pass's results."""

    dq: Query
    dk: Key
    dv: Value
    attended: Attended


class Passes(NamedTuple):
    forward: Callable[[Inputs], Attended]
    backward: Callable[[Inputs, BackwardArgs], Gradients]
    tangent: Callable[[Inputs, TangentArgs], Tangents]
    score: Callable[[float, Inputs], Scores]  # Scaled and capped, and this number where hidden.
    unit: Callable[[Scoring], Array]  # Of the row maxes. It broadcasts to them.


class Functions(NamedTuple):
    """In place of `Passes`, for a backend that JAX can transform by itself."""

    attend: Callable[[Inputs], tuple[Output, PerQuery, PerQuery]]  # With the lse and the max.
    score: Callable[[float, Inputs], Scores]


class Request(NamedTuple):
    """What a backend is asked to serve."""

    device: Device
    dtype: jnp.dtype
    dim: int
    value_dim: int
    q_len: int
    kv_len: int
    score_fn: Cut | None = None
    bits: int = 0  # The significant bits of the operands that `precision` asks products to keep.
    is_symbolic: bool = False  # Whether a size is, as `jax.export` allows.
    is_reproducible: bool = False
    is_stored: bool = False  # Whether the keys lie in pages, or in 8 bits.
    block_sizes: tuple[tuple[int, int], ...] = ()  # Of the mask's `blocks`.
    is_named: bool = False  # Whether the caller asked for this backend.


class Backend(ABC):
    """An implementation of attention. `registry.py` lists them."""

    name: ClassVar[str]  # What `implementation=` takes.
    other_names: ClassVar[tuple[str, ...]] = ()  # Of earlier backends that it stands in for.
    needs_cuda: ClassVar[bool] = False
    is_dense: ClassVar[bool] = False  # Whether it keeps a score for every pair, and skips none.
    reads_stored: ClassVar[bool] = False  # Whether its forward pass takes pages and 8 bits.

    def why_not(self, request: Request) -> str | None:
        """Why it cannot serve the call, as a clause; None if it can."""
        return None

    def is_small(self, platform: str, q_len: int, kv_len: int) -> bool:
        """Whether the call is faster as one tile, by the reference's formula."""
        return False

    @abstractmethod
    def forward_tile(self, platform: str, inputs: Inputs) -> TileShape:
        """The tile that `explain` counts in. The arrays are only shapes."""

    def tiles_to_plan(self, platform: str, visibility: Visibility) -> set[TileShape]:
        """Those that `Mask.plan` should prepare, for any heads and dims."""
        return set()

    @abstractmethod
    def passes(self, platform: str, reproducible: bool) -> Passes | Functions:
        """With `reproducible`, they must give the same bits on every run."""


def headroom(kv_len: int, dtype: DTypeLike) -> float:
    """A power of two for the weights, so that their sum with the largest values cannot overflow."""
    bits = (MOST_TOKENS if is_symbolic(kv_len) else kv_len).bit_length()
    return 1.0 if dtype == jnp.float16 else 0.5 ** (bits + 1)


def with_sink(
    row_max: Array, total: Array, sink: Array, exp: Callable[..., Array], max_weight: float = 1.0
) -> tuple[Array, Array, Array]:
    """The row max and the sum of weights once a sink has joined, and the keys' rescale."""
    joint = jnp.maximum(row_max, sink)
    rescale, share = exp(row_max - joint), exp(sink - joint)
    return joint, total * rescale + share * max_weight, rescale


def checked(passes: Passes) -> Passes:
    """Holds the results to their shapes and dtypes, while they are traced."""

    def forward(x: Inputs) -> Any:
        out: Any = jax.ShapeDtypeStruct((*x.query.shape[:3], x.value.shape[3]), x.query.dtype)
        rows: Any = jax.ShapeDtypeStruct(out.shape[:3], accumulator_dtype(out.dtype))
        correction = Correction(out.update(dtype="int8"), rows.update(dtype="int32"))
        like = out, Normaliser(rows, rows), correction if x.scoring.wants_correction else None
        return _as(like, passes.forward(x))

    def backward(x: Inputs, saved: BackwardArgs) -> Any:
        dq = jax.ShapeDtypeStruct(x.query.shape, saved.dq_dtype(x.query))
        return _as((dq, x.key, x.value, saved.wanted), passes.backward(x, saved))

    def tangent(x: Inputs, given: TangentArgs) -> Any:
        out, normaliser, _ = given.attended
        return _as((out, normaliser.log_sum), passes.tangent(x, given))

    return passes._replace(forward=forward, backward=backward, tangent=tangent)


def _as(expected: Any, results: Any) -> Any:
    chex.assert_trees_all_equal_shapes_and_dtypes(results, expected)
    return results

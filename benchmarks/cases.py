"""What a case is: its sizes, and which pairs it leaves visible. Nothing here uses jaxmask."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Int32

from configs.reader import require, require_positive


@dataclass(frozen=True)
class Case:
    """One workload. configs/benchmark-gpu.toml explains the fields."""

    name: str
    batch: int
    tokens: int
    heads: int
    kv_heads: int
    dim: int
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"
    causal: bool = True
    window: int | None = None
    first: int | None = None
    prefix: int | None = None
    docs: tuple[int, ...] | None = None
    lengths: tuple[int, ...] | None = None
    softcap: float | None = None

    def __post_init__(self) -> None:
        require_positive(self, "batch", "tokens", "heads", "kv_heads", "dim")
        require_positive(self, "window", "first", "prefix", "docs", "lengths", "softcap")
        require(self.heads % self.kv_heads == 0, "heads must be a multiple of kv_heads.")
        require(
            self.causal or not (self.window or self.prefix),
            "causal must be true with a window or prefix.",
        )
        require(not self.first or bool(self.window), "first needs a window.")
        require(not (self.prefix and self.window), "prefix does not go with a window; first does.")
        require(self.docs != (), "docs must not be empty.")
        if self.lengths is not None:
            fits = len(self.lengths) == self.batch and max(self.lengths) <= self.tokens
            require(fits, f"lengths must be {self.batch} numbers of at most {self.tokens}.")

    def operands(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The query, key and value, and the output's cotangent."""
        return tuple(
            jax.ShapeDtypeStruct((self.batch, self.tokens, heads, self.dim), jnp.dtype(self.dtype))
            for heads in (self.heads, self.kv_heads, self.kv_heads, self.heads)
        )

    def random_operands(self, key: Array) -> tuple[Float[Array, "batch T _ dim"], ...]:
        # Drawn in float32: a draw in bfloat16 takes only 128 different values.
        return tuple(
            jax.random.normal(jax.random.fold_in(key, i), x.shape).astype(x.dtype)
            for i, x in enumerate(self.operands())
        )

    def document_edges(self) -> Int32[np.ndarray, " documents+1"]:
        """Where each document of a row starts, then where the last one ends."""
        ends = np.cumsum(np.resize(self.docs or self.tokens, self.tokens))
        return np.array([0, *ends[ends < self.tokens], self.tokens], np.int32)

    def document_ids(self) -> Int32[np.ndarray, " T"]:
        lengths = np.diff(self.document_edges())
        return np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)

    def row_lengths(self) -> Int32[np.ndarray, " batch"]:
        return np.array(self.lengths or [self.tokens] * self.batch, np.int32)

    def visible(
        self, row: Int[Array, "..."], query: Int[Array, "..."], key: Int[Array, "..."]
    ) -> Bool[Array, "..."]:
        """Whether a query sees a key, for indices that broadcast against each other."""
        seen = key <= query if self.causal else jnp.ones_like(key <= query)
        if self.window:
            seen &= (query - key < self.window) | (key < (self.first or 0))
        if self.prefix:
            seen |= key < self.prefix
        if self.docs:
            ids = jnp.asarray(self.document_ids())
            seen &= ids[query] == ids[key]
        if self.lengths:
            length = jnp.asarray(self.row_lengths())[row]
            seen &= (query < length) & (key < length)
        return seen

    def changed_scores(
        self,
        scores: Float[Array, "..."],
        head: Int[Array, "..."],
        query: Int[Array, "..."],
        key: Int[Array, "..."],
    ) -> Float[Array, "..."]:
        """What the softmax gets in place of the scaled products."""
        return self.softcap * jnp.tanh(scores / self.softcap) if self.softcap else scores

    def visible_pairs(self) -> int:
        """How many pairs of the whole batch are visible to one head, counted in linear time."""
        query, length = np.arange(self.tokens), self.row_lengths()[:, None]
        edges, ids = self.document_edges(), self.document_ids()
        start, end = edges[ids], np.minimum(edges[ids + 1], length)
        if self.causal:
            end = np.minimum(end, np.maximum(query + 1, self.prefix or 0))
        near = np.maximum(start, query + 1 - (self.window or self.tokens))
        far = np.maximum(np.minimum(self.first or 0, near) - start, 0)
        return int(np.sum(end - near + far, where=query < length, dtype=np.int64))

    def forward_flops(self) -> int:
        """Two products for each visible pair."""
        return 4 * self.dim * self.heads * self.visible_pairs()


@dataclass(frozen=True)
class Suite:
    cases: tuple[Case, ...]

    def __post_init__(self) -> None:
        names = [case.name for case in self.cases]
        require(bool(names), "cases must not be empty.")
        require(len(set(names)) == len(names), f"cases must have different names, got {names}.")

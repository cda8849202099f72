"""What a case is: its sizes, and which pairs it leaves visible. Nothing here uses jaxmask."""

import functools
import operator
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Int32
from pydantic import Field
from pydantic.dataclasses import dataclass

from configs import NO_OTHER_KEYS, Count, Flag, Positive, require

# The passes, with their work as a multiple of the forward's. The backward has five products to two.
PASSES = {"forward": 1.0, "forward_backward": 3.5}


@dataclass(frozen=True, config=NO_OTHER_KEYS)
class Case:
    """One workload. configs/benchmark-gpu.toml explains the fields."""

    name: str
    batch: Count
    tokens: Count
    heads: Count
    kv_heads: Count
    dim: Count
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"
    causal: Flag = True
    window: Count | None = None
    first: Count | None = None
    prefix: Count | None = None
    docs: tuple[Count, ...] | None = None
    lengths: tuple[Count, ...] | None = None
    blocks: tuple[Count, Count] | None = None
    dilation: Count | None = None
    softcap: Positive | None = None
    decode: Flag = False
    keys: Count | None = None
    dropout: Annotated[Positive, Field(lt=1)] | None = None
    bias: Flag = False
    table: Count | None = None
    implementation: str | None = None  # jaxmask's.

    def __post_init__(self) -> None:
        require(
            self.heads % self.kv_heads == 0,
            f"heads must be a multiple of kv_heads, got {self.heads} and {self.kv_heads}.",
        )
        require(
            self.causal or not (self.window or self.prefix),
            "causal must be true with a window or prefix.",
        )
        require(not self.first or bool(self.window), "first needs a window.")
        require(not (self.prefix and self.window), "prefix does not go with a window; first does.")
        require(
            not self.dilation or (bool(self.window) and not self.first),
            "dilation needs a plain window.",
        )
        if self.blocks:
            is_plain = self.causal and not (self.window or self.prefix or self.lengths)
            require(is_plain, "blocks needs a causal case without a window, a prefix or lengths.")
            is_aligned = all(n % self.blocks[1] == 0 for n in self.docs or ())
            require(is_aligned, f"docs must be whole blocks of {self.blocks[1]}, got {self.docs}.")
        require(self.docs != (), "docs must not be empty.")
        if self.lengths is not None:
            fits = 0 < len(self.lengths) <= self.batch and max(self.lengths) <= self.tokens
            expected = f"1 to {self.batch} numbers of at most {self.tokens}"
            require(fits, f"lengths must be {expected}, got {list(self.lengths)}.")
        require(not (self.bias and self.table), "bias does not go with a table.")
        is_masked = self.causal or self.docs or self.lengths
        require(not (self.keys and is_masked), "keys needs causal = false, no docs and no lengths.")
        if self.decode:
            require(not (self.dropout or self.learned()), "decode takes no dropout, bias or table.")
            is_plain = bool(self.lengths) and not (self.causal or self.docs)
            require(is_plain, "decode needs lengths, causal = false and no docs.")

    @property
    def queries(self) -> int:
        return 1 if self.decode else self.tokens

    @property
    def kv_tokens(self) -> int:
        return self.keys or self.tokens

    @property
    def passes(self) -> tuple[str, ...]:
        return ("forward",) if self.decode else tuple(PASSES)

    def operands(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The query, key and value, the output's cotangent, and what is `learned`."""
        query, key = (
            jax.ShapeDtypeStruct((self.batch, tokens, heads, self.dim), jnp.dtype(self.dtype))
            for tokens, heads in ((self.queries, self.heads), (self.kv_tokens, self.kv_heads))
        )
        return query, key, key, query, *self.learned()

    def learned(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The bias or the table, if there is one. It leads with the heads, and gets a gradient."""
        if self.table:  # In 16 bits, XLA's scatter of its gradient takes minutes.
            return (jax.ShapeDtypeStruct((self.heads, 2 * self.table + 1), jnp.float32),)
        shape = self.heads, self.queries, self.kv_tokens
        return (jax.ShapeDtypeStruct(shape, jnp.dtype(self.dtype)),) if self.bias else ()

    def added(self, learned: Any, head: Any, query: Any, key: Any) -> Any:
        """What a pair's score gains, in operators that JAX and torch share."""
        if self.table:
            return learned[head, (key - query).clip(-self.table, self.table) + self.table]
        return learned[head, query, key]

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
        return np.resize(np.int32(self.lengths or self.tokens), self.batch)

    def block_indices(self) -> Int32[np.ndarray, "query_blocks n"]:
        """Each block's own, and others drawn from those before it in its document, or else -1."""
        count, size = self.blocks or (1, self.tokens)
        firsts = self.document_edges()[self.document_ids()[::size]] // size
        indices = np.full((len(firsts), count), -1, np.int32)
        for own, first in enumerate(firsts):
            others = (
                first + np.random.default_rng(own - first).permutation(own - first)[: count - 1]
            )
            indices[own, : len(others) + 1] = own, *others
        return indices

    def tables(self) -> tuple[np.ndarray, ...]:
        """For `mask_rule`: the ids, the lengths, and which blocks see which."""
        indices = self.block_indices()
        chosen = np.zeros((len(indices), len(indices) + 1), bool)
        np.put_along_axis(chosen, indices, True, axis=1)
        return self.document_ids(), self.row_lengths(), chosen[:, :-1]

    def visible(
        self, row: Int[Array, "..."], query: Int[Array, "..."], key: Int[Array, "..."]
    ) -> Bool[Array, "..."]:
        """Whether a query sees a key, for indices that broadcast against each other."""
        seen = self.mask_rule(row, query, key, *map(jnp.asarray, self.tables()))
        return jnp.broadcast_arrays(seen, query, key)[0]

    def mask_rule(self, row: Any, query: Any, key: Any, ids: Any, lengths: Any, chosen: Any) -> Any:
        """`visible` in operators that JAX and torch share, given the `tables`."""
        terms = []
        if self.causal:
            terms.append((key <= query) | (key < self.prefix) if self.prefix else key <= query)
        if self.window:
            is_near = query - key < self.window
            terms.append(is_near | (key < self.first) if self.first else is_near)
        if self.dilation:
            terms.append((query - key) % self.dilation == 0)
        if self.blocks:
            terms.append(chosen[query // self.blocks[1], key // self.blocks[1]])
        if self.docs:
            terms.append(ids[query] == ids[key])
        if self.lengths:
            terms.append(key < lengths[row])
        if self.lengths and not self.decode:
            terms.append(query < lengths[row])
        return functools.reduce(operator.and_, terms) if terms else True

    def changed_scores(
        self,
        scores: Float[Array, "..."],
        head: Int[Array, "..."],
        query: Int[Array, "..."],
        key: Int[Array, "..."],
    ) -> Float[Array, "..."]:
        """What the softmax gets in place of the scaled products."""
        return self.softcap * jnp.tanh(scores / self.softcap) if self.softcap else scores

    def key_ranges(self) -> tuple[Int32[np.ndarray, "batch queries"], ...]:
        """Where each query's keys start and end, leaving out `first`. Padding gets 0 and 0."""
        query, length = np.arange(self.queries), self.row_lengths()[:, None]
        edges, ids = self.document_edges(), self.document_ids()[query]
        start = np.maximum(edges[ids], query + 1 - (self.window or self.tokens))
        end = np.minimum(edges[ids + 1], length)
        if self.causal:
            end = np.minimum(end, np.maximum(query + 1, self.prefix or 0))
        end = np.full_like(end, self.keys) if self.keys else end
        return tuple(np.where(query < length, x, 0).astype(np.int32) for x in (start, end))

    def visible_pairs(self) -> int:
        """How many pairs of the whole batch are visible to one head, counted in linear time."""
        if self.blocks:
            block, within = np.divmod(np.arange(self.tokens), size := self.blocks[1])
            others = (self.block_indices()[:, 1:] >= 0).sum(1)[block]
            return self.batch * int(np.sum(others * size + within + 1))
        start, end = self.key_ranges()
        document_start = self.document_edges()[self.document_ids()[: self.queries]]
        far = np.maximum(np.minimum(self.first or 0, start) - document_start, 0)
        return int(np.sum(-((start - end) // (self.dilation or 1)) + far, dtype=np.int64))

    def forward_bytes(self) -> int:
        """The least that the forward moves: queries, outputs, and the real keys and values."""
        vectors = self.batch * self.queries * self.heads
        keys = self.batch * self.keys if self.keys else int(self.row_lengths().sum())
        vectors += keys * self.kv_heads
        return 2 * vectors * self.dim * jnp.dtype(self.dtype).itemsize

    def forward_flops(self) -> int:
        """Two products for each visible pair."""
        return 4 * self.dim * self.heads * self.visible_pairs()


@dataclass(frozen=True, config=NO_OTHER_KEYS)
class Suite:
    cases: tuple[Case, ...]

    def __post_init__(self) -> None:
        names = [case.name for case in self.cases]
        require(bool(names), "cases must not be empty.")
        require(len(set(names)) == len(names), f"cases must have different names, got {names}.")

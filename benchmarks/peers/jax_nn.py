"""cuDNN and dense XLA, which `jax.nn.dot_product_attention` offers."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from benchmarks.cases import Case
from benchmarks.contender import CannotRun, Contender
from benchmarks.peers.common import as_bias, dense_mask, require_16_bits, require_no

# Float32 scores and their gradient, and 16-bit weights and theirs.
_DENSE_BYTES_PER_SCORE = 12
# XLA's autotuner holds several copies of the scores at once, and the pool does not shrink again.
_DENSE_SHARE_OF_MEMORY = 0.25
_ASSUMED_MEMORY = 8e9  # For a device that reports none, as a CPU.
_CUDNN_BIAS_BYTES = 2**31  # The benchmark's own limit: every offset stays within int32.


def xla(case: Case) -> Contender:
    require_no(case, "blocks", "dilation", why="not tried with")
    contender = _flax(case) if case.dropout else _jax_nn(case, "xla")
    needed = _DENSE_BYTES_PER_SCORE * case.batch * case.heads * case.queries * case.kv_tokens
    memory = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", _ASSUMED_MEMORY)
    allowed = _DENSE_SHARE_OF_MEMORY * memory
    if needed > allowed:
        raise CannotRun(
            f"not tried: dense scores need about {needed / 1e9:.0f} GB, "
            f"and the benchmark allows {allowed / 1e9:.0f}"
        )
    return contender._replace(holds_scores=True)


def cudnn(case: Case) -> Contender:
    require_16_bits(case)
    if case.dropout:
        return _cudnn_with_dropout(case)
    has_more = case.first or case.prefix or case.lengths or case.softcap or case.learned()
    if case.docs and not has_more:
        return _cudnn_packed(case)
    bias_bytes = 2 * case.tokens**2
    if _needs_dense_mask(case) and bias_bytes >= _CUDNN_BIAS_BYTES:
        raise CannotRun(f"not tried: takes this mask only as a bias of {bias_bytes / 1e9:.1f} GB")
    return _jax_nn(case, "cudnn")


def _needs_dense_mask(case: Case) -> bool:
    return bool(case.first or case.prefix or case.docs)


def _jax_nn(case: Case, implementation: Literal["cudnn", "xla"]) -> Contender:
    """`jax.nn.dot_product_attention`, with a dense mask only for what its options cannot say."""
    if case.softcap:
        raise CannotRun("has no softcap")
    options = {
        "implementation": implementation,
        "is_causal": case.causal and not case.prefix,
        "local_window_size": (case.window - 1, 0) if case.window and not case.first else None,
    }

    def mask_inputs() -> dict[str, Any]:
        inputs = {}
        if _needs_dense_mask(case):
            inputs["mask"] = dense_mask(case)
        if case.lengths:
            inputs["key_value_seq_lengths"] = case.row_lengths()
            inputs["query_seq_lengths"] = np.minimum(case.row_lengths(), case.queries)
        return inputs

    def attend(query: Array, key: Array, value: Array, inputs: Any, *learned: Array) -> Array:
        bias = as_bias(case, *learned).astype(query.dtype) if learned else None
        return jax.nn.dot_product_attention(query, key, value, bias, **options, **inputs)

    return Contender(attend, mask_inputs)


def _flax(case: Case) -> Contender:
    """Flax's dense attention, as that of `jax.nn` has no dropout."""
    require_no(case, "softcap", "bias", "table", why="not tried with dropout and")
    options = {"dropout_rate": case.dropout, "broadcast_dropout": False, "deterministic": False}

    def mask_inputs() -> dict[str, Array]:
        row, _, query, key = jnp.indices((case.batch, 1, case.queries, case.kv_tokens), sparse=True)
        return {"mask": case.visible(row, query, key), "dropout_rng": jax.random.key(0)}

    def attend(query: Array, key: Array, value: Array, inputs: dict[str, Array]) -> Array:
        key, value = (x.repeat(case.heads // case.kv_heads, 2) for x in (key, value))
        # A query that sees nothing would give its gradient to all values.
        is_real = inputs["mask"].any(3).swapaxes(1, 2)[..., None]
        return is_real * nnx.dot_product_attention(query, key, value, **options, **inputs)

    return Contender(attend, mask_inputs)


def _cudnn_with_dropout(case: Case) -> Contender:
    """JAX offers it only in a private module."""
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    others = "softcap", "bias", "table", "window", "prefix", "docs"
    require_no(case, *others, why="not tried with dropout and")
    kinds = [["NO_MASK", "CAUSAL"], ["PADDING", "PADDING_CAUSAL"]]
    kind = MaskType[kinds[bool(case.lengths)][case.causal]]
    options = {"scale": case.dim**-0.5, "mask_type": kind, "dropout_rate": case.dropout}

    def attend(query: Array, key: Array, value: Array, lengths: Array) -> Array:
        both = {"q_seqlen": lengths, "kv_seqlen": lengths} if case.lengths else {}
        return dot_product_attention(query, key, value, **options, **both)

    return Contender(attend, case.row_lengths)


def _cudnn_packed(case: Case) -> Contender:
    """cuDNN's layout for packed documents, which JAX offers only in a private module."""
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    edges = case.document_edges()
    if len(edges) == 2:  # JAX ignores the offsets unless a row has room for two documents.
        return cudnn(dataclasses.replace(case, docs=None))

    def mask_inputs() -> tuple[np.ndarray, ...]:
        # Starts, then -1. JAX joins the rows' offsets, so a row's end would count as a start.
        lengths, offsets = np.diff(edges), np.append(edges[:-1], -1)
        return tuple(np.tile(x.astype(np.int32), (case.batch, 1)) for x in (lengths, offsets))

    def attend(query: Array, key: Array, value: Array, inputs: tuple[Array, Array]) -> Array:
        lengths, offsets = inputs
        return dot_product_attention(
            query,
            key,
            value,
            q_seqlen=lengths,
            kv_seqlen=lengths,
            q_offsets=offsets,
            kv_offsets=offsets,
            scale=case.dim**-0.5,  # The default here is 1.
            mask_type=MaskType.PADDING_CAUSAL if case.causal else MaskType.PADDING,
            sliding_window_length=case.window,
        )

    return Contender(attend, mask_inputs)

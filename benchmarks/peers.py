"""The libraries that jaxmask is timed against, each called in its best ordinary way.

A peer is a function from a `Case` to a `Contender`, listed in `PEERS`. It raises `CannotRun` for
a case that it has no way to serve, and imports what may not be installed inside itself.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from benchmarks.cases import Case
from benchmarks.contender import CannotRun, Contender

# Float32 scores and their gradient, and 16-bit weights and theirs.
_DENSE_BYTES_PER_SCORE = 12
# XLA's autotuner holds several copies of the scores at once, and the pool does not shrink again.
_DENSE_SHARE_OF_MEMORY = 0.25
_ASSUMED_MEMORY = 8e9  # For a device that reports none, as a CPU.
_CUDNN_BIAS_BYTES = 2**31  # The benchmark's own limit: every offset stays within int32.


def cudnn(case: Case) -> Contender:
    if "cuda" not in jax.devices()[0].client.platform_version.lower():
        raise CannotRun("needs an NVIDIA GPU")
    return _cudnn(case)


def xla(case: Case) -> Contender:
    contender = _jax_nn(case, "xla")
    needed = _DENSE_BYTES_PER_SCORE * case.batch * case.heads * case.tokens**2
    memory = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", _ASSUMED_MEMORY)
    allowed = _DENSE_SHARE_OF_MEMORY * memory
    if needed > allowed:
        raise CannotRun(
            f"not tried: dense scores need about {needed / 1e9:.0f} GB, "
            f"and the benchmark allows {allowed / 1e9:.0f}"
        )
    return contender._replace(holds_scores=True)


PEERS: dict[str, Callable[[Case], Contender]] = {"cudnn": cudnn, "xla": xla}


def _cudnn(case: Case) -> Contender:
    if case.dtype == "float32":
        raise CannotRun("has no float32")
    if case.docs and not (case.first or case.prefix or case.lengths or case.softcap):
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
            inputs["mask"] = _dense_mask(case)
        if case.lengths:
            inputs["query_seq_lengths"] = inputs["key_value_seq_lengths"] = case.row_lengths()
        return inputs

    def attend(query: Array, key: Array, value: Array, inputs: dict[str, Array]) -> Array:
        return jax.nn.dot_product_attention(query, key, value, **options, **inputs)

    return Contender(attend, mask_inputs)


def _dense_mask(case: Case) -> Bool[Array, "1 1 T T"]:
    """One mask for the whole batch: rows differ only in their lengths, which are passed apart."""
    tokens, longest = jnp.arange(case.tokens), jnp.asarray(case.row_lengths().argmax())
    return case.visible(longest, tokens[:, None], tokens)[None, None]


def _cudnn_packed(case: Case) -> Contender:
    """cuDNN's layout for packed documents, which JAX offers only in a private module."""
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    edges = case.document_edges()
    if len(edges) == 2:  # JAX ignores the offsets unless a row has room for two documents.
        return _cudnn(dataclasses.replace(case, docs=None))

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

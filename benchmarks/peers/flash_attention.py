"""FlashAttention 3, through the `flash-attn3-jax` wheel."""

import functools
from typing import Any

import numpy as np
from jaxtyping import Array, Int32

from benchmarks.cases import Case
from benchmarks.contender import CannotRun, Contender
from benchmarks.peers.common import require_16_bits, require_no

# The wheel leaves it to the caller to split a long cache among blocks, and suggests these.
_SPLITS = (1, 4, 8, 16)


def contenders(case: Case) -> Contender | dict[str, Contender]:
    import flash_attn3_jax as flash

    require_16_bits(case)
    if case.dim != 128 or case.softcap:
        raise CannotRun("the wheel is built for head dim 128 only, and without softcap")
    require_no(case, "bias", "table", "dropout")
    require_no(case, "keys", why="not tried with")
    if case.first or case.prefix:
        raise CannotRun("has no such mask")
    if case.decode:
        return {
            f"num_splits={n}": Contender(functools.partial(_decode, flash, n), case.row_lengths)
            for n in _SPLITS
        }
    window = (case.window - 1, 0) if case.window else (-1, -1)
    options = {"is_causal": case.causal, "window_size": window}
    longest = int(np.diff(sequence_edges(case)).max())

    def attend(query: Array, key: Array, value: Array, edges: Array) -> Array:
        joined = (x.reshape(-1, *x.shape[2:]) for x in (query, key, value))
        out = flash.flash_mha_varlen(
            *joined, edges, max_seqlen_q=longest, max_seqlen_k=longest, **options
        )
        return out.reshape(query.shape)

    varlen = Contender(attend, functools.partial(sequence_edges, case))
    if case.docs or case.lengths:
        return varlen
    batched = Contender(lambda q, k, v, _: flash.flash_mha(q, k, v, **options), dict)
    if case.causal:
        return batched
    # Without a mask the backward has tiles of 80 queries. `flash_mha` rounds its scratch buffers
    # to 128, so that the kernel can overrun them; `flash_mha_varlen` leaves a tile to spare.
    return {"flash_mha_varlen": varlen, "flash_mha": batched}


def sequence_edges(case: Case) -> Int32[np.ndarray, " sequences+1"]:
    """The documents of all rows, end to end. A row's padding runs as one more."""
    row_starts = case.tokens * np.arange(case.batch)[:, None]
    real = np.minimum(case.document_edges(), case.row_lengths()[:, None])
    return np.union1d(row_starts + real, row_starts + case.tokens).astype(np.int32)


def _decode(
    flash: Any, splits: int, query: Array, key: Array, value: Array, lengths: Array
) -> Array:
    return flash.flash_mha_with_kvcache(query, key, value, cache_seqlens=lengths, num_splits=splits)

"""tokamax's Mosaic GPU attention, given each query's range of keys."""

import functools
import logging
from typing import Any

import numpy as np
from jaxtyping import Array

from benchmarks.cases import Case
from benchmarks.contender import Contender
from benchmarks.peers.common import dense_mask, require_16_bits, require_no


def contenders(case: Case) -> dict[str, Contender]:
    # The public function takes no ranges, and the public name of the op needs jax-triton.
    from tokamax._src.ops.attention.base import Mask
    from tokamax._src.ops.attention.pallas_mosaic_gpu import PallasMosaicGpuFlashAttention

    require_16_bits(case)
    require_no(case, "bias", "table", "dropout", "keys", why="not tried with")
    # It would warn, at length, of each shape for which it ships no tuning and uses its heuristics.
    logging.getLogger("absl").setLevel(logging.ERROR)
    attention = functools.partial(PallasMosaicGpuFlashAttention(), logits_soft_cap=case.softcap)

    def contender(is_causal: bool, **bounds: np.ndarray | None) -> Contender:
        def mask_inputs() -> dict[str, Any]:
            inputs = {name: x[:, None] for name, x in bounds.items() if x is not None}
            return inputs | ({"bool_mask": dense_mask(case)} if case.first else {})

        def attend(query: Array, key: Array, value: Array, inputs: dict[str, Array]) -> Array:
            return attention(query, key, value, mask=Mask(is_causal=is_causal, **inputs))

        return Contender(attend, mask_inputs)

    start, end = case.key_ranges()
    if case.first:
        start = np.zeros_like(start)
    is_padding, length = end == 0, case.row_lengths()[:, None]
    # Padding runs as a document, so that its gradients stay away from the real keys.
    own_start = _unless_all(0, np.where(is_padding, length, start))
    if not case.causal or case.prefix:
        own_end = _unless_all(case.tokens, np.where(is_padding, case.tokens, end))
        return {"ranges": contender(False, k_start=own_start, k_end=own_end)}
    ways = {"is_causal": contender(True, k_start=own_start)}
    if own_start is not None:
        # Without `is_causal` the forward is persistent and skips padding; the backward skips none.
        ranges = contender(False, k_start=_unless_all(0, start), k_end=end)
        ways["ranges"] = ranges._replace(forward_only=True)
    return ways


def _unless_all(trivial: int, bounds: np.ndarray) -> np.ndarray | None:
    return None if (bounds == trivial).all() else bounds.astype(np.int32)

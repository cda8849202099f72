"""FlashAttention 2, as torch ships it: the peer on Ampere's instructions. This needs torch."""

import numpy as np
import torch
from torch import Tensor

from benchmarks.cases import Case
from benchmarks.contender import Entry
from benchmarks.peers import in_torch
from benchmarks.peers.common import require_16_bits, require_no
from benchmarks.peers.in_torch import Layout


def entry(case: Case, device: str) -> Entry:
    require_16_bits(case)
    require_no(case, "first", "prefix", "softcap", "bias", "table")
    require_no(case, "decode", why="not tried with")
    window = {"window_size_left": case.window - 1, "window_size_right": 0} if case.window else {}
    sequences, layout = (None, None, case.tokens, case.kv_tokens), Layout(torch.clone, torch.clone)
    if case.docs or case.lengths:
        lengths = np.diff(np.minimum(case.document_edges(), case.row_lengths()[:, None])).ravel()
        edges = torch.as_tensor(np.cumsum([0, *lengths[lengths > 0]]), dtype=torch.int32).to(device)
        sequences, layout = (edges, edges, *[int(lengths.max())] * 2), _unpadded(case, device)

    def attend(*operands: Tensor) -> Tensor:
        flags = case.dropout or 0.0, case.causal, False
        return _flash_attention(*operands, *sequences, *flags, **window)[0]

    return in_torch.entry(case, attend, device, layout)


_flash_attention = torch.ops.aten._flash_attention_forward


def _unpadded(case: Case, device: str) -> Layout:
    """The real tokens of all rows end to end, as a model would keep them through its layers."""
    is_real = torch.as_tensor(np.arange(case.tokens) < case.row_lengths()[:, None], device=device)

    def back(x: Tensor) -> Tensor:
        return x.new_zeros(*is_real.shape, *x.shape[1:]).index_put_((is_real,), x)

    return Layout(lambda x: x[is_real], back)

"""torch's `scaled_dot_product_attention`, which picks its own kernels. This needs torch."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.cases import Case
from benchmarks.contender import CannotRun, Entry
from benchmarks.peers import in_torch
from benchmarks.peers.common import as_bias, require_no

_MOST_MASKED_PAIRS = 2**28  # Beyond this, a dense mask would take the other processes' memory.


def entry(case: Case, device: str) -> Entry:
    require_no(case, "softcap")
    arange, dtype = functools.partial(torch.arange, device=device), getattr(torch, case.dtype)
    has_mask = case.window or case.prefix or case.docs or case.lengths
    mask = _dense_mask(case, device) if has_mask or (case.causal and case.learned()) else None
    options = {"dropout_p": case.dropout or 0.0, "is_causal": case.causal and mask is None}

    def attend(query: Tensor, key: Tensor, value: Tensor, *learned: Tensor) -> Tensor:
        added = [as_bias(case, x, arange).to(dtype) for x in learned] + [mask] * (mask is not None)
        bias = functools.reduce(torch.add, added) if added else None
        shares_keys = case.heads != case.kv_heads
        return scaled_dot_product_attention(
            query, key, value, bias, enable_gqa=shares_keys, **options
        )

    return in_torch.entry(case, attend, device)


def _dense_mask(case: Case, device: str) -> Tensor:
    """Additive, so that torch need not convert it in every call."""
    rows = case.batch if case.lengths else 1
    if rows * case.queries * case.tokens > _MOST_MASKED_PAIRS:
        raise CannotRun("not tried: takes this mask only as a dense array")
    row, query, key = (torch.arange(n, device=device) for n in (rows, case.queries, case.tokens))
    tables = (torch.as_tensor(x, device=device) for x in case.tables())
    seen = case.mask_rule(row[:, None, None, None], query[:, None], key, *tables)
    return torch.where(seen, 0.0, -torch.inf).to(getattr(torch, case.dtype))

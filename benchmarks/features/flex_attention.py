"""A variant as FlexAttention's two functions. Importing this needs torch."""

import torch
from torch import Tensor

from benchmarks.features.variants import Variant
from benchmarks.peers import flex_attention


def attention(case: Variant, device: str) -> flex_attention.Attention:
    rule, heads = case.rule, case.heads
    table = None if case.table is None else torch.as_tensor(case.table, device=device)

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return rule(query, key, table)

    def alibi(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        # Under a causal mask the distance needs no abs.
        return score + (key - query) * torch.exp2((head + 1) * (-8.0 / heads))

    return flex_attention.compiled(case, mask_mod, alibi if case.alibi else None, device)

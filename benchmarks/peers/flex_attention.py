"""PyTorch's FlexAttention, compiled, with its block mask made ahead. Importing this needs torch."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from benchmarks.cases import Case
from benchmarks.contender import Entry
from benchmarks.peers import in_torch
from benchmarks.peers.common import require_no
from benchmarks.variants import Variant

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

_QUERIES_PER_STRIP = 1024  # A multiple of a block's 128.

# One process may compile for a whole suite, and the default stops at eight shapes.
torch._dynamo.config.recompile_limit = 256


def entry(case: Case, device: str) -> Entry:
    require_no(case, "dropout")
    attend = attention(case, device)

    def with_learned(query: Tensor, key: Tensor, value: Tensor, learned: Tensor) -> Tensor:
        def add(score: Tensor, batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return score + case.added(learned, head, i, j)

        return attend(query, key, value, score_mod=add)

    if case.learned():
        require_no(case, "softcap", why="not tried with a bias or a table, and")
    return in_torch.entry(case, with_learned if case.learned() else attend, device)


def attention(case: Case, device: str) -> Callable[..., Tensor]:
    if device == "cuda":  # TF32, as XLA has by default. Without it, float32 gets no tensor cores.
        torch.set_float32_matmul_precision("high")
    mask_mod, score_mod = (_variant_mods if isinstance(case, Variant) else _mods)(case, device)
    return functools.partial(
        torch.compile(flex_attention, dynamic=False, fullgraph=True),
        score_mod=score_mod,
        block_mask=mask_mod and block_mask(case, mask_mod, device),
        enable_gqa=case.heads != case.kv_heads,
    )


def _mods(case: Case, device: str) -> tuple[MaskMod | None, ScoreMod | None]:
    tables = [torch.as_tensor(x, device=device) for x in case.tables()]
    softcap = case.softcap

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return case.mask_rule(batch, query, key, *tables)

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return softcap * torch.tanh(score / softcap)

    is_masked = case.causal or case.docs or case.lengths
    return mask_mod if is_masked else None, capped if softcap else None


def _variant_mods(case: Variant, device: str) -> tuple[MaskMod, ScoreMod | None]:
    rule, heads = case.rule, case.heads
    lookup = None if case.lookup is None else torch.as_tensor(case.lookup, device=device)

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return rule(query, key, lookup)

    def alibi(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        # Under a causal mask the distance needs no abs.
        return score + (key - query) * torch.exp2((head + 1) * (-8.0 / heads))

    return mask_mod, alibi if case.alibi else None


def block_mask(case: Case, mask_mod: MaskMod, device: str) -> BlockMask:
    """What `create_block_mask` gives, in strips: whole, 32k tokens take it 8 GB an index."""

    def strip(start: int) -> BlockMask:
        def shifted(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return mask_mod(batch, head, start + query, key)

        rows = case.batch if case.lengths else None
        queries = min(_QUERIES_PER_STRIP, case.queries - start)
        return create_block_mask(shifted, rows, None, queries, case.tokens, device=device)

    strips = [strip(start) for start in range(0, case.queries, _QUERIES_PER_STRIP)]
    torch.cuda.empty_cache()
    tables = {
        name: torch.cat([getattr(strip, name) for strip in strips], dim=2)
        for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
    }
    lengths = case.queries, case.tokens
    return BlockMask.from_kv_blocks(**tables, mask_mod=mask_mod, seq_lengths=lengths)

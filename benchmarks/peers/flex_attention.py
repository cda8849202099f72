"""PyTorch's FlexAttention, compiled, with its block mask made ahead. Importing this needs torch."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import torch
from jaxtyping import Array, Float
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from benchmarks.cases import Case
from benchmarks.contender import Calls, CannotRun, Entry

VERSION = f"torch {torch.__version__}"

Operand = Float[Tensor, "batch heads T dim"]
Attention = Callable[[Operand, Operand, Operand], Operand]
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

_QUERIES_PER_STRIP = 1024  # A multiple of a block's 128.

# One process may compile for a whole suite, and the default stops at eight shapes.
torch._dynamo.config.recompile_limit = 256


@dataclass
class Results:
    """The output, then any gradients. Iterating gives them as JAX arrays in JAX's layout."""

    tensors: tuple[Operand, ...]

    def block_until_ready(self) -> None:
        """What `jax.block_until_ready`, and so the timer, calls."""
        if self.tensors[0].is_cuda:
            torch.cuda.synchronize()

    def __iter__(self) -> Iterator[Float[Array, "batch T heads dim"]]:
        copies = Results(tuple(_transposed_copy(x.detach()) for x in self.tensors))
        copies.block_until_ready()
        return map(jnp.from_dlpack, copies.tensors)


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise CannotRun("has a backward pass only on a GPU")


def entry(case: Case, device: str) -> Entry:
    attend = attention(case, device)
    makers = {"forward": _forward, "forward_backward": forward_backward}

    def calls(operands: tuple[Array, ...]) -> Calls:
        tensors = to_torch(operands)
        calls = {which: makers[which](attend, tensors) for which in case.passes}
        return {"forward": _as_graph(calls["forward"])} if case.decode else calls

    # torch compiles at the first call. Its memory then goes back to the other processes.
    dtype = getattr(torch, case.dtype)
    zeros = [
        _transposed_copy(torch.zeros(x.shape, dtype=dtype, device=device)) for x in case.operands()
    ]
    for which in case.passes:
        makers[which](attend, zeros)().block_until_ready()
    del zeros
    torch.cuda.empty_cache()
    return Entry(calls)


def attention(case: Case, device: str) -> Attention:
    ids, lengths = (
        torch.as_tensor(x, device=device) for x in (case.document_ids(), case.row_lengths())
    )
    softcap = case.softcap

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return case.mask_rule(batch, query, key, ids, lengths)

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return softcap * torch.tanh(score / softcap)

    is_masked = case.causal or case.docs or case.lengths
    return compiled(case, mask_mod if is_masked else None, capped if softcap else None, device)


def compiled(
    case: Case, mask_mod: MaskMod | None, score_mod: ScoreMod | None, device: str
) -> Attention:
    return functools.partial(
        torch.compile(flex_attention, dynamic=False, fullgraph=True),
        score_mod=score_mod,
        block_mask=mask_mod and block_mask(case, mask_mod, device),
        enable_gqa=case.heads != case.kv_heads,
    )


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


def to_torch(operands: Sequence[Float[Array, "batch T heads dim"]]) -> list[Operand]:
    shared = [torch.from_dlpack(x) for x in jax.block_until_ready(operands)]
    copies = Results(tuple(_transposed_copy(x) for x in shared))
    copies.block_until_ready()  # JAX does not know that torch still reads its memory.
    return list(copies.tensors)


def forward_backward(attend: Attention, tensors: Sequence[Operand]) -> Callable[[], Results]:
    qkv, cotangent = [x.detach().requires_grad_() for x in tensors[:3]], tensors[3]

    def call() -> Results:
        out = attend(*qkv)
        return Results((out, *torch.autograd.grad(out, qkv, cotangent)))

    return call


def _forward(attend: Attention, tensors: Sequence[Operand]) -> Callable[[], Results]:
    return torch.no_grad()(lambda: Results((attend(*tensors[:3]),)))


def _as_graph(call: Callable[[], Results]) -> Callable[[], Results]:
    """As a CUDA graph, because torch's dispatch can take as long as a decoding kernel."""
    call().block_until_ready()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # JAX has threads too.
        results = call()

    # The graph holds only addresses, so the default keeps the operands alive.
    def replay(owner: object = call) -> Results:
        graph.replay()
        return results

    return replay


def _transposed_copy(x: Tensor) -> Tensor:
    """Swaps tokens and heads. Unlike `contiguous`, it gives an axis of one its usual stride."""
    swapped = x.transpose(1, 2)
    return x.new_empty(swapped.shape).copy_(swapped)

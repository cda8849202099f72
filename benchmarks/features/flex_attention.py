"""FlexAttention, called as its documentation recommends. Only this file needs torch."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import torch
from jaxtyping import Array, Float
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.contender import CannotRun
from benchmarks.features.variants import Variant

VERSION = f"torch {torch.__version__}"


@dataclass
class Results:
    """The output, then the gradients of the query, key and value."""

    tensors: tuple[Float[Tensor, "batch heads T dim"], ...]

    def block_until_ready(self) -> None:
        """What `jax.block_until_ready`, and so the timer, calls."""
        torch.cuda.synchronize()

    def to_jax(self, dtype: str) -> tuple[Float[Array, "batch T heads dim"], ...]:
        on_host = (x.detach().transpose(1, 2).contiguous().float().cpu() for x in self.tensors)
        return tuple(jnp.asarray(x.numpy().astype(jnp.dtype(dtype))) for x in on_host)


def forward_backward(case: Variant, operands: tuple[Array, ...]) -> Callable[[], Results]:
    """The call to time, already compiled."""
    if not torch.cuda.is_available():
        raise CannotRun("has a backward pass only on a GPU")
    *qkv, cotangent = (to_torch(x, "cuda") for x in operands)
    qkv = [x.requires_grad_() for x in qkv]
    attend = attention(case, "cuda")

    def call() -> Results:
        out = attend(*qkv)
        return Results((out, *torch.autograd.grad(out, qkv, cotangent)))

    call().block_until_ready()
    return call


def attention(case: Variant, device: str) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    rule, heads = case.rule, case.heads
    table = None if case.table is None else torch.as_tensor(case.table, device=device)

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return rule(query, key, table)

    def alibi(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        # Under a causal mask the distance needs no abs.
        return score + (key - query) * torch.exp2((head + 1) * (-8.0 / heads))

    # It is not timed, so it is not worth compiling. Its dense temporaries go back to the others.
    block_mask = create_block_mask(mask_mod, None, None, case.tokens, case.tokens, device=device)
    torch.cuda.empty_cache()
    compiled = torch.compile(flex_attention, dynamic=False)
    score_mod = alibi if case.alibi else None
    return lambda *qkv: compiled(*qkv, score_mod=score_mod, block_mask=block_mask)


def to_torch(
    x: Float[Array, "batch T heads dim"], device: str
) -> Float[Tensor, "batch heads T dim"]:
    on_host = torch.from_numpy(np.asarray(x).astype(np.float32))  # NumPy has no bfloat16.
    return on_host.to(device).to(getattr(torch, x.dtype.name)).transpose(1, 2).contiguous()

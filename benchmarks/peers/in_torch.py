"""How a peer in PyTorch enters the benchmark. Importing this needs torch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import torch
from jaxtyping import Array
from torch import Tensor

from benchmarks.cases import Case
from benchmarks.contender import Calls, CannotRun, Entry

Attention = Callable[..., Tensor]  # Of the query, the key, the value and what is learned.


def _transposed_copy(x: Tensor) -> Tensor:
    """Swaps tokens and heads. Unlike `contiguous`, it gives an axis of one its usual stride."""
    swapped = x.transpose(1, 2)
    return x.new_empty(swapped.shape).copy_(swapped)


class Layout(NamedTuple):
    """Copies from `(batch, tokens, heads, dim)` into the peer's own, and back. Neither is timed."""

    there: Callable[[Tensor], Tensor]
    back: Callable[[Tensor], Tensor]


HEADS_FIRST = Layout(_transposed_copy, _transposed_copy)


@dataclass
class Results:
    """The output, then any gradients. Iterating gives them as JAX arrays in JAX's layout."""

    tensors: Sequence[Tensor]
    layout: Layout

    def block_until_ready(self) -> None:
        """What `jax.block_until_ready`, and so the timer, calls."""
        _wait_for(self.tensors)

    def __iter__(self) -> Iterator[Array]:
        return map(jnp.from_dlpack, _copies([x.detach() for x in self.tensors], self.layout.back))


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise CannotRun("needs a torch that has CUDA")


def entry(case: Case, attend: Attention, device: str, layout: Layout = HEADS_FIRST) -> Entry:
    makers = {"forward": _forward, "forward_backward": _forward_backward}

    def calls(operands: tuple[Array, ...]) -> Calls:
        shared = [torch.from_dlpack(x) for x in jax.block_until_ready(operands)]
        tensors = _copies(shared, layout.there)
        calls = {which: makers[which](attend, tensors, layout) for which in case.passes}
        return {"forward": _as_graph(calls["forward"])} if case.decode else calls

    # torch compiles at the first call. Its memory then goes back to the other processes.
    kinds = ((x.shape, getattr(torch, x.dtype.name)) for x in case.operands())
    zeros = _copies([torch.zeros(n, dtype=kind, device=device) for n, kind in kinds], layout.there)
    for which in case.passes:
        makers[which](attend, zeros, layout)().block_until_ready()
    del zeros
    torch.cuda.empty_cache()
    return Entry(calls, notes=(f"torch {torch.__version__}",))


def _wait_for(tensors: Sequence[Tensor]) -> None:
    if tensors[0].is_cuda:
        torch.cuda.synchronize()


def _copies(tensors: Sequence[Tensor], copy: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """What is learned keeps its layout."""
    copies = [*map(copy, tensors[:4]), *(x.contiguous().clone() for x in tensors[4:])]
    _wait_for(copies)  # JAX knows nothing of torch's reads and writes.
    return copies


def _forward_backward(
    attend: Attention, tensors: Sequence[Tensor], layout: Layout
) -> Callable[[], Results]:
    inputs = [x.detach().requires_grad_() for x in (*tensors[:3], *tensors[4:])]

    def call() -> Results:
        out = attend(*inputs)
        return Results((out, *torch.autograd.grad(out, inputs, tensors[3])), layout)

    return call


def _forward(attend: Attention, tensors: Sequence[Tensor], layout: Layout) -> Callable[[], Results]:
    return torch.no_grad()(lambda: Results([attend(*tensors[:3], *tensors[4:])], layout))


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

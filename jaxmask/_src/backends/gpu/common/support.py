"""What both families of kernels ask of a call. It imports no Mosaic GPU, which older jax lacks."""

import sys

import jax
import jax.numpy as jnp

from jaxmask._src.backends.protocol import Request
from jaxmask._src.core.arrays import round_up

WIDEST_HEAD = 256  # For one block. On Hopper, two can share a head.
MOST_DECODED_QUERIES = 32  # The decode kernels take no more.
MOST_SHORT_KEYS = 512  # Above this, Hopper leaves no call to the portable kernels for its shape.
_OLDEST_JAX = (0, 11, 2)


def is_only_lowered(request: Request) -> bool:
    """Asked for by name, the kernels may be lowered for CUDA on a host that has no GPU."""
    return request.is_named and request.device.platform == "cpu"


def is_decoding(q_len: int, kv_len: int) -> bool:
    """With fewer keys for each query, combining the splits takes longer than reading the keys."""
    return q_len <= MOST_DECODED_QUERIES and kv_len > 16 * q_len


def is_halved(dim: int) -> bool:
    return dim > WIDEST_HEAD


def width(dim: int) -> int:
    """The dims of a head that a block of Hopper's kernels has on chip."""
    return round_up(dim, 64) // 2 if is_halved(dim) else round_up(dim, 32)


def needs_small_tiles(block_side: int) -> bool:
    """Whether tiles of 64 fit `blocks` with such a side much better than those of 128."""
    return block_side < 128 or block_side % 128 == 64


def why_not(request: Request, widest: int = WIDEST_HEAD) -> str | None:
    if request.is_symbolic:
        return "the kernels need sizes that are numbers, got symbolic ones"
    if jax.__version_info__ < _OLDEST_JAX:
        needed = ".".join(map(str, _OLDEST_JAX))
        python = "" if sys.version_info >= (3, 12) else "move to Python 3.12 or later, and "
        return (
            f"the kernels need jax {needed} or later, got {jax.__version__}: "
            f"{python}run `pip install -U 'jax>={needed}'`"
        )
    if obstacle := _why_not_the_score_fn(request):
        return obstacle
    if (dim := max(request.dim, request.value_dim)) > widest:
        return (
            f"the kernels need head dims of at most {WIDEST_HEAD}, or {2 * WIDEST_HEAD} in 16 bits "
            f"on Hopper (without pages; to decode, two multiples of 64 above {WIDEST_HEAD}), "
            f"got {dim}"
        )
    return None


def _why_not_the_score_fn(request: Request) -> str | None:
    if request.score_fn is None:
        return None
    from jaxmask._src.backends.gpu.common.fusing import why_not_fusible

    is_learned = any(jnp.issubdtype(x.dtype, jnp.floating) for x in request.score_fn.tables)
    if is_learned and request.is_reproducible:
        return "the kernels sum the gradient of a score_fn's table in no fixed order"
    return why_not_fusible(request.score_fn)

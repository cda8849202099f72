"""Picks the implementation for a call, and says why."""

import functools
import importlib.util
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp

from jaxmask._backends import blockwise
from jaxmask._backends.passes import Passes, on_cuda_else
from jaxmask._device import Device, is_hopper
from jaxmask._planning.tile_shapes import WIDEST_HEAD
from jaxmask._scores.change import ScoreFunction
from jaxmask._warnings import warn

Implementation = Literal["pallas", "blockwise", "reference"]

_OLDEST_JAX_FOR_KERNELS = (0, 11, 2)


class Choice(NamedTuple):
    implementation: Implementation
    reason: str
    platform: str
    is_automatic: bool

    def passes(self, reproducible: bool = False) -> Passes | None:
        """None for the reference, which needs none."""
        if self.implementation == "reference":
            return None
        if self.implementation == "blockwise":
            return blockwise.passes(self.platform)
        assert self.implementation == "pallas"
        from jaxmask._backends import hopper  # Imports Mosaic GPU, which older jax lacks.

        kernels = hopper.passes(reproducible)
        return on_cuda_else(kernels, blockwise.passes("cpu")) if self.is_automatic else kernels

    def warn_if_slow(self) -> None:
        if self.is_automatic and self.platform == "gpu" and self.implementation == "blockwise":
            _warn_once(self.reason)


def choose(
    asked: Implementation | None,
    device: Device,
    dtype: jnp.dtype,
    dims: tuple[int, int],
    function: ScoreFunction | None,
) -> Choice:
    if asked is not None and asked not in get_args(Implementation):
        raise ValueError(
            f"implementation must be None or one of {get_args(Implementation)}, got {asked!r}."
        )
    obstacle = _kernel_obstacle(dtype, *dims)
    # Asked for by name, the kernels may be lowered for CUDA on a host that has no GPU.
    if not is_hopper(device) and (asked is None or device.platform != "cpu"):
        obstacle = f"the kernels need a Hopper GPU (H100, H200), got {device.device_kind}"
    if function is not None and obstacle is None and asked in (None, "pallas"):
        from jaxmask._backends.hopper.fusing import why_not_fusible

        obstacle = why_not_fusible(function.program)
    if asked == "pallas" and obstacle:
        raise ValueError(f'implementation="pallas" cannot serve this call: {obstacle}.')
    if asked is not None:
        return Choice(asked, "it was asked for", device.platform, is_automatic=False)
    if obstacle:
        return Choice("blockwise", obstacle, device.platform, is_automatic=True)
    reason = f"the kernels serve {dtype} on {device.device_kind}"
    return Choice("pallas", reason, device.platform, is_automatic=True)


def _kernel_obstacle(dtype: jnp.dtype, dim: int, value_dim: int) -> str | None:
    if dtype not in (jnp.bfloat16, jnp.float16):
        return f"the kernels need bfloat16 or float16, got {dtype}"
    if max(dim, value_dim) > WIDEST_HEAD:
        return f"the kernels need head dims of at most {WIDEST_HEAD}, got {max(dim, value_dim)}"
    if jax.__version_info__ < _OLDEST_JAX_FOR_KERNELS:
        needed = ".".join(map(str, _OLDEST_JAX_FOR_KERNELS))
        return f"the kernels need jax {needed} or later (Python 3.12), got {jax.__version__}"
    if importlib.util.find_spec("absl") is None:
        return "the kernels need the package absl-py, which is not installed"
    return None


@functools.cache
def _warn_once(reason: str) -> None:
    warn(
        f"jaxmask runs without its Pallas kernels, and much slower, because {reason}. "
        'Pass implementation="blockwise" to silence this.'
    )

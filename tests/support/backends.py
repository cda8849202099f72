"""What the suite knows of a backend, all of it from the registry."""

import contextlib
from unittest import mock

import jax.numpy as jnp

from jaxmask._src.backends import registry
from jaxmask._src.backends.gpu.sm80.backend import Portable
from jaxmask._src.backends.protocol import Request
from jaxmask._src.core.device import default_device


def names():
    """The plainest backend first."""
    return [backend.name for backend in reversed(registry.BACKENDS)]


def needs_cuda(name):
    return registry.named(name).needs_cuda


def is_dense(name):
    return registry.named(name).is_dense


def is_portable(name):
    return isinstance(registry.named(name), Portable)


def without_gpu(name):
    """Where a family of kernels runs on a CPU. Each context needs another environment."""
    if is_portable(name):
        from tests.support.emulator.lowering import emulated

        return emulated()
    from tests.support.interpreter import interpreted

    return interpreted()


def no_handing_over():
    """Hopper's kernels keep the calls on which the portable ones are faster."""
    return mock.patch("jaxmask._src.backends.gpu.sm90.tiles.why_slower", lambda _: None)


@contextlib.contextmanager
def always_tiled():
    """Treats short sequences as long ones: in large tiles, and with no bits that they can spare."""
    with (
        mock.patch("jaxmask._src.backends.blockwise.backend.MOST_SMALL_TOKENS", -1),
        mock.patch("jaxmask._src.masks.arbitrary._MARGIN", 0),
        mock.patch("jaxmask._src.masks.arbitrary._MOST_STORED_PAIRS", 0),
        mock.patch("jaxmask._src.backends.gpu.sm80.tiles.SHORT", 64),
        mock.patch("jaxmask._src.backends.gpu.sm90.strategy.FEW_KEYS", 0),
        no_handing_over(),
    ):
        yield


def dtype_of(name):
    """What the backend is made for."""
    return jnp.bfloat16 if needs_cuda(name) else jnp.float32


def serves(name, dtype, dim=64):
    return _why_not(name, dtype, dim) is None


def why_not(name, *, has_gpu):
    """Why an ordinary call cannot run here. By name, kernels are served without their device."""
    if has_gpu and default_device().platform != "gpu":
        return f"needs a GPU, found {default_device().device_kind}"
    return _why_not(name, dtype_of(name))


def _why_not(name, dtype, dim=64):
    request = Request(default_device(), jnp.dtype(dtype), dim, dim, 4096, 4096, is_named=True)
    return registry.named(name).why_not(request)

"""Which device a call is going to run on, as far as tracing can tell."""

from typing import Any, TypeAlias

import jax
from jax.extend import backend

from jaxmask._src.core.arrays import is_traced

Device: TypeAlias = Any  # `jax.Device` is not valid as a type.
NOT_NVIDIA = (0, 0)
SHARED_MEMORY: dict[tuple[int, ...], int] = {
    **dict.fromkeys([(8, 0), (8, 7)], 163 << 10),
    **dict.fromkeys([(9, 0), (10, 0), (10, 3), (11, 0)], 227 << 10),
}


def default_device() -> Device:
    chosen = backend.get_default_device()
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str) else chosen


def device_of(array: Any) -> Device:
    """Where a concrete array lives. A traced one does not say, so it gets the default."""
    if isinstance(array, jax.Array) and not is_traced(array):
        return next(iter(array.devices()))
    return default_device()


def capability(device: Device) -> tuple[int, ...]:
    name = getattr(device, "compute_capability", None) or ""  # AMD's begin with "gfx".
    return tuple(map(int, name.split("."))) if name[:1].isdigit() else NOT_NVIDIA


def is_hopper(device: Device) -> bool:
    return capability(device) == (9, 0)


def shared_memory(device: Device) -> int:
    """The bytes that a thread block may have. An unknown card gets the least since Ampere."""
    return SHARED_MEMORY.get(capability(device), 99 << 10)


def multiprocessors() -> int:
    """How many thread blocks of a resident kernel run at once; an H100's where there is no GPU."""
    return getattr(default_device(), "core_count", 132)

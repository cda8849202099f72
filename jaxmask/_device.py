"""Which device a call is going to run on, as far as tracing can tell."""

from typing import Any, TypeAlias

import jax
from jax.extend import backend

from jaxmask._arrays import is_traced

Device: TypeAlias = Any  # `jax.Device` is not valid as a type.


def default_device() -> Device:
    chosen = backend.get_default_device()
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str) else chosen


def device_of(array: Any) -> Device:
    """Where a concrete array lives. A traced one does not say, so it gets the default."""
    if isinstance(array, jax.Array) and not is_traced(array):
        return next(iter(array.devices()))
    return default_device()


def is_hopper(device: Device) -> bool:
    return getattr(device, "compute_capability", None) == "9.0"


def multiprocessors() -> int:
    """How many thread blocks of a resident kernel run at once; an H100's where there is no GPU."""
    return getattr(default_device(), "core_count", 132)

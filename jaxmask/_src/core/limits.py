"""The limits on sizes. Each is checked on shapes alone, before anything is allocated."""

import math
import os

import jax
import jax.numpy as jnp

from jaxmask._src.core.arrays import is_traced
from jaxmask._src.core.device import Device, default_device
from jaxmask._src.core.symbolic import exceeds

# Indices are int32. The planner's hash table has two slots for each token, and the far edge of a
# window can lie three lengths out.
MOST_TOKENS = 2**29
# Sequences x heads x tokens of one operand. It bounds the kernels' work items, their grids, and
# the steps of a kernel over a group's heads, which must stay below 2**30.
MOST_VECTORS = 2**30
ALWAYS_FITS = 2**28  # Spares most calls the questions to the system.
# No accelerator has so much, so even a program that is only traced or compiled is refused.
_MOST_BYTES_A_DEVICE = 2**40


def require_tokens(name: str, tokens: int) -> None:
    if exceeds(tokens, MOST_TOKENS):
        raise ValueError(
            f"{name} is {tokens:,} tokens long: expected at most {MOST_TOKENS:,} (2**29), as "
            "indices are 32-bit."
        )


def require_operand(name: str, shape: tuple[int, ...]) -> None:
    """For a `(*batch, tokens, heads, dim)` array."""
    require_tokens(f"{name} of shape {shape}", shape[-3])
    if exceeds(vectors := math.prod(shape[:-1]), MOST_VECTORS):
        raise ValueError(
            f"{name} has shape {shape}, so batch x tokens x heads is {vectors:,}: expected at most "
            f"{MOST_VECTORS:,} (2**30), as indices are 32-bit. Split the batch or the heads."
        )


def require_room(
    what: str, nbytes: int, instead: str, device: Device = None, *, may_run: bool = True
) -> None:
    """Refuses what no device could hold or, if it is about to be made, what those here cannot.

    `nbytes` is the least that `what` takes, so nothing that could have run is refused.
    """
    if not exceeds(nbytes, ALWAYS_FITS):
        return
    device = device or default_device()
    # An array may be sharded over all devices. Those of a CPU share their host's memory.
    copies = jax.process_count() if device.platform == "cpu" else device.client.device_count()
    memory = _memory(device)
    room, whose = _MOST_BYTES_A_DEVICE * jax.device_count(), "the limit for any program"
    if memory is not None and nbytes > memory * copies and may_run and _is_eager():
        room, whose = memory * copies, f"the {device.platform.upper()} memory here"
    elif memory is not None:
        room = max(room, memory * copies)
    if nbytes > room:
        raise ValueError(
            f"{what} would take {_in_units(nbytes)}: expected at most {_in_units(room)}, {whose}. "
            + instead
        )


def _memory(device: Device) -> int | None:
    if device.platform != "cpu":
        try:
            return (device.memory_stats() or {}).get("bytes_limit")
        except jax.errors.JaxRuntimeError:  # Another host's device, or one only compiled for.
            return None
    if not hasattr(os, "sysconf"):
        return None
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _is_eager() -> bool:
    """Under `jit` and its kin even an operation on constants is traced."""
    return not is_traced(jnp.arange(2) + 1)


def _in_units(nbytes: int) -> str:
    return f"{nbytes / 2**40:,.1f} TiB" if nbytes >= 2**40 else f"{nbytes / 2**30:,.1f} GiB"

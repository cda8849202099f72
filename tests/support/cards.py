"""Compiles for a GPU on a machine that has none. Needs jax's CUDA plugin, but no driver.

Mosaic keeps the first architecture that a process compiles for, so a process has only one.
"""

import ctypes
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

# For each architecture, a card and the KiB of shared memory that a block may have.
CARDS = {
    80: ("A100", 163),
    86: ("A10", 99),
    89: ("L4", 99),
    90: ("H100 80GB HBM3", 227),
    100: ("B200", 227),
    120: ("GeForce RTX 5090", 99),
}
ARCHITECTURE = int(os.environ.get("JAXMASK_TEST_SM", "90"))
_DEVICE_FACTS = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.9,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 << 10,
    "registers_per_core_limit": 1 << 16,
    "registers_per_block_limit": 1 << 16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "memory_bandwidth": 3 * 10**12,
    "l2_cache_size": 50 << 20,
    "device_memory_size": 80 * 10**9,
}


class Assembly(NamedTuple):
    """What ptxas said of the Mosaic kernels in a program."""

    log: str
    temporary_bytes: int

    @property
    def spilled_bytes(self):
        """One number for each kernel."""
        return [int(n) for n in re.findall(r"stack frame, (\d+) bytes spill stores", self.log)]

    @property
    def serialises_wgmma(self):
        return "instructions are serialized" in self.log


def cards(count):
    (card, kibibytes), (major, minor) = CARDS[ARCHITECTURE], divmod(ARCHITECTURE, 10)
    own = {
        "shared_memory_per_block_optin": kibibytes << 10,
        "shared_memory_per_core": (kibibytes + 1) << 10,
    }
    facts = " ".join(f"{name}: {value}" for name, value in (_DEVICE_FACTS | own).items())
    features = "feature_extension: ACCELERATED_FEATURES" if major > 9 else ""
    config = (
        f'platform_name: "CUDA" device_description_str: "NVIDIA {card}" gpu_device_info {{ '
        f"cuda_compute_capability {{ major: {major} minor: {minor} {features} }} {facts} }}"
    )
    # The platform must be named: the default one is the TPU.
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{count}"
    )
    return topology.devices


def compile_for_card(function, *args, **options):
    (device,) = cards(1)
    sharding = jax.sharding.SingleDeviceSharding(device)
    specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    with jax.default_device(device):  # Mosaic takes its architecture from the default device.
        return jax.jit(function).lower(*specs).compile(compiler_options=options)


def _with_dump(kind, function, *args, **options):
    """The compiled program, and what Mosaic printed of the kind asked for.

    Given a folder to write to, Mosaic would dump every stage, and take twice as long.
    """
    with (
        tempfile.TemporaryFile("w+") as printed,
        mock.patch.dict(os.environ, {f"MOSAIC_GPU_DUMP_{kind}": "1"}),
    ):
        stdout = os.dup(1)
        os.dup2(printed.fileno(), 1)
        try:
            program = compile_for_card(function, *args, **options)
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(stdout, 1)
            os.close(stdout)
        printed.seek(0)
        return program, printed.read()


def ptx(function, *args):
    """The code of all kernels in a program, XLA's and Mosaic's."""
    with tempfile.TemporaryDirectory() as folder:
        program, mosaics = _with_dump(
            "PTX", function, *args, xla_dump_to=folder, xla_dump_emitter_re="ptx"
        )
        assert ".entry" in mosaics or "mosaic_gpu" not in program.as_text()
        return mosaics + "".join(path.read_text() for path in Path(folder).glob("*.ptx"))


def assemble(function, *args):
    program, log = _with_dump("PTXAS", function, *args)
    return Assembly(log, program.memory_analysis().temp_size_in_bytes)

"""Compiles for an H100 on a machine that has none. Needs jax's CUDA plugin, but no driver."""

import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

_DEVICE_FACTS = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.9,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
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


def h100s(count):
    facts = " ".join(f"{name}: {value}" for name, value in _DEVICE_FACTS.items())
    config = (
        'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        f"gpu_device_info {{ cuda_compute_capability {{ major: 9 }} {facts} }}"
    )
    # The platform must be named: the default one is the TPU.
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{count}"
    )
    return topology.devices


def compile_for_h100(function, *args, **options):
    (device,) = h100s(1)
    sharding = jax.sharding.SingleDeviceSharding(device)
    specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    with jax.default_device(device):  # Mosaic takes its architecture from the default device.
        return jax.jit(function).lower(*specs).compile(compiler_options=options)


def ptx(function, *args):
    """The code of all kernels in a program, XLA's and Mosaic's."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_TO=folder),
    ):
        compile_for_h100(function, *args, xla_dump_to=folder, xla_dump_emitter_re=".*")
        return "".join(path.read_text() for path in Path(folder).glob("*.ptx"))


def assemble(function, *args):
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTXAS="1", MOSAIC_GPU_DUMP_TO=folder),
    ):
        memory = compile_for_h100(function, *args).memory_analysis()
        log = "".join(log.read_text() for log in sorted(Path(folder).glob("*.ptxas")))
        return Assembly(log, memory.temp_size_in_bytes)

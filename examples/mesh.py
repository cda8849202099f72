"""Lays a model and its batches out on devices. Attention needs no word of it."""

import math
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from configs import require
from examples.config import MeshConfig

# Which dim of a projection's kernel holds the heads.
_HEADS_DIM = {"query": 1, "key": 1, "value": 1, "out": 0}


def make_mesh(config: MeshConfig) -> Mesh:
    sizes = config.rows, config.tokens, config.heads
    needed, devices = math.prod(sizes), jax.devices()
    require(
        needed <= len(devices),
        f"mesh needs {needed} devices, got {len(devices)}. To simulate them on a CPU, set "
        f"JAX_NUM_CPU_DEVICES={needed}.",
    )
    axes = "rows", "tokens", "heads"
    return jax.make_mesh(sizes, axes, (AxisType.Auto,) * 3, devices=devices[:needed])


def of_batch(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec("rows", "tokens"))


def of_parameter(mesh: Mesh, path: tuple[Any, ...], shape: tuple[int, ...]) -> NamedSharding:
    """Attention's projections are split by head, if they have enough. The rest is replicated."""
    name = jax.tree_util.keystr(path, simple=True, separator="/")
    dim = next((dim for part, dim in _HEADS_DIM.items() if f"attention/{part}/" in name), None)
    if dim is None or shape[dim] % mesh.shape["heads"]:
        return NamedSharding(mesh, PartitionSpec())
    return NamedSharding(mesh, PartitionSpec(*[None] * dim, "heads"))

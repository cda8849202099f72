"""Finds out how a call is sharded, and gives each device its part of every pass.

Types tell how arrays lie along Explicit axes, so `shard_map` serves those. Along Auto axes only the
compiler knows, and `custom_partitioning` asks it.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from jaxmask._src.backends.batching import vmap_as_batch
from jaxmask._src.backends.protocol import Passes
from jaxmask._src.core.mesh import mesh_of
from jaxmask._src.sharding import dims
from jaxmask._src.sharding.local import Shard
from jaxmask._src.sharding.split import Split

Run: TypeAlias = Callable[..., Any]
_DIMS_OF_RESULTS = {
    "forward": dims.of_forward,
    "backward": dims.of_backward,
    "tangent": dims.of_tangents,
    "score": dims.of_scores,
}


def distribute(passes: Passes, query: Any, key: Any) -> Passes:
    """The passes for operands of these types, ready for `vmap`."""
    mesh = mesh_of((query, key))
    partitioned = _replaced(passes, functools.partial(_partitioned, passes))
    has_auto_axes = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
    # A `jit` with `in_shardings` need not show its mesh while it traces.
    if (has_auto_axes and not mesh.manual_axes) or (mesh.empty and jax.device_count() > 1):
        return vmap_as_batch(partitioned)
    if not mesh.explicit_axes:
        return vmap_as_batch(passes)
    split = Split.of(*(_typed(x, mesh) for x in (query, key)))
    mapped = _replaced(passes, functools.partial(_mapped, vmap_as_batch(passes), split))
    # No type shows how an axis that `vmap` has taken is sharded.
    return mapped if split.batch or mesh.manual_axes else vmap_as_batch(mapped, partitioned)


def may_be_sharded(operands: Any) -> bool:
    mesh = mesh_of(operands)
    return jax.device_count() > 1 if mesh.empty else mesh.size > 1


def _typed(x: Any, mesh: AbstractMesh) -> jax.ShapeDtypeStruct:
    sharding = NamedSharding(mesh, jax.typeof(x).sharding.spec)
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def _replaced(passes: Passes, run: Run) -> Passes:
    """Each pass becomes `run(its_name, what_is_static, *arguments)`."""
    return passes._replace(
        forward=functools.partial(run, "forward", ()),
        backward=functools.partial(run, "backward", ()),
        tangent=functools.partial(run, "tangent", ()),
        score=lambda fill, inputs: run("score", (fill,), inputs),
    )


def _on_a_device(
    passes: Passes, split: Split, name: str, static: tuple[Any, ...], arguments: Any
) -> tuple[Run, Any, Any]:
    """What a device runs, and the `PartitionSpec`s of its arguments and of its results."""
    split = split._replace(keys=()) if name == "score" else split
    named = dims.of_arguments(*arguments), _DIMS_OF_RESULTS[name](*arguments)
    run = functools.partial(getattr(Shard(passes, split, *named), name), *static)
    return run, *jax.tree.map(split.spec, named)


def _mapped(
    passes: Passes, split: Split, name: str, static: tuple[Any, ...], *arguments: Any
) -> Any:
    run, given, giving = _on_a_device(passes, split, name, static, arguments)
    return jax.shard_map(run, in_specs=given, out_specs=giving, check_vma=False)(*arguments)


def _partitioned(passes: Passes, name: str, static: tuple[Any, ...], *arguments: Any) -> Any:
    def partition(mesh: Any, shapes: Any, _: Any) -> tuple[Any, ...]:
        split = Split.of(*(_along_whole_axes(x, mesh) for x in (shapes[0].query, shapes[0].key)))
        run, given, giving = _on_a_device(passes, split, name, static, shapes)
        manual = AbstractMesh(
            mesh.axis_sizes, mesh.axis_names, (AxisType.Manual,) * len(mesh.shape)
        )

        def local(*arguments: Any) -> Any:
            with jax.sharding.use_abstract_mesh(manual):
                # A device's part may have no effects, and this hides those of the kernels' buffers.
                return _partitionable(run)(*arguments)

        return mesh, local, *jax.tree.map(lambda spec: NamedSharding(mesh, spec), (giving, given))

    named = dims.of_arguments(*arguments), _DIMS_OF_RESULTS[name](*arguments)
    whole = functools.partial(getattr(passes, name), *static)
    return _partitionable(whole, partition, _sharding_rule(*named))(*arguments)


def _along_whole_axes(x: jax.ShapeDtypeStruct, mesh: Mesh) -> jax.ShapeDtypeStruct:
    """The compiler may split a dim over part of an axis, on which JAX's own decoding fails."""
    parts = x.sharding.devices_indices_map((mesh.size,) * x.ndim)
    places = dict(zip(mesh.axis_names, np.indices(mesh.axis_sizes), strict=True))

    def axes(starts: np.ndarray) -> tuple[str, ...]:
        for axis, size in mesh.shape.items():
            digit, rest = np.divmod(starts * size, mesh.size)
            if size > 1 and (digit.ravel() == places[axis].ravel()).all():
                return axis, *axes(rest)
        return ()

    starts = np.array([[part.start or 0 for part in parts[device]] for device in mesh.devices.flat])
    spec = jax.P(*(axes(of_dim) or None for of_dim in starts.T))
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))


def _partitionable(
    function: Run, partition: Any = None, rule: SdyShardingRule | None = None
) -> Run:
    closed = jax.jit(function)  # It keeps the constants, which `custom_partitioning` cannot.
    wrapped = custom_partitioning(lambda *arguments: closed(*arguments))
    wrapped.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    return wrapped


def _sharding_rule(given: Any, giving: Any) -> SdyShardingRule:
    """Tells the compiler which dims are the same, so that it spreads a sharding to them all."""

    def factors(tree: Any, side: str) -> tuple[ArrayMapping, ...]:
        return tuple(
            ArrayMapping(*(name or f"{side}{n}_{axis}" for axis, name in enumerate(leaf.names)))
            for n, leaf in enumerate(jax.tree.leaves(tree))
        )

    return SdyShardingRule(factors(given, "given"), factors(giving, "giving"))

"""What tracing shows of a mesh, and how to keep its types out of index arithmetic."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, ManualAxisType, NamedSharding, PartitionSpec

_Tree = TypeVar("_Tree")
AxisNames: TypeAlias = tuple[str, ...]


def _types(tree: Any) -> list[Any]:
    return [jax.typeof(x) for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]


def mesh_of(tree: Any) -> AbstractMesh:
    """The current mesh, or else that of an array in `tree`. It is empty if there is none."""
    meshes = [jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in _types(tree))]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def no_mesh() -> Any:
    """A context in which tracing sees none."""
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))


def axes_of(spec: PartitionSpec, rank: int) -> list[AxisNames]:
    parts = *spec, *[None] * (rank - len(spec))
    return [() if part is None else part if isinstance(part, tuple) else (part,) for part in parts]


def explicit_axes(x: Any) -> list[AxisNames]:
    """For each dim of an array."""
    spec = jax.typeof(x).sharding.spec if isinstance(x, jax.Array) else PartitionSpec()
    return axes_of(spec, len(x.shape))


def specs_of(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.typeof(x).sharding.spec, tree)


def with_auto_axes(function: Callable[..., _Tree], *args: Any, like: Callable[[], Any]) -> _Tree:
    """Leaves Explicit axes to the compiler inside `function`. Results get the specs `like()`."""
    mesh = mesh_of(args)
    if not mesh.explicit_axes:
        return function(*args)
    leaves, structure = jax.tree.flatten(args)
    arrays = {n: leaf for n, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}

    def of_arrays(arrays: dict[int, jax.Array]) -> _Tree:
        return function(*structure.unflatten(arrays.get(n, x) for n, x in enumerate(leaves)))

    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), like())
    with jax.sharding.use_abstract_mesh(mesh):
        run: Any = jax.sharding.auto_axes(
            of_arrays, axes=mesh.explicit_axes, out_sharding=shardings
        )
        return run(arrays)


def auto_again(residuals: _Tree) -> _Tree:
    """A `shard_map` over some axes gives residuals back Explicit where they were made Auto."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes or not mesh.manual_axes:
        return residuals
    return jax.tree.map(
        lambda x: (
            jax.reshard(x, PartitionSpec()) if jax.typeof(x).sharding.mesh.explicit_axes else x
        ),
        residuals,
    )


def varying(tree: _Tree, like: Any = ()) -> _Tree:
    """Inside `shard_map`, types every array as varying wherever one in `tree` or `like` does.

    Loops, branches and primitives demand that.
    """
    axes = {axis for x in _types((tree, like)) for axis in x.manual_axis_type.varying}

    def cast(x: Any) -> Any:
        missing = axes - jax.typeof(x).manual_axis_type.varying
        return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x

    return jax.tree.map(cast, tree) if axes else tree


def unvarying(tree: _Tree) -> _Tree:
    """Hides that arrays vary inside `shard_map`. Kernels cannot carry such types through loops."""
    return jax.tree.map(
        lambda x: _unvarying.bind(x) if jax.typeof(x).manual_axis_type.varying else x, tree
    )


_unvarying = Primitive("unvarying")
_unvarying.def_abstract_eval(lambda x: x.update(manual_axis_type=ManualAxisType()))
mlir.register_lowering(_unvarying, lambda _, x: [x])
batching.defvectorized(_unvarying)
ad.defjvp(_unvarying, lambda tangent, _: unvarying(tangent))

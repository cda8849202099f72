"""Frozen dataclasses that JAX can trace through."""

import dataclasses
import pickle
from typing import Any, TypeVar, dataclass_transform

import jax

_T = TypeVar("_T")


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Marks a field as part of the tree's structure: never traced, and a new value recompiles."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
def pytree(cls: type[_T]) -> type[_T]:
    """Makes `cls` a frozen dataclass whose fields, except the `static` ones, are children."""
    frozen = dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
    return exportable(jax.tree_util.register_dataclass(frozen))


def exportable(cls: type[_T]) -> type[_T]:
    """Lets `jax.export` serialise a program that takes or gives this node of a tree."""
    return jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"{cls.__module__}.{cls.__qualname__}",
        serialize_auxdata=pickle.dumps,
        deserialize_auxdata=pickle.loads,
    )

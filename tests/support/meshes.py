"""Meshes of simulated devices, and calls placed on them."""

import functools
import itertools
import math

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmask as jm
from tests.support.checks import with_gradients
from tests.support.compiling import quick_jit

KINDS = pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=lambda k: k.name)
needs_devices = pytest.mark.skipif("config.option.devices != 8", reason="needs --devices 8")


def kinds_in_turn(names, cases):
    """Parametrizes `kind` and `names`: each case on one kind of mesh, the next on the other."""
    kinds = itertools.cycle([AxisType.Auto, AxisType.Explicit])
    turns = [(kind, *case) for kind, case in zip(kinds, cases, strict=False)]
    return pytest.mark.parametrize(("kind", *names), turns, ids=str)


def make_mesh(kind, **sizes):
    shape = tuple(sizes.values())
    kinds = kind if isinstance(kind, tuple) else (kind,) * len(shape)
    return jax.make_mesh(shape, tuple(sizes), kinds, devices=jax.devices()[: math.prod(shape)])


def put(mesh, array, *spec):
    if array is None:
        return None
    array, sharding = np.asarray(array), NamedSharding(mesh, P(*spec[: np.ndim(array)]))
    return jax.make_array_from_callback(array.shape, sharding, lambda part: array[part])


def placed(mesh, x, spec, kv_spec=None):
    """`x` with its queries sharded as `spec` and its keys as `kv_spec`, by default alike."""
    kv_spec = spec if kv_spec is None else kv_spec
    specs = spec, kv_spec, kv_spec, spec, spec
    return type(x)(*(put(mesh, array, *own) for array, own in zip(x, specs, strict=True)))


def compiled(x, mask, implementation=None, **options):
    """Forward and backward as one program, and its arguments. Python numbers stay static."""
    fixed = {name: x for name, x in options.items() if type(x) in (bool, int, float)}
    traced = {name: x for name, x in options.items() if name not in fixed}
    attend = functools.partial(jm.attention, return_lse=True, implementation=implementation)

    def run(x, mask, traced):
        return with_gradients(attend, x, mask=mask, **fixed, **traced)

    return quick_jit(run).lower(x, mask, traced).compile(), (x, mask, traced)

"""A barrier's address, for instructions that Pallas lacks. Its inline code takes no barriers."""

from typing import Any

import jax.numpy as jnp
from jax._src.pallas.mosaic_gpu import core, lowering
from jax.core import ShapedArray
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.extend.core import Primitive
from jaxtyping import Array, Int32

from jaxmask._src.backends.gpu.common.fragments import Ref
from jaxmask._src.backends.gpu.common.threads import word


def address(barriers: Ref, index: Array | int) -> Int32[Array, ""]:
    """In shared memory."""
    return _first_address.bind(barriers) + 8 * jnp.int32(index)


def _lower(_: Any, barriers: Any) -> Any:
    return mgpu_utils.inline_ptx("mov.b32 $0, $1;", barriers[0].get_ptr(), result_types=word())


_first_address = Primitive("jaxmask_barrier_address")
_first_address.def_abstract_eval(lambda _: ShapedArray((), jnp.int32))
for _semantics in (core.WGxWG_SEMANTICS, core.WGxWARP_SEMANTICS):
    lowering.register_lowering_rule(_first_address, *_semantics)(_lower)

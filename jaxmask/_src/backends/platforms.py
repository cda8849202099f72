"""Identities that warn or raise once a program is lowered, when its platform is known."""

import warnings
from collections.abc import Callable
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def warn_of_no_kernels() -> None:
    warnings.warn(
        "jaxmask is lowered for CUDA without its Pallas kernels, and will be much slower, because "
        'it was traced for a CPU. Pass implementation="pallas" for the kernels, which needs no GPU '
        'here, or "blockwise" to silence this.',
        stacklevel=1,
    )


def refuse_kernels() -> None:
    raise ValueError(
        "implementation names the Pallas kernels, but the call is to run without an NVIDIA GPU: "
        'expected None or "blockwise" there, or an export for CUDA.'
    )


def _identity(name: str, check: Callable[[bool], None]) -> Callable[[Any], Any]:
    """Calls `check(is_cuda)` for each platform that it is lowered for."""
    primitive = Primitive(name)
    primitive.def_impl(lambda x: x)
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, lambda _, x: check(False) or [x])
    mlir.register_lowering(primitive, lambda _, x: check(True) or [x], platform="cuda")
    ad.deflinear2(primitive, lambda cotangent, _: [cotangent])
    batching.defvectorized(primitive)
    return primitive.bind


warning_on_cuda = _identity(
    "jaxmask_without_kernels", lambda is_cuda: warn_of_no_kernels() if is_cuda else None
)
only_on_cuda = _identity(
    "jaxmask_with_kernels", lambda is_cuda: None if is_cuda else refuse_kernels()
)

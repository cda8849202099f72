"""Lists the backends, picks one for a call, and says why."""

import functools
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jax import lax

from jaxmask._src.backends import platforms
from jaxmask._src.backends.blockwise.backend import Blockwise
from jaxmask._src.backends.gpu.sm80.backend import Portable
from jaxmask._src.backends.gpu.sm90.backend import Hopper
from jaxmask._src.backends.protocol import Backend, Functions, Passes, Request, checked
from jaxmask._src.backends.reference import Reference

BACKENDS: list[Backend] = [Hopper(), Portable(), Blockwise(), Reference()]  # The fastest first.
Implementation = Literal["pallas", "pallas_mma", "blockwise", "reference"]  # For type checkers.


class Choice(NamedTuple):
    backend: Backend
    reason: str
    platform: str
    is_automatic: bool = False
    is_small: bool = False

    @property
    def runs(self) -> Backend:
        return named("reference") if self.is_small else self.backend

    @functools.cache  # noqa: B019 (There are few choices, and equal ones must give equal passes.)
    def passes(self, reproducible: bool = False) -> Passes | Functions:
        own = self.runs.passes(self.platform, reproducible)
        if isinstance(own, Functions):
            return own
        if self.is_automatic and self.backend.needs_cuda:
            in_jnp = next(backend for backend in BACKENDS if not backend.needs_cuda)
            own = _on_cuda_else(own, in_jnp.passes("cpu", reproducible))
        return checked(own)

    def warn_if_slow(self) -> None:
        if self.is_automatic and self.platform == "gpu" and not self.backend.needs_cuda:
            _warn_once(self.reason, self.backend.name)

    def checked_when_lowered(self, query: Any) -> Any:
        """Tracing for a CPU cannot tell whether the program will run, or be exported for a GPU."""
        if self.platform != "cpu":
            return query
        if self.is_automatic:
            return platforms.warning_on_cuda(query)
        return platforms.only_on_cuda(query) if self.backend.needs_cuda else query


def named(name: str) -> Backend:
    for backend in BACKENDS:
        if backend.name == name:
            return backend
    names = tuple(backend.name for backend in BACKENDS)
    raise ValueError(f"implementation must be None or one of {names}, got {name!r}.")


def choose(asked: str | None, request: Request) -> Choice:
    platform = request.device.platform
    if asked is not None:
        obstacle = None
        for backend in (named(asked), *(x for x in BACKENDS if asked in x.other_names)):
            if (obstacle := backend.why_not(request._replace(is_named=True))) is None:
                return Choice(backend, "it was asked for", platform)
        raise ValueError(f'implementation="{asked}" cannot serve this call: {obstacle}.')
    reason = f"the kernels serve {request.dtype} on {request.device.device_kind}"
    for backend in BACKENDS:
        if (obstacle := backend.why_not(request)) is None:
            return Choice(backend, reason, platform, is_automatic=True)
        reason = obstacle
    raise AssertionError("The last backend serves every call.")


def _on_cuda_else(cuda: Passes, default: Any) -> Passes:
    """Leaves the choice to lowering: tracing cannot tell that a `jit` is bound for the CPU."""

    def either(first: Callable[..., Any], second: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: lax.platform_dependent(
            cuda=lambda: first(*args), default=lambda: second(*args)
        )

    return Passes._make(map(either, cuda, default))


@functools.cache
def _warn_once(reason: str, name: str) -> None:
    """Points at the first caller outside the package."""
    frame, level, package = sys._getframe(), 1, str(Path(__file__).parents[2]) + os.sep
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(
        f"jaxmask runs without its Pallas kernels, and much slower, because {reason}. "
        f'Pass implementation="{name}" to silence this.',
        stacklevel=level,
    )

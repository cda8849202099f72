"""Mosaic GPU kernels for Hopper.

Each kernel runs three warpgroups. The producer walks the plan and has the copy engine fill rings
of shared-memory buffers; two consumers multiply what arrives, 64 rows each.
"""

import functools

from jaxmask._backends.hopper.backward import backward
from jaxmask._backends.hopper.forward import forward
from jaxmask._backends.hopper.scores import score
from jaxmask._backends.passes import Passes


@functools.cache
def passes(reproducible: bool) -> Passes:
    return Passes(forward, functools.partial(backward, reproducible=reproducible), score)

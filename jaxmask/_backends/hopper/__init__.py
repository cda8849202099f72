"""Mosaic GPU kernels for Hopper.

Each kernel runs three warpgroups. The producer walks the plan and has the copy engine fill rings
of shared-memory buffers; two consumers multiply what arrives, 64 rows each.
"""

from jaxmask._backends.hopper.backward import backward
from jaxmask._backends.hopper.forward import forward
from jaxmask._backends.passes import Passes

PASSES = Passes(forward, backward)

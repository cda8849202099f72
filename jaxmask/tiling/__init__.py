"""Index arithmetic for tiles, threads and loop orders.

An index may be a Python int, a NumPy array or a traced non-negative int32, so one expression
serves the planner, an unrolled loop and the inside of a Pallas kernel.
"""

from jaxmask.tiling._layout import Layout
from jaxmask.tiling._traversal import Traversal

__all__ = ["Layout", "Traversal"]

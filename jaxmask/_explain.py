"""`explain`: what `attention` would do with the same arguments."""

import functools
import inspect
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.core

from jaxmask import _call
from jaxmask._arrays import is_traced, tile_count
from jaxmask._attention import attention
from jaxmask._backends.choice import Implementation, choose
from jaxmask._device import device_of
from jaxmask._masks.base import Mask
from jaxmask._planning.census import FULL, PARTIAL, count_tiles
from jaxmask._planning.plan import bind
from jaxmask._planning.tile_shapes import TileShape, blockwise_tile, hopper_tiles
from jaxmask._planning.walk import Walk


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found. Tiles are the forward pass's, for one head and the whole batch.

    The counts are None if the mask holds traced values.
    """

    implementation: Implementation
    reason: str
    tile_shape: tuple[int, int]  # Queries, keys.
    full_tiles: int | None
    partial_tiles: int | None
    skipped_tiles: int | None

    @property
    def work_saved(self) -> float | None:
        """The share of tiles that are skipped, from 0 to 1."""
        if self.full_tiles is None or self.partial_tiles is None or self.skipped_tiles is None:
            return None
        return self.skipped_tiles / max(
            1, self.full_tiles + self.partial_tiles + self.skipped_tiles
        )

    def __repr__(self) -> str:
        counts = "not counted, as the mask is traced"
        if self.work_saved is not None:
            counts = (
                f"{self.full_tiles:,} full, {self.partial_tiles:,} partial, "
                f"{self.skipped_tiles:,} skipped ({self.work_saved:.0%} of the work saved)"
            )
        queries, keys = self.tile_shape
        return (
            f"{self.implementation}, because {self.reason}\n"
            f"tiles of {queries} queries x {keys} keys: {counts}"
        )


def explain(
    query: Any, key: Any, value: Any, mask: Mask | None = None, **options: Any
) -> Explanation:
    """Says which implementation `attention` would run and why, and how many tiles it would skip.

    It takes `attention`'s arguments and raises its errors, but computes no attention, so the
    three arrays may be `jax.ShapeDtypeStruct`s.

    >>> import jaxmask as jm
    >>> x = jax.ShapeDtypeStruct((1, 8192, 8, 64), "float32")
    >>> report = jm.explain(x, x, x, jm.sliding_window(256))
    >>> report.implementation, report.work_saved > 0.75
    ('blockwise', True)
    """
    inspect.signature(attention).bind(query, key, value, mask, **options)
    _call.check_operands(query, key, value)
    mask = _call.as_mask(mask)
    *batch_shape, q_len, _, dim = query.shape
    kv_len, value_dim = value.shape[-3], value.shape[-1]
    _call.checked_scale(options.get("scale"), dim)
    _call.checked_softcap(options.get("softcap"))
    asked = options.get("implementation")
    choice = choose(asked, device_of(query), _call.dtype_of(query), dim, value_dim)
    sizes = tuple(batch_shape), q_len, kv_len
    jax.eval_shape(lambda mask: bind(mask, *sizes), mask)

    batch = math.prod(batch_shape)
    report = functools.partial(Explanation, choice.implementation, choice.reason)
    if choice.implementation == "reference" or not batch * q_len * kv_len:
        return report((q_len, kv_len), 0, batch if q_len * kv_len else 0, 0)
    shape = blockwise_tile(choice.platform, q_len, kv_len)
    if choice.implementation == "pallas":
        shape = hopper_tiles(dim, value_dim).forward
    if is_traced(mask):
        return report(shape[:2], None, None, None)
    walk = walk_now(mask, *sizes, shape)
    copies = batch // len(walk.step_counts)
    full, partial = (copies * count_tiles(walk, kind) for kind in (FULL, PARTIAL))
    total = batch * walk.row_tiles * tile_count(kv_len, shape.columns)
    return report(shape[:2], full, partial, total - full - partial)


def walk_now(
    mask: Mask, batch_shape: tuple[int, ...], q_len: int, kv_len: int, shape: TileShape
) -> Walk:
    """Plans a concrete mask at once, even if the caller is being traced."""
    plan = jax.jit(lambda mask: bind(mask, batch_shape, q_len, kv_len).walk(shape))
    with jax.core.eval_context():
        return plan(mask)

"""The one table of the portable kernels' tiles. Each call gets the first that suits the card.

The order follows from registers and shared memory. It has not been timed.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from jaxmask._src.core.arrays import round_up
from jaxmask._src.planning.block_list import TileShape


class Tiling(NamedTuple):
    warpgroups: int
    bands: int  # Of 64 rows, for each warpgroup.
    columns: int
    stages: int
    # Whether the warpgroups have the same rows. They then share out the columns, and the dims.
    has_roles: bool = False

    @property
    def rows(self) -> int:
        return 64 * self.bands * (1 if self.has_roles else self.warpgroups)

    def shape(self, *, by_key: bool = False) -> TileShape:
        return TileShape(self.rows, self.columns, by_key)


class Heads(NamedTuple):
    """What the choice of a tile knows of a call."""

    dim: int
    value_dim: int
    itemsize: int
    is_light: bool  # Whether the mask and the options need few registers.

    @property
    def widest(self) -> int:
        return max(self.dim, self.value_dim)

    def padded(self, multiple: int) -> "Heads":
        dim, value_dim = round_up(self.dim, multiple), round_up(self.value_dim, multiple)
        return self._replace(dim=dim, value_dim=value_dim)

    def for_forward(self) -> "Heads":
        return self.padded(16)

    def for_backward(self) -> "Heads":
        """Up to eight warps share out dQ's dims."""
        return self.padded(64 if self.widest > 128 else 32)

    def room(self, rows: int, *widths: int) -> int:
        """The bytes of a buffer of each width."""
        return sum(round_up(rows * (n * self.itemsize + 16), 1024) for n in widths)

    def streamed_room(self, tiling: Tiling) -> int:
        return self.room(tiling.stages * tiling.columns, self.dim, self.value_dim)


def forward(heads: Heads, room: int) -> Tiling | None:
    # With one band, ldmatrix takes longer than the MMAs. Two need an output of at most 128 dims.
    paired = []
    if heads.is_light and heads.value_dim * heads.itemsize <= 256:
        paired = [Tiling(1, 2, columns, stages) for columns in (64, 32) for stages in (2, 1)]
    single = [Tiling(n, 1, columns, 2) for n in (2, 1) for columns in (64, 32, 16)]
    if not heads.is_light and heads.value_dim > 128:
        single = [x for x in single if x.columns < 64]

    def needs(x: Tiling) -> int:
        return heads.room(x.rows, heads.dim) + heads.streamed_room(x)

    return _first([*paired, *single], needs, room)


def decode(heads: Heads, room: int) -> Tiling | None:
    # One warp often has all the rows, so several blocks must fit. The stages hide the memory.
    options = [Tiling(1, 1, columns, stages) for columns in (64, 32) for stages in (3, 2)]

    def needs(x: Tiling) -> int:
        return heads.room(x.rows, heads.dim) + heads.streamed_room(x)

    return _first(options, needs, room) or _first([Tiling(1, 1, 32, 1)], needs, room)


SCORES = Tiling(1, 1, 32, 1)  # Its time is that of writing the result, and many blocks fit.


def backward_dkv(heads: Heads, room: int) -> Tiling | None:
    # dK and dV take 128 registers, and the scores and their gradient 64. More keys to a block mean
    # fewer adds to dQ. dQ's MMA hides the copies, so one stage will do.
    most = 64 if heads.is_light and heads.itemsize == 2 else 32
    if heads.widest > 128:
        options = [Tiling(2, 1, n, stages, True) for n in (64, 32, 16) for stages in (2, 1)]
    else:
        options = [Tiling(1, 2, 32, 2)] * (most == 64 and heads.widest <= 64)
        options += [Tiling(2, 2, 64, 2, True)] * (most == 64)
        columns = [n for n in (64, 32, 16) if n <= most]
        options += [Tiling(w, 1, n, stages) for w in (2, 1) for n in columns for stages in (2, 1)]
        # Each warp needs 16 dims and 8 queries of dQ at least.
        shares = [math.gcd(heads.dim // 16, 4 * x.warpgroups) * x.columns // 8 for x in options]
        options = [x for x, n in zip(options, shares, strict=True) if n >= 4 * x.warpgroups]

    def needs(x: Tiling) -> int:
        swapped = heads.room(x.rows, x.columns) + x.has_roles * 4 * x.rows * x.columns
        stats = round_up(x.stages * 3 * (4 * x.columns + 16), 1024)
        own = heads.room(x.rows, heads.dim, heads.value_dim)
        return own + heads.streamed_room(x) + swapped + stats

    return _first(options, needs, room)


def backward_dq(heads: Heads, room: int) -> Tiling | None:
    columns = (64, 32, 16) if heads.is_light and heads.dim <= 128 else (32, 16)
    options = [Tiling(w, 1, n, stages) for stages in (2, 1) for w in (2, 1) for n in columns]

    def needs(x: Tiling) -> int:
        return heads.room(x.rows, heads.dim, heads.value_dim) + heads.streamed_room(x)

    return _first(options, needs, room)


def _first(options: list[Tiling], needs: Callable[[Tiling], int], room: int) -> Tiling | None:
    """The first that puts two warpgroups on a multiprocessor, or else the first that fits."""
    fitting = [x for x in options if needs(x) <= room]
    busy = [x for x in fitting if x.warpgroups > 1 or 2 * needs(x) + 1024 <= room]
    return next(iter(busy + fitting), None)

"""The one table of the portable kernels' tiles. Each call gets the first that suits the card.

The order follows from times on an H100. Other cards have less shared memory, and go further down.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Shaped

from jaxmask._src.backends.gpu.common.support import needs_small_tiles
from jaxmask._src.core.arrays import round_up
from jaxmask._src.core.symbolic import least
from jaxmask._src.planning.block_list import TileShape
from jaxmask._src.planning.visibility import Visibility
from jaxmask._src.terms.formula import Formula
from jaxmask._src.terms.terms import Bits, Listed, band, parts_of

SHORT, LONG = 256, 4096  # Of a reach.
TINY = 16  # A warp's rows.
_BACKWARD_MULTIPLE = 32  # The warps share out dQ's dims.


class Tiling(NamedTuple):
    warpgroups: int
    bands: int  # Of 64 rows, for each warpgroup.
    columns: int
    stages: int
    has_roles: bool = False  # Whether two warpgroups have the same rows, and share out the MMAs.
    has_all_keys: bool = False
    dim_multiple: int = 16
    ways: int = 1  # In decoding, so many warps have the same rows, and share out the keys.
    by_warp: bool = False  # Whether each warp has an item of its own. See `teams.py`.

    @property
    def warpgroups_for_dq(self) -> int:
        return 1 if self.has_roles else self.warpgroups

    @property
    def slots(self) -> int:
        """For the streamed tiles of all of a block's teams."""
        return self.stages * (4 if self.by_warp else 1)

    @property
    def rows(self) -> int:
        return 64 * self.bands * (1 if self.has_roles else self.warpgroups)

    @property
    def kept_rows(self) -> int:
        """Those that a team has in shared memory."""
        return TINY if self.by_warp else self.rows

    def width(self, x: Shaped[Any, "batch tokens heads dim"]) -> int:
        """Of a head in shared memory and in registers."""
        return round_up(x.shape[3], self.dim_multiple)

    def shape(self, *, by_key: bool = False) -> TileShape:
        return TileShape(self.rows, self.columns, by_key)


_BY_WARP = Tiling(1, 1, TINY, 1, by_warp=True)  # With one step a head, other warps hide its copies.


class Heads(NamedTuple):
    """What the choice of a tile knows of a call."""

    dim: int
    value_dim: int
    itemsize: int
    is_light: bool  # Whether the mask and the options need few registers.
    reach: float  # The most keys that a query may see.
    keys: int = LONG
    has_small_blocks: bool = False
    queries: int = LONG
    is_narrow: bool = False  # Whether the keys and values have 8 bits.
    packed_rows: int = 64  # The queries of all heads that share their keys.

    @classmethod
    def of(
        cls, dim: int, value_dim: int, itemsize: int, visibility: Visibility, plain: bool
    ) -> "Heads":
        term, (low, high) = visibility.by_query, band(visibility.by_query)
        is_light = plain and not parts_of(term, Bits, Listed, Formula)
        keys = least(visibility.kv_len, LONG)
        sides = (side for x in parts_of(term, Listed) for side in (x.height, x.width or 1))
        has_small_blocks = any(needs_small_tiles(least(side, LONG)) for side in sides)
        reach = min(high - low + 1, keys)
        queries = least(visibility.q_len, LONG)
        return cls(dim, value_dim, itemsize, is_light, reach, keys, has_small_blocks, queries)

    @property
    def is_tiny(self) -> bool:
        return max(self.queries, self.keys) <= TINY

    @property
    def widest(self) -> int:
        return max(self.dim, self.value_dim)

    @property
    def size(self) -> int:
        """The bytes of the wider head. Float32's two terms need the registers of twice the dims."""
        return self.widest * self.itemsize

    def suiting(self, options: list[Tiling]) -> list[Tiling]:
        """Under small blocks, those that would take in no neighbours, if there are any."""
        small = [x for x in options if max(x.rows, x.columns) <= 64]
        return small if small and self.has_small_blocks else options

    def padded(self, multiple: int) -> "Heads":
        dim, value_dim = round_up(self.dim, multiple), round_up(self.value_dim, multiple)
        return self._replace(dim=dim, value_dim=value_dim)

    def for_forward(self) -> "Heads":
        return self.padded(16)

    def for_backward(self) -> "Heads":
        return self.padded(_BACKWARD_MULTIPLE)

    def for_sums_of_dq(self) -> "Heads":
        """Only blocks add to those, and no single warps."""
        return self._replace(queries=max(self.queries, TINY + 1))

    def room(self, rows: int, *widths: int) -> int:
        """The bytes of a buffer of each width."""
        return sum(round_up(rows * (n * self.itemsize + 16), 1024) for n in widths)

    def streamed_room(self, tiling: Tiling) -> int:
        streamed = self._replace(itemsize=1) if self.is_narrow else self
        return streamed.room(tiling.slots * tiling.columns, self.dim, self.value_dim)


def forward(heads: Heads, room: int) -> Tiling | None:
    # With one band, ldmatrix takes longer than the MMAs. Two need an output of at most 128 dims,
    # and lose more than they gain at the edges of short rows.
    paired, is_long = [], heads.reach > SHORT and heads.queries > 64
    if heads.is_light and heads.value_dim * heads.itemsize <= 256 and is_long:
        columns = (64, 32) if heads.size <= 128 else (32,)  # More would spill, and be no faster.
        paired = [Tiling(1, 2, n, stages) for n in columns for stages in (2, 1)]
    # Small blocks hide each other's waits, if three or more fit.
    warpgroups = (1, 2) if heads.size <= 128 or heads.queries <= 64 else (2, 1)
    single = [Tiling(n, 1, columns, 2) for n in warpgroups for columns in (64, 32, 16)]
    is_ragged = heads.keys <= SHORT and -heads.keys % 64 >= 32  # Half a tile would be empty.
    if is_ragged or (not heads.is_light and heads.value_dim > 128):
        single = [x for x in single if x.columns < 64]

    def needs(x: Tiling) -> int:
        return heads.room(x.rows, heads.dim) + heads.streamed_room(x)

    return _first([_BY_WARP] * heads.is_tiny + heads.suiting([*paired, *single]), needs, room)


def decode(heads: Heads, room: int) -> Tiling | None:
    # One warp often has all the rows, so several blocks must fit. The stages hide the memory.
    options = [Tiling(1, 1, columns, stages) for columns in (64, 32) for stages in (3, 2)]
    if heads.is_narrow and heads.is_light and heads.packed_rows <= 16:
        # One warp would take longer to widen 8 bits than memory to bring them.
        options = [Tiling(1, 1, columns, 2, ways=4) for columns in (128, 64)]

    def needs(x: Tiling) -> int:
        return heads.room(decoded_rows(heads.packed_rows), heads.dim) + heads.streamed_room(x)

    return _first(options, needs, room) or _first([Tiling(1, 1, 32, 1)], needs, room)


def decoded_rows(packed_rows: int) -> int:
    """Those that a block keeps in shared memory."""
    return next((n for n in (16, 32) if packed_rows <= n), 64)


SCORES = Tiling(1, 1, 32, 1)  # Its time is that of writing the result, and many blocks fit.


def backward_dkv(heads: Heads, room: int) -> Tiling | None:
    # Shared memory's pipe is the limit, so a warp should have two bands. More keys to a block also
    # mean fewer adds to dQ. That MMA hides the copies, so one stage will do.
    def each(warpgroups: int, bands: int, *columns: int, roles: bool = False) -> list[Tiling]:
        return [Tiling(warpgroups, bands, n, stages, roles) for n in columns for stages in (2, 1)]

    if heads.size > 256:  # dK or dV alone takes half of the registers.
        options = each(2, 1, 64, 32, 16, roles=True)
    elif heads.size > 128:
        options = each(2, 2, 64, roles=True) * heads.is_light + each(2, 1, 32)
        options += each(2, 1, 64, 32, 16, roles=True)
    elif heads.itemsize == 2 and not heads.has_small_blocks:
        # Without roles two blocks fit, and hide each other's starts. Long rows have few starts.
        is_long = heads.is_light and heads.reach >= LONG
        options = [Tiling(2, 2, 128, 2, True)] * is_long + each(1, 2, 32)
    else:
        options = each(1, 1, 64, 32)

    def needs(x: Tiling) -> int:
        swapped = heads.room(x.rows, x.columns) + x.has_roles * 4 * x.rows * x.columns
        stats = round_up(x.slots * 5 * (4 * x.columns + 16), 1024)
        own = heads.room(x.rows, heads.dim, heads.value_dim)
        return own + heads.streamed_room(x) + swapped + stats

    def needs_with_outputs(x: Tiling) -> int:
        return needs(x) + 2 * heads.room(x.slots * x.columns, heads.value_dim)

    found = _first(_for_all_keys(heads), needs_with_outputs, room)
    found = found and found._replace(has_all_keys=True)
    found = found or _first(heads.suiting(options), needs, room)
    return found and found._replace(dim_multiple=_BACKWARD_MULTIPLE)


def _for_all_keys(heads: Heads) -> list[Tiling]:
    """A block that has all keys finishes dQ by itself, which saves three passes over memory."""
    if heads.keys > SHORT or heads.size > 256:
        return []
    columns = 64 if heads.size <= 64 and heads.is_light else 32
    can_pair = heads.itemsize == 2 and heads.size <= (128 if heads.is_light else 64)
    paired = [Tiling(n, 2, columns, 2) for n in (1, 2) if can_pair]
    options = [Tiling(1, 1, columns, 2), *paired[:1], Tiling(2, 1, 32, 2), *paired[1:]]
    return [_BY_WARP] * heads.is_tiny + [x for x in options if x.rows >= heads.keys][:1]


def backward_dq(heads: Heads, room: int) -> Tiling | None:
    columns = (64, 32, 16) if heads.is_light and heads.dim <= 128 else (32, 16)
    options = [Tiling(w, 1, n, stages) for stages in (2, 1) for w in (2, 1) for n in columns]

    def needs(x: Tiling) -> int:
        return heads.room(x.rows, heads.dim, heads.value_dim) + heads.streamed_room(x)

    return _first(heads.suiting(options), needs, room)


def tangent(heads: Heads, room: int) -> Tiling | None:
    columns = (32, 16) if heads.size <= 256 else (16,)  # The queries' tangent takes registers too.
    if heads.is_light and heads.itemsize == 2 and heads.size <= 256:
        columns = (64, *columns)
    options = [Tiling(w, 1, n, stages) for stages in (2, 1) for w in (2, 1) for n in columns]

    def needs(x: Tiling) -> int:
        return heads.room(x.rows, heads.dim) + 2 * heads.streamed_room(x)

    return _first(heads.suiting(options), needs, room)


def _first(options: list[Tiling], needs: Callable[[Tiling], int], room: int) -> Tiling | None:
    """The first that puts two warpgroups on a multiprocessor, or else the first that fits."""
    # Mosaic declares one more byte, so a tile that filled the room would compile, but not launch.
    fitting = [x for x in options if needs(x) < room]
    busy = [x for x in fitting if x.warpgroups > 1 or 2 * needs(x) + 1024 <= room]
    return next(iter(busy + fitting), None)

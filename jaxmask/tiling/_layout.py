"""Layouts: maps from an index, or from coordinates, to an offset."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxmask.tiling import _modes
from jaxmask.tiling._index import Index, add, check_index, digit, is_int, times
from jaxmask.tiling._modes import Nested


@dataclasses.dataclass(frozen=True, init=False)
class Layout:
    """A shape with strides. The first mode runs fastest, and a mode may be a tuple of modes.

    Without `strides` the elements lie side by side. `offset` is where the first one lies.

    >>> rows = Layout((2, 3), (3, 1))
    >>> [rows(i) for i in range(rows.size)]
    [0, 3, 1, 4, 2, 5]
    >>> rows(1, 2), rows((1, 2)), rows.coordinates(5)
    (5, 5, (1, 2))

    Shapes and strides are static; any index may be traced. Only static scalars are checked against
    their range, and a mode of size 1 contributes the Python int 0 whatever its index is.
    """

    shape: tuple[Nested, ...]
    strides: tuple[Nested, ...]
    offset: Index

    def __init__(
        self,
        shape: int | Sequence[Any],
        strides: int | Sequence[Any] | None = None,
        *,
        offset: Index = 0,
    ) -> None:
        shape = _as_modes("shape", shape)
        if min(_modes.leaves(shape)) < 1:
            raise ValueError(f"shape must hold sizes of at least 1, got {shape}")
        steps = _modes.compact_strides(shape) if strides is None else _as_modes("strides", strides)
        if not _modes.same_nesting(shape, steps):
            raise ValueError(f"strides must be nested like shape {shape}, got {steps}")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "strides", steps)
        object.__setattr__(self, "offset", offset)

    @property
    def size(self) -> int:
        """The number of elements."""
        return _modes.size(self.shape)

    def __call__(self, *index: Index) -> Index:
        """The offset of `layout(i)`, `layout(c0, c1)` or `layout((c0, c1))`.

        A nested mode takes one index or a tuple:

        >>> layout = Layout(((2, 2), 3), ((1, 6), 2))
        >>> layout(7), layout(3, 1), layout((1, 1), 1)
        (9, 9, 9)
        """
        where = index[0] if len(index) == 1 else index
        return add(self.offset, _modes.offset_of_coordinates(self.shape, self.strides, where))

    def coordinates(self, offset: Index) -> tuple[Index, ...]:
        """The coordinates at `offset`, nested like the shape. The layout must be compact.

        >>> Layout((32, 4)).coordinates(70)
        (6, 2)
        """
        check_index("offset", offset, None)
        at_zero = is_int(self.offset) and self.offset == 0
        return self._invert("offset", offset if at_zero else offset - self.offset)

    def tile(
        self,
        block_shape: Sequence[int],
        block_index: Sequence[Index],
        projection: Sequence[bool] | None = None,
    ) -> "Layout":
        """The layout of one block. `projection` picks the dims of the block that apply.

        >>> Layout((8, 6)).tile((4, 2), (1, 2))
        Layout(shape=(4, 2), strides=(1, 8), offset=36)
        >>> Layout((8, 6)).tile((4, 5, 2), (1, 3, 2), (True, False, True)).offset
        36

        Every block has the whole `block_shape`: a ragged last one, or one past the last, reaches
        beyond the layout with the same strides, and the caller masks what lies there.
        """
        counts: Any = _as_modes("block_shape", block_shape)
        if not all(is_int(count) and count >= 1 for count in counts):
            raise ValueError(f"block_shape must hold ints of at least 1, got {block_shape}")
        if not isinstance(block_index, tuple | list) or len(block_index) != len(counts):
            raise ValueError(
                f"block_index must have one entry for each dim of block_shape {counts}, "
                f"got {block_index!r}"
            )
        dims = self._project("block_shape", counts, projection)
        for dim in dims:
            check_index(f"block_index[{dim}]", block_index[dim], None)
        return self._block("block_shape", [(counts[dim], block_index[dim]) for dim in dims])

    def partition(
        self, thread_layout: "Layout", thread_id: Index, projection: Sequence[bool] | None = None
    ) -> "Layout":
        """The layout of one thread's contiguous share of each mode.

        `thread_layout` maps a thread's coordinates to its id, and `projection` picks its dims that
        apply. Threads that differ only in the other dims get the same share.

        >>> share = Layout((8, 2)).partition(Layout((4, 1)), 3)
        >>> [share(i) for i in range(share.size)]
        [6, 7, 14, 15]
        """
        if not isinstance(thread_layout, Layout):
            raise TypeError(f"thread_layout must be a Layout, got {thread_layout!r}")
        dims = self._project("thread_layout", thread_layout.shape, projection)
        check_index("thread_id", thread_id, None)
        place = thread_layout._invert("thread_id", add(thread_id, times(thread_layout.offset, -1)))
        cuts = []
        for mode, dim in zip(self.shape, dims, strict=True):
            threads = Layout((thread_layout.shape[dim],))
            if _modes.size(mode) % threads.size:
                raise ValueError(
                    f"thread_layout must divide each mode of shape {self.shape} evenly, "
                    f"got {threads.size} threads for mode {mode}"
                )
            cuts.append((_modes.size(mode) // threads.size, threads((place[dim],))))
        return self._block("thread_layout", cuts)

    def _invert(self, name: str, distance: Index) -> tuple[Index, ...]:
        """The coordinates of the element that lies `distance` after the first."""
        pairs = list(zip(_modes.leaves(self.strides), _modes.leaves(self.shape), strict=True))
        covered = 1
        for stride, length in sorted(pair for pair in pairs if pair[1] > 1):
            if stride != covered:
                raise ValueError(
                    f"{name} has coordinates only in a compact layout, with no gap or overlap; "
                    f"got shape {self.shape} with strides {self.strides}"
                )
            covered *= length
        check_index(name, distance, covered)
        digits = (
            0 if length == 1 else digit(distance, stride, length, last=stride * length == covered)
            for stride, length in pairs
        )
        return _modes.nest_like(self.shape, digits)

    def _project(
        self, name: str, shape: tuple[Nested, ...], projection: Sequence[bool] | None
    ) -> list[int]:
        """For each mode of this layout, the dim of `shape` that applies to it."""
        keep = (True,) * len(shape) if projection is None else projection
        if len(keep) != len(shape) or not all(isinstance(flag, bool) for flag in keep):
            raise ValueError(
                f"projection must have one bool for each dim of {name} {shape}, got {projection}"
            )
        dims = [dim for dim, flag in enumerate(keep) if flag]
        if len(dims) != len(self.shape):
            raise ValueError(
                f"{name} must have one dim for each mode of shape {self.shape}, "
                f"got {shape} with projection {projection}"
            )
        return dims

    def _block(self, name: str, cuts: list[tuple[int, Index]]) -> "Layout":
        """The block that `cuts` names by its size and its index in each mode."""
        modes, offset = [], self.offset
        for shape, strides, (count, index) in zip(self.shape, self.strides, cuts, strict=True):
            modes.append(_modes.first(name, count, shape, strides))
            offset = add(offset, _modes.offset_of_index(shape, strides, times(index, count)))
        shape, strides = zip(*modes, strict=True)
        return Layout(shape, strides, offset=offset)


def _as_modes(name: str, value: Any) -> tuple[Nested, ...]:
    nested = _modes.as_nested(name, value)
    return (nested,) if isinstance(nested, int) else nested

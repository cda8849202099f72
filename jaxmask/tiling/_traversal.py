"""Loop orders."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from jaxmask.tiling._index import Index, check_index, is_int
from jaxmask.tiling._layout import Layout


@dataclasses.dataclass(frozen=True, init=False)
class Traversal:
    """An N-dimensional loop. `order` names the dims from the outermost to the innermost.

    Indices always come in the dims' own order, so a loop's body does not depend on `order`.

    >>> list(Traversal((2, 2)))
    [(0, 0), (0, 1), (1, 0), (1, 1)]
    >>> loop = Traversal((2, 3), order=(1, 0))
    >>> list(loop)
    [(0, 0), (1, 0), (0, 1), (1, 1), (0, 2), (1, 2)]

    Iterating unrolls the loop. In a kernel or a `fori_loop`, index it with the traced step:

    >>> loop[3], loop(3), len(loop)
    ((1, 1), (1, 1), 6)
    """

    lengths: tuple[int, ...]
    order: tuple[int, ...]

    def __init__(self, lengths: Sequence[int], order: Sequence[int] | None = None) -> None:
        if not isinstance(lengths, Sequence) or not all(map(is_int, lengths)):
            raise TypeError(f"lengths must be a sequence of static ints, got {lengths!r}")
        if not lengths or min(lengths) < 1:
            raise ValueError(f"lengths must hold one or more ints of at least 1, got {lengths}")
        dims = tuple(range(len(lengths)))
        order = dims if order is None else tuple(order)
        if not all(map(is_int, order)) or tuple(sorted(order)) != dims:
            raise ValueError(f"order must be a permutation of {dims}, got {order}")
        object.__setattr__(self, "lengths", tuple(map(int, lengths)))
        object.__setattr__(self, "order", tuple(map(int, order)))

    @property
    def size(self) -> int:
        """The number of steps."""
        return math.prod(self.lengths)

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[tuple[int, ...]]:
        return map(self._steps().coordinates, range(self.size))

    def __getitem__(self, step: Index) -> tuple[Index, ...]:
        """The indices at `step`. That of a dim of length 1 is the Python int 0."""
        check_index("step", step, self.size)
        return self._steps().coordinates(step)

    __call__ = __getitem__

    def _steps(self) -> Layout:
        """The layout that maps indices to their step."""
        strides = [
            math.prod(self.lengths[inner] for inner in self.order[self.order.index(dim) + 1 :])
            for dim in range(len(self.lengths))
        ]
        return Layout(self.lengths, strides)

"""How backward dKV's work is cut into jobs, and how many blocks take them."""

from typing import Any, NamedTuple, Self

from jaxtyping import Array

from jaxmask._src.backends.gpu.common.layout import BackwardInputs
from jaxmask._src.backends.gpu.common.splits import EvenSplits, Split, SplitSchedule
from jaxmask._src.backends.gpu.common.tile_scheduler import Item, TileScheduler, resident_blocks
from jaxmask._src.backends.gpu.sm90 import strategy as strategies
from jaxmask._src.backends.gpu.sm90.strategy import Strategy
from jaxmask._src.core.arrays import tile_count
from jaxmask._src.core.device import multiprocessors
from jaxmask._src.planning.block_list import BlockList

_MOST_SHARING = 12  # Sequences in one block. With more, uneven blocks would not even out.


class KeySchedule(NamedTuple):
    strategy: Strategy
    order: TileScheduler
    even: EvenSplits
    splits: SplitSchedule | None
    steps: float  # Of an item that sees all queries.

    @classmethod
    def of(
        cls, inputs: BackwardInputs, block_list: BlockList, strategy: Strategy, allows_splits: bool
    ) -> Self:
        (q, k, *_), order = inputs, TileScheduler.of(inputs.q, inputs.k, block_list)
        has_few_keys = strategy is Strategy.SHORT and k.shape[1] <= strategies.FEW_KEYS
        even = EvenSplits.of(order, block_list, inputs, are_allowed=has_few_keys and allows_splits)
        is_single = strategy is Strategy.SINGLE_PASS
        splits = SplitSchedule.of(order, block_list, inputs) if is_single else None
        steps = q.shape[1] * q.shape[2] / (k.shape[2] * block_list.shape.columns)
        return cls(strategy, order, even, splits, steps)

    @property
    def size(self) -> int:
        return self.even.size if self.splits is None else self.splits.jobs.shape[1]

    def job(self, index: Array, *listed: Array) -> tuple[Item, Split | None]:
        """From what `Jobs` looks up."""
        index, split = self.even.job(index)
        return self.order.item(index), self.splits.split(*listed) if self.splits else split

    def blocks(self, *, learns: bool, is_unmasked: bool) -> int:
        """A resident block takes one job after another, which hides their starts.

        It takes the next as it begins one. If jobs have many steps and are uneven, neighbours
        then run far apart in time, and share nothing in L2. If a call `learns` a bias in global
        memory, resident blocks take an eighth longer.
        """
        if self.strategy is Strategy.SHARED_BIAS:
            return _blocks_for_bias(self.order.batch, self.size // self.order.batch, is_unmasked)
        is_resident = (self.strategy is Strategy.SHORT or self.steps <= 16) and not learns
        return resident_blocks(self.size) if is_resident else self.size

    def collect(self, gradients: tuple[Array, Array], dtype: Any) -> tuple[Array, ...]:
        """dK and dV, from what the kernel wrote."""
        totals = tuple(self.even.total(x, dtype) for x in gradients)
        return self.splits.fill_in(*totals) if self.splits else totals


def _blocks_for_bias(batch: int, items: int, is_unmasked: bool) -> int:
    """A multiple of a sequence's `items`, so that each block keeps to one head and tile of keys."""

    def time(groups: int) -> int:  # To start, and to add the sums, takes as long as an item.
        return tile_count(groups * items, multiprocessors()) * (tile_count(batch, groups) + 1)

    fewest = 1 if is_unmasked else tile_count(batch, _MOST_SHARING)
    return items * min(range(fewest, batch + 1), key=time)

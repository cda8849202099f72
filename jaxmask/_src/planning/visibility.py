"""`Visibility`: a mask as backends get it."""

import jax

from jaxmask._src.core.pytree import pytree, static
from jaxmask._src.planning.block_list import BlockList, TileShape
from jaxmask._src.planning.planner import make_block_list
from jaxmask._src.terms.terms import Term


@pytree
class Visibility:
    """All that a backend knows of a mask. Every array leads with the flattened batch, or 1."""

    by_query: Term
    by_key: Term
    block_lists: tuple[BlockList, ...]  # Those that were made ahead.
    q_len: int = static()
    kv_len: int = static()
    is_of_cache: bool = static(default=False)  # Then most keys may be unseen, and hold anything.
    hides_nothing: bool = static(default=False)  # Known at trace time.

    @property
    def is_same_for_all_heads(self) -> bool:
        return all(x.shape[1] == 1 for x in jax.tree.leaves(self.by_query))

    def block_list(self, shape: TileShape) -> BlockList:
        for ready in self.block_lists:
            if ready.shape == shape:
                return ready
        if shape.by_key:
            return make_block_list(self.by_key, self.kv_len, self.q_len, shape)
        return make_block_list(self.by_query, self.q_len, self.kv_len, shape)

"""Finds the tiles that a `Listed` term touches from its lists, without looking at the others."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32

from jaxmask._src.core.arrays import map_leading, tile_count
from jaxmask._src.core.search import first_above
from jaxmask._src.terms.terms import Listed


class Ranges(NamedTuple):
    """The keys of each listed block, for one query of each query block that a tile holds."""

    first: Int32[Array, "#batch #heads query_tiles samples n"]
    stop: Int32[Array, "#batch #heads query_tiles samples n"]
    keys: int  # In a tile.
    most_tiles: int  # That one block touches.

    @classmethod
    def of(cls, term: Listed, sides: tuple[int, int]) -> "Ranges":
        """For a term with keys in order, whose arrays fill whole tiles of these sides."""
        assert term.width is not None
        queries, keys = sides[::-1] if term.by_key else sides
        # Blocks need not start where tiles do, as in a shard or a cache.
        samples = np.unique([*range(0, queries, term.height), queries - 1])
        lists = term.lists.reshape(*term.lists.shape[:3], -1, queries)[..., samples]

        def find(ids: Array, lists: Array) -> tuple[Array, ...]:
            return tuple(first_above(ids, jnp.stack([lists - 1, lists])))

        first, stop = map_leading(find, term.ids[:, 0], jnp.moveaxis(lists, 2, 4))
        return cls(first, stop, keys, tile_count(term.width - 1, keys) + 1)

    def cover(
        self, query_tiles: Int32[Array, "tiles"], key_tiles: Int32[Array, "tiles"]
    ) -> tuple[Bool[Array, "#batch #heads tiles"], Bool[Array, "#batch #heads tiles"]]:
        """Whether some, and whether every, pair of each tile is listed."""
        edge = (key_tiles * self.keys)[:, None, None]
        first, stop = (jnp.clip(x[:, :, query_tiles] - edge, 0, self.keys) for x in self[:2])
        covered = (stop - first).sum(4)  # No list has a block twice.
        return (covered > 0).any(3), (covered == self.keys).all(3)

    def tiles(self) -> tuple[Int32[Array, "tiles"], Int32[Array, "tiles"]]:
        """The query tile and the key tile of all that may be touched, with repeats."""
        steps = jnp.arange(self.most_tiles, dtype=jnp.int32)
        first, last = (x[..., None] // self.keys for x in (self.first, self.stop - 1))
        key_tiles = jnp.minimum(first + steps, last).clip(0)
        query_tiles = jnp.arange(key_tiles.shape[2], dtype=jnp.int32).reshape(-1, 1, 1, 1)
        return jnp.broadcast_to(query_tiles, key_tiles.shape).ravel(), key_tiles.ravel()

"""Keys and values as a cache keeps them: in rows or in pages, whole or in 8 bits."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32, Shaped

from jaxmask._src.backends.protocol import Inputs
from jaxmask._src.core.pytree import pytree, static
from jaxmask._src.core.sizes import INT_MAX
from jaxmask._src.core.symbolic import at_most
from jaxmask._src.planning.visibility import Visibility
from jaxmask._src.terms.terms import Span, all_of, conjuncts, dense

FEW_QUERIES = 32


@pytree
class Stored:
    """Stands for a `(*batch, S, kv_heads, dim)` array. What no query sees of it may be NaN."""

    data: Shaped[Array, "*rows_or_pages slots kv_heads dim"]
    scales: Float[Array, "*rows_or_pages slots kv_heads"] | None
    page_table: Int32[Array, "*batch pages"] | None
    dtype: jnp.dtype = static()

    @property
    def shape(self) -> tuple[int, ...]:
        if self.page_table is None:
            return self.data.shape
        *batch, pages = self.page_table.shape
        return *batch, pages * self.data.shape[1], *self.data.shape[2:]

    @property
    def is_plain(self) -> bool:
        return self.scales is None and self.page_table is None

    def with_flat_batch(self) -> Self:
        def flat(x: Array) -> Array:
            return x.reshape(math.prod(self.shape[:-3]), *x.shape[len(self.shape) - 3 :])

        if self.page_table is None:
            return jax.tree.map(flat, self)
        return replace(self, page_table=flat(self.page_table))

    def __getitem__(self, index: tuple[Array, Array]) -> Float[Array, "... kv_heads dim"]:
        """Takes sequences and tokens."""
        if self.page_table is None:
            return self._widened(lambda x: x[index])
        column, slot = jnp.divmod(index[1], self.data.shape[1])
        return self._of_pages(self.page_table[index[0], column], slot)

    def whole(self) -> Float[Array, "*batch S kv_heads dim"]:
        if self.page_table is None:
            return self._widened(lambda x: x)
        return self._of_pages(self.page_table).reshape(self.shape)

    def _of_pages(self, pages: Array, *slots: Array) -> Array:
        """Where there is no page, all is NaN."""
        found = self._widened(lambda x: x[pages.clip(0, x.shape[0] - 1), *slots])
        return jnp.where(jnp.expand_dims(pages < 0, range(pages.ndim, found.ndim)), jnp.nan, found)

    def _widened(self, pick: Callable[[Array], Array]) -> Array:
        if self.scales is None:
            return pick(self.data)
        wide = pick(self.data).astype(self.scales.dtype) * pick(self.scales)[..., None]
        return wide.astype(self.dtype)


def as_arrays(inputs: Inputs, is_dense: bool) -> Inputs:
    """For a backend that cannot read them where they lie. Unseen keys become padding."""
    if not isinstance(stored := inputs.key, Stored):
        return inputs
    value: Any = inputs.value
    hidden = with_unseen_as_padding(inputs, is_dense)
    return hidden._replace(key=stored.whole(), value=value and value.whole())


def with_unseen_as_padding(inputs: Inputs, is_dense: bool = False) -> Inputs:
    visibility = inputs.visibility
    last = jnp.where(_seen_keys(visibility, is_dense), jnp.int32(visibility.q_len - 1), -1)
    by_key = all_of([visibility.by_key, Span(jnp.zeros_like(last), last, marks_padding=True)])
    return inputs._replace(visibility=replace(visibility, by_key=by_key))


def _seen_keys(visibility: Visibility, is_dense: bool) -> Bool[Array, "#batch #heads S"]:
    """For many queries, all that their spans reach: to look at each pair would be quadratic."""
    term, q_len, kv_len = visibility.by_query, visibility.q_len, visibility.kv_len
    if is_dense or at_most(q_len, FEW_QUERIES):
        return dense(term, q_len, kv_len).any(2)
    if not isinstance(span := conjuncts(term)[0], Span):
        return jnp.ones((1, 1, kv_len), bool)
    first = jnp.where(span.live_rows(), span.first, INT_MAX).min(2, keepdims=True)
    last = jnp.where(span.live_rows(), span.last, -1).max(2, keepdims=True)
    return Span(first, last).visible(0, jnp.arange(kv_len, dtype=jnp.int32))

"""The bit layout: column `j` of a row is bit `j % 32` of the row's word `j // 32`.

Inside jaxmask the words are int32 and come before the rows, so that the threads of a kernel, which
hold neighbouring rows, read neighbouring words.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxmask._src.core.arrays import cut_axis, pad_axis, tile_count
from jaxmask.tiling import Layout

WORD = 32
Words: TypeAlias = Int32[Array, "#batch #heads words rows"]


def layout(columns: int) -> Layout:
    """From `(bit, word)` to a column. Its `coordinates` go the other way."""
    return Layout((WORD, max(1, tile_count(columns, WORD))))


def pack(
    visible_at: Callable[[Int32[Array, "words"]], Bool[Array, "#batch #heads words rows"]],
    columns: int,
) -> Words:
    """Packs what `visible_at` says of the columns it is given, which are one of every word's.

    Going bit by bit keeps every temporary at the number of words, never of pairs.
    """
    words = jnp.arange(tile_count(columns, WORD), dtype=jnp.int32)

    def with_bit(packed: Words, bit: Array) -> tuple[Words, None]:
        column = words * WORD + bit
        visible = visible_at(jnp.minimum(column, columns - 1)) & (column < columns)[:, None]
        return packed | (visible.astype(jnp.int32) << bit), None

    empty = jnp.zeros_like(visible_at(words), jnp.int32)
    if 0 in empty.shape:
        return empty
    return lax.scan(with_bit, empty, jnp.arange(WORD, dtype=jnp.int32), unroll=4)[0]


def pack_band(
    visible_at: Callable[[Int32[Array, "words rows"]], Bool[Array, "#batch #heads words rows"]],
    first: Int32[Array, "rows"],
    count: int,
) -> Words:
    """Packs so many words of each row's columns from its `first` on. They wrap round the words."""
    span = count * WORD
    start = first % span  # XLA takes a second to compile a `%` of every hundred million numbers.

    def at_places(places: Array) -> Array:
        ahead = places[:, None] - start
        return visible_at(first + jnp.where(ahead < 0, ahead + span, ahead))

    return pack(at_places, span)


def wrapped(words: Words, first_word: Array | int, columns: int) -> Words:
    """The words of so many columns of a band, from that word of the whole row on."""
    wanted = first_word + jnp.arange(tile_count(columns, WORD), dtype=jnp.int32)
    return words[:, :, wanted % words.shape[2]]


def rotate(words: Words, first: Array) -> Words:
    """A band's words, with the columns counted from `first`."""
    span = words.shape[2] * WORD
    return cut(jnp.concatenate([words, words], 2), first % span, span)


def pack_array(visible: Bool[Array, "#batch #heads rows columns"], *, transpose: bool) -> Words:
    """Packs an array, or its transpose, in one pass over it."""
    axis = 2 if transpose else 3
    words = tile_count(visible.shape[axis], WORD)
    padded = pad_axis(visible, axis, words * WORD)
    split = padded.reshape(*padded.shape[:axis], words, WORD, *padded.shape[axis + 1 :])
    weights = (1 << jnp.arange(WORD, dtype=jnp.int32)).reshape(WORD, *[1] * (3 - axis))
    packed = jnp.where(split, weights, 0).sum(axis + 1, dtype=jnp.int32)
    return packed if transpose else packed.swapaxes(2, 3)


def read(words: Words, columns: Int32[Array, "n"]) -> Bool[Array, "#batch #heads n rows"]:
    return (words[:, :, columns // WORD] >> (columns % WORD)[:, None]) & 1 == 1


def unpack(words: Words, columns: int) -> Bool[Array, "#batch #heads rows columns"]:
    *lead, count, rows = words.shape
    bits = (words.swapaxes(2, 3)[..., None] >> jnp.arange(WORD, dtype=jnp.int32)) & 1 == 1
    return cut_axis(bits.reshape(*lead, rows, count * WORD), 3, columns)


def extend(words: Words, columns: int, padded_columns: int) -> Words:
    """Repeats each row's last column up to `padded_columns`, and to the end of that word."""
    padded_columns = tile_count(padded_columns, WORD) * WORD
    if columns == padded_columns:
        return words
    real = _first_bits(columns, padded_columns)
    last = read(words, jnp.full(1, columns - 1, jnp.int32))
    return (pad_axis(words, 2, real.shape[0]) & real) | jnp.where(last, ~real, 0)


def cut(words: Words, first: Array, columns: int) -> Words:
    """The words of so many columns from `first` on."""
    count, (word, bit) = tile_count(columns, WORD), jnp.divmod(first, WORD)
    own = lax.dynamic_slice_in_dim(pad_axis(words, 2, words.shape[2] + 1), word, count + 1, 2)
    low = lax.shift_right_logical(own[:, :, :-1], bit)
    joined = low | jnp.where(bit == 0, 0, own[:, :, 1:] << (WORD - bit))
    return joined & _first_bits(columns, count * WORD)


def _first_bits(columns: int, padded_columns: int) -> Int32[Array, "words 1"]:
    left = columns - WORD * jnp.arange(padded_columns // WORD, dtype=jnp.int32)[:, None]
    return jnp.where(left >= WORD, -1, ~(-1 << left.clip(0, WORD - 1)))


def transpose(words: Words, columns: int) -> Words:
    """The words of the transposed matrix."""
    return pack(lambda rows: unpack(words[..., rows], columns), words.shape[3])

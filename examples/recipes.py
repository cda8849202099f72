"""Masks and biases from the literature, each a few lines over jaxmask's public interface.

Built-in masks say as much of each as they can, since they need no bits; `from_fn` says the rest.
In the pictures a row is a query, a column is a key, and # is visible.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

import jaxmask as jm


def dilated_window(size: int, dilation: int) -> jm.Mask:
    """Every `dilation`-th of the last `size` keys, counting back from the query (Longformer).

    `dilated_window(5, 2)`:

        # . . . . .
        . # . . . .
        # . # . . .
        . # . # . .
        # . # . # .
        . # . # . #
    """
    return jm.sliding_window(size) & jm.from_fn(lambda b, h, p, r: (p - r) % dilation == 0)


def neighborhood_2d(height: int, width: int, size: int) -> jm.Mask:
    """The `size` x `size` pixels around each pixel of an image stored row by row (NATTEN).

    At a border the square slides inwards, so every pixel sees as many. What pixel o sees of the
    image, in `neighborhood_2d(4, 5, 3)`:

        . . . . .      o # # . .
        . # # # .      # # # . .
        . # o # .      # # # . .
        . # # # .      . . . . .
    """

    def near(query: Array, key: Array, length: int) -> Array:
        start = jnp.clip(query - size // 2, 0, length - size)
        return (start <= key) & (key < start + size)

    reach = (size - 1) * (width + 1)
    return jm.window(reach, reach) & jm.from_fn(
        lambda b, h, p, r: near(p // width, r // width, height) & near(p % width, r % width, width)
    )


def tree(parents: Int[ArrayLike, " nodes"], prefix_length: Int[ArrayLike, ""]) -> jm.Mask:
    """Draft tokens that see a shared prefix, their ancestors and themselves (SpecInfer, Medusa).

    A node comes after its parent, and a root's parent is -1. The keys are the prefix, then the
    nodes; the queries are the nodes, or the prefix too. `tree([-1, 0, 0, 1], 2)`:

        # # # . . .
        # # # # . .
        # # # . # .
        # # # # . #
    """
    parents = jnp.asarray(parents)
    nodes = jnp.arange(len(parents))
    sees = (nodes == nodes[:, None]) | (nodes == parents[:, None])
    for _ in range(len(parents).bit_length()):  # Each round doubles how far up a node sees.
        sees = sees @ sees

    def node(position: Array) -> Array:
        return jnp.maximum(position - prefix_length, 0)

    ancestors = jm.from_fn(lambda b, h, p, r: sees[node(p), node(r)], by="position")
    return jm.causal() & (jm.prefix(prefix_length) | ancestors)


def block_diffusion(length: int, block_size: int) -> jm.Mask:
    """The training mask of BD3-LM, over `length` noisy tokens and then their clean copies.

    A token sees its own block in its own half, and the clean blocks before it.
    `block_diffusion(4, 2)`:

        # # . . . . . .
        # # . . . . . .
        . . # # # # . .
        . . # # # # . .
        . . . . # # . .
        . . . . # # . .
        . . . . # # # #
        . . . . # # # #
    """
    if length % block_size:
        raise ValueError(f"length must be a multiple of block_size {block_size}, got {length}.")
    block = jnp.tile(jnp.arange(length) // block_size, 2)
    earlier_block = jm.causal().with_positions(q=block, kv=block + 1)
    return jm.chunked(block_size) | (earlier_block & ~jm.prefix(length))


def image_spans(image_ids: Int[ArrayLike, "*batch T"]) -> jm.Mask:
    """Causal text in which the tokens of one image all see each other (Gemma 3, Transfusion).

    Text has the id 0, and each image an id of its own. `image_spans([0, 1, 1, 1, 0])`:

        # . . . .
        # # # # .
        # # # # .
        # # # # .
        # # # # #
    """
    return jm.causal() | jm.segments(image_ids, pad_id=0)


def shifted_windows(height: int, width: int, size: int, shift: int) -> jm.Mask:
    """Square windows of an image stored row by row, moved down and right by `shift` (Swin).

    Nothing is rolled: a window that the border cuts is just smaller. The pixels that see each
    other, in `shifted_windows(4, 6, 4, 2)`:

        a a b b b b
        a a b b b b
        c c d d d d
        c c d d d d
    """
    row, column = jnp.divmod(jnp.arange(height * width), width)
    ids = (row - shift) // size * (width + 1) + (column - shift) // size
    reach = (size - 1) * (width + 1)
    return jm.window(reach, reach) & jm.segments(ids)


def top_blocks(
    query: Float[Array, "batch T heads dim"],
    key: Float[Array, "batch T kv_heads dim"],
    size: int,
    count: int,
) -> jm.Mask:
    """For each block of queries, the `count` blocks of keys whose mean fits its own best (MoBA).

    The heads of a group choose together. A mean holds later tokens of its block, so a causal
    model must choose for each query, with `blocks(indices, (1, size))`. One outcome with `size=2`
    and `count=1`:

        . . . . # #
        . . . . # #
        # # . . . .
        # # . . . .
        # # . . . .
        # # . . . .
    """
    batch, tokens, kv_heads, dim = key.shape
    if tokens % size:
        raise ValueError(f"The tokens must be a multiple of size {size}, got {tokens}.")
    pooled = (
        x.reshape(batch, -1, size, kv_heads, x.shape[2] // kv_heads, dim) for x in (query, key)
    )
    fit = jnp.einsum("bmhd,bnhd->bhmn", *(x.mean((2, 4)) for x in pooled))
    return jm.blocks(jax.lax.top_k(fit, count)[1], size)


def t5_bias(
    table: Float[Array, "buckets heads"],
    h: Int[Array, ""],
    distance: Int[Array, ""],
    *,
    two_sided: bool,
    furthest: int = 128,
) -> Float[Array, ""]:
    """T5's learned bias, for `score_fn=lambda s, b, h, i, j: s + t5_bias(table, h, j - i, ...)`.

    Half of a side's buckets hold one distance each, and the others grow up to `furthest`. The
    buckets, of a table of 8 with `furthest=8`:

        0 5 6 6 7 7
        1 0 5 6 6 7
        2 1 0 5 6 6
        2 2 1 0 5 6
        3 2 2 1 0 5
        3 3 2 2 1 0
    """
    count = len(table) // 2 if two_sided else len(table)
    exact, away = count // 2, np.arange(furthest + 1)
    grown = np.log(np.maximum(away, exact) / exact) / math.log(furthest / exact) * (count - exact)
    buckets = np.minimum(np.minimum(away, exact) + (grown + 1e-9).astype(int), count - 1)
    ahead = count + buckets[1:] if two_sided else np.zeros(furthest, int)
    by_distance = jnp.asarray(np.r_[buckets[::-1], ahead])
    return table[by_distance[jnp.clip(distance, -furthest, furthest) + furthest], h]

"""Masks from the literature, each a few lines over jaxmask's public interface.

Built-in masks say as much of each as they can, since they need no bits; `from_fn` says the rest.
In the pictures a row is a query, a column is a key, and # is visible.
"""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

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

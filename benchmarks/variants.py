"""The cases of `benchmarks.features`. Their sizes scale with the tokens, which are a power of two.

A `Variant` is a recipe or ALiBi, with its definition written a second time, without jaxmask, in
operators that NumPy and torch share. That serves as the oracle's mask and as Flex's `mask_mod`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import jaxmask as jm
from benchmarks.cases import Case
from examples import recipes


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Variant(Case):
    mask: Callable[[], jm.Mask]
    rule: Callable[[Any, Any, Any], Any]  # Of a query's index, a key's, and `lookup`.
    lookup: np.ndarray | None = None
    alibi: bool = False

    @property
    def passes(self) -> tuple[str, ...]:
        return ("forward_backward",)

    def visible(self, row: Array, query: Array, key: Array) -> Array:
        return (jnp.asarray(self._visible_bits)[query, key >> 3] >> (key & 7)) & 1 == 1

    @functools.cached_property
    def _visible_bits(self) -> np.ndarray:
        """From NumPy: inside the oracle, XLA gets the neighbourhood's rule wrong on a GPU."""
        tokens = np.arange(self.tokens, dtype=np.int32)
        blocks = (self.rule(rows[:, None], tokens, self.lookup) for rows in np.split(tokens, 64))
        return np.concatenate([np.packbits(block, -1, bitorder="little") for block in blocks])

    def changed_scores(self, scores: Array, head: Array, query: Array, key: Array) -> Array:
        slope = jnp.exp2(-8 * (head + 1) / self.heads)
        return scores - slope * abs(query - key) if self.alibi else scores


def causal_and_window(case: Case) -> list[Case]:
    """The two built-in masks on which the options are timed."""
    window = min(1024, case.tokens // 4)
    return [
        dataclasses.replace(case, name="causal"),
        dataclasses.replace(case, name=f"window {window:,}", window=window),
    ]


def _variant(case: Case, name: str, **fields: Any) -> Variant:
    return Variant(**dataclasses.asdict(case) | {"name": name}, **fields)


def dilated(case: Case) -> Variant:
    size, dilation = case.tokens // 8, 2

    def rule(query: Any, key: Any, _: None) -> Any:
        distance = query - key
        return (distance >= 0) & (distance < size) & (distance % dilation == 0)

    name = f"window {size:,}, dilation {dilation}"
    return _variant(case, name, mask=lambda: recipes.dilated_window(size, dilation), rule=rule)


def neighborhood(case: Case) -> Variant:
    width = 2 ** (case.tokens.bit_length() // 2)
    height = case.tokens // width
    radius = min(6, height // 4)
    size = 2 * radius + 1

    def rule(query: Any, key: Any, _: None) -> Any:
        row = (query // width).clip(radius, height - 1 - radius)
        column = (query % width).clip(radius, width - 1 - radius)
        return (abs(row - key // width) <= radius) & (abs(column - key % width) <= radius)

    name = f"{size} x {size} neighborhoods in a {height} x {width} image"
    mask = functools.partial(recipes.neighborhood_2d, height, width, size)
    return _variant(case, name, mask=mask, rule=rule)


def tree(case: Case) -> Variant:
    nodes = max(8, case.tokens // 64)
    prefix, parents = case.tokens - nodes, (np.arange(nodes) - 1) // 4
    ancestors = np.eye(nodes, dtype=bool)
    for node in range(1, nodes):
        ancestors[node] |= ancestors[parents[node]]

    def rule(query: Any, key: Any, ancestors: Any) -> Any:
        in_tree = ancestors[(query - prefix).clip(0), (key - prefix).clip(0)]
        return (key <= query) & ((key < prefix) | in_tree)

    name = f"a 4-ary tree of {nodes} nodes after a causal prefix of {prefix:,}"
    mask = functools.partial(recipes.tree, parents, prefix)
    return _variant(case, name, mask=mask, rule=rule, lookup=ancestors)


def diffusion(case: Case) -> Variant:
    half, size = case.tokens // 2, 16

    def rule(query: Any, key: Any, _: None) -> Any:
        is_earlier = key % half // size < query % half // size
        return (query // size == key // size) | ((key >= half) & is_earlier)

    name = f"block diffusion over 2 x {half:,} tokens in blocks of {size}"
    return _variant(case, name, mask=lambda: recipes.block_diffusion(half, size), rule=rule)


def images(case: Case) -> Variant:
    spans = np.array([(300, 576), (3000, 1024), (7500, 729), (12000, 1024)]) * case.tokens // 16384
    ids = np.zeros(case.tokens, np.int32)
    for image, (start, length) in enumerate(spans, 1):
        ids[start : start + length] = image

    def rule(query: Any, key: Any, ids: Any) -> Any:
        return (key <= query) | ((ids[query] == ids[key]) & (ids[query] > 0))

    name = f"causal text with images of {', '.join(map(str, spans[:, 1]))} tokens"
    return _variant(case, name, mask=lambda: recipes.image_spans(ids), rule=rule, lookup=ids)


def alibi(case: Case) -> Variant:
    def rule(query: Any, key: Any, _: None) -> Any:
        return key <= query

    return _variant(case, "causal with ALiBi", mask=jm.causal, rule=rule, alibi=True)


VARIANTS = (dilated, neighborhood, tree, diffusion, images, alibi)

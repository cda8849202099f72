"""Each recipe against its definition, written out for one pair at a time."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

from examples import recipes
from tests.support import data, oracle, rules
from tests.support.checks import not_interpreted
from tests.support.compiling import quick_jit
from tests.support.decoding import slow_without_kernels

T = 288  # More than two tiles, and a ragged last one.
HEIGHT, WIDTH = 16, 18
PREFIX = 200
PARENTS = [-1, *(int(data.integers(n + 1, seed=n)) - 1 for n in range(1, T - PREFIX))]
IMAGE_IDS = data.documents(20, 130, 9, 40, 50, 39, ids=[0, 1, 0, 2, 3, 0])


def in_dilated_window(query, key):
    return key in range(query, query - 100, -3)


def in_neighborhood(query, key):
    def five_nearest(centre, length):
        return sorted(range(length), key=lambda x: abs(x - centre))[:5]

    (row, column), (key_row, key_column) = divmod(query, WIDTH), divmod(key, WIDTH)
    return key_row in five_nearest(row, HEIGHT) and key_column in five_nearest(column, WIDTH)


def in_tree(query, key):
    if key < PREFIX or query < PREFIX:
        return key <= query
    node = query - PREFIX
    while node not in (-1, key - PREFIX):
        node = PARENTS[node]
    return node != -1


def in_block_diffusion(query, key):
    (query_is_clean, i), (key_is_clean, j) = divmod(query, T // 2), divmod(key, T // 2)
    if query_is_clean:
        return key_is_clean and j // 12 <= i // 12
    return j // 12 < i // 12 if key_is_clean else j // 12 == i // 12


def in_image_spans(query, key):
    return key <= query or IMAGE_IDS[query] == IMAGE_IDS[key] != 0


def in_shifted_window(query, key):
    """As Swin does it: roll the image, cut it up, and keep apart what the roll has joined."""

    def window_and_side(pixel):
        places = zip(divmod(pixel, WIDTH), (HEIGHT, WIDTH), strict=True)
        return [((x - 2) % length // 4, x < 2) for x, length in places]

    return window_and_side(query) == window_and_side(key)


RECIPES = {
    "shifted_windows": ((HEIGHT, WIDTH, 4, 2), in_shifted_window),
    "dilated_window": ((100, 3), in_dilated_window),
    "neighborhood_2d": ((HEIGHT, WIDTH, 5), in_neighborhood),
    "tree": ((PARENTS, PREFIX), in_tree),
    "block_diffusion": ((T // 2, 12), in_block_diffusion),
    "image_spans": ((IMAGE_IDS,), in_image_spans),
}


def pairs(sees):
    return np.array([[sees(query, key) for key in range(T)] for query in range(T)], bool)


def to_array(make_mask, queries, keys, *arguments):
    return quick_jit(lambda *args: make_mask(*args).to_array(queries, keys)[0, 0])(*arguments)


@pytest.fixture(scope="module", params=RECIPES)
def rule(request):
    arguments, sees = RECIPES[request.param]
    recipe, visible = getattr(recipes, request.param), pairs(sees)
    return rules.Rule(request.param, lambda: recipe(*arguments), lambda grid: visible)


def test_a_recipe_follows_its_definition(rule):
    np.testing.assert_array_equal(to_array(rule.mask, T, T), rule.visible(T, T)[0])


@not_interpreted
def test_attention_with_a_recipe(backend, pytestconfig, rule):
    if backend.name == "reference":
        pytest.skip("it only applies the array, which the test above compares")
    if rule.text != "tree":
        slow_without_kernels(backend, pytestconfig)
    backend.check(rule, backend.inputs(T))


def test_a_traced_tree_serves_queries_that_are_only_its_nodes():
    got = to_array(recipes.tree, len(PARENTS), T, np.array(PARENTS), PREFIX)
    np.testing.assert_array_equal(got, pairs(in_tree)[PREFIX:])


def test_the_deepest_tree_is_causal():
    got = to_array(recipes.tree, 20, 20, np.arange(17) - 1, 3)
    np.testing.assert_array_equal(got, np.tri(20, dtype=bool))


def test_blocks_must_fill_each_half():
    with pytest.raises(ValueError, match="multiple of block_size 4, got 10"):
        recipes.block_diffusion(10, 4)


@pytest.mark.parametrize(
    ("recipe", "arguments"),
    [
        (recipes.dilated_window, (5, 2)),
        (recipes.tree, ([-1, 0, 0, 1], 2)),
        (recipes.block_diffusion, (4, 2)),
        (recipes.image_spans, ([0, 1, 1, 1, 0],)),
    ],
)
def test_a_picture_is_true(recipe, arguments):
    lines = re.findall(r"^ +([#. ]+)$", recipe.__doc__, re.MULTILINE)
    picture = np.array([line.split() for line in lines if line.strip()]) == "#"
    np.testing.assert_array_equal(to_array(lambda: recipe(*arguments), *picture.shape), picture)


def test_top_blocks_takes_the_blocks_with_the_greatest_sum_of_products():
    x = data.inputs(np.float32, 24, batch=(2,), heads=4, kv_heads=2, dim=8)
    got = quick_jit(lambda q, k: recipes.top_blocks(q, k, 4, 2).to_array(24, 24, heads=4))(*x[:2])
    sums = oracle.Scores(x.q, x.k).values.reshape(2, 2, 2, 6, 4, 6, 4).sum((2, 4, 6))
    is_chosen = sums >= np.sort(sums)[..., -2:-1]
    np.testing.assert_array_equal(got, is_chosen.repeat(2, 1).repeat(4, 2).repeat(4, 3))


def test_the_picture_of_t5s_buckets_is_true():
    lines = re.findall(r"^ +(\d[\d ]+)$", recipes.t5_bias.__doc__, re.MULTILINE)
    distance, table = np.arange(6) - np.arange(6)[:, None], jnp.arange(8)[:, None]
    got = recipes.t5_bias(table, 0, distance, two_sided=True, furthest=8)
    np.testing.assert_array_equal(got, np.loadtxt(lines))

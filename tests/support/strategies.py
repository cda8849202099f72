"""Random mask expressions for hypothesis."""

import operator

import numpy as np
from hypothesis import strategies as st

from tests.support import data, rules

BATCH, HEADS = 3, 2


def _arrays(elements):
    """One draw of `elements` for the whole batch, or one for each row."""
    return (elements | st.lists(elements, min_size=BATCH, max_size=BATCH)).map(np.array)


def sizes(least, most):
    """Python ints, which the planner may rely on, and arrays, which it may not."""
    numbers = st.integers(least, most)
    return numbers | _arrays(numbers | st.just(2**31 - 1))


def runs(tokens, values):
    """A value for each token, in runs from one token to several tiles long."""
    pieces = st.lists(st.tuples(values, st.integers(1, tokens)), min_size=1, max_size=6)
    return _arrays(
        pieces.map(lambda pairs: np.resize(np.repeat(*zip(*pairs, strict=True)), tokens))
    )


def positions(tokens):
    """Ascending runs that restart or jump. Those below zero are absent."""
    return runs(tokens, st.integers(-tokens, tokens)).map(lambda shift: np.arange(tokens) + shift)


def _ranges(T, S):
    most = max(T, S)
    side, align = st.none() | sizes(-1, most), st.sampled_from(["bottom_right", "top_left"])
    return st.one_of(
        st.builds(rules.causal, align=align),
        st.builds(rules.window, side, side, align=align),
        st.builds(rules.sliding_window, st.none() | sizes(1, most)),
        st.builds(rules.chunked, sizes(1, most)),
        st.builds(rules.prefix, sizes(0, S)),
        st.builds(rules.padding, q_lengths=sizes(0, T), kv_lengths=st.none() | sizes(0, S)),
    )


def _token_values(T, S):
    ids, flags = st.sampled_from([0, 1, 2, -7, 2**31 - 1, 2**32]), st.booleans()
    return st.one_of(
        st.builds(rules.segments, runs(T, ids), runs(S, ids), pad_id=st.none() | ids),
        st.builds(rules.padding, runs(S, flags), q_valid=st.none() | runs(T, flags)),
    )


def _stripes(b, h, p, r, periods):
    return (p - r + b) % periods[h] < 3


def _looked_up(b, h, p, r, flags):
    return flags[b, r % flags.shape[1]] | (p == r)


def pair_masks(T, S):
    shapes = [(T, S), (BATCH, HEADS, T, S), (BATCH, 1, 1, S), (HEADS, 1, S), (BATCH, 1, T, 1)]
    seeds = st.integers(0, 99)
    arrays = st.builds(
        lambda shape, size, seed: data.patches(*shape, size=size, seed=seed),
        *(st.sampled_from(shapes), st.integers(1, S), seeds),
    )
    periods = st.lists(st.integers(1, 2 * S), min_size=HEADS, max_size=HEADS).map(np.array)
    flags = seeds.map(lambda seed: data.holes(BATCH, S, seed=seed))
    return st.one_of(
        st.builds(rules.from_array, arrays),
        chosen_blocks(T, S),
        st.builds(rules.from_fn, st.just(_stripes), periods),
        st.builds(rules.from_fn, st.just(_looked_up), flags),
    )


def chosen_blocks(T, S):
    def rule(leading, size, n, seed):
        return rules.blocks(data.block_indices(*leading, T, S, size=size, n=n, seed=seed), size)

    leading = st.sampled_from([(), (BATCH, 1), (1, HEADS), (BATCH, HEADS)])
    size = st.tuples(st.integers(1, T // 2), st.integers(1, S // 2))
    return st.builds(rule, leading, size, st.integers(0, 4), st.integers(0, 99))


def expressions(T, S, max_leaves=5, with_pairs=True):
    """`with_pairs` adds arrays and functions, which may differ by head."""

    def extend(parts):
        q, kv = st.none() | positions(T), st.none() | positions(S)
        return st.one_of(
            st.builds(operator.and_, parts, parts),
            st.builds(operator.or_, parts, parts),
            st.builds(operator.invert, parts),
            st.builds(rules.Rule.with_positions, parts, q, kv),
        )

    leaves = (
        _ranges(T, S) | _token_values(T, S) | (pair_masks(T, S) if with_pairs else st.nothing())
    )
    drawn = st.recursive(leaves, extend, max_leaves=max_leaves)
    return drawn.filter(lambda rule: rule.is_clear(T, S, (BATCH,), HEADS))

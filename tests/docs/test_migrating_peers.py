"""docs/migrating.md's recipes, as it has them, against torch and transformers on a CPU."""

import types

import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.support import pages
from tests.support.data import holes, inputs, normal
from tests.support.pages import recipe

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_cpu")]

T, S = 5, 12
X = inputs(np.float32, T, S, batch=(2,), heads=4, kv_heads=2, dim=16)[:3]


# Fixtures, so that a run that skips these tests does not wait for the imports.
@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def transformers(torch):
    return pytest.importorskip("transformers")


def assert_attends_as(torch, attend, mask=None, x=X, **options):
    theirs = attend(*(torch.from_numpy(a.swapaxes(1, 2).copy()) for a in x), enable_gqa=True)
    ours = jm.attention(*x, mask, **options)
    np.testing.assert_allclose(ours, theirs.numpy().swapaxes(1, 2), atol=1e-5)


def test_scaled_dot_product_attention(torch):
    from torch.nn.attention.bias import causal_lower_right

    def sdpa(**options):
        return lambda *x, **rest: torch.nn.functional.scaled_dot_product_attention(
            *x, **options, **rest
        )

    flags, bias = torch.from_numpy(holes(2, 1, T, S)), torch.from_numpy(normal(4, T, S))
    top_left = recipe('`is_causal=True` | `causal(align="top_left")` |')
    assert_attends_as(torch, sdpa(is_causal=True), top_left)
    lower_right = recipe("`attn_mask=causal_lower_right")
    assert_attends_as(torch, sdpa(attn_mask=causal_lower_right(T, S)), lower_right)
    assert_attends_as(torch, sdpa(attn_mask=flags), recipe("a bool `attn_mask`", attn_mask=flags))
    (option,) = pages.row("migrating.md", "a float `attn_mask`")
    assert_attends_as(torch, sdpa(attn_mask=bias), **eval(f"dict({option})", {"attn_mask": bias}))


def test_multihead_attentions_masks_are_true_where_hidden(torch):
    pairs, keys = torch.from_numpy(~holes(T, S)), torch.from_numpy(~holes(2, S, seed=1))
    layer = torch.nn.MultiheadAttention(4, 1, batch_first=True)
    query, memory = torch.zeros(2, T, 4), torch.zeros(2, S, 4)
    _, weights = layer(query, memory, memory, attn_mask=pairs, key_padding_mask=keys)
    mask = recipe("`nn.MultiheadAttention`", attn_mask=pairs)
    mask &= recipe("its `key_padding_mask`", key_padding_mask=keys)
    np.testing.assert_array_equal(mask.to_array(T, S)[:, 0], (weights > 0).numpy())


@pytest.fixture
def flex(torch):
    """`flex(mask_mod, score_mod, T)` is FlexAttention as a function of the three operands."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def make(mask_mod, score_mod=None, T=T):
        blocks = create_block_mask(mask_mod, 2, 4, T, S, device="cpu")
        return lambda *x, **rest: flex_attention(*x, score_mod, blocks, **rest)

    return make


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attentions_functions(torch, flex):
    from torch.nn.attention.flex_attention import and_masks, or_masks

    names = pages.block("migrating.md", "def mask_mod", **dict(zip("qkv", X, strict=True)))
    assert_attends_as(torch, flex(names["mask_mod"], T=3), names["mask"], (X[0][:, :3], *X[1:]))

    def near(b, h, q_idx, kv_idx):
        return abs(q_idx - kv_idx) <= b + h  # Some queries see nothing in its intersection.

    def late(b, h, q_idx, kv_idx):
        return kv_idx > 2

    def score_mod(score, b, h, q_idx, kv_idx):
        return score * (1 + h) + (q_idx - b) * kv_idx / 16

    a, b = (recipe("`mask_mod(", fn=fn) for fn in (near, late))
    for join, code in zip(
        (and_masks, or_masks), pages.row("migrating.md", "`and_masks"), strict=True
    ):
        mask = eval(code, {"a": a, "b": b}).with_positions(q=jnp.arange(T))
        plan = mask.plan(T, S, batch=2, heads=4)
        assert_attends_as(torch, flex(join(near, late), score_mod), plan, score_fn=score_mod)
    assert_attends_as(torch, flex(lambda b, h, i, j: near(b, h, i + S - T, j)), a)


N = 3
ATTENTION_MASK = np.array([[0, 0, 0, 0] + [1] * 8, [0, 1, 1, 0] + [1] * 6 + [0, 0]])
POSITION_IDS = np.array(
    [[0, 1, 2, 3, 4, 0, 1, 2, 3, 0, 0, 1], [2, 3, 4, 5, 6, 2, 3, 4, 9, 10, 1, 2]]
)
KINDS = {
    "create_causal_mask": jm.causal,
    "create_sliding_window_causal_mask": lambda: recipe("`sliding_window=n` in a decoder", n=N),
    "create_bidirectional_sliding_window_mask": lambda: recipe("`sliding_window=n` in an en", n=N),
    "create_chunked_causal_mask": lambda: recipe("`attention_chunk_size=n`", n=N),
}


@pytest.fixture
def hugging_face(torch, transformers):
    """The additive mask that one of transformers' functions makes."""
    from transformers import masking_utils

    config = transformers.PreTrainedConfig(sliding_window=N, attention_chunk_size=N)
    config._attn_implementation = "eager"

    def make(kind, attention_mask=None, cache=None, tokens=S, **arrays):
        flags = None if attention_mask is None else torch.from_numpy(attention_mask)
        arrays = {name: torch.from_numpy(array) for name, array in arrays.items()}
        create = getattr(masking_utils, kind)
        return create(config, torch.zeros(2, tokens, 1), flags, cache=cache, **arrays).numpy()

    return make


@pytest.mark.parametrize("kind", KINDS)
def test_plain_rows(hugging_face, kind):
    np.testing.assert_array_equal(KINDS[kind]().to_bias(S, S, batch=2), hugging_face(kind))


@pytest.mark.parametrize("kind", KINDS)
def test_packed_rows(hugging_face, kind):
    packed = pages.block("migrating.md", "def packed", until="position_ids = ")["packed"]
    ours = packed(KINDS[kind](), POSITION_IDS).to_bias(S, S)
    np.testing.assert_array_equal(ours, hugging_face(kind, position_ids=POSITION_IDS))


@pytest.mark.parametrize("kind", KINDS)
def test_padded_rows(hugging_face, kind):
    if "chunked" in kind:
        padded = pages.block("migrating.md", "def padded", until="attention_mask = ")["padded"]
        ours = padded(KINDS[kind](), ATTENTION_MASK)
    else:
        ours = KINDS[kind]() & recipe("`attention_mask`", attention_mask=ATTENTION_MASK)
    np.testing.assert_array_equal(ours.to_bias(S, S), hugging_face(kind, ATTENTION_MASK))


@pytest.mark.parametrize(("stored", "new"), [(0, 7), (7, 1), (5, 4)])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if "causal" in kind])
def test_a_cache_of_fixed_size(torch, transformers, hugging_face, kind, stored, new):
    cache = transformers.StaticCache(transformers.LlamaConfig(num_hidden_layers=1), max_cache_len=S)
    if stored:
        cache.update(*torch.zeros(2, 2, 1, stored, 1), 0)
    real = ATTENTION_MASK[:, : stored + new] | ("chunked" in kind)
    slots = np.arange(stored, stored + new)
    theirs = hugging_face(kind, real, cache, new)
    ours = recipe("the same with `cache_position`", attention_mask=real, cache_positions=slots)
    np.testing.assert_array_equal((ours & KINDS[kind]()).to_bias(new, S), theirs)
    if kind == "create_causal_mask":
        np.testing.assert_array_equal(jm.preprocess_causal_mask(real, slots, S), theirs)


def test_the_layout_and_the_key_heads_of_a_llama(torch, transformers):
    from transformers.models.llama.modeling_llama import eager_attention_forward

    layer = types.SimpleNamespace(num_key_value_groups=2, training=False)
    (code,) = pages.row("migrating.md", "`(batch, heads, T, dim)`, and `repeat_kv`")
    x = [a.swapaxes(1, 2).copy() for a in X]
    theirs, _ = eager_attention_forward(layer, *map(torch.from_numpy, x), None, scaling=16**-0.5)
    np.testing.assert_allclose(jm.attention(*(eval(code, {"x": a}) for a in x)), theirs, atol=1e-5)


def test_modern_berts_window_is_half_its_local_attention(transformers):
    *_, half = pages.row("migrating.md", "`sliding_window=n` in an encoder")
    config = transformers.ModernBertConfig(local_attention=10)
    assert eval(half, {"local_attention": 10}) == config.sliding_window

"""What is particular to `jaxmask.nnx.MultiHeadAttention`. `test_modules.py` has the rest."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxmask as jm
from jaxmask.nnx import MultiHeadAttention
from tests.support import rules
from tests.support.checkpoints import through_orbax
from tests.support.compiling import quick_jit
from tests.support.layers import (
    FEATURES,
    HEADS,
    IDS,
    KEYS,
    Nnx,
    S,
    T,
    X,
    assert_close,
    rope,
)

pytestmark = pytest.mark.usefixtures("full_precision")

WINDOW = rules.sliding_window(3)


def call(module, *inputs, **options):
    """Gives the output, and the module as the call leaves it."""
    return quick_jit(lambda module, inputs: (module(*inputs, **options), module))(module, inputs)


def test_bound_passed_and_causal_masks_all_apply():
    bound, passed = rules.window(3, 9, align="top_left"), rules.padding(np.arange(S) != 2)
    dense = (bound & passed & rules.causal(align="top_left")).visible(T, S)[None]
    assert_close(
        Nnx(mask=bound.mask())(X, KEYS, mask=passed.mask(), is_causal=True),
        Nnx(flax=True)(X, KEYS, mask=dense),
    )


def test_flaxs_own_masks_of_floats_on_the_default_backend():
    flags = nnx.make_attention_mask(IDS, IDS, jnp.equal)
    ours, mask = Nnx(implementation=None), nnx.combine_masks(nnx.make_causal_mask(IDS), flags)
    assert mask.dtype == jnp.float32
    assert_close(ours(X, mask=mask), ours.expected(X, np.asarray(mask) == 1))


@pytest.mark.slow
def test_the_same_seed_gives_flaxs_parameters():
    def parameters(kind, **options):
        shared = {"normalize_qk": True, "num_kv_heads": 2, "in_kv_features": 6}
        module = kind(HEADS, FEATURES, rngs=nnx.Rngs(0), **shared, **options)
        return nnx.to_pure_dict(nnx.state(module, nnx.Param))

    ours = parameters(MultiHeadAttention, mask=jm.segments(IDS), sinks=True)
    assert not ours.pop("sinks").any()
    assert_close(ours, parameters(nnx.MultiHeadAttention), tolerance=0)


@pytest.mark.parametrize("from_flax", [True, False], ids=["from_flax", "to_flax"])
def test_whole_checkpoints_load_either_way(from_flax, tmp_path):
    options = {"normalize_qk": True, "num_kv_heads": 2}
    source, target = Nnx(from_flax, **options), Nnx(not from_flax, **options).module()
    saved = nnx.state(source.holding(source.params))
    nnx.update(target, through_orbax(saved, nnx.state(target), tmp_path))
    assert_close(call(target, X)[0], source(X))


def test_the_stored_state_has_flaxs_entries_and_the_masks_arrays():
    def paths(module):
        return {"/".join(map(str, path)) for path, _ in nnx.to_flat_state(nnx.state(module))}

    ours = Nnx(mask=jm.causal() & jm.segments(IDS), softcap=2.0, rotary=rope).module()
    assert paths(ours) == paths(Nnx(flax=True).module()) | {"mask/right/q_ids/0"}


def test_a_bound_masks_arrays_come_back_with_the_state(tmp_path):
    ours = Nnx(mask=jm.segments(IDS))
    graph, blank = nnx.split(Nnx(mask=jm.segments(0 * IDS)).module())
    state = through_orbax(nnx.state(ours.holding(ours.params)), blank, tmp_path)
    expected = ours.expected(X, rules.segments(IDS).visible(T, T))
    assert_close(call(nnx.merge(graph, state), X)[0], expected)


def test_decoding_goes_on_from_a_checkpoint(tmp_path):
    ours = Nnx(mask=WINDOW.mask(), decode=True)
    first, second = ours.holding(ours.params), ours.module()
    for module in first, second:
        module.init_cache((2, 3, FEATURES), ring=True)
    _, first = call(first, X[:, :4])
    nnx.update(second, through_orbax(nnx.state(first), nnx.state(second), tmp_path))
    assert_close(call(second, X[:, 4:])[0], ours.expected(X, WINDOW.visible(T, T))[:, 4:])


def test_nnx_jit_traces_once_for_new_bound_and_passed_masks():
    @nnx.jit
    @chex.assert_max_traces(1)
    def apply(module, mask):
        return module(X, mask=mask)

    for size, ids in [(3, IDS), (6, IDS[::-1])]:
        bound, passed = rules.sliding_window(np.array(size)), rules.segments(ids)
        ours = Nnx(mask=bound.mask())
        expected = ours.expected(X, (bound & passed).visible(T, T))
        assert_close(apply(ours.holding(ours.params), passed.mask()), expected)


def test_a_view_decodes_under_nnx_jit_with_one_trace():
    ours = Nnx(mask=WINDOW.mask())
    module = ours.holding(ours.params)
    view = nnx.view(module, decode=True, batch_size=2, max_length=T)

    @nnx.jit
    @chex.assert_max_traces(1)
    def step(view, x):
        return view(x)

    outs = [step(view, X[:, n : n + 1]) for n in range(T)]
    assert_close(np.concatenate(outs, 1), ours.expected(X, WINDOW.visible(T, T)))
    assert (module.cache, module.decode) == (None, False)


def test_a_view_keeps_a_cache_of_the_sizes_asked_for_and_replaces_another():
    module = Nnx().module()
    module.init_cache((2, T, FEATURES), jnp.float16, ring=True)
    assert nnx.view(module, decode=True, batch_size=2, max_length=T).cache is module.cache
    cache = nnx.view(module, decode=True, batch_size=(3,), max_length=5).cache.get_value()
    assert (cache.lengths.shape, cache.capacity) == ((3,), 5)
    assert (cache.ring, cache.key.dtype) == (True, jnp.float16)


@pytest.mark.slow
def test_a_stack_of_layers_decodes_under_nnx_scan():
    ours = Nnx(mask=WINDOW.mask(), decode=True)

    @nnx.vmap
    def stacked(_):
        module = ours.holding(ours.params)
        module.init_cache((2, T, FEATURES))
        return module

    stack = stacked(jnp.arange(2))
    step = nnx.jit(
        nnx.scan(lambda x, module: module(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    )
    out = np.concatenate([step(X[:, :4], stack), step(X[:, 4:], stack)], 1)
    visible = WINDOW.visible(T, T)
    assert_close(out, ours.expected(ours.expected(X, visible), visible))


def test_sown_weights_of_a_step_cover_the_capacity_by_position():
    ours = Nnx(decode=True)
    module = ours.holding(ours.params)
    module.init_cache((2, 10, FEATURES))
    weights = call(module, X, sow_weights=True)[1].attention_weights[0]
    _, theirs = Nnx(flax=True)(X, is_causal=True, sow_weights=True)
    assert_close(weights, np.pad(theirs, [(0, 0)] * 3 + [(0, 2)]))


def test_a_module_as_the_hook_has_parameters_that_learn():
    class Stretched(nnx.Module):
        def __init__(self):
            self.factor = nnx.Param(jnp.ones(()))

        def __call__(self, x, positions):
            return rope(x, self.factor[...] * positions)

    ours, plain = Nnx(rotary=Stretched()), Nnx()
    module = ours.holding(plain.params)
    gradient = quick_jit(jax.grad(lambda module: module(X).sum()))(module).rotary.factor[...]
    up, down = (plain.expected(X, True, np.arange(T) * (1 + h)).sum() for h in (1e-6, -1e-6))
    assert_close(gradient, np.asarray((up - down) / 2e-6), tolerance=1e-3)


@pytest.mark.slow
def test_the_modules_own_stream_moves_on():
    first, module = call(Nnx(dropout_rate=0.5, deterministic=False).module(), X)
    assert (first != call(module, X)[0]).any()


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda module: module(X, decode=True), ValueError, "init_cache"),
        (lambda module: module(X[..., :5]), ValueError, r"inputs_q.*16.*\(2, 8, 5\)"),
        (lambda module: module.init_cache((8,)), ValueError, r"input_shape.*\(8,\)"),
        (lambda module: module(X, deterministic=False), ValueError, "rngs.*keep_rngs"),
        (lambda module: module.set_view(True, True, 2), ValueError, "max_length.*2 and None"),
    ],
    ids=["decode", "features", "input_shape", "rngs", "view"],
)
def test_misuse_raises(misuse, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: misuse(Nnx(dropout_rate=0.5, keep_rngs=False).module()))

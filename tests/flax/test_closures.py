"""A parameter that an option is, or closes over, trains and is never stale.

Each model has one, `gain`, and its options amount to a scale of `gain / 2`.
"""

import copy
import dataclasses
import functools
import math
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import jaxmask as jm
import jaxmask.linen
from tests.support import rules
from tests.support.checks import not_interpreted
from tests.support.compiling import quick_jit
from tests.support.data import normal
from tests.support.decoding import slow_without_kernels
from tests.support.layers import (
    FEATURES,
    HEADS,
    Linen,
    Nnx,
    T,
    X,
    assert_close,
)

slow, exact = pytest.mark.slow, pytest.mark.usefixtures("full_precision")
PLAIN, WEIGHTS = Nnx(), normal(2, T, FEATURES, seed=5)


def expected(gain, visible=True):
    return PLAIN.expected(X, visible, scale=gain / 2)


def slope(function, at):
    return np.asarray(((function(at + 1e-6) - function(at - 1e-6)) * WEIGHTS).sum() / 2e-6)


class Gain(nnx.Module):
    def __init__(self, gain):
        self.gain = gain

    def __call__(self, s, *_):
        return s * self.gain[...]

    def method(self, s, *_):
        return self(s)


@dataclasses.dataclass(frozen=True)
class Plain:
    gain: nnx.Param

    def __call__(self, s, *_):
        return s * self.gain[...]


def scaled(gain, s, *_):
    return s * gain[...]


def by_global(gain):
    scope = {"gain": gain}
    exec("def helper(s): return s * gain[...]\ndef score_fn(s, *_): return helper(s)", scope)
    return scope["score_fn"]


def in_containers(gain):
    table = types.SimpleNamespace(gains={"first": [(gain,)]})
    return lambda s, *_: s * table.gains["first"][0][0][...]


def by_key(state):
    return lambda s, *_: s * state["gain"][...]


def by_module(module):
    return lambda *args, **kwargs: module(*args, **kwargs)


OPTIONS = {
    "closure": lambda _, gain: {"score_fn": lambda s, *_: s * gain[...]},
    "parent": lambda model, _: {"score_fn": lambda s, *_: s * model.gain[...]},
    "parents_method": lambda model, _: {"score_fn": model.score},
    "parent_in_a_partial": lambda model, _: {"score_fn": functools.partial(Model.score, model)},
    "submodule": lambda _, gain: {"score_fn": by_module(Gain(gain))},
    "submodules_method": lambda _, gain: {"score_fn": Gain(gain).method},
    "partial": lambda _, gain: {"score_fn": functools.partial(scaled, gain)},
    "default": lambda _, gain: {"score_fn": lambda s, b, h, i, j, g=gain: s * g[...]},
    "keyword": lambda _, gain: {"score_fn": lambda s, *_, g=gain: s * g[...]},
    "object": lambda _, gain: {"score_fn": Plain(gain)},
    "global": lambda _, gain: {"score_fn": by_global(gain)},
    "containers": lambda _, gain: {"score_fn": in_containers(gain)},
    "state": lambda _, gain: {"score_fn": by_key(nnx.State({"gain": gain}))},
    "by_index": lambda _, gain: {"score_fn": jm.score_fn(Plain(gain), by="index")},
    "rotary": lambda model, _: {"rotary": lambda x, _: x * jnp.sqrt(model.gain[...])},
    "scale": lambda _, gain: {"scale": gain, "score_fn": lambda s, *_: s / 2},
}


class Model(nnx.Module):
    def __init__(self, options, flax=False, **module):
        gain, self.power = nnx.Param(jnp.float32(1.5)), 1
        own = options(self, gain) | {"implementation": module.pop("implementation", "reference")}
        own = {"attention_fn": jm.attention_fn(**own)} if flax else own
        self.attention = Nnx(flax, **own, **module).holding(jax.tree.map(jnp.asarray, PLAIN.params))
        self.gain = gain  # After the layer, which so cannot have seen it when it was made.

    def __call__(self):
        return self.attention(X)

    def score(self, s, *_):
        return s * self.factor

    @property
    def factor(self):
        return math.prod(self.gain[...] for _ in range(self.power))


def loss(model):
    return (model() * WEIGHTS).sum()


def assert_trains(model, right=expected, tolerance=1e-4):
    """Through one compiled program, at two values of the gain."""
    graph, state = nnx.split(model)

    @quick_jit
    def run(state):
        model = nnx.merge(graph, state)
        return model(), nnx.merge(graph, nnx.grad(loss)(model)).gain[...]

    for gain in 1.5, 0.5:
        other = nnx.merge(graph, state, copy=True)
        other.gain[...] = jnp.float32(gain)
        assert_close(run(nnx.state(other)), (right(gain), slope(right, gain)), tolerance)


@not_interpreted
def test_a_closure_over_the_parent_trains(backend, on_backend, pytestconfig):
    if not backend.is_dense:
        slow_without_kernels(backend, pytestconfig)
    options, tolerance = on_backend
    assert_trains(Model(OPTIONS["parent"], **options), tolerance=min(10 * tolerance, 0.1))


@slow
@exact
@pytest.mark.parametrize("flax", [False, True], ids=["module", "attention_fn"])
@pytest.mark.parametrize("name", OPTIONS)
def test_every_way_to_refer_to_a_parameter(name, flax):
    assert_trains(Model(OPTIONS[name], flax))


@exact
@pytest.mark.parametrize(
    ("name", "shape"), [("sinks", (HEADS,)), pytest.param("bias", (T, T), marks=slow)]
)
def test_a_parameter_as_an_array_of_attention_fn(name, shape):
    values = normal(*shape)
    layer = Nnx(
        True, attention_fn=jm.attention_fn(implementation="reference", **{name: nnx.Param(values)})
    )
    module = layer.holding(PLAIN.params)
    nnx.update(module, {"attention_fn": {name: 2 * values}})
    gradient = quick_jit(jax.grad(lambda module: (module(X) * WEIGHTS).sum()))(module)
    got = (nnx.state(gradient)["attention_fn"][name][...] * values).sum()
    assert_close(
        got, slope(lambda n: PLAIN.expected(X, True, **{name: n * values.astype(float)}), 2), 1e-3
    )


@slow
@exact
@pytest.mark.parametrize("flax", [False, True], ids=["module", "attention_fn"])
@pytest.mark.parametrize("name", ["closure", "parents_method", "submodule"])
def test_optimizer_steps_copies_and_views(name, flax):
    model, gain = Model(OPTIONS[name], flax), 1.5
    only_gain = nnx.All(nnx.Param, lambda _, x: x.shape == ())
    optimizer = nnx.Optimizer(model, optax.sgd(0.01), wrt=only_gain)
    copies = nnx.clone(model), copy.deepcopy(model)

    @nnx.jit
    @chex.assert_max_traces(1)
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, only_gain))(model))

    for _ in range(2):
        step(model, optimizer)
        gain -= 0.01 * slope(expected, gain)
    assert abs(gain - 1.5) > 0.01
    nnx.update(model, nnx.state(model))
    for out in model(), nnx.view(model, decode=False)(), jax.jit(Model.__call__)(model):
        assert_close(out, expected(gain))
    for other in copies:
        assert_close(other(), expected(1.5))


@slow
@exact
def test_a_new_parameter_in_the_parent_is_followed():
    model, call = Model(OPTIONS["parent"]), nnx.jit(Model.__call__)
    for gain in 0.5, 2.5, 1.0:
        model.gain = nnx.Param(jnp.float32(gain))
        assert_close(call(model), expected(gain))


@slow
@exact
def test_an_option_that_is_set_later_and_decoding():
    model = Model(lambda *_: {}, decode=True)
    model.attention.score_fn = model.score
    model.attention.init_cache(X.shape)
    model = nnx.clone(model)
    model.gain[...] = jnp.float32(0.5)
    assert_close(nnx.jit(Model.__call__)(model), expected(0.5, rules.causal().visible(T, T)))


@slow
@exact
def test_a_stack_of_layers_has_a_parameter_each():
    stack = nnx.vmap(lambda _: Model(OPTIONS["parent"]))(jnp.arange(2))
    stack.gain[...] = jnp.array([0.5, 2.0])
    outs = nnx.scan(Model.__call__, in_axes=0, out_axes=0)(stack)
    assert_close(outs, np.stack([expected(0.5), expected(2.0)]))


@slow
@exact
def test_a_variable_as_the_mask():
    layer = Nnx(mask=nnx.Variable(jnp.ones((T, T), bool))).holding(PLAIN.params)
    layer.mask[...] = jnp.tri(T, dtype=bool)
    assert_close(nnx.jit(lambda layer: layer(X))(layer), expected(1.0, np.tri(T, dtype=bool)))


AT = np.arange(T)
# Each makes a mask from an array or a variable, which has the first value and then the second.
FROM_A_VARIABLE = {
    "from_fn": (lambda n: jm.from_fn(lambda b, h, p, r: p - r < n[...]) & jm.causal(), 1, 3),
    "plan": (lambda n: jm.from_fn(lambda b, h, p, r: p - r < n[...]).plan(T, T), 1, 3),
    "window": (lambda n: jm.window(1, right=n), 1, 3),
    "sliding_window": (jm.sliding_window, 1, 3),
    "chunked": (jm.chunked, 1, 3),
    "prefix": (lambda n: jm.causal() | jm.prefix(n), 1, 3),
    "segments": (jm.segments, AT // 2, AT // 3),
    "padding": (jm.padding, AT < 2, AT < 3),
    "from_array": (jm.from_array, AT < 2, AT < 3),
    "from_attention_mask": (lambda real: jm.from_attention_mask(real, AT), AT < 2, AT < 3),
    "with_positions": (lambda at: jm.segments(at).with_positions(kv=at), AT % 3 - 1, AT // 3),
}


@exact
@pytest.mark.parametrize(
    "flax", [False, pytest.param(True, marks=slow)], ids=["module", "attention_fn"]
)
@pytest.mark.parametrize(
    "name", [n if n == "from_fn" else pytest.param(n, marks=slow) for n in FROM_A_VARIABLE]
)
def test_a_bound_mask_follows_the_variable_that_it_was_made_from(name, flax):
    make, first, second = FROM_A_VARIABLE[name]
    variable = nnx.Variable(jnp.asarray(first))
    own = {"mask": make(variable), "implementation": "reference"}
    own = {"attention_fn": jm.attention_fn(**own)} if flax else own
    layer = Nnx(flax, **own).holding(PLAIN.params)
    graph, _ = nnx.split(layer)
    run = quick_jit(lambda state: nnx.merge(graph, state)(X))
    for value in map(jnp.asarray, (first, second)):
        variable[...] = value
        assert_close(run(nnx.state(layer)), expected(1.0, make(value).to_array(T, T)))


@slow
@exact
def test_a_mask_that_is_taken_out_of_its_layer_is_current_too():
    size = nnx.Variable(jnp.int32(1))
    layer = Nnx(mask=jm.sliding_window(size)).holding(PLAIN.params)
    size[...] = jnp.int32(3)
    visible = rules.sliding_window(3).visible(T, T)
    assert_close(layer(X), expected(1.0, visible))
    assert (layer.mask.to_array(T, T) == visible).all()
    zeros, values = np.zeros((T, 1, 1), np.float32), np.float32(AT)[:, None, None]
    out, _ = jm.KVCache.empty((), 4, 1, 1, jnp.float32, True).attend(
        zeros, zeros, values, layer.mask
    )
    np.testing.assert_allclose(out[-1, 0, 0], T - 2, rtol=1e-6)


@pytest.mark.parametrize("wrap", [functools.partial, by_module], ids=["partial", "function"])
def test_a_wrapper_that_hides_attention_fns_variables_raises(wrap):
    function = jm.attention_fn(sinks=nnx.Param(jnp.zeros(HEADS)))
    layer = Nnx(True, attention_fn=wrap(function)).holding(PLAIN.params)
    with pytest.raises(TypeError, match=r"attention_fn's sinks has a variable.*around it"):
        jax.eval_shape(lambda: layer(X))


def paths(model):
    return {"/".join(map(str, path)) for path, _ in nnx.to_flat_state(nnx.state(model))}


@exact
def test_the_state_gains_only_the_variables_that_are_read():
    plain = paths(Model(lambda *_: {}))
    assert paths(Model(lambda model, _: {"score_fn": lambda s, *_: s * model.power})) == plain
    assert paths(Model(OPTIONS["parents_method"])) == plain - {"gain"} | {"attention/score_fn/gain"}


@slow
@exact
def test_a_state_that_has_the_parameter_in_the_parent_loads():
    stored, model = Model(lambda *_: {}), Model(OPTIONS["parent"])
    stored.gain[...] = jnp.float32(0.5)
    nnx.update(model, nnx.to_pure_dict(nnx.state(stored)))
    assert_close(nnx.jit(Model.__call__)(model), expected(0.5))


def filled_later(model, gain):
    model.later = later = types.SimpleNamespace()
    return {"score_fn": lambda s, *_: s * later.gain[...]}


def recursive(_, gain):
    def score_fn(s, *rest):
        return score_fn(s) if rest else s * gain[...]

    return {"score_fn": score_fn}


@exact
@pytest.mark.parametrize("flax", [False, True], ids=["module", "attention_fn"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda _, gain: {"score_fn": jax.jit(Plain(gain))}, "refers to the Param `.*gain`"),
        (filled_later, "refers to the Param `later.gain`"),
        (recursive, "refers to the Param `score_fn.gain`"),
        (
            lambda model, _: {"score_fn": lambda s, *_: Model.score(model, s)},
            "uses `model` as a whole",
        ),
    ],
    ids=["jit", "filled_later", "recursive", "whole_parent"],
)
def test_what_cannot_be_held_raises(options, message, flax):
    model = Model(options, flax)
    if hasattr(model, "later"):
        model.later.gain = model.gain
    for each in model, nnx.clone(model):
        with pytest.raises(TypeError, match=f"score_fn {message}"):
            jax.eval_shape(each.__call__)


class LinenGain(nn.Module):
    @nn.compact
    def __call__(self, s, *_):
        return s * self.param("gain", lambda key: 1 + jax.random.uniform(key))


def in_linen(score_fn, flax, kind=None):
    options = {"score_fn": score_fn, "implementation": "reference"}
    if flax:
        options = {"attention_fn": jm.attention_fn(**options)}
    kind = kind or (nn if flax else jaxmask.linen).MultiHeadAttention
    return kind(HEADS, name="attention", **options)


@slow
@exact
@pytest.mark.parametrize("flax", [False, True], ids=["module", "attention_fn"])
@pytest.mark.parametrize("wrap", [lambda gain: gain, by_module], ids=["submodule", "closure"])
def test_linen_makes_and_trains_a_submodules_parameters(wrap, flax):
    class Parent(nn.Module):
        @nn.compact
        def __call__(self):
            return (in_linen(wrap(LinenGain(name="score")), flax)(X) * WEIGHTS).sum()

    params = quick_jit(Parent().init)(jax.random.key(0))["params"] | {"attention": Linen().params}
    gradient = quick_jit(jax.grad(Parent().apply))({"params": params})["params"]["score"]["gain"]
    assert_close(gradient, slope(expected, float(params["score"]["gain"])), 1e-3)


@pytest.mark.parametrize("is_module", [False, True], ids=["parameter", "module"])
def test_linen_refuses_what_a_score_fn_makes_itself(is_module):
    class Parent(nn.Module):
        @nn.compact
        def __call__(self):
            def score_fn(s, *_):
                return LinenGain()(s) if is_module else s * self.param("gain", jax.random.uniform)

            return in_linen(score_fn, False)(X)

    with pytest.raises(TypeError, match="score_fn makes a new parameter or module"):
        jax.eval_shape(Parent().init, jax.random.key(0))


@slow
@exact
@pytest.mark.parametrize("flax", [False, True], ids=["module", "attention_fn"])
def test_nn_jit_takes_no_new_closure_for_an_old_one(flax):
    """It goes by hashes, and a function's is its address, which the next one may get."""
    kind = nn.jit((nn if flax else jaxmask.linen).MultiHeadAttention)

    class Reused:
        def __init__(self, gain):
            self.gain = gain

        def __call__(self, s, *_):
            return s * self.gain

        def __hash__(self):
            return 0

    for gain in 0.5, 1.5:
        out = in_linen(Reused(gain), flax, kind).apply({"params": Linen().params}, X)
        assert_close(out, expected(gain))

"""One way to drive an attention module, be it NNX or Linen, jaxmask's or Flax's."""

import functools
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jaxmask as jm
import jaxmask.linen
import jaxmask.nnx
from tests.support import oracle
from tests.support.compiling import quick_jit
from tests.support.data import documents, normal

HEADS, FEATURES, T, S = 4, 16, 8, 11
X, KEYS, VALUES = (normal(2, tokens, FEATURES, seed=n) for n, tokens in enumerate((T, S, S)))
IDS = np.stack([documents(3, 5), documents(2, 5, 1)])


def noise(key, shape, dtype=jnp.float32):
    """An initializer that is quick to compile, and makes no bias zero."""
    return jnp.asarray(normal(*shape, seed=len(shape)) / 3, dtype)


def _varied(params):
    """Gives each parameter its own values, so that no two can be swapped unseen."""
    leaves, tree = jax.tree.flatten(params)
    values = [(normal(*a.shape, seed=n) / 3).astype(a.dtype) for n, a in enumerate(leaves)]
    return tree.unflatten(values)


class Layer:
    """Its parameters depend only on their names and shapes, so twins share them."""

    def __init__(self, flax=False, **options):
        self.is_flax, self.options = flax, options
        if not flax:  # The modules add nothing to a backend, and this one compiles fastest.
            self.options = {"implementation": "reference"} | options

    def __call__(self, *inputs, **call):
        """The output, and the weights if they were sown."""
        return quick_jit(lambda params: self.apply(params, *inputs, **call))(self.params)

    def with_gradients(self, *inputs, **call):
        def run(params, inputs):
            out, pull_back = jax.vjp(lambda p, x: self.apply(p, *x, **call), params, inputs)
            return out, pull_back(jnp.sin(out))

        return quick_jit(run)(self.params, inputs)

    def decode(self, x, prompt=1, *, capacity=T, valid=None, **call):
        """`prompt` tokens in one call, and then one a step under `scan`."""

        def run(params, x, valid):
            def step(cache, inputs):
                own = {} if inputs[1] is None else {"valid": inputs[1]}
                return self.step(params, cache, inputs[0], **own, **call)

            cache, outs = self.empty_cache(params, (len(x), capacity, FEATURES)), []
            if first := prompt * (prompt > 1):
                cache, out = step(cache, jax.tree.map(lambda a: a[:, :first], (x, valid)))
                outs.append(out)
            rest = jax.tree.map(lambda a: a[:, first:, None].swapaxes(0, 1), (x, valid))
            _, steps = jax.lax.scan(step, cache, rest)
            return jnp.concatenate([*outs, steps[:, :, 0].swapaxes(0, 1)], 1)

        return quick_jit(run)(self.params, x, valid)

    def expected(self, x, visible, positions=None, **options):
        """Self-attention in float64, turned by `rope` if there are positions."""
        p = jax.tree.map(lambda a: np.asarray(a, float), self.params)
        q, k, v = (
            np.einsum("btf,fhd->bthd", x, p[name]["kernel"]) + p[name]["bias"]
            for name in ("query", "key", "value")
        )
        if positions is not None:
            q, k = rope(q, positions, np), rope(k, positions, np)
        result = oracle.attention(q, k, v, visible, **options)
        return np.einsum("bthd,hdf->btf", result.out, p["out"]["kernel"]) + p["out"]["bias"]


class Nnx(Layer):
    def module(self, **options):
        kind = nnx.MultiHeadAttention if self.is_flax else jaxmask.nnx.MultiHeadAttention
        options = {"decode": False, "kernel_init": noise} | self.options | options
        options.pop("ring", None)
        return kind(HEADS, FEATURES, rngs=nnx.Rngs(0), **options)

    @functools.cached_property
    def params(self):
        return _varied(
            jax.eval_shape(lambda: nnx.to_pure_dict(nnx.state(self.module(), nnx.Param)))
        )

    def holding(self, params, **options):
        module = self.module(**options)
        nnx.update(module, params)
        return module

    def apply(self, params, *inputs, seed=None, **call):
        module = self.holding(params)
        out = module(*inputs, **call, rngs=None if seed is None else nnx.Rngs(dropout=seed))
        return (out, module.attention_weights[0]) if call.get("sow_weights") else out

    def empty_cache(self, params, shape):
        module = self.module(decode=True)
        module.init_cache(shape, **({"ring": True} if self.options.get("ring") else {}))
        return nnx.state(module, nnx.Cache)

    def step(self, params, cache, x, **call):
        module = self.holding(params, decode=True)
        module.init_cache((1, 1, FEATURES))
        nnx.update(module, cache)
        out = module(x, **call)
        return nnx.state(module, nnx.Cache), out


class Linen(Layer):
    def module(self, **options):
        home = nn if self.is_flax else jaxmask.linen
        options = {"kernel_init": noise} | self.options | options
        return home.MultiHeadDotProductAttention(HEADS, **options)

    @functools.cached_property
    def params(self):
        plain = {"attention_fn": nn.dot_product_attention} if self.is_flax else {"mask": None}
        init = self.module(**plain, dropout_rate=0.0).init
        return _varied(jax.eval_shape(init, jax.random.key(0), X)["params"])

    def apply(self, params, *inputs, seed=None, **call):
        rngs = None if seed is None else {"dropout": jax.random.key(seed)}
        out, sown = self.module().apply(
            {"params": params}, *inputs, **call, rngs=rngs, mutable="intermediates"
        )
        return (out, sown["intermediates"]["attention_weights"][0]) if sown else out

    def empty_cache(self, params, shape):
        x = jnp.zeros(shape)
        return self.module(decode=True).apply({"params": params}, x, mutable="cache")[1]

    def step(self, params, cache, x, **call):
        variables = {"params": params, **cache}
        return self.module(decode=True).apply(variables, x, **call, mutable="cache")[::-1]


both = pytest.mark.parametrize("layer", [Nnx, Linen])
# For what the two have in shared code.
both_if_slow = pytest.mark.parametrize("layer", [Nnx, pytest.param(Linen, marks=pytest.mark.slow)])
takes_positions = pytest.mark.skipif(
    "input_positions" not in inspect.signature(nnx.MultiHeadAttention.__call__).parameters,
    reason="needs a Flax that passes input_positions",
)


def using(layer, mask=None, module=None, **options):
    attention_fn = jm.attention_fn(mask, implementation="reference", **options)
    return layer(flax=True, attention_fn=attention_fn, **module or {})


def traced(layer, *inputs, **call):
    return jax.eval_shape(lambda: layer.apply(layer.params, *inputs, **call))


def rope(x, positions, numpy=jnp):
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * 10000.0 ** (-np.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], numpy.cos(angles), numpy.sin(angles)
    return numpy.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def assert_close(got, expected, tolerance=1e-4):
    """Relative to each leaf's largest element. Unlike chex's, it takes no NaN as equal."""
    chex.assert_trees_all_equal_shapes(got, expected)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
        atol = tolerance * np.abs(theirs).max(initial=1)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=atol, equal_nan=False)

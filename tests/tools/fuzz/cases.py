"""Draws a whole call. A case depends on nothing but `draw`'s arguments."""

import math
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from tests.support import data, rules, score_mods, trained
from tests.support.backends import needs_cuda, serves
from tests.tools.fuzz.masks import Masks, pick

MOST_PAIRS = 600_000  # Over the batch and the heads. It bounds the oracle's time.
DIMS = (1, 3, 8, 19, 32, 40, 48, 72, 80, 96, 100, 129, 160, 192, 256, *(64, 128) * 3)
WIDE_DIMS = (257, 320, 384, 500, 512)


class Sizes(NamedTuple):
    batch: tuple[int, ...]
    T: int
    S: int
    heads: int
    kv_heads: int
    dim: int
    value_dim: int

    @property
    def pairs(self):
        return *self.batch, self.heads, self.T, self.S


@dataclass(frozen=True)
class Case:
    """NumPy values among the `options` are traced, and Python ones are not."""

    function: str  # "attention", "masked_scores" or "tangents".
    implementation: str
    sizes: Sizes
    x: data.Inputs
    rule: rules.Rule
    form: str | None  # The mask's method that is applied to it first: "pack" or "plan".
    options: dict
    garbage: float | None = None  # What the tokens hold that are not real.
    q_real: np.ndarray = np.True_
    kv_real: np.ndarray = np.True_
    is_banded: bool = False  # Drawn for the kernels' banded path, which 1% of others would take.
    tokens: str = "normal draws"
    is_tiled: bool = True  # Whether it runs as a long call would, however short it is.

    @property
    def visible(self):
        batch, T, S, heads, *_ = self.sizes
        return np.broadcast_to(self.rule.visible(T, S, batch, heads), self.sizes.pairs)

    @property
    def path(self):
        """The backend, and for the kernels the kind of call, which decides those that run."""
        if self.function != "attention" or not needs_cuda(self.implementation):
            return f"{self.implementation} {self.function}"
        _, T, S, *_ = self.sizes
        decodes = T <= 32 and (S > 16 * T or self.implementation == "pallas")
        forward = f"{self.implementation} {'decode' if decodes else 'forward'}"
        if max(self.sizes.dim, self.sizes.value_dim) > 128:
            return f"{forward}, wide heads"
        if self.is_banded:
            return f"{forward}, banded"
        has_two = "reproducible" in self.options or "score_fn" in self.options
        return f"{forward}, {'reproducible or score_fn' if has_two else 'other'}"

    def __str__(self):
        mask = f"({self.rule}).{self.form}(T, S)" if self.form else self.rule
        options = "".join(f", {name}={_brief(value)}" for name, value in self.options.items())
        notes = [f"{self.implementation} {self.x.q.dtype} {self.sizes}", self.tokens]
        notes += ["may take the paths for short calls"] * (not self.is_tiled)
        notes += ["d_lse"] * (self.x.d_lse is not None)
        notes += [f"padding holds {self.garbage}"] * (self.garbage is not None)
        return re.sub(r"\s+", " ", f"{self.function}({mask}{options})  # {', '.join(notes)}")


def _brief(value):
    if isinstance(value, score_mods.ScoreMod):
        return f"{value.formula.__qualname__}{[table.shape for table in value.tables]}"
    return f"<{value.dtype}{list(value.shape)}>" if np.ndim(value) else repr(value)


def draw(seed, number, implementation=None, longest=700, *, with_trained=False):
    """Without an `implementation`, most cases run blockwise and the rest on the reference."""
    rng = np.random.default_rng([seed, number])
    case, kind = _call(rng, implementation, longest), rng.random()
    case = _varied(np.random.default_rng([seed, number, 1]), case)
    if kind < 0.3:
        offsets = [pick(rng, 0, 4, -4, most) for most in (1, 32, 4)]
        return replace(case, x=data.with_offsets(case.x, *offsets), tokens=f"offsets {offsets}")
    if kind < 0.5 and with_trained:
        model, layer = pick(rng, *trained.MODELS), int(rng.integers(trained.LAYERS))
        x = _from_a_layer(rng, trained.inputs(model, layer), case.x)
        return replace(case, x=x, tokens=f"layer {layer} of {model}")
    return case


def _varied(rng, case):
    is_jvp = case.function == "attention" and not case.is_banded and rng.random() < 0.15
    function = "tangents" if is_jvp else case.function
    return replace(case, function=function, is_tiled=rng.random() < 0.6)


def _call(rng, implementation, longest):
    usual = pick(rng, *["blockwise"] * 5, "reference")
    half, is_half = pick(rng, jnp.bfloat16, jnp.float16), rng.random() < 0.4
    implementation = implementation or usual
    sizes = _sizes(rng, longest)
    if needs_cuda(implementation) and serves(implementation, half, 512) and rng.random() < 0.1:
        sizes = sizes._replace(dim=pick(rng, *WIDE_DIMS), value_dim=pick(rng, *WIDE_DIMS, 64))
    is_half |= not serves(implementation, np.float32, max(sizes.dim, sizes.value_dim))
    dtype = half if is_half else np.float32
    if needs_cuda(implementation) and max(sizes.dim, sizes.value_dim) <= 128 and rng.random() < 0.2:
        return _banded(rng, implementation, sizes, dtype)
    with np.printoptions(threshold=6, edgeitems=2):  # Rules write their text as they are made.
        rule, padding = _mask(rng, sizes)
    # Bits do not say which tokens are padding.
    form = pick(rng, *[None] * 6, "plan", "plan" if padding else "pack")
    form = None if rule is rules.EVERYTHING else form

    x, options = _inputs(rng, sizes, dtype), _scaling(rng, sizes)
    if rng.random() < 0.08:
        x = x._replace(d_out=rng.standard_normal(sizes.pairs, np.float32), d_lse=None)
        options |= pick(rng, {}, {"fill": 0.0}, {"fill": -1e4})
        return Case("masked_scores", implementation, sizes, x, rule, form, options, *padding)
    if rng.random() < 0.65:  # The kernels have paths of their own for calls without these.
        options |= _other_options(rng, sizes, dtype, is_fused=needs_cuda(implementation))
    return Case("attention", implementation, sizes, x, rule, form, options, *padding)


def _banded(rng, implementation, sizes, dtype):
    batch, T, S, heads, _, *dims = sizes
    with np.printoptions(threshold=6, edgeitems=2):
        masks, leaves = Masks(rng, T, S, batch, heads), pick(rng, 1, 1, 2, 3)
        rule = masks.clear(lambda: masks.banded(leaves, 3 * max(*dims, 64)))
    x, options = _inputs(rng, sizes, dtype), _scaling(rng, sizes)
    if rng.random() < 0.3:
        options["sinks"] = 3 * rng.standard_normal(heads, np.float32)
    form = pick(rng, None, None, None, "plan")
    return Case("attention", implementation, sizes, x, rule, form, options, is_banded=True)


def _sizes(rng, longest):
    def length():
        at_edge = pick(rng, 32, 64, 128, 128, 192, 256, 256, 384, 512, 640) + rng.integers(-1, 2)
        anywhere, tiny = rng.integers(longest // 4, longest) + 1, rng.integers(1, 18)
        return int(min(pick(rng, *[at_edge] * 5, *[anywhere] * 6, tiny), longest))

    S = length()
    T = pick(rng, S, S, length(), length(), min(pick(rng, 1, 32, int(rng.integers(2, 32))), S))
    batch = pick(rng, (), (1,), (2,), (2,), (3,), (2, 2), (1, 3))
    group, kv_heads = pick(rng, 1, 1, 1, 2, 2, 3, 4, 4, 5, 6, 7, 8), pick(rng, 1, 1, 2, 3)
    while math.prod(batch) * group * kv_heads * T * S > MOST_PAIRS:
        match pick(rng, "batch", "kv_heads", "kv_heads", "group", "T", "S"):
            case "batch":
                batch = batch[1:]
            case "kv_heads":
                kv_heads = max(kv_heads - 1, 1)
            case "group":
                group = max(group // 2, 1)
            case "T":
                T, S = (T - 64, S - 64 * (T == S)) if T > 192 else (T, S)
            case "S":
                S -= 64 * (S > 320 and S != T)
    dim = pick(rng, *DIMS)
    value_dim = pick(rng, dim, dim, dim, pick(rng, *DIMS))
    return Sizes(batch, T, S, group * kv_heads, kv_heads, dim, value_dim)


def _mask(rng, sizes):
    """A rule, and `Case`'s fields for padding. Few rules show nearly all pairs or nearly none."""
    batch, T, S, heads, *_ = sizes
    masks, leaves = Masks(rng, T, S, batch, heads), pick(rng, 1, 1, 2, 2, 2, 3, 3, 4, 5)
    if rng.random() < 0.03:
        return rules.EVERYTHING, ()
    for _ in range(pick(rng, 1, *[8] * 9)):
        rule, padding = masks.clear(lambda: masks.expression(leaves)), ()
        if rng.random() < 0.25:
            rule, *real = masks.padded(rule)
            padding = pick(rng, np.nan, np.nan, np.inf, -np.inf), *real
        if 0.03 < rule.visible(T, S, batch, heads).mean() < 0.9:
            break
    return rule, padding


def _inputs(rng, sizes, dtype):
    batch, T, S, heads, kv_heads, dim, value_dim = sizes
    shapes = (T, heads, dim), (S, kv_heads, dim), (S, kv_heads, value_dim), (T, heads, value_dim)
    arrays = [rng.standard_normal((*batch, *shape), np.float32).astype(dtype) for shape in shapes]
    d_lse = 4 * rng.standard_normal((*batch, T, heads), np.float32)
    return data.Inputs(*arrays, d_lse if rng.random() < 0.35 else None)


def _from_a_layer(rng, layer, x):
    """`x` with a trained layer's queries, keys and values, which repeat to fill its shapes."""
    first_head, kv_heads = rng.integers(layer.q.shape[2]), x.k.shape[-2]

    def filled(source, like):
        *batch, tokens, heads, dim = like.shape
        starts = 37 * np.arange(math.prod(batch)).reshape(*batch, 1)
        own_heads = first_head + np.arange(heads) // (heads // kv_heads)
        taken = source[0].take(np.arange(dim), 2, mode="wrap").take(own_heads, 1, mode="wrap")
        return np.float32(taken.take(starts + np.arange(tokens), 0, mode="wrap")).astype(like.dtype)

    return data.Inputs(*map(filled, layer[:3], x[:3]), *x[3:])


def _scaling(rng, sizes):
    options = {}
    if rng.random() < 0.4:
        scale = round(pick(rng, 0, -1, -0.5, 0.3, 1, 1.5, 3) * sizes.dim**-0.5, 4)
        options["scale"] = pick(rng, scale, np.float32(scale))
    if rng.random() < 0.2:
        options["softcap"] = pick(rng, 0.5, 2.0, 5.0, 50.0)
    return options


def _other_options(rng, sizes, dtype, is_fused):
    batch, T, S, heads, *_ = sizes
    seed, options, has_table = int(rng.integers(1000)), {}, False
    if rng.random() < 0.35:
        shape = [n if rng.random() < 0.6 else 1 for n in sizes.pairs][pick(rng, 0, 0, -3, -2, -1) :]
        if batch and shape[0] == batch[0]:  # Without all its dims, it could be read in two ways.
            shape = [1] * (len(sizes.pairs) - len(shape)) + shape
        options["bias"] = data.normal(*shape, seed=seed, dtype=pick(rng, np.float32, dtype))
    if rng.random() < 0.3:
        gated = score_mods.gated(math.prod(batch), heads, T, S, seed)
        alibi, waves = score_mods.alibi(_alibi_slopes(heads), S - T), score_mods.WAVES
        tables = score_mods.relative_table(heads, 20), score_mods.grid_table(heads, 9, 4)
        has_table = rng.random() < 0.4
        options["score_fn"] = pick(rng, *(tables if has_table else (gated, alibi, waves)))
    if rng.random() < 0.3:
        options["sinks"] = 3 * data.normal(heads, seed=seed)
    if rng.random() < 0.3:
        options["dropout_rate"] = pick(rng, 0.1, 0.25, 0.7)
        options["dropout_rng"] = np.uint32([0, seed])
        options |= pick(rng, {}, {}, {"broadcast_dropout": True})
    if rng.random() < 0.3 and not (has_table and is_fused):
        options["reproducible"] = True
    return options


def _alibi_slopes(heads):
    """Those of the power of two below, and then every other one of the power above."""
    whole = 2 ** int(math.log2(heads))
    below, above = (2 ** (-8 * np.arange(1, n + 1) / n) for n in (whole, 2 * whole))
    return np.concatenate([below, above[::2]])[:heads]

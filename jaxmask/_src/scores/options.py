"""Checks the options that act on scores, and turns them into a `Scoring`."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxmask._src.core.arrays import accumulator_dtype, is_traced
from jaxmask._src.core.mesh import mesh_of
from jaxmask._src.core.pytree import pytree, static
from jaxmask._src.core.sizes import Sizes
from jaxmask._src.masks.arguments import as_array
from jaxmask._src.masks.base import Mask
from jaxmask._src.masks.sizing import PairArray
from jaxmask._src.scores.dropout import Dropout
from jaxmask._src.scores.function import for_call, for_renumbering
from jaxmask._src.scores.score_mod import ScoreFunction, ScoreMod
from jaxmask._src.scores.scoring import Scoring

# Devices take smaller float32 numbers for zero.
_LEAST_SCALE = float(np.finfo(np.float32).tiny)
# Beyond these, `score / softcap` would leave float32's range. A cap of 2**100 changes no score
# below 1e26, and one of 2**-100 leaves none that differs from 0.
_LEAST_CAP, _MOST_CAP = 2.0**-100, 2.0**100


@pytree
class ScoreOptions:
    """The checked options, in a form that can enter `jit`."""

    fixed_scale: float = static()
    traced_scale: Array | None
    softcap: float | None = static()
    bias: Array | None
    function: ScoreFunction | None
    sinks: Array | None
    dropout_rate: float = static()
    dropout_rng: Array | None
    broadcast_dropout: bool = static()

    def bind(self, query: Array, sizes: Sizes) -> tuple[Array, Scoring]:
        """Also gives the query to use: backends take a positive scale, so its sign moves there.

        That loses no bits. A traced scale gets its gradient the same way, through a factor whose
        value is 1, 0 or -1.
        """
        wide, size = accumulator_dtype(query.dtype), None
        if self.traced_scale is not None:
            traced = self.traced_scale.astype(wide)
            constant = lax.stop_gradient(traced)
            is_zero = jnp.abs(constant) < _LEAST_SCALE
            size = jnp.where(is_zero, 1, jnp.abs(constant))[None]
            sign = jnp.where(is_zero, 0, jnp.sign(constant))
            finite = jnp.where(jnp.isfinite(query), query, 0).astype(wide)  # Padding may hold NaN.
            signed = query.astype(wide) * sign + finite * ((traced - constant) / size)
            query = signed.astype(query.dtype)
        elif self.fixed_scale <= 0:
            query = query * (-1 if self.fixed_scale else 0)
        cap, rng, shared = self.softcap, self.dropout_rng, self.broadcast_dropout
        return query, Scoring(
            abs(self.fixed_scale) or 1.0,
            size,
            None if cap is None or cap > _MOST_CAP else max(cap, _LEAST_CAP),
            ScoreMod.of(self.bias, self.function, sizes),
            None if self.sinks is None else self.sinks.astype(wide)[None],
            None if rng is None else Dropout.of(self.dropout_rate, rng, sizes, broadcast=shared),
        )


@pytree
class OnlyBroadcasts:
    """A bias whose dims line up with the scores' last ones, whatever else they might fit."""

    bias: Any


def check_options(query: Any, sizes: Sizes, given: Mapping[str, Any]) -> ScoreOptions:
    """Takes them from a public function's arguments, so that none has to list them again."""
    scale, bias, score_fn, sinks = map(given.get, ("scale", "bias", "score_fn", "sinks"))
    fixed, traced = query.shape[-1] ** -0.5, None
    if isinstance(scale, jax.Array):
        if scale.shape:
            raise ValueError(f"scale must be a scalar, got shape {scale.shape}.")
        fixed, traced = 1.0, scale
    elif scale is not None:
        fixed = static_number("scale", scale)
        if abs(fixed) > (most := float(np.finfo(np.float32).max)):
            raise ValueError(f"scale must fit float32, at most {most:.3g} in size, got {scale}.")
        fixed = fixed if abs(fixed) >= _LEAST_SCALE else 0.0
    if sinks is not None and (sinks := _floats("sinks", sinks)).shape != (sizes.heads,):
        raise ValueError(f"sinks must have shape (heads,) = ({sizes.heads},), got {sinks.shape}.")
    if not 0 <= (rate := static_number("dropout_rate", given.get("dropout_rate", 0))) < 1:
        raise ValueError(
            f"dropout_rate must be at least 0 and below 1, got {given['dropout_rate']}."
        )
    if bias is not None:
        bias, arrays = checked_bias(bias)
        for array in arrays:
            array.require_one_reading(sizes)
    return ScoreOptions(
        fixed,
        traced,
        checked_softcap(given.get("softcap")),
        bias,
        None if score_fn is None else for_call(score_fn, query, sizes),
        sinks,
        rate,
        _random_key(given.get("dropout_rng"), rate) if rate else None,
        switch("broadcast_dropout", given.get("broadcast_dropout", False)),
    )


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return value


def checked_softcap(softcap: Any) -> float | None:
    if softcap is None:
        return None
    if (cap := static_number("softcap", softcap)) <= 0:
        raise ValueError(f"softcap must be positive, or None for no cap, got {softcap}.")
    return cap


def static_number(name: str, value: Any, *, finite: bool = True) -> float:
    if is_traced(value):
        raise TypeError(f"{name} must be a Python number, got a traced value.")
    is_scalar_array = isinstance(value, np.ndarray | np.generic | Array) and not value.shape
    number = value.item() if is_scalar_array else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    if finite and not math.isfinite(number):
        raise ValueError(f"{name} must be finite, got {value}.")
    return float(number)


def checked_bias(bias: Any) -> tuple[Any, list[PairArray]]:
    """The array, and its shape unless that can be read in one way only."""
    if isinstance(bias, OnlyBroadcasts):
        return _floats("bias", bias.bias), []
    bias = _floats("bias", bias)
    return bias, [PairArray("bias", bias.shape)]


def _floats(name: str, values: Any) -> Any:
    if isinstance(values, Mask):
        raise TypeError(f"{name} must be a float array, got {values!r}. Pass it as the mask.")
    array = values if isinstance(values, jax.ShapeDtypeStruct) else as_array(name, values)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        hint = " Pass a bool array as the mask." if array.dtype == bool else ""
        raise TypeError(f"{name} must have a float dtype, got {array.dtype}.{hint}")
    return array


def hoisted(options: dict[str, Any], query: Any) -> dict[str, Any]:
    """With the arrays that a `score_fn` closes over as leaves, so that their mesh can change.

    It is for a call that will be given positions.
    """
    score_fn = options.get("score_fn")
    if score_fn is None or not mesh_of(query).explicit_axes:
        return options
    return options | {"score_fn": for_renumbering(score_fn, query.dtype, query.shape[-2])}


def _random_key(rng: Any, rate: float) -> Array:
    dtype, shape = getattr(rng, "dtype", None), getattr(rng, "shape", None)
    is_key = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if is_key else dtype == jnp.uint32 and len(shape or ()) == 1):
        came = repr(rng) if dtype is None else f"{dtype} of shape {shape}"
        error = ValueError if rng is None else TypeError
        raise error(
            f"dropout_rng must be one JAX random key, as dropout_rate is {rate}, got {came}."
        )
    return rng

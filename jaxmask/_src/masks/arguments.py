"""Checks what users pass to the mask constructors, and brings it to one form."""

import dataclasses
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int32

from jaxmask._src.core.arrays import broadcasts_to, is_traced, with_rank
from jaxmask._src.core.limits import require_tokens
from jaxmask._src.core.modes import at_once
from jaxmask._src.core.pytree import exportable, pytree
from jaxmask._src.core.sizes import INT_MAX, INT_MIN, Sizes
from jaxmask._src.core.symbolic import is_symbolic
from jaxmask._src.masks import mistakes
from jaxmask._src.tracing import references

Values: TypeAlias = ArrayLike | Sequence[Any]


@exportable
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Fixed:
    """A size given as a Python int. It stays known under `jit`, so plans can rely on it."""

    value: int

    def __repr__(self) -> str:
        return "None" if self.value < 0 else repr(self.value)  # Only an open size is negative.


Size: TypeAlias = Fixed | Int32[Array, "*batch"]


def as_array(name: str, values: Any) -> Array | np.ndarray:
    """Keeps host data in NumPy, where 64-bit values are still whole and can be checked."""
    if isinstance(values, jax.Array):
        return values
    if is_symbolic(values):
        return jnp.asarray(values)
    try:
        if mistakes.is_array_like(values) and is_traced(values):
            return jnp.asarray(values)
        return np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:  # Torch raises for a tensor on a GPU.
        if isinstance(values, list | tuple) and "shape" in str(error):
            raise ValueError(
                f"{name} must be a rectangular array, got ragged rows. Pad them to one length."
            ) from error
        raise TypeError(
            f"{name} must be an array that NumPy can read, got a {type(values).__name__} that "
            f"says: {error}"
        ) from error


def integers(name: str, values: Any) -> Array | np.ndarray:
    array = as_array(name, values)
    # NumPy makes floats of an empty list, and of ints on both sides of 2**63, such as hashes.
    is_guess = isinstance(values, list | tuple | range) and array.dtype == np.float64
    if is_guess and all(isinstance(n, int) and n >= 0 for n in jax.tree.leaves(list(values))):
        array = np.asarray(values, np.uint64)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {mistakes.not_an_array(values, array)}")
    return array


def clip_to_int32(array: Array | np.ndarray) -> Int32[Array, "..."]:
    limits = jnp.iinfo(array.dtype)
    if limits.max > INT_MAX:
        low, high = (array.dtype.type(n) for n in (max(limits.min, INT_MIN), INT_MAX))
        array = array.clip(low, high)
    return jnp.asarray(array.astype(np.int32))


def int32s(name: str, values: Any) -> Int32[Array, "..."]:
    return clip_to_int32(integers(name, values))


def size(name: str, value: Any, *, least: int, may_be_open: bool = False) -> Size:
    """A size or length: a Python int, or an array with a value for each sequence of the batch."""
    if may_be_open and value is None:
        return Fixed(-1)
    is_fixed = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    array = np.asarray(max(min(int(value), INT_MAX), INT_MIN)) if is_fixed else value
    array = integers(name, array)
    if isinstance(array, np.ndarray):
        wrong = array[(array < least) & ~(may_be_open & (array == -1))]
        if wrong.size:
            expected = f"at least {least}" + (", or None or -1 for no limit" * may_be_open)
            raise ValueError(f"{name} must be {expected}, got {wrong[0]}.")
    return Fixed(int(array)) if is_fixed else clip_to_int32(array)


def size_array(value: Size) -> Int32[Array, "*batch"]:
    return jnp.int32(value.value) if isinstance(value, Fixed) else value


def known_limit(value: Size) -> float:
    """The size, if it is known at trace time and not open; otherwise infinity."""
    return value.value if isinstance(value, Fixed) and value.value >= 0 else math.inf


def length(name: str, value: Any) -> int:
    """A number of tokens, which sets an array's shape."""
    if is_symbolic(value):
        return value
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be a Python int, as it sets a shape, got {value!r}.")
    if int(value) < 0:
        raise ValueError(f"{name} must not be negative, got {value}.")
    return int(value)


def require_token_axis(name: str, array: Array | np.ndarray) -> None:
    if array.ndim == 0:
        raise ValueError(f"{name} must have shape (*batch, tokens), got a scalar.")


def positions(name: str, values: Any) -> Int32[Array, "*batch tokens"]:
    array = integers(name, values)
    require_token_axis(name, array)
    if isinstance(array, np.ndarray) and array.size and array.max() > INT_MAX:
        raise ValueError(f"{name} must be at most {INT_MAX}, got {array.max()}.")
    return clip_to_int32(array)


@pytree
class Soundness:
    """Whether a traced 0/1 array held nothing else. Tracing cannot raise, so results turn NaN."""

    holds: Bool[Array, "*#batch #heads"]  # Not one for all, which shards would have to agree on.


@pytree
class Flags:
    values: Bool[Array, "..."]
    soundness: Soundness | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def unsound_rows(self) -> Bool[Array, "*batch"] | bool:
        """For flags of tokens."""
        if self.soundness is None:
            return False
        return with_rank(~self.soundness.holds[..., 0], self.values.ndim - 1)


def pair_flags(name: str, values: Any) -> Flags:
    """An array over pairs, of bools or of integers that are 0 or 1."""
    array = as_array(name, values)
    if jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"{name} must be a bool or integer array, got {array.dtype}, in which 0 may mean "
            "hidden or visible. Of that array `a`, pass `a != 0` if 1 is visible, and `a == 0` if "
            "it is additive. To add it to the scores, pass it as `bias=`."
        )
    return flags(name, values, of_pairs=True)


def token_flags(name: str, values: Any) -> Flags:
    """Flags of tokens. Floats without a 1 may as well be an additive mask that hides nothing."""
    array, real = as_array(name, values), flags(name, values)
    if not (array.size and jnp.issubdtype(array.dtype, jnp.floating)):
        return real
    if real.soundness is not None:
        return Flags(real.values, Soundness(real.soundness.holds & real.values.any()))
    with at_once():
        if not real.values.any():
            raise ValueError(
                f"{name} holds only 0.0, which hides every token as flags and none as an additive "
                "mask: expected a 1, or bools. Of that array `a`, pass `a != 0` if 1 is real, and "
                "`a == 0` if it is additive."
            )
    return real


def flags(name: str, values: Any, *, of_pairs: bool = False) -> Flags:
    """A bool or 0/1 array of any dtype, as bool. It is one of tokens, or `of_pairs`."""
    array = as_array(name, values)
    if array.dtype == bool:
        if isinstance(array, jax.Array):
            return Flags(array)
        with at_once():  # Its values stay known under `jit`.
            return Flags(jnp.asarray(array))
    if not (jnp.issubdtype(array.dtype, jnp.integer) or jnp.issubdtype(array.dtype, jnp.floating)):
        came = mistakes.not_an_array(values, array)
        raise TypeError(f"{name} must be a bool or 0/1 array, got {came}")
    if is_traced(array):
        is_flag = jnp.atleast_2d((array == 0) | (array == 1))
        holds = jnp.atleast_1d(is_flag.all((-2, -1))) if of_pairs else is_flag.all(-1)[..., None]
        return Flags(jnp.asarray(array == 1), Soundness(holds))
    with at_once():
        wrong = (array != 0) & (array != 1)
        if wrong.any():
            raise ValueError(
                f"{name} must hold only 0 (hidden) and 1 (visible), got {array[wrong][0]}. For an "
                "additive mask pass `array == 0`, or use `bias=`; for document ids use segments(), "
                "and for lengths padding(kv_lengths=)."
            )
        return Flags(jnp.asarray(array == 1))


def broadcast(name: str, values: Array, shape: tuple[int, ...]) -> Array:
    """A `(*batch, tokens)` array at `shape`. Only its batch dims may be shared."""
    if not broadcasts_to(values.shape, shape) or values.shape[-1:] != shape[-1:]:
        raise ValueError(f"{name} must have shape (*batch, T) = {shape}, got {values.shape}.")
    return values if values.shape == shape else jnp.broadcast_to(values, shape)


def valid_tokens(valid: Any, shape: tuple[int, ...]) -> Flags:
    """The `valid=` of a cache or a module, where None means all."""
    if valid is None:
        return Flags(jnp.ones(shape, bool))
    real = flags("valid", valid)
    return dataclasses.replace(real, values=broadcast("valid", real.values, shape))


def batch_shape(batch: Any) -> tuple[int, ...]:
    dims = batch if isinstance(batch, tuple | list) else [batch]
    return tuple(length("batch", n) for n in dims)


def sizes(own: tuple[int, ...], T: Any, S: Any, batch: Any, heads: Any) -> Sizes:
    """The sizes that a mask's methods work at: those given, or else its `own` batch and heads."""
    heads = own[-1] if heads is None else length("heads", heads)
    T, S = length("T", T), length("S", S)
    require_tokens("T", T)
    require_tokens("S", S)
    return Sizes(own[:-1] if batch is None else batch_shape(batch), heads, T, S)


_Arguments = ParamSpec("_Arguments")
_Mask = TypeVar("_Mask")


def follows_variables(make: Callable[_Arguments, _Mask]) -> Callable[_Arguments, _Mask]:
    """Gives a mask made from NNX variables `_remake`: the call again, without a method's `self`."""
    signature = inspect.signature(make)

    @functools.wraps(make)
    def remembering(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Mask:
        with jax.transfer_guard("allow"):  # A mask may be made from any kind of array.
            mask = make(*args, **kwargs)
        if any(map(_has_variables, (*args, *kwargs.values()))):
            named = signature.bind(*args, **kwargs).arguments
            named.pop("self", None)
            # It is no field, so that JAX's copies of the mask keep no old tracers.
            vars(mask)["_remake"] = functools.partial(make, **named)
        return mask

    return remembering


def _has_variables(argument: Any) -> bool:
    may_have = references.is_variable(argument) or callable(argument)
    return may_have and bool(references.variables(argument))

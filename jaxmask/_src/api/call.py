"""Checks the arguments of a call, picks its backend, and brings both to the form backends take."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array

from jaxmask._src.api.operands import check_operands, dtype_of
from jaxmask._src.api.plan import bind
from jaxmask._src.backends import autodiff, stored
from jaxmask._src.backends.protocol import Functions, Inputs, Request
from jaxmask._src.backends.registry import Choice, choose, named
from jaxmask._src.backends.stored import Stored
from jaxmask._src.core.arrays import accumulator_dtype, default_promotion, pad_axis
from jaxmask._src.core.derivatives import with_derivatives_of
from jaxmask._src.core.device import device_of
from jaxmask._src.core.limits import require_room
from jaxmask._src.core.mesh import with_auto_axes
from jaxmask._src.core.modes import with_hidden_residuals
from jaxmask._src.core.precision import wanted_bits
from jaxmask._src.core.pytree import pytree, static
from jaxmask._src.core.sizes import Sizes
from jaxmask._src.core.symbolic import is_symbolic
from jaxmask._src.masks import mistakes
from jaxmask._src.masks.arbitrary import FromArray
from jaxmask._src.masks.arguments import flags, pair_flags
from jaxmask._src.masks.base import Mask
from jaxmask._src.masks.blocks import block_sizes
from jaxmask._src.masks.combinations import Everything
from jaxmask._src.masks.padding import with_traced_lengths
from jaxmask._src.masks.sizing import require_one_reading
from jaxmask._src.scores.options import OnlyBroadcasts, ScoreOptions, check_options, switch
from jaxmask._src.sharding.meshes import distribute, may_be_sharded
from jaxmask._src.sharding.split import spec_of_result

Result = Literal["out", "lse", "pairs"]
_OTHER_AXES = {"out": (-3, -1), "lse": (-2,), "pairs": (-2, -1)}  # Than the batch and the heads.


@pytree
class Call:
    """A checked call, in a form that can enter `jit`."""

    operands: tuple[Any, ...]  # The query, the key and perhaps the value.
    mask: Mask
    options: ScoreOptions
    sizes: Sizes = static()
    choice: Choice = static()

    @classmethod
    def check(cls, operands: tuple[Any, ...], mask: Any, arguments: Mapping[str, Any]) -> "Call":
        """Takes the options from a function's `arguments`. The operands may be mere shapes."""
        check_operands(*operands)
        query, key, last = *operands[:2], operands[-1]
        sizes = Sizes(tuple(query.shape[:-3]), query.shape[-2], query.shape[-3], key.shape[-3])
        checked = _checked_options(query, sizes, arguments)
        # Without values, only the scale and the cap act inside a kernel.
        score_fn = checked.function.cut() if checked.function and len(operands) == 3 else None
        request = Request(
            device_of(query),
            dtype_of(query),
            *(key.shape[-1], last.shape[-1], sizes.q_len, sizes.kv_len),
            score_fn,
            bits=wanted_bits(arguments.get("precision"), dtype_of(query)),
            is_symbolic=is_symbolic(*sizes.shape),
            is_reproducible=switch("reproducible", arguments.get("reproducible", False)),
            is_stored=isinstance(key, Stored) and not key.is_plain,
            block_sizes=block_sizes(mask := as_mask(mask)),
        )
        choice = choose(arguments.get("implementation"), request)
        if any(0 in x.shape for x in operands):
            operands = tuple(x.whole() if isinstance(x, Stored) else x for x in operands)
            # Values of no dims still leave an lse to compute, which must not turn quadratic.
            is_dense = 0 in sizes.shape or choice.backend.is_dense
            stand_in = named("reference" if is_dense else "blockwise")
            choice = Choice(stand_in, "an operand is empty", choice.platform)
        choice = choice._replace(is_small=choice.backend.is_small(choice.platform, *sizes[2:]))
        call = cls(operands, mask, checked, sizes, choice)
        require_one_reading(call.mask, sizes, key.shape[-2])
        call._require_room()
        return call

    def ready(self) -> "Call":
        """For a call that is going to run."""
        self.choice.warn_if_slow()
        return replace(self, mask=with_traced_lengths(self.mask))

    def _require_room(self) -> None:
        query, shape = self.operands[0], self.sizes.shape
        device, may_run = device_of(query), not isinstance(query, jax.ShapeDtypeStruct)
        self.mask._require_room_for_bits(self.sizes, device, may_run=may_run)
        if len(self.operands) == 2:
            what, instead = "Scores or weights", "attention() needs neither, and is linear."
        elif self.choice.backend.is_dense:
            what = f'The scores of implementation="{self.choice.backend.name}"'
            instead = "The others are linear."
        else:
            return
        nbytes = math.prod(shape) * accumulator_dtype(dtype_of(query)).itemsize
        require_room(f"{what}, of shape {shape},", nbytes, instead, device, may_run=may_run)

    @default_promotion()
    def bind(self) -> Inputs:
        query, scoring = self.options.bind(self.operands[0], self.sizes)
        visibility = bind(self.mask, self.sizes)
        query = self.choice.checked_when_lowered(query.reshape(self.sizes.batch, *query.shape[-3:]))
        if isinstance(self.operands[1], Stored):
            key, *value = (x.with_flat_batch() for x in self.operands[1:])
            visibility = replace(visibility, is_of_cache=True)
            return Inputs._make([query, key, *(value or [None]), visibility, scoring])
        # Backends divide by the key heads and the value's dim, so none becomes one that is idle.
        rest = (pad_axis(x, -2, x.shape[-2] or 1) for x in self.operands[1:])
        rest = (pad_axis(x, -1, x.shape[-1] or 1) for x in rest)
        key, *value = (x.reshape(self.sizes.batch, *x.shape[-3:]) for x in rest)
        return Inputs._make([query, key, *(value or [None]), visibility, scoring])

    def backend(self, reproducible: bool = False) -> Functions:
        query, key = self.operands[:2]
        own = passes = self.choice.passes(reproducible)
        if not isinstance(own, Functions):
            shared = distribute(own, query, key)
            attend = functools.partial(autodiff.attend, shared)
            own = Functions(attend, functools.partial(autodiff.score, shared))
        if not isinstance(key, Stored):
            return own
        copied = functools.partial(stored.as_arrays, is_dense=self.choice.runs.is_dense)
        copying = Functions(lambda x: own.attend(copied(x)), lambda n, x: own.score(n, copied(x)))
        if key.is_plain or not self.choice.runs.reads_stored or may_be_sharded((query, key)):
            return copying
        read = functools.partial(autodiff.forward_only, passes)
        return copying._replace(attend=with_derivatives_of(copying.attend, read))

    def run(
        self, compute: Callable[[Inputs], tuple[Array, ...]], *kinds: Result
    ) -> tuple[Array, ...]:
        """Gives the results of `compute` the call's batch dims, and its operands' sharding."""
        query, key = self.operands[:2]

        def finished(call: Call) -> tuple[Array, ...]:
            return tuple(map(call._finish, compute(call.bind()), kinds))

        def specs() -> tuple[PartitionSpec, ...]:
            return tuple(spec_of_result(query, key, of_pairs=kind == "pairs") for kind in kinds)

        return with_hidden_residuals(lambda call: with_auto_axes(finished, call, like=specs))(self)

    def _finish(self, x: Array, kind: Result) -> Array:
        x = x[..., : self.operands[-1].shape[-1]] if kind == "out" else x
        x = x.reshape(*self.sizes.batch_shape, *x.shape[1:])
        return self.mask._nan_if_unsound(x, *_OTHER_AXES[kind])


def as_mask(mask: Any) -> Mask:
    if mask is None:
        return Everything()
    if isinstance(mask, Mask):
        return mask
    if not mistakes.is_array_like(mask):
        raise TypeError(
            "mask must be a Mask, such as jaxmask.causal(), a bool array or None, got "
            + mistakes.not_a_mask(mask)
        )
    return FromArray(pair_flags("mask", mask))


def as_flax_mask(mask: Any) -> Mask:
    """As `as_mask`, but an array is read as Flax reads it: floats are 0/1, and it broadcasts."""
    if mask is None or not mistakes.is_array_like(mask):
        return as_mask(mask)
    return FromArray(flags("mask", mask, of_pairs=True), only_broadcasts=True)


def as_flax_bias(bias: Any) -> Any:
    """A `bias=` that only broadcasts, as Flax's does. It is no array, so add biases up first."""
    return bias if bias is None or isinstance(bias, OnlyBroadcasts) else OnlyBroadcasts(bias)


def all_masks(*masks: Any) -> Mask:
    """Those of `masks` that are not None, all at once."""
    given = [as_mask(mask) for mask in masks if mask is not None]
    return functools.reduce(operator.and_, given) if given else Everything()


def _checked_options(query: Any, sizes: Sizes, options: Mapping[str, Any]) -> ScoreOptions:
    try:
        return check_options(query, sizes, options)
    except IndexError:
        if 0 not in sizes.shape:
            raise
    # JAX cannot trace a `score_fn` that indexes an empty array, and there is no score to change.
    return check_options(query, sizes, {**options, "score_fn": None})

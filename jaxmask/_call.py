"""Checks the arguments of a call, picks its backend, and brings both to the form backends take."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array

from jaxmask._arrays import accumulator_dtype, pad_axis
from jaxmask._backends import passes, reference
from jaxmask._backends.choice import Choice, Implementation, choose
from jaxmask._device import device_of
from jaxmask._limits import require_room
from jaxmask._masks import mistakes
from jaxmask._masks.arbitrary import FromArray
from jaxmask._masks.arguments import flags, pair_flags
from jaxmask._masks.base import Everything, Mask
from jaxmask._masks.frame import Sizes
from jaxmask._masks.sizing import require_one_reading
from jaxmask._mesh import with_auto_axes
from jaxmask._operands import check_operands, dtype_of
from jaxmask._planning.plan import Visibility, bind
from jaxmask._promotion import default_promotion
from jaxmask._pytree import pytree, static
from jaxmask._scores.options import OnlyBroadcasts, ScoreOptions, check_options
from jaxmask._scores.scoring import Scoring
from jaxmask._sharding.meshes import distribute
from jaxmask._sharding.split import spec_of_result

Result = Literal["out", "lse", "pairs"]
_OTHER_AXES = {"out": (-3, -1), "lse": (-2,), "pairs": (-2, -1)}  # Than the batch and the heads.


class Backend(NamedTuple):
    attend: Callable[..., tuple[Array, Array]]
    score: Callable[..., Array]


class Bound(NamedTuple):
    operands: tuple[Array, ...]  # With one batch dim.
    visibility: Visibility
    scoring: Scoring


@pytree
class Call:
    """A checked call, in a form that can enter `jit`."""

    operands: tuple[Any, ...]  # The query, the key and perhaps the value.
    mask: Mask
    options: ScoreOptions
    sizes: Sizes = static()
    choice: Choice = static()

    @classmethod
    def check(
        cls,
        operands: tuple[Any, ...],
        mask: Any,
        *,
        implementation: Implementation | None = None,
        **options: Any,
    ) -> "Call":
        """The operands may be arrays, or anything else with a shape and a dtype."""
        check_operands(*operands)
        query, key, last = *operands[:2], operands[-1]
        sizes = Sizes(tuple(query.shape[:-3]), query.shape[-2], query.shape[-3], key.shape[-3])
        checked = _checked_options(query, sizes, options)
        dims = key.shape[-1], last.shape[-1]
        # Without values, only the scale and the cap act inside a kernel.
        function = checked.function if len(operands) == 3 else None
        choice = choose(implementation, device_of(query), dtype_of(query), dims, function)
        if any(0 in x.shape for x in operands):
            # Values of no dims still leave an lse to compute, which must not turn quadratic.
            is_dense = 0 in sizes.shape or implementation == "reference"
            stand_in = "reference" if is_dense else "blockwise"
            choice = Choice(stand_in, "an operand is empty", choice.platform, is_automatic=False)
        call = cls(operands, as_mask(mask), checked, sizes, choice)
        require_one_reading(call.mask, sizes)
        call._require_room()
        return call

    def _require_room(self) -> None:
        query, shape = self.operands[0], self.sizes.shape
        device, may_run = device_of(query), not isinstance(query, jax.ShapeDtypeStruct)
        self.mask._require_room_for_bits(self.sizes, device, may_run=may_run)
        if len(self.operands) == 2:
            what, instead = "Scores or weights", "attention() needs neither, and is linear."
        elif self.choice.implementation == "reference":
            what, instead = 'The scores of implementation="reference"', "The others are linear."
        else:
            return
        nbytes = math.prod(shape) * accumulator_dtype(dtype_of(query)).itemsize
        require_room(f"{what}, of shape {shape},", nbytes, instead, device, may_run=may_run)

    @default_promotion()
    def bind(self) -> Bound:
        query, scoring = self.options.bind(self.operands[0], self.sizes)
        # Backends divide by the key heads and the value's dim, so none becomes one that is idle.
        rest = (pad_axis(x, -2, x.shape[-2] or 1) for x in self.operands[1:])
        rest = (pad_axis(x, -1, x.shape[-1] or 1) for x in rest)
        flat = (x.reshape(self.sizes.batch, *x.shape[-3:]) for x in (query, *rest))
        return Bound(tuple(flat), bind(self.mask, self.sizes), scoring)

    def backend(self, reproducible: bool = False) -> Backend:
        if (chosen := self.choice.passes(reproducible)) is None:
            return Backend(reference.attend, reference.score)
        chosen = distribute(chosen, *self.operands[:2])
        return Backend(
            functools.partial(passes.attend, chosen), functools.partial(passes.score, chosen)
        )

    def run(
        self, compute: Callable[[Bound], tuple[Array, ...]], *kinds: Result
    ) -> tuple[Array, ...]:
        """Gives the results of `compute` the call's batch dims, and its operands' sharding."""
        query, key = self.operands[:2]

        def finished(call: Call) -> tuple[Array, ...]:
            return tuple(map(call._finish, compute(call.bind()), kinds))

        def specs() -> tuple[PartitionSpec, ...]:
            return tuple(spec_of_result(query, key, of_pairs=kind == "pairs") for kind in kinds)

        return with_auto_axes(finished, self, like=specs)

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


def _checked_options(query: Any, sizes: Sizes, options: dict[str, Any]) -> ScoreOptions:
    try:
        return check_options(query, sizes, **options)
    except IndexError:
        if 0 not in sizes.shape:
            raise
    # JAX cannot trace a `score_fn` that indexes an empty array, and there is no score to change.
    return check_options(query, sizes, **options | {"score_fn": None})

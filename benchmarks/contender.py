"""The form in which jaxmask and every peer enter the benchmark."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jaxtyping import Array

from benchmarks.cases import Case

# For each pass, a call that is ready to be timed. It gives the output, then any gradients;
# when decoding, each step's output.
Calls = dict[str, Callable[[], Iterable[Array]]]


class CannotRun(Exception):
    """A peer has no way to run a case. The message goes under the table."""


class Contender(NamedTuple):
    """One way in which a JAX library can run one case."""

    # `attend(query, key, value, mask_inputs, *learned)` gives the output. All of it is timed.
    attend: Callable[..., Array]
    # Gives a pytree of what a user would have at hand, such as ids or lengths. It is not timed,
    # and its arrays reach `attend` as arguments of `jit`, so nothing is folded into constants.
    mask_inputs: Callable[[], Any]
    defines_padding: bool = False  # Whether padding tokens get zeros, and are checked for them.
    holds_scores: bool = False  # Whether it keeps all T x T scores in memory.
    forward_only: bool = False  # For a way whose backward pass is known to lose to another's.

    def forward(self, operands: tuple[Array, ...], mask_inputs: Any) -> tuple[Array, ...]:
        return (self.attend(*operands[:3], mask_inputs, *operands[4:]),)

    def forward_backward(self, operands: tuple[Array, ...], mask_inputs: Any) -> tuple[Array, ...]:
        """The output, then the gradients of the query, key and value and of what is learned."""

        def attend(*inputs: Array) -> Array:
            return self.attend(*inputs[:3], mask_inputs, *inputs[3:])

        out, pull_back = jax.vjp(attend, *operands[:3], *operands[4:])
        return out, *pull_back(operands[3])

    def decode(
        self, steps: Sequence[tuple[Array, Any]], key: Array, value: Array
    ) -> tuple[Array, ...]:
        """One step after another, each from its own query and mask inputs: XLA can merge none."""
        attend, outs = jax.jit(self.attend), []  # Traced and lowered once.
        for step in steps:
            if outs:  # No part of a step starts before the last has ended.
                outs[-1], step = jax.lax.optimization_barrier((outs[-1], step))
            query, mask_inputs = step
            outs.append(attend(query, key, value, mask_inputs))
        return tuple(outs)


class Entry(NamedTuple):
    """A contender after compiling. A library outside JAX gives this directly."""

    calls: Callable[[tuple[Array, ...]], Calls]  # From the operands.
    defines_padding: bool = False
    steps: int = 1  # How many times a call runs its pass.
    notes: tuple[str, ...] = ()  # Such as its backend or its version.


# What a contender's compiling gave or raised, or that for each of its ways.
Entered = Entry | Exception | Mapping[str, Entry | Exception]

# A library may offer several ways to run a case, by name. Each pass counts its fastest one.
Entrant = Callable[[Case], Contender | Entry | Mapping[str, Contender]]

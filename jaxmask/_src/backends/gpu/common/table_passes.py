"""Restates a score mod's arrays as the kernels' `tables`, and takes their gradients back."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmask._src.backends.gpu.common.support import MOST_DECODED_QUERIES
from jaxmask._src.backends.gpu.common.tables import ByDistance, Lookup
from jaxmask._src.backends.protocol import (
    Attended,
    BackwardArgs,
    Gradients,
    Inputs,
    Passes,
    TangentArgs,
    Tangents,
)
from jaxmask._src.core.mesh import varying
from jaxmask._src.scores.score_mod import ScoreMod
from jaxmask._src.scores.untabling import Term, Untabled, untabled


def with_tables(passes: Passes) -> Passes:
    def forward(inputs: Inputs) -> Attended:
        call = _Call.of(inputs, is_dense=inputs.query.shape[1] <= MOST_DECODED_QUERIES)
        return passes.forward(inputs if call is None else call.restated())

    def backward(inputs: Inputs, saved: BackwardArgs) -> Gradients:
        if (call := _Call.of(inputs, is_dense=False)) is None:
            return passes.backward(inputs, saved)
        # Under `vmap`, an array that all share may need a gradient for each.
        both = zip(call.mod.arrays, saved.wanted, strict=True)
        spread = [x if like is None else jnp.broadcast_to(x, like.shape) for x, like in both]
        call = call._replace(mod=call.mod.with_arrays(spread))
        restated, moved = call.restated(), [n for n, x in enumerate(saved.wanted) if x is not None]
        assert restated.scoring.score_mod is not None
        arrays = zip(restated.scoring.score_mod.arrays, call.sources(), strict=True)
        wanted = tuple(None if own.isdisjoint(moved) else x for x, own in arrays)
        dq, dk, dv, gradients = passes.backward(restated, saved._replace(wanted=wanted))
        pulled = dict(zip(moved, call.pull_back(moved, gradients), strict=True))
        return dq, dk, dv, tuple(map(pulled.get, range(len(saved.wanted))))

    def tangent(inputs: Inputs, given: TangentArgs) -> Tangents:
        call = _Call.of(inputs, is_dense=False)
        return passes.tangent(inputs if call is None else call.restated(), given)

    return passes._replace(forward=forward, backward=backward, tangent=tangent)


class _Call(NamedTuple):
    inputs: Inputs
    mod: ScoreMod
    plan: Untabled
    is_dense: bool  # Whether a term is an operand with a value for each pair, as packed heads need.

    @classmethod
    def of(cls, inputs: Inputs, *, is_dense: bool) -> "_Call | None":
        if (mod := inputs.scoring.score_mod) is None or mod.per_pair is None:
            return None
        per_token = tuple(x.shape[2:] != (1, 1) for x in mod.operands[mod.has_bias :])
        plan = untabled(mod.per_pair, per_token)
        return plan and cls(inputs, mod, plan, is_dense)

    def restated(self) -> Inputs:
        operands, terms, flat = self._arrays(self.mod.arrays, [None] * len(self.plan.terms))
        tables: list[Any] = [
            Lookup(x, pick.entry) for x, pick in zip(flat, self.plan.picks, strict=True)
        ]
        if self.is_dense:
            operands += terms
        else:
            tables[:0] = (ByDistance.of(x, self.inputs.query.shape[1]) for x in terms)
        parts = {"per_pair": self.plan.per_pair, "operands": (*operands,), "tables": (*tables,)}
        scoring = replace(self.inputs.scoring, score_mod=replace(self.mod, **parts))
        return self.inputs._replace(scoring=scoring)

    def sources(self) -> list[set[int]]:
        """For each new array, the places of the old ones that it is made from."""
        plan, first = self.plan, int(self.mod.has_bias)
        places = [[n] for n in (*range(-first, 0), *plan.operands)]
        places += [[*x.operands, *x.tables] for x in plan.terms] + [[x.table] for x in plan.picks]
        return [{first + n for n in own} for own in places]

    def pull_back(self, moved: list[int], gradients: Sequence[Array | None]) -> Sequence[Array]:
        """From the gradients of the new arrays to those of the old ones that have `moved`."""
        first = self.mod.has_bias + len(self.plan.operands)
        # A term may be NaN at a distance that the mask hides.
        shown = [d if d is None else d != 0 for d in gradients[first:]]

        def made_from(*chosen: Array) -> list[Array | None]:
            given = dict(zip(moved, chosen, strict=True))
            old = [given.get(n, x) for n, x in enumerate(self.mod.arrays)]
            new = (x for part in self._arrays(old, shown) for x in part)
            return [None if d is None else x for x, d in zip(new, gradients, strict=True)]

        made, pull = jax.vjp(made_from, *(self.mod.arrays[n].astype(jnp.float32) for n in moved))
        return pull(varying(list(gradients), made))

    def _arrays(self, old: Sequence[Array], shown: Sequence[Any]) -> tuple[list[Array], ...]:
        """The operands, the terms' values and the flat tables."""
        bias, old = old[: self.mod.has_bias], old[self.mod.has_bias :]
        terms = [self._values(x, old, own) for x, own in zip(self.plan.terms, shown, strict=False)]
        flat = [old[pick.table].reshape(len(old[pick.table]), -1) for pick in self.plan.picks]
        flat = [
            x.astype("float32" if jnp.issubdtype(x.dtype, jnp.floating) else "int32") for x in flat
        ]
        return [*bias, *(old[n] for n in self.plan.operands)], terms, flat

    def _values(self, term: Term, old: Sequence[Array], shown: Array | None) -> Array:
        """The last query, with that many more keys, has every distance."""
        q_len, kv_len = self.inputs.query.shape[1], self.inputs.key.shape[1]
        first, keys = (0, kv_len) if self.is_dense else (q_len - 1, q_len + kv_len - 1)
        i, j = jnp.arange(first, q_len, dtype=jnp.int32), jnp.arange(keys, dtype=jnp.int32)
        operands, tables = (tuple(old[n] for n in own) for own in (term.operands, term.tables))
        mod = ScoreMod(False, term.program, operands, tables, self.mod.origin)
        visible = jnp.ones((1, 1, 1, 1), bool) if shown is None else shown[:, :, None]
        values = mod.apply(jnp.zeros((1, 1, 1, 1), jnp.float32), visible, i, j)
        return values if self.is_dense else values[:, :, 0]

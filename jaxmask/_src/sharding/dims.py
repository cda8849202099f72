"""Names the dims of every array that a pass takes or gives, so that all can be split alike."""

from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import jax
from jaxtyping import Array

from jaxmask._src.backends.correction import Correction
from jaxmask._src.backends.protocol import BackwardArgs, Inputs, Normaliser, TangentArgs
from jaxmask._src.planning.visibility import Visibility
from jaxmask._src.scores.scoring import Scoring
from jaxmask._src.terms.terms import Term

# An array of pairs is split by its queries alone. Its other dim is "all_keys".
Name: TypeAlias = Literal["batch", "heads", "kv_heads", "queries", "keys", "all_keys"]


@dataclass(frozen=True)
class Dims:
    """A leaf of the trees below. None is a dim that is never split."""

    names: tuple[Name | None, ...]

    @classmethod
    def of(cls, x: Array, *leading: Name | None) -> "Dims":
        names = leading + (None,) * (x.ndim - len(leading))
        return cls(tuple(None if n == 1 else name for n, name in zip(x.shape, names, strict=True)))


def of_arguments(inputs: Inputs, *saved: BackwardArgs | TangentArgs) -> tuple[Any, ...]:
    query, key, value, visibility, scoring = inputs
    key, value = jax.tree.map(lambda x: Dims.of(x, "batch", "keys", "kv_heads"), (key, value))
    named = Inputs(_of_query(query), key, value, _of_visibility(visibility), _of_scoring(scoring))
    return named, *(_of_saved(x, named) for x in saved)


def of_forward(inputs: Inputs) -> tuple[Dims, Normaliser, Correction | None]:
    out: Any = _of_query(inputs.query)
    per_query: Any = Dims(out.names[:3])
    correction = Correction(out, per_query) if inputs.scoring.wants_correction else None
    return out, Normaliser(per_query, per_query), correction


def of_backward(inputs: Inputs, saved: BackwardArgs) -> tuple[Any, ...]:
    named, of_saved = of_arguments(inputs, saved)
    return named.query, named.key, named.value, of_saved.wanted


def of_tangents(inputs: Inputs, _: TangentArgs) -> tuple[Dims, Dims]:
    out: Dims = _of_query(inputs.query)
    return out, Dims(out.names[:3])


def of_scores(inputs: Inputs) -> Dims:
    batch, queries, heads = _of_query(inputs.query).names[:3]
    return Dims((batch, heads, queries, None))


def _of_query(x: Array) -> Any:
    return Dims.of(x, "batch", "queries", "heads")


def _by_head(x: Array, *rest: Name | None) -> Any:
    return Dims.of(x, "batch", "heads", *rest)


def _of_pairs(x: Array) -> Any:
    return _by_head(x, "queries", "keys" if x.shape[2] == 1 else "all_keys")


def _of_visibility(visibility: Visibility) -> Visibility:
    def of_term(term: Term, rows: Name, columns: Name, bits: Name | None) -> Term:
        return term.map(
            rows=lambda x: _by_head(x, rows),
            columns=lambda x: _by_head(x, columns),
            bits=lambda x: _by_head(x, None, bits),
            band=lambda x: _by_head(x, None, rows),
            lists=lambda _, x: _by_head(x, None, "queries"),
        )

    # Block lists, and bits by key, are made anew if the tokens are split.
    return replace(
        visibility,
        by_query=of_term(visibility.by_query, "queries", "keys", bits="queries"),
        by_key=of_term(visibility.by_key, "keys", "queries", bits=None),
        block_lists=jax.tree.map(_by_head, visibility.block_lists),
    )


def _of_scoring(scoring: Scoring) -> Scoring:
    named = replace(scoring.map_pairs(_of_pairs), sinks=jax.tree.map(_by_head, scoring.sinks))
    return jax.tree.map(lambda x: x if isinstance(x, Dims) else Dims.of(x, "batch"), named)


def _of_saved(saved: BackwardArgs | TangentArgs, named: Inputs) -> BackwardArgs | TangentArgs:
    if isinstance(saved, TangentArgs):
        return TangentArgs(*named[:3], jax.tree.map(_of_query, saved.attended))
    of_arrays: Any = named.scoring.score_mod.arrays if named.scoring.score_mod else ()
    wanted = tuple(
        None if x is None else Dims.of(x, "batch", *dims.names[1:])  # `vmap` may have widened it.
        for x, dims in zip(saved.wanted, of_arrays, strict=True)
    )
    return jax.tree.map(_of_query, saved._replace(wanted=()))._replace(wanted=wanted)

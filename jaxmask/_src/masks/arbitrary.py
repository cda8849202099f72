"""Masks from any array or function."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int32, Shaped

from jaxmask._src.core.arrays import round_up
from jaxmask._src.core.pytree import pytree, static
from jaxmask._src.core.sizes import INT_MAX, Sizes, saturating_add
from jaxmask._src.core.symbolic import at_most, least
from jaxmask._src.masks import arguments
from jaxmask._src.masks.base import Mask
from jaxmask._src.masks.combinations import Positioned
from jaxmask._src.masks.context import MaskContext, Tokens
from jaxmask._src.masks.printing import call_repr
from jaxmask._src.masks.selection import Selection
from jaxmask._src.masks.sizing import PairArray
from jaxmask._src.terms import bits
from jaxmask._src.terms.formula import Formula, for_each_pair
from jaxmask._src.terms.terms import BandBits, Bits, Term
from jaxmask._src.tracing.functions import trace
from jaxmask._src.tracing.lookups import By, Lookups, checked_by
from jaxmask._src.tracing.program import Atom, Program, Step, Variable, elementwise

# A band's bits reach so far beyond it, so that a tile on its edge is planned by its own pairs.
_MARGIN = 256
# Beyond so many, a confined function has no bits. Fewer are cheap, and skip tiles exactly.
_MOST_STORED_PAIRS = 8192**2
# Outside a call, a constant divisor is checked for each pair: seconds, for a million tokens.
_DIVISIONS = {lax.div_p: jax.jit(lax.div), lax.rem_p: jax.jit(lax.rem)}


@arguments.follows_variables
def from_array(a: arguments.Values) -> Mask:
    """Visible where `a` is set: a bool array that broadcasts to `(*batch, heads, T, S)`.

    Integers may be 0 or 1; others raise, or make the results NaN if `a` is traced. Floats raise,
    and so does a shape that would also fit as `(*batch, S)` or `(*batch, T, S)`.

    >>> print(from_array([True, False, True]).to_array(2, 3)[0, 0].astype(int))
    [[1 0 1]
     [1 0 1]]
    """
    return FromArray(arguments.pair_flags("from_array: a", a))


@arguments.follows_variables
def from_fn(fn: Callable[[Array, Array, Array, Array], ArrayLike], by: By | None = None) -> Mask:
    """Visible where `fn(b, h, p, r)`: the sequence, the head, the query's and the key's position.

    Args:
        fn: Elementwise jnp code, which may index the JAX arrays that it closes over. It is traced
            here, once; those arrays become part of the mask, so new values do not recompile.
        by: What `p` and `r` are where a cache or `valid` makes that matter. `"position"` counts
            the real tokens, and `"index"` all of them, padding included; `with_positions` does not
            move an index. None is positions, but raises there if `fn` looks an array up by `p` or
            `r` alone.

    >>> print(from_fn(lambda b, h, p, r: (p - r) % 2 == 0).to_array(2, 4)[0, 0].astype(int))
    [[1 0 1 0]
     [0 1 0 1]]
    """
    _require_four_arguments(fn)
    by = checked_by("from_fn", by)
    try:
        dtypes = dict.fromkeys("bhpr", jnp.int32)
        program, captured, lookups = trace("from_fn: fn", fn, dtypes, has_derivatives=False)
    except IndexError as error:
        if "with size 0" not in str(error):
            raise
        return FromEmptyTable(_Name.of(fn))
    if (dtype := program.outputs[0].dtype) != jnp.bool_:
        raise TypeError(f"from_fn: fn must return a bool, got {dtype}.")
    return FromFunction(program, captured, _Name.of(fn), lookups, by)


def by_position(mask: Mask) -> Iterator["FromFunction"]:
    """The functions in `mask` that take the positions which it is given."""
    if isinstance(mask, FromFunction) and mask.by != "index":
        yield mask
    if not isinstance(mask, Positioned):
        for part in mask._parts():
            yield from by_position(part)


def _require_four_arguments(fn: Callable[..., ArrayLike]) -> None:
    try:
        signature = inspect.signature(fn, follow_wrapped=False)
    except (TypeError, ValueError):  # Tracing will tell.
        return
    try:
        signature.bind(*"bhpr")
    except TypeError:
        names = ", ".join(signature.parameters)
        raise TypeError(
            f"from_fn: fn must take the four arguments (b, h, p, r), got a function of ({names})."
        ) from None


@dataclass(frozen=True)
class _Name:
    """A function's name. All are equal and print alike, so none changes a mask's structure."""

    text: str = field(compare=False, repr=False)

    @classmethod
    def of(cls, fn: Callable[..., ArrayLike]) -> "_Name":
        if isinstance(fn, functools.partial):
            return cls(f"partial({cls.of(fn.func).text}, ...)")
        return cls(getattr(fn, "__name__", f"<{type(fn).__name__}>"))


def _run(step: Step, *args: Array) -> Sequence[Array]:
    divide, dtype = _DIVISIONS.get(step.primitive), step.outputs[0].dtype
    # A call would narrow the 64-bit values of a function that was traced under x64.
    if divide is None or dtype.itemsize > 4:
        return step.run(*args)
    return [divide(*(jnp.asarray(x, dtype) for x in args))]


def _per_token(
    context: MaskContext, visible: Bool[Array, "#batch #heads #T #S"], *, padding: bool
) -> Term:
    """The term for an array that is the same for all queries, or for all keys."""
    if visible.shape[2] == 1:
        tokens, kept = context.keys, visible[:, :, 0]
    else:
        tokens, kept = context.queries, visible[..., 0]
    kept = jnp.broadcast_to(kept, (*kept.shape[:2], tokens.count))
    return context.only(tokens, kept, padding=padding)


@pytree
class FromArray(Mask):
    flags: arguments.Flags
    only_broadcasts: bool = static(default=False)  # The rule of Flax and `jax.nn`.

    def _term(self, context: MaskContext) -> Term:
        visible = context.sizes.per_pair("mask", self.flags.values)
        if 1 in visible.shape[2:]:
            return _per_token(context, visible, padding=True)
        return Bits(bits.pack_array(visible, transpose=context.by_key))

    def _select(self, selection: Selection) -> Mask:
        values = selection.of_pairs("mask", self.flags.values)
        return FromArray(replace(self.flags, values=values), only_broadcasts=True)

    def _shapes(self) -> Iterator[tuple[int, ...]]:
        yield self.flags.shape[:-2] or (1,)

    def _pair_arrays(self) -> Iterator[PairArray]:
        if not self.only_broadcasts:
            yield PairArray("mask", self.flags.shape)

    def __repr__(self) -> str:
        return call_repr("from_array", self.flags)


@pytree
class FromFunction(Mask):
    program: Program = static()
    captured: tuple[Array, ...]
    name: _Name = static()
    lookups: Lookups = static()
    by: By | None = static()

    def _context(self, context: MaskContext) -> MaskContext:
        """The context whose positions the function gets."""
        if self.by == "index":
            context = context.in_the_sequence()
        if self._reads("p"):
            context.require_placed(self)
        ranges = {"b": (0, context.sizes.batch), "h": (0, context.heads)}
        for argument, tokens in (("p", context.queries), ("r", context.keys)):
            if tokens.skips_padding and self.by is None and argument in self.lookups.alone:
                raise ValueError(
                    f"{self!r} looks an array up by {argument}, but with a cache or valid=, a "
                    "token's position may not be its index: expected by=, got None. Pass "
                    'by="index" if the array has entries for padding too, and by="position" if not.'
                )
            if tokens.given_positions is None and not tokens.skips_padding:
                ranges[argument] = tokens.offset, tokens.offset + tokens.count
        if 0 not in context.sizes.shape:
            self.lookups.require_within("from_fn: fn", ranges)
        return context

    def _term(self, context: MaskContext) -> Term:
        context = self._context(context)
        if not (self._reads("p") and self._reads("r")):
            p, r = context.queries.positions[..., None], context.keys.positions[..., None, :]
            return _per_token(context, self._evaluate(context, p, r), padding=False)
        if context.band is None:
            return context.everything()
        rows, columns = context.rows, context.columns

        def visible_at(indices: Int32[Array, "words #rows"]) -> Array:
            pair = rows.positions[..., None, :], columns.positions_of(indices)
            p, r = pair[::-1] if context.by_key else pair
            return self._evaluate(context, p, r)

        low, high = context.band[0] - _MARGIN, context.band[1] + _MARGIN
        width = (
            round_up(int(max(high - low, 0)) + 1, bits.WORD) if high - low < INT_MAX else INT_MAX
        )
        if not (width == INT_MAX or at_most(rows.count, width) or at_most(columns.count, width)):
            first = saturating_add(rows.indices[0, 0], int(min(max(low, -INT_MAX), INT_MAX)))
            return BandBits(bits.pack_band(visible_at, first, width // bits.WORD))
        is_large = not at_most(rows.count * columns.count, _MOST_STORED_PAIRS)
        if context.is_confined and is_large and (formula := self._formula(context)):
            return formula
        words = bits.pack(lambda indices: visible_at(indices[:, None]), columns.count)
        return Bits(words, marks_padding=False)

    def _formula(self, context: MaskContext) -> Formula | None:
        sides = "rp" if context.by_key else "pr"
        if (cut := for_each_pair(self.program, *map("bhpr".index, sides))) is None:
            return None
        (per_pair, count), p, r = cut, context.queries.positions, context.keys.positions

        def ahead(variable: Variable, tokens: Tokens) -> Array:
            values = self._evaluate(context, p[..., None], r[..., None], variable)[..., 0]
            return jnp.broadcast_to(values, (*values.shape[:2], tokens.count)).astype(jnp.int32)

        of_rows = tuple(ahead(x, context.rows) for x in per_pair.inputs[:count])
        of_columns = tuple(ahead(x, context.columns) for x in per_pair.inputs[count:])
        return Formula(of_rows, of_columns, per_pair)

    def _evaluate(
        self, context: MaskContext, p: Array, r: Array, result: Atom | None = None
    ) -> Shaped[Array, "#batch #heads m n"]:
        """The function, or a `result` on its way. What that does not read leaves a dim of 1."""
        b = jnp.arange(context.sizes.batch, dtype=jnp.int32).reshape(-1, 1, 1, 1)
        h = jnp.arange(context.heads, dtype=jnp.int32).reshape(1, -1, 1, 1)
        part = self.program.part_for(result) if result else self.program
        read, unread = part.sources(part.outputs[0]), jnp.zeros((1,) * 4, jnp.int32)
        args = (x if n in read else unread for n, x in enumerate((b, h, p, r)))
        return elementwise(lambda *scalars: part(*scalars, *self.captured, run=_run)[0], *args)

    def _select(self, selection: Selection) -> Mask:
        if self.by != "index":
            return self
        for argument in "pr":
            if (length := self.lookups.length(argument)) is not None:
                selection.require(f"What {self!r} indexes by {argument}", (length,), 0)
        return Positioned(replace(self, by="position"), selection.queries, selection.keys)

    def _reads(self, index: str) -> bool:
        return "bhpr".index(index) in self.program.sources(self.program.outputs[0])

    def _bytes_of_bits(self, sizes: Sizes) -> int:
        if not (self._reads("p") and self._reads("r")):
            return 0
        batch = sizes.batch if self._reads("b") else least(sizes.batch, 1)
        heads = sizes.heads if self._reads("h") else min(sizes.heads, 1)
        return batch * heads * sizes.q_len * sizes.kv_len // 8

    def _shapes(self) -> Iterator[tuple[int, ...]]:
        return iter(())

    def __repr__(self) -> str:
        return f"from_fn({self.name.text}{f', by={self.by!r}' if self.by else ''})"


@pytree
class FromEmptyTable(Mask):
    """A function that indexes an empty array. JAX cannot trace it, but no pair may need it."""

    name: _Name = static()

    def _term(self, context: MaskContext) -> Term:
        if 0 not in context.sizes.shape:
            raise IndexError(
                "from_fn: fn indexes an empty array: expected no pairs then, got "
                f"(*batch, heads, T, S) = {context.sizes.shape}."
            )
        return context.everything()

    def __repr__(self) -> str:
        return f"from_fn({self.name.text})"

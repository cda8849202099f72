"""`Mask`: what every mask can do."""

import functools
import math
import types
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int32

from jaxmask._src.core.arrays import default_promotion, tile_count, with_rank
from jaxmask._src.core.device import Device
from jaxmask._src.core.limits import ALWAYS_FITS, require_room
from jaxmask._src.core.mesh import no_mesh, with_auto_axes
from jaxmask._src.core.sizes import INT_MAX, Sizes
from jaxmask._src.core.symbolic import exceeds
from jaxmask._src.masks import arguments
from jaxmask._src.masks.context import MaskContext, Placing
from jaxmask._src.masks.printing import CALL
from jaxmask._src.masks.selection import Selection
from jaxmask._src.masks.sizing import PairArray, evaluated_at, spec_of
from jaxmask._src.terms import bits
from jaxmask._src.terms.terms import Bits, Term, dense, parts_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxmask._src.api.plan import Plan
    from jaxmask._src.drawing.text import Text
    from jaxmask._src.masks.packed import PackedMask

Batch = int | tuple[int, ...]
Reach: TypeAlias = int | Int32[Array, "*batch"]

# What builds on masks but is called as their method. `api/mask_methods.py` fills it in.
METHODS = types.SimpleNamespace()

_PASS_THE_MASK = "Pass the mask itself to attention, which makes no array of all pairs."


class Mask:
    """Says which keys each query may see. True always means visible.

    A mask is an immutable pytree that holds no lengths. Make one with `causal`, `window`,
    `segments` and the like, and combine them with `&`, `|` and `~`. It is not meant to be
    subclassed.

    >>> import jaxmask as jm
    >>> print((jm.causal() | jm.prefix(2)).to_array(3, 3)[0, 0].astype(int))
    [[1 1 0]
     [1 1 0]
     [1 1 1]]
    """

    # Makes NumPy leave `array & mask` to us, instead of applying it to each element.
    __array_ufunc__ = None
    _precedence: ClassVar[int] = CALL

    def _term(self, context: MaskContext) -> Term:
        """This mask in the language of the planner and the backends."""
        raise NotImplementedError

    def _shapes(self) -> Iterator[tuple[int, ...]]:
        """`(*batch, heads)` for each array that the mask holds. By default all dims are batch."""
        if parts := self._parts():
            return (shape for part in parts for shape in part._shapes())
        return ((*leaf.shape, 1) for leaf in jax.tree.leaves(self))

    def _shape(self) -> tuple[int, ...]:
        *batch, heads = self._shared_shape()
        return *batch, self._head_groups() if heads == 1 else heads

    def _shared_shape(self) -> tuple[int, ...]:
        shapes = list(self._shapes())
        try:
            return jnp.broadcast_shapes((1,), *shapes)
        except ValueError:
            raise ValueError(
                f"The arrays of {self!r} have the batch shapes {[s[:-1] for s in shapes]} and the "
                f"heads {[s[-1] for s in shapes]}: expected them to broadcast together."
            ) from None

    def _parts(self) -> list["Mask"]:
        return [part for part in vars(self).values() if isinstance(part, Mask)]

    def _reads(self, index: str) -> bool:
        """Whether a part of the mask goes by `b`, `h` or `p`, as `from_fn` names them."""
        return any(part._reads(index) for part in self._parts())

    def _bytes_of_bits(self, sizes: Sizes) -> int:
        """What the functions in the mask take once evaluated, if no band confines them."""
        return sum(part._bytes_of_bits(sizes) for part in self._parts())

    def _placings(self) -> Iterator[Placing]:
        return (placing for part in self._parts() for placing in part._placings())

    def _pair_arrays(self) -> Iterator[PairArray]:
        """Those that the user may have meant to lead with the batch."""
        return (array for part in self._parts() for array in part._pair_arrays())

    def _require_room_for_bits(
        self, sizes: Sizes, device: Device | None = None, *, may_run: bool = True
    ) -> None:
        if exceeds(nbytes := self._bytes_of_bits(sizes), ALWAYS_FITS):
            bare = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self)
            with no_mesh(), default_promotion():
                term = jax.eval_shape(lambda mask: mask._term(MaskContext.of(sizes)), bare)
            nbytes = min(nbytes, sum(4 * part.words.size for part in parts_of(term, Bits)))
        what = f"from_fn's bit for each pair, at (*batch, heads, T, S) = {sizes.shape},"
        instead = (
            "Join it by & to a window or chunks of a fixed size or, if it computes on integers, to "
            "segments or blocks. The built-in masks take linear memory."
        )
        require_room(what, nbytes, instead, device, may_run=may_run)

    def _require_fit(self, sizes: Sizes, kv_heads: int | None) -> None:
        """Checks what only shows before `jit`, or only in a call to attention."""
        for part in self._parts():
            part._require_fit(sizes, kv_heads)

    def _head_groups(self) -> int:
        """For a part that may have the key's heads in place of the query's."""
        return math.lcm(*(part._head_groups() for part in self._parts()))

    def _select(self, selection: Selection) -> "Mask":
        """This mask of a whole sequence, with its per-token arrays cut down to some tokens."""
        parts = {n: x._select(selection) for n, x in vars(self).items() if isinstance(x, Mask)}
        return replace(self, **parts)  # pyright: ignore[reportArgumentType]

    def _reach(self, first: int) -> Reach:
        """How many positions before its own a query can see at most, besides the `first` keys."""
        return INT_MAX

    def _is_local(self) -> bool:
        """Whether, as a rule, the keys that a query sees do not grow with the sequence."""
        return any(part._is_local() for part in self._parts())

    def _soundness(self) -> arguments.Soundness | None:
        nodes = jax.tree.leaves(self, is_leaf=lambda node: isinstance(node, arguments.Soundness))
        checks = [node.holds for node in nodes if isinstance(node, arguments.Soundness)]
        return arguments.Soundness(functools.reduce(jnp.logical_and, checks)) if checks else None

    def _nan_if_unsound(self, result: Array, *other_axes: int) -> Array:
        """`result` has the batch, the heads and, counted from its end, the `other_axes`."""
        if (soundness := self._soundness()) is None:
            return result
        # A product, unlike a choice, carries the NaN into the gradients too.
        factor = jnp.where(jnp.atleast_1d(soundness.holds), 1, jnp.nan).astype(result.dtype)
        return result * with_rank(jnp.expand_dims(factor, other_axes), result.ndim)

    def _none_if_unsound(self, pairs: Array) -> Array:
        """For bools or bits, which cannot be NaN."""
        if (soundness := self._soundness()) is None:
            return pairs
        holds = with_rank(jnp.atleast_1d(soundness.holds)[..., None, None], pairs.ndim)
        return jnp.where(holds, pairs, jnp.zeros((), pairs.dtype))

    def __and__(self, other: "Mask") -> "Mask":
        return METHODS.both(self, other)

    def __or__(self, other: "Mask") -> "Mask":
        return METHODS.one_of(self, other)

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> "Mask":
        return METHODS.invert(self)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "A Mask has no truth value. Combine masks with &, | and ~ instead of `and`, `or` and "
            "`not`, and test for a missing one with `mask is None`."
        )

    def __eq__(self, other: object) -> bool:
        """Masks are equal if they are built alike from the very same arrays."""
        mine, theirs = jax.tree.flatten(self), jax.tree.flatten(other)
        return mine[1] == theirs[1] and all(a is b for a, b in zip(mine[0], theirs[0], strict=True))

    def __hash__(self) -> int:
        return hash(jax.tree.structure(self))

    @arguments.follows_variables
    def with_positions(
        self, q: arguments.Values | None = None, kv: arguments.Values | None = None
    ) -> "Mask":
        """This mask with `(*batch, tokens)` positions in place of the default ones.

        A negative position marks an absent token, which sees nothing and is never seen. Parts of
        the mask that already have positions keep them. Masks that are joined to the result later
        do not get them, so call this last.

        >>> import jaxmask as jm
        >>> print(jm.causal().with_positions(kv=[2, -1, 0]).to_array(3, 3)[0, 0].astype(int))
        [[0 0 1]
         [0 0 1]
         [1 0 1]]
        """
        if q is None and kv is None:
            return self
        q_positions = None if q is None else arguments.positions("with_positions: q", q)
        kv_positions = None if kv is None else arguments.positions("with_positions: kv", kv)
        return METHODS.position(self, q_positions, kv_positions)

    @default_promotion()
    def to_array(
        self, T: int, S: int, *, batch: Batch | None = None, heads: int | None = None
    ) -> Bool[Array, "*batch heads T S"]:
        """The dense mask for `T` queries and `S` keys.

        The batch and the heads default to those of the mask's arrays, or to 1. A `from_fn` mask
        that reads `b` or `h` must be given `batch` or `heads`.
        """
        sizes = evaluated_at(self, "to_array", T, S, batch, heads)
        require_room(f"to_array of shape {sizes.shape}", math.prod(sizes.shape), _PASS_THE_MASK)
        evaluate = functools.partial(_dense, sizes=sizes)
        return with_auto_axes(evaluate, self, like=lambda: spec_of(self, sizes))

    def to_bias(
        self,
        T: int,
        S: int,
        dtype: DTypeLike = jnp.float32,
        *,
        batch: Batch | None = None,
        heads: int | None = None,
    ) -> Float[Array, "*batch heads T S"]:
        """The additive mask: 0 where visible, and the dtype's lowest finite value elsewhere."""
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"dtype must be a float dtype, got {jnp.dtype(dtype)}.")
        shape = evaluated_at(self, "to_bias", T, S, batch, heads).shape
        nbytes = math.prod(shape) * jax.dtypes.canonicalize_dtype(dtype).itemsize
        require_room(f"An additive mask of shape {shape}", nbytes, _PASS_THE_MASK)
        return _additive(self, self.to_array(T, S, batch=batch, heads=heads), jnp.dtype(dtype))

    def pack(
        self, T: int, S: int, *, batch: Batch | None = None, heads: int | None = None
    ) -> "PackedMask":
        """`to_array` at one bit a pair, made without the dense array.

        A `from_fn` mask that reads `b` or `h` must be given `batch` or `heads`.
        """
        sizes = evaluated_at(self, "pack", T, S, batch, heads)
        words = math.prod(sizes.shape[:-1]) * tile_count(sizes.kv_len, bits.WORD)
        require_room(f"pack of shape {sizes.shape}", 4 * words, _PASS_THE_MASK)
        return METHODS.pack(self, sizes, batch is None and sizes.batch == 1)

    def plan(
        self, T: int, S: int, *, batch: Batch | None = None, heads: int | None = None
    ) -> "Plan":
        """Does the tile work for `T` queries and `S` keys once, for many layers to share.

        A `from_fn` mask that reads `b` or `h` needs `batch` and `heads` too. Used at other ones,
        it is still right, but is planned again in every call.
        """
        return METHODS.plan(self, T, S, batch, heads)

    def plot(
        self,
        T: int,
        S: int,
        *,
        sequence: int = 0,
        head: int = 0,
        tile: int | tuple[int, int] = 128,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Draws the visible pairs, and the tiles that the planner finds full, partial or skipped.

        It needs matplotlib, and a mask that is not traced. Where a pixel covers many pairs, one
        visible pair is enough to colour it.

        Args:
            T: The number of queries.
            S: The number of keys.
            sequence: Which sequence to draw, as an index into the flattened batch.
            head: Which head to draw.
            tile: The side of a tile, or `(queries, keys)`. `explain` gives a call's `tile_shape`.
            ax: Where to draw; `ax.legend()` then names the colours. By default a new figure, which
                has a legend.

        Returns:
            The axes drawn on.
        """
        return METHODS.plot(self, METHODS.request(self, T, S, sequence, head, tile), ax)

    def show(
        self, T: int, S: int, *, sequence: int = 0, head: int = 0, tile: int | tuple[int, int] = 128
    ) -> "Text":
        """`plot`'s picture as text, in a grid of at most 32 x 32 cells.

        It appears once, whether the call stands alone or its result is printed. `str` of the
        result gives the text, and prints nothing.

        >>> import jaxmask as jm
        >>> jm.causal().show(4, 6, tile=2)
        causal()
        4 queries down, 6 keys across
        ┌────────────┐
        │████▒▒·     │
        │████▒▒▒▒    │
        │████████▒▒· │
        │████████▒▒▒▒│
        └────────────┘
        ██ full tile   ▒▒ partial: visible   · partial: hidden   (blank) skipped
        tiles of 2 x 2: 3 full, 2 partial, 1 skipped
        """
        return METHODS.show(self, METHODS.request(self, T, S, sequence, head, tile))


@functools.partial(jax.jit, static_argnames="sizes")
def _dense(mask: Mask, sizes: Sizes) -> Bool[Array, "*batch heads T S"]:
    visible = dense(mask._term(MaskContext.of(sizes)), *sizes[2:])
    return mask._none_if_unsound(sizes.unflatten(visible))


@functools.partial(jax.jit, static_argnames="dtype")
def _additive(mask: Mask, visible: Bool[Array, "*pairs"], dtype: DTypeLike) -> Array:
    zero = jnp.zeros((), dtype)
    return mask._nan_if_unsound(jnp.where(visible, zero, jnp.finfo(zero.dtype).min), -2, -1)

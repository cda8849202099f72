"""Makes the parameters that an option closes over part of the module that has the option.

An NNX transform copies a module's variables, but a function goes on referring to the old ones: it
would get no gradient and stale values. So `held` puts them into the module's state, and
`all_opened` gives the function back with the module's current ones in their place.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxmask._src.api.plan import Plan
from jaxmask._src.core.arrays import accumulator_dtype
from jaxmask._src.core.pytree import pytree
from jaxmask._src.masks.arguments import Soundness
from jaxmask._src.masks.base import Mask, Reach
from jaxmask._src.masks.combinations import Positioned
from jaxmask._src.masks.context import MaskContext
from jaxmask._src.masks.selection import Selection
from jaxmask._src.terms.terms import Term
from jaxmask._src.tracing import references


def is_nnx(x: Any, *kinds: str) -> bool:
    """False if NNX is not loaded, or has no classes of these names."""
    return any(isinstance(x, getattr(sys.modules.get("flax.nnx"), kind, ())) for kind in kinds)


def has_state(option: Any) -> bool:
    """Whether an option, as `held` gives it, must be data in an NNX module."""
    return _holds(option, lambda x: isinstance(x, Closure) or is_nnx(x, "Variable", "Pytree"))


def _holds(tree: Any, is_sought: Callable[[Any], bool]) -> bool:
    return any(map(is_sought, jax.tree.leaves(tree, is_leaf=is_sought)))


def held(option: Any) -> Any:
    """The option in the form that a module keeps, which is itself unless it refers to variables."""
    if isinstance(option, Mask):
        return _map_parts(option, Remade.of, lambda x: isinstance(x, Mask) and "_remake" in vars(x))
    if not callable(option) or is_nnx(option, "Variable", "Pytree") or isinstance(option, Closure):
        return option
    return Closure(option) if references.find(option) else option


def all_opened(options: dict[str, Any]) -> dict[str, Any]:
    """The options in the form that `attention` takes."""
    return {name: _opened(name, option) for name, option in options.items()}


def _opened(name: str, option: Any) -> Any:
    if references.is_variable(option):
        return option[...]
    if isinstance(option, Mask):
        return _map_parts(option, Remade.current, lambda x: isinstance(x, Remade))
    if isinstance(option, Closure):
        return option.opened(name)
    if callable(option) and not is_nnx(option, "Pytree"):
        _require_no_variables(name, option)
    return option


class _Source:
    """A function, and the variables that it referred to when it was flattened."""

    def __init__(self, function: Any) -> None:
        self.function, self.variables = function, references.variables(function)

    def _identity(self) -> tuple[Any, ...]:
        return id(self.function), *((path, id(x)) for path, x in self.variables.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Source) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __deepcopy__(self, memo: Any) -> "_Source":
        return self  # Only its structure is read. A bound method would copy the whole model.

    def names(self) -> list[str]:
        """In the state, each variable has the name that the code has for it."""
        names: list[str] = []
        for path in self.variables:
            name = next((key for _, key in reversed(path) if isinstance(key, str)), "argument")
            names.append(f"{name}_{len(names)}" if name in names else name)
        return names


@jax.tree_util.register_pytree_with_keys_class
class Closure(references.Holder):
    """A function as a pytree of its variables.

    They are looked up whenever it is flattened, as Python looks names up in every call. Only a
    copy that has other variables keeps its own.
    """

    def __init__(self, function: Any, own: tuple[_Source, list[Any]] | None = None) -> None:
        self.function, self._own = function, own

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.opened("The function")(*args, **kwargs)

    def opened(self, name: str) -> Any:
        source, variables = self._contents()
        new = dict(zip(source.variables, variables, strict=True))
        # Whatever a copy without them still refers to cannot be replaced.
        _require_no_variables(
            name, references.replaced(self.function, dict.fromkeys(new, references.UNSET)), self
        )
        return references.replaced(self.function, new)

    def _contents(self) -> tuple[_Source, list[Any]]:
        if self._own is not None:
            return self._own
        source = _Source(self.function)
        return source, list(source.variables.values())

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], _Source]:
        source, variables = self._contents()
        keys = map(jax.tree_util.GetAttrKey, source.names())
        return list(zip(keys, variables, strict=True)), source

    @classmethod
    def tree_unflatten(cls, source: _Source, variables: Any) -> "Closure":
        is_same = all(a is b for a, b in zip(variables, source.variables.values(), strict=True))
        return cls(source.function, None if is_same else (source, list(variables)))

    def __repr__(self) -> str:
        function = getattr(self.function, "func", self.function)  # Inside a partial.
        name = getattr(function, "__qualname__", type(function).__name__)
        return f"<{name}, with {', '.join(self._contents()[0].names()) or 'no variables'}>"


@pytree
class Remade(Mask):
    """In a module's mask, stands for a part that was made from variables."""

    make: Closure
    inner: tuple[Mask, ...]  # The mask that `make` is a method of, if any.

    @classmethod
    def of(cls, mask: Mask) -> "Remade":
        inner = (held(mask.mask),) if isinstance(mask, Positioned) else ()
        return cls(Closure(vars(mask)["_remake"]), inner)

    def current(self) -> Mask:
        return self.make.opened("mask")(*(_opened("mask", part) for part in self.inner))

    # A layer calls `current` once. These serve those who take the mask out of it.
    def _parts(self) -> list[Mask]:
        return [self.current()]

    def _term(self, context: MaskContext) -> Term:
        return self.current()._term(context)

    def _shapes(self) -> Iterator[tuple[int, ...]]:
        return self.current()._shapes()

    def _select(self, selection: Selection) -> Mask:
        return self.current()._select(selection)

    def _reach(self, first: int) -> Reach:
        return self.current()._reach(first)

    def _soundness(self) -> Soundness | None:
        return self.current()._soundness()

    def __repr__(self) -> str:
        return repr(self.make)


def _map_parts(mask: Mask, convert: Callable[[Any], Mask], is_part: Callable[[Any], bool]) -> Mask:
    def converted(x: Any) -> Any:
        if isinstance(x, Plan):  # Its tiles are those of the old values.
            return _map_parts(x._mask, convert, is_part) if _holds(x, is_part) else x
        return convert(x) if is_part(x) else x

    if not _holds(mask, is_part):
        return mask
    return jax.tree.map(converted, mask, is_leaf=lambda x: isinstance(x, Plan) or is_part(x))


def _require_no_variables(name: str, function: Any, holder: Closure | None = None) -> None:
    for path, x in references.find(function, holder and holder.function).items():
        if x is references.UNSET:
            continue
        where = ".".join(key for _, key in path if isinstance(key, str)) or "self"
        if x is references.ENCLOSING:
            raise TypeError(
                f"{name} uses `{where}` as a whole, and that module holds this layer: expected it "
                f"to read the attributes that it needs by name, as in `{where}.gain`."
            )
        raise TypeError(
            f"{name} refers to the {type(x).__name__} `{where}`, which the layer cannot make part "
            "of its state, so it would neither train nor stay current. Expected a closure, a "
            "partial, a method or an nnx.Module that has it when the layer is made, with no "
            "jax.jit or other wrapper in between."
        )


def make_linen_parameters(module: Any, score_fn: Any, dtype: DTypeLike) -> None:
    """Calls `score_fn` during `init`: parameters made in its own trace would leak as tracers."""
    if not (callable(score_fn) and module.is_initializing()):
        return
    from flax import errors  # Loaded by now, as a module was passed.

    def count_after_a_call() -> int:
        with contextlib.suppress(IndexError):  # Its tables may be empty.
            score_fn(jnp.zeros((), accumulator_dtype(dtype)), *[jnp.zeros((), jnp.int32)] * 4)
        return len(jax.tree.leaves(module.variables.get("params")))

    first = count_after_a_call()
    with contextlib.suppress(errors.NameInUseError):
        if count_after_a_call() == first:
            return
    raise TypeError(
        "score_fn makes a new parameter or module in every call: expected it to use those that "
        "are made outside it, or to be a module itself."
    )

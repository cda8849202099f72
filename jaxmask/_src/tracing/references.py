"""Finds the NNX variables that a function refers to, and copies it with others in their place.

It follows closures, defaults, globals, partials, bound methods, containers and attributes. Where
the code only reads attributes of an object, as in `self.gain`, it follows just those.
"""

import copy
import dis
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Hashable, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np

Step: TypeAlias = tuple[str, Hashable]  # A kind of reference, and its name or index.
Path: TypeAlias = tuple[Step, ...]
# The chains of attributes that code reads from an object. An empty one is the whole object.
Uses: TypeAlias = frozenset[tuple[str, ...]]

_WHOLE: Uses = frozenset([()])
_LIBRARIES = {*sys.stdlib_module_names, "flax", "jax", "jaxlib", "numpy"}
_ATOMS = str, bytes, int, float, types.NoneType, np.ndarray, np.generic, jax.Array
# What a name has before it is assigned, and what stands for a module around the function itself.
UNSET, ENCLOSING = object(), object()


class Holder:
    """Keeps the variables of `function` in a module's state. A search ends here."""

    function: Any


def find(function: Any, copy_of: Any = None) -> dict[Path, Any]:
    """The variables, and the modules that are used whole. It may give `UNSET` or `ENCLOSING`."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return {}
    barren, active = set(), set()

    def search(x: Any, uses: Uses) -> dict[Path, Any]:
        if x is UNSET or isinstance(x, nnx.Variable):
            return {(): x}
        if isinstance(x, Holder):
            return {(): ENCLOSING} if x.function is function or x.function is copy_of else {}
        if isinstance(x, _ATOMS) or (visit := (id(x), uses)) in barren or visit in active:
            return {}
        active.add(visit)
        found = {
            (step, *path): state
            for step, part, own in _parts(x, uses, is_module=isinstance(x, nnx.Pytree))
            for path, state in search(part, own).items()
        }
        active.remove(visit)
        if not found:
            barren.add(visit)
        elif isinstance(x, nnx.Pytree) and () in uses:
            if any(state is ENCLOSING for state in found.values()):
                return {(): ENCLOSING}
            return {(): x}
        return found

    return search(function, _WHOLE)


def variables(function: Any) -> dict[Path, Any]:
    """What `find` gives that a module can hold."""
    return {path: x for path, x in find(function).items() if x is not UNSET and x is not ENCLOSING}


def is_variable(x: Any) -> bool:
    return (nnx := sys.modules.get("flax.nnx")) is not None and isinstance(x, nnx.Variable)


def replaced(x: Any, new: dict[Path, Any]) -> Any:
    """A copy with `new` at these paths. What cannot be copied stays as it is."""
    if not new or () in new:
        return new.get((), x)
    steps = dict.fromkeys(path[0] for path in new)
    below = {step: {p[1:]: state for p, state in new.items() if p[0] == step} for step in steps}

    def part(kind: str, name: Hashable, old: Any) -> Any:
        return replaced(old, below.get((kind, name), {}))

    def items(kind: str, old: Any) -> dict[Any, Any]:
        return {name: part(kind, name, item) for name, item in _items(old)}

    if isinstance(x, types.FunctionType):
        cells = (
            types.CellType(part("cell", name, _contents(cell))) if ("cell", name) in below else cell
            for name, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True)
        )
        read = [str(name) for kind, name in below if kind == "global"]
        names = {name: part("global", name, x.__globals__.get(name)) for name in read}
        defaults = items("default", _defaults(x))
        positional = tuple(defaults.values())[: len(x.__defaults__ or ())]
        scope = x.__globals__ | names if names else x.__globals__
        made = types.FunctionType(x.__code__, scope, x.__name__, positional, tuple(cells))
        made.__kwdefaults__ = {name: defaults[name] for name in x.__kwdefaults__ or ()}
        return made
    if isinstance(x, types.MethodType):
        return types.MethodType(part("func", 0, x.__func__), part("self", 0, x.__self__))
    if isinstance(x, functools.partial):
        args = items("item", x.args).values()
        return functools.partial(part("func", 0, x.func), *args, **items("item", x.keywords))
    if isinstance(x, tuple | list):
        return getattr(type(x), "_make", type(x))(items("item", x).values())
    if isinstance(x, dict):
        (made := copy.copy(x)).update(items("item", x))
        return made
    if not _may_copy(x):
        return x
    made = copy.copy(x)
    for kind, name in below:
        if kind == "attribute":
            object.__setattr__(made, str(name), part(kind, name, getattr(x, str(name), None)))
    return made


def _may_copy(x: Any) -> bool:
    """A library's wrapper, such as `jax.jit`'s, may keep a function where no attribute shows it."""
    nnx = sys.modules["flax.nnx"]
    if isinstance(x, (types.SimpleNamespace, nnx.Pytree, nnx.State)):
        return True
    return not (isinstance(x, type | types.ModuleType) or _is_library(type(x).__module__))


def _parts(x: Any, uses: Uses, *, is_module: bool) -> Iterator[tuple[Step, Any, Uses]]:
    """What `x` refers to, and how each is used."""
    if isinstance(x, types.FunctionType):
        cells = zip(x.__code__.co_freevars, map(_contents, x.__closure__ or ()), strict=True)
        # An installed package's globals are many, and none is a parameter.
        is_installed = "site-packages" in x.__code__.co_filename
        is_own = not (is_installed or _is_library(x.__globals__.get("__name__"), "jaxmask"))
        names = (name for name in _globals(x.__code__) if is_own and name not in x.__builtins__)
        scope = ((name, x.__globals__.get(name, UNSET)) for name in names)
        for kind, pairs in (("cell", cells), ("default", _items(_defaults(x))), ("global", scope)):
            yield from (((kind, name), part, _uses(x.__code__, name)) for name, part in pairs)
    elif isinstance(x, types.MethodType):
        yield ("func", 0), x.__func__, _WHOLE
        yield ("self", 0), x.__self__, _uses_of_argument(x.__func__, 0)
    elif isinstance(x, functools.partial):
        yield ("func", 0), x.func, _WHOLE
        for name, part in (*_items(x.args), *_items(x.keywords)):
            yield ("item", name), part, _uses_of_argument(x.func, name)
    elif isinstance(x, tuple | list | dict):
        yield from ((("item", name), part, _WHOLE) for name, part in _items(x))
    elif not (isinstance(x, types.ModuleType) and _is_library(x.__name__, "jaxmask")):
        yield from _attributes(x, uses, is_module=is_module)


def _attributes(x: Any, uses: Uses, *, is_module: bool) -> Iterator[tuple[Step, Any, Uses]]:
    read: dict[str, set[tuple[str, ...]]] = {}
    chains, is_namespace = list(uses), isinstance(x, type | types.ModuleType)
    while chains:
        if not (chain := chains.pop()):
            own = () if is_namespace else (*getattr(x, "__dict__", ()), *_slots(x), "__call__")
            chains += [(name,) for name in own if inspect.getattr_static(x, name, None) is not None]
            continue
        name, is_new = chain[0], chain[0] not in read
        read.setdefault(name, set()).add(chain[1:])
        if is_new and not is_namespace and (method := _method(x, name)):
            chains += _uses_of_argument(method, 0)
    for name, rest in sorted(read.items()):
        if not is_namespace and (method := _method(x, name)):
            yield ("method", name), method, _WHOLE
        elif name in _slots(x):
            yield ("attribute", name), getattr(x, name, None), frozenset(rest)
        else:  # A module's attribute may yet be assigned, later in its `__init__`.
            part = inspect.getattr_static(x, name, UNSET if is_module else None)
            yield ("attribute", name), part, frozenset(rest)


def _method(x: Any, name: str) -> types.FunctionType | None:
    """The function behind a method or a property."""
    member = inspect.getattr_static(x, name, None)
    if member is not inspect.getattr_static(type(x), name, UNSET):
        return None
    member = member.fget if isinstance(member, property) else member
    return member if isinstance(member, types.FunctionType) else None


def _slots(x: Any) -> list[str]:
    names = (name for kind in type(x).__mro__ for name in vars(kind).get("__slots__", ()))
    return [name for name in names if not name.startswith("__")]


def _items(x: Any) -> Any:
    return x.items() if isinstance(x, dict) else enumerate(x)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNSET


def _defaults(function: types.FunctionType) -> dict[str, Any]:
    code, values = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(values) : code.co_argcount]
    return dict(zip(names, values, strict=False)) | (function.__kwdefaults__ or {})


def _is_library(module: Any, *more: str) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES.union(more)


def _uses_of_argument(function: Any, which: int | str) -> Uses:
    if not isinstance(function, types.FunctionType):
        return _WHOLE
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]
    named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    name = dict(enumerate(positional)).get(which) if isinstance(which, int) else which
    return _uses(code, name) if name in named and "super" not in code.co_names else _WHOLE


@functools.lru_cache(1024)
def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    """Those of the functions inside it too."""

    def is_noise(step: dis.Instruction) -> bool:
        # From Python 3.13 on, this hands a cell to an inner function, and reads nothing.
        is_cell = "LOAD_FAST" in step.opname and step.argval in code.co_cellvars + code.co_freevars
        return is_cell or step.opname == "EXTENDED_ARG"

    own = itertools.filterfalse(is_noise, dis.get_instructions(code))
    inner = (_instructions(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return [*own, *itertools.chain(*inner)]


@functools.lru_cache(1024)
def _globals(code: types.CodeType) -> list[str]:
    return sorted({step.argval for step in _instructions(code) if step.opname == "LOAD_GLOBAL"})


@functools.lru_cache(4096)
def _uses(code: types.CodeType, name: str) -> Uses:
    def is_attribute(step: dis.Instruction) -> bool:
        return step.opname in ("LOAD_ATTR", "LOAD_METHOD")

    steps, chains = _instructions(code), set()
    for n, step in enumerate(steps):
        if not any(kind in step.opname for kind in ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")):
            continue
        *earlier, last = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if name in earlier:  # Python 3.13 loads two names at once.
            chains.add(())
        if name == last:
            chains.add(tuple(x.argval for x in itertools.takewhile(is_attribute, steps[n + 1 :])))
    return frozenset(chains)

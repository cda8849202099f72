"""`python -m docs.make_api`: writes docs/api.md from the docstrings."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jaxmask as jm

PAGE = Path(__file__).with_name("api.md")
_MODULES = jm, jm.nnx, jm.linen, jm.tiling
_OPERATORS = "__call__", "__getitem__", "__iter__", "__len__"
# Users get these from a function. Their constructors are private.
_NEVER_CONSTRUCTED = jm.Cache, jm.Explanation, jm.KVCache, jm.PagedKVCache, jm.Mask, jm.Plan
_HEAD = """# API reference

`python -m docs.make_api` writes this page from the docstrings. `T` counts queries and `S` keys; `p`
is a query's position and `r` a key's. The examples assume these imports:

```python
import jax
import jax.numpy as jnp
from flax import nnx

from jaxmask import *
from jaxmask.linen import MultiHeadDotProductAttention
from jaxmask.nnx import MultiHeadAttention, edit_caches
from jaxmask.tiling import Layout, Traversal
```"""


class Entry(NamedTuple):
    name: str
    parameters: list[str] | None  # None for what is not called.
    docstring: str
    is_member: bool = False


def entries() -> Iterator[Entry]:
    """All public names, with the members that each class does not inherit."""
    for module in _MODULES:
        for name in sorted(module.__all__, key=str.swapcase):  # Functions first.
            thing, name = (
                getattr(module, name),
                f"{module.__name__}.{name}".removeprefix("jaxmask."),
            )
            if inspect.ismodule(thing):
                continue
            yield Entry(name, _parameters(thing), inspect.cleandoc(thing.__doc__ or ""))
            if inspect.isclass(thing):
                yield from _members(name, thing)


def _members(owner: str, cls: type) -> Iterator[Entry]:
    for name, member in vars(cls).items():
        is_property = isinstance(member, property)
        function = member.fget if is_property else getattr(member, "__func__", member)
        is_public = name in _OPERATORS or not name.startswith(("_", "tree_"))
        if is_public and inspect.isfunction(function) and function.__module__.startswith("jaxmask"):
            parameters = None if is_property else _parameters(function)
            docstring = inspect.cleandoc(function.__doc__ or "")
            yield Entry(f"{owner}.{name}", parameters, docstring, is_member=True)


def _parameters(thing: Any) -> list[str] | None:
    if thing in _NEVER_CONSTRUCTED:
        return None
    signature = inspect.signature(thing.__init__ if inspect.isclass(thing) else thing)
    given = [p for p in signature.parameters.values() if p.name not in ("self", "cls")]
    if thing.__module__ == jm.linen.__name__ and inspect.isclass(thing):
        # Its other fields are Flax's, and change with Flax's version.
        inherited = inspect.signature(thing.__base__).parameters
        return ["...", *(_written(p) for p in given if p.name not in inherited)]
    written = list(map(_written, given))
    kinds = [p.kind for p in given]
    if inspect.Parameter.KEYWORD_ONLY in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
        written.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
    return written


def _written(parameter: inspect.Parameter) -> str:
    default = parameter.default
    if default is parameter.empty:
        return str(parameter.replace(annotation=parameter.empty))
    return f"{parameter.name}={getattr(default, '__name__', None) or repr(default)}"


def _call(entry: Entry) -> str:
    lines = [f"{entry.name}("]
    for parameter in entry.parameters or ():
        if len(lines[-1]) + len(parameter) > 98:
            lines.append("    ")
        lines[-1] += f"{parameter}, "
    return "\n".join(line.rstrip() for line in lines).removesuffix(",") + ")"


def _section(entry: Entry) -> Iterator[str]:
    yield f"{'###' if entry.is_member else '##'} `{entry.name}`"
    if entry.parameters is not None:
        yield f"```text\n{_call(entry)}\n```"
    for text in re.split(r"^(>>>.*?)(?:\n\n|\Z)", entry.docstring, flags=re.DOTALL | re.MULTILINE):
        yield from [f"```pycon\n{text}\n```"] if text.startswith(">>>") else _prose(text)


def _prose(text: str) -> Iterator[str]:
    import griffe  # Those who want only `entries` can do without it.

    for part in griffe.Docstring(text).parse("google", warnings=False):
        if part.kind == "text":
            yield part.value
        elif part.kind == "returns":
            yield from (f"Returns: {item.description}" for item in part.value)
        elif part.kind == "raises":
            yield from (f"Raises `{item.annotation}`: {item.description}" for item in part.value)
        else:
            heading = "Attribute" if part.kind == "attributes" else "Argument"
            rows = (f"| `{item.name}` | {_in_a_cell(item.description)} |" for item in part.value)
            yield "\n".join([f"| {heading} | Meaning |", "|---|---|", *rows])


def _in_a_cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")


def page() -> str:
    found = [entry for entry in entries() if entry.docstring or not entry.is_member]
    names = (entry.name for entry in found if not entry.is_member)
    index = ",\n".join(f"[`{name}`](#{name.replace('.', '').lower()})" for name in names)
    sections = (part for entry in found for part in _section(entry))
    return "\n\n".join([_HEAD, index, *filter(None, sections)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

"""Settings for the example and the benchmark: TOML files that pydantic checks."""

import contextlib
import dataclasses
import difflib
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

import pydantic
from pydantic import Field

Schema = TypeVar("Schema")

# Strict, so that "2" and true are not numbers. TOML has 64 bits, which its parser does not enforce.
Integer = Annotated[int, Field(strict=True, lt=2**63)]
Count = Annotated[Integer, Field(gt=0)]
Positive = Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False)]
Flag = pydantic.StrictBool

NO_OTHER_KEYS = pydantic.ConfigDict(extra="forbid")

# Where pydantic names a type of Python's, and not of TOML's.
_EXPECTED = {"tuple_type": "should be a list", "dataclass_type": "should be a table"}


class ConfigError(ValueError):
    """A setting that cannot be used."""


def read(schema: type[Schema], path: Path) -> Schema:
    """The file at `path` as the dataclass `schema`, whose fields say what each key holds."""
    try:
        with checking(schema):
            table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            return pydantic.TypeAdapter(schema).validate_python(table)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"{path} is not in UTF-8, as TOML must be: see byte {error.start}. Save it as UTF-8."
        ) from None
    except ValueError as error:  # Ours, or the parser's.
        raise ConfigError(f"{path}: {error}") from None


@contextlib.contextmanager
def checking(schema: type) -> Iterator[None]:
    """Turns what pydantic finds in making a `schema` into a `ConfigError`, a line for each key."""
    try:
        yield
    except pydantic.ValidationError as error:
        raise ConfigError("\n".join(_sentence(schema, e) for e in error.errors())) from None


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ConfigError(message)


def _sentence(schema: Any, error: Mapping[str, Any]) -> str:
    kind, place = error["type"], error["loc"]
    key = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in place).removeprefix(".")
    if kind == "value_error":  # From `__post_init__`, whose messages start with a key of the table.
        return f"{key}.{error['ctx']['error']}".removeprefix(".")
    if kind == "missing":
        return f"{key} is missing."
    if kind == "unexpected_keyword_argument":
        for part in place[:-1]:
            schema = get_args(schema)[0] if isinstance(part, int) else _fields(schema)[part]
        keys = list(_fields(schema))
        close = difflib.get_close_matches(place[-1], keys, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(keys)}."
        return f"unknown key {key}. {hint}"
    expected = _EXPECTED.get(kind, error["msg"].removeprefix("Input "))
    return f"{key} {expected}, got {error['input']!r}."


def _fields(schema: Any) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(schema)}

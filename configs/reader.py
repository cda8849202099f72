"""Reads a TOML file into dataclasses, naming any key that is unknown, missing or mistyped."""

import dataclasses
import difflib
import math
import tomllib
import types
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

Schema = TypeVar("Schema")

_KINDS = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}


class ConfigError(ValueError):
    """A setting that cannot be used."""


def read(schema: type[Schema], path: Path) -> Schema:
    """The file at `path` as the dataclass `schema`, whose fields say what each key holds."""
    try:
        return _table(schema, tomllib.loads(path.read_text(encoding="utf-8-sig")), "")
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"{path} is not in UTF-8, as TOML must be: see byte {error.start}. Save it as UTF-8."
        ) from None
    except ValueError as error:  # Ours, or the parser's.
        raise ConfigError(f"{path}: {error}") from None


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ConfigError(message)


def require_positive(settings: object, *names: str) -> None:
    """Checks fields that hold a number, a tuple of numbers or None."""
    for name in names:
        value = getattr(settings, name)
        numbers = value if isinstance(value, tuple) else () if value is None else (value,)
        is_usable = all(0 < n < math.inf for n in numbers)
        finite = " and finite" if math.inf in numbers else ""
        require(is_usable, f"{name} must be positive{finite}, got {value}.")


def _table(schema: Any, table: dict[str, Any], prefix: str) -> Any:
    fields = {field.name: field for field in dataclasses.fields(schema)}
    for key in table:
        if key not in fields:
            close = difflib.get_close_matches(key, fields, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(fields)}."
            raise ConfigError(f"unknown key {prefix}{key}. {hint}")
    for key, field in fields.items():
        require(
            key in table or field.default is not dataclasses.MISSING, f"{prefix}{key} is missing."
        )
    values = {key: _value(fields[key].type, value, prefix + key) for key, value in table.items()}
    try:
        return schema(**values)
    except ConfigError as error:  # From `__post_init__`, whose messages start with the key.
        raise ConfigError(f"{prefix}{error}") from None


def _value(kind: Any, value: Any, key: str) -> Any:
    origin, options = get_origin(kind), get_args(kind)
    if origin is types.UnionType:  # `X | None`. TOML has no null: such a key is left out.
        return _value(options[0], value, key)
    if origin is Literal:
        require(value in options, f"{key} must be one of {options}, got {value!r}.")
        return value
    if origin is tuple:
        require(isinstance(value, list), f"{key} must be a list, got {value!r}.")
        return tuple(_value(options[0], item, f"{key}[{i}]") for i, item in enumerate(value))
    if dataclasses.is_dataclass(kind):
        require(isinstance(value, dict), f"{key} must be a table, got {value!r}.")
        return _table(kind, value, f"{key}.")
    fits = type(value) is kind or (kind is float and type(value) is int)
    require(fits, f"{key} must be {_KINDS[kind]}, got {value!r}.")
    # TOML's own limit, which its parser does not enforce.
    require(type(value) is not int or abs(value) < 2**63, f"{key} must fit 64 bits, got {value}.")
    return kind(value)

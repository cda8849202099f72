"""Writes a mask as the code that makes it."""

from typing import Any

# How tightly the outermost operation of a mask's repr binds, as in Python.
OR, AND, NOT, CALL = range(4)


def call_repr(function: str, *args: Any, **kwargs: Any) -> str:
    """Writes a call, with arrays as their shapes and without the options that are None."""

    def show(value: Any) -> str:
        return f"<array {value.shape}>" if hasattr(value, "shape") else repr(value)

    options = (f"{name}={show(value)}" for name, value in kwargs.items() if value is not None)
    return f"{function}({', '.join([*map(show, args), *options])})"


def method_repr(mask: Any, method: str, *args: Any, **kwargs: Any) -> str:
    return call_repr(f"{operand(mask, CALL)}.{method}", *args, **kwargs)


def operand(mask: Any, precedence: int) -> str:
    return f"({mask!r})" if mask._precedence < precedence else repr(mask)

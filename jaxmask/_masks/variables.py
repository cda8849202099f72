"""Lets a layer make a mask again from the current values of the NNX variables that it read."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from jaxmask import _references as references

_Arguments = ParamSpec("_Arguments")
_Mask = TypeVar("_Mask")


def follows_variables(make: Callable[_Arguments, _Mask]) -> Callable[_Arguments, _Mask]:
    """A mask made from variables gets `_remake`, which is the call without a method's `self`."""
    signature = inspect.signature(make)

    @functools.wraps(make)
    def remembering(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Mask:
        mask = make(*args, **kwargs)
        if any(map(_has_variables, (*args, *kwargs.values()))):
            named = signature.bind(*args, **kwargs).arguments
            named.pop("self", None)
            # It is no field, so that JAX's copies of the mask keep no old tracers.
            vars(mask)["_remake"] = functools.partial(make, **named)
        return mask

    return remembering


def _has_variables(argument: Any) -> bool:
    may_have = references.is_variable(argument) or callable(argument)
    return may_have and bool(references.variables(argument))

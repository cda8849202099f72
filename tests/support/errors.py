"""For calls that are refused at trace time."""

import jax
import pytest


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def assert_raises(action, error, *parts):
    with pytest.raises(error) as raised:
        action()
    for part in parts:
        assert part in str(raised.value)

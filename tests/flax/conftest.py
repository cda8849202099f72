import jax
import jax.numpy as jnp
import pytest


@pytest.fixture
def on_backend(implementation, dtype):
    """A module's options for each backend in turn, and the tolerance for its results."""
    is_exact = dtype == jnp.float32 and jax.default_backend() == "cpu"
    return {"implementation": implementation, "dtype": dtype}, 1e-4 if is_exact else 0.03

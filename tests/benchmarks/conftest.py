"""The benchmark's tests time nothing for real, so they compile and run as little as they can."""

import functools
import pickle

import jax
import pytest

import jaxmask as jm
from benchmarks import jobs, timing


@pytest.fixture(autouse=True)
def short_bursts_in_exact_float32(monkeypatch):
    monkeypatch.setattr(timing, "_BURST_SECONDS", 0)
    with jax.default_matmul_precision("highest"):  # A GPU would use tf32.
        yield


@pytest.fixture
def quick_backend(monkeypatch):
    attention = functools.partial(jm.attention, implementation="reference")
    monkeypatch.setattr(jm, "attention", attention)


@pytest.fixture
def no_processes(monkeypatch):
    """Runs jobs here, where JAX is imported already. They and their results are still pickled."""

    def copy(value):
        return pickle.loads(pickle.dumps(value))

    def run(work, *_):
        return map(copy, jobs.run_here(copy(work)))

    monkeypatch.setattr(jobs, "run", run)
    monkeypatch.setattr(jobs, "run_in_processes", run)
    # Jobs set these for their process.
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    has_cache = jax.config.jax_enable_compilation_cache
    yield
    jax.config.update("jax_enable_compilation_cache", has_cache)

"""Runs one suite on every backend, and reports how accurate each was."""

import os

import jax
import jax.numpy as jnp
import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.checks")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the slow tests too")
    parser.addoption(
        "--interpret",
        action="store_true",
        help="run the Pallas kernels in the interpreter, not on a GPU",
    )
    parser.addoption("--devices", type=int, help="simulate so many CPU devices")
    parser.addoption(
        "--compile",
        action="store_true",
        help="compile the kernels for an H100, with or without one",
    )


def pytest_configure(config):
    if config.option.devices:
        jax.config.update("jax_num_cpu_devices", config.option.devices)
    if config.option.interpret:
        # The interpreter's threads block inside XLA's pool, and deadlock if that is small.
        os.environ.setdefault("PJRT_NPROC", "32")
    config.addinivalue_line("markers", "not_interpreted: too much work for Pallas's interpreter")
    config.addinivalue_line("markers", "kernels_only: nothing new to the jnp backends")


def pytest_generate_tests(metafunc):
    if "implementation" in metafunc.fixturenames:
        where = pytest.mark.interpreter if metafunc.config.option.interpret else pytest.mark.gpu
        names = ["reference", "blockwise", pytest.param("pallas", marks=where)]
        metafunc.parametrize("implementation", names, indirect=True)


@pytest.fixture
def implementation(request):
    """Each backend's name in turn."""
    if request.param == "pallas" and request.config.option.interpret:
        from tests.kernels.interpreter import interpreted

        with interpreted():
            yield request.param
    else:
        yield request.param


@pytest.fixture
def dtype(implementation):
    """The dtype that the backend is made for."""
    return jnp.bfloat16 if implementation == "pallas" else jnp.float32


@pytest.fixture
def backend(implementation, dtype, record_property):
    """Each backend in turn, with the means to run it and to judge its results."""
    from tests.checks import Backend

    return Backend(implementation, dtype, record_property)


@pytest.fixture
def on_cpu():
    """For tests that run thousands of tiny operations, which a GPU is slow to compile."""
    is_available = "cpu" in (jax.config.jax_platforms or "cpu")
    with jax.default_device("cpu" if is_available else None):
        yield


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not _is_redundant(item)]
    for item in items:
        if reason := _reason_to_skip(item):
            item.add_marker(pytest.mark.skip(reason=reason))


def _is_redundant(item):
    is_marked = item.get_closest_marker("kernels_only")
    return is_marked and item.callspec.params["implementation"] != "pallas"


def _reason_to_skip(item):
    if item.get_closest_marker("slow") and not item.config.option.slow:
        return "needs --slow"
    if item.get_closest_marker("gpu"):
        device = jax.devices()[0]
        if getattr(device, "compute_capability", None) != "9.0":
            return f"needs a Hopper GPU, found {device.device_kind}"
        if jax.__version_info__ < (0, 11, 2):
            return f"the kernels need jax 0.11.2, found {jax.__version__}"
    if item.get_closest_marker("interpreter"):
        if not item.config.option.interpret:
            return "needs --interpret"
        if jax.__version_info__ < (0, 12, 1):
            return f"the interpreter needs jax 0.12.1, found {jax.__version__}"
        if item.get_closest_marker("not_interpreted"):
            return "too much work for the interpreter"
    return None


def pytest_terminal_summary(terminalreporter):
    """Prints the worst of what tests recorded as `<measure>[<backend>]`."""
    worst = {}
    for report in (*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")):
        for name, ratio in report.user_properties:
            if "error" in name:
                worst[name] = max(worst.get(name, (0, "")), (ratio, report.nodeid))
    if worst:
        terminalreporter.section(
            "worst 16-bit errors: relative, and as a ratio to dense attention's"
        )
        for name, (ratio, test) in sorted(worst.items()):
            terminalreporter.line(f"{name} = {ratio:.3g} in {test}")

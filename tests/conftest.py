"""Runs one suite on every backend, and reports how accurate each was."""

import contextlib
import gc
import importlib.util
import os

import chex
import jax
import jax.numpy as jnp
import pytest
from hypothesis import HealthCheck, Phase, settings

from tests.support import backends, compiling

pytest.register_assert_rewrite("tests.support.checks")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck]
)
settings.register_profile("unshrunk", settings.get_profile("seeded"), phases=[Phase.generate])
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the slow tests too")
    parser.addoption(
        "--interpret",
        action="store_true",
        help="run the Pallas kernels in the interpreter, not on a GPU",
    )
    parser.addoption(
        "--emulate",
        action="store_true",
        help="run the portable kernels' PTX in an emulator, not on a GPU",
    )
    parser.addoption("--devices", type=int, help="simulate so many CPU devices")
    parser.addoption(
        "--compile",
        action="store_true",
        help="compile the kernels for the card of JAXMASK_TEST_SM, by default an H100, without one",
    )


def pytest_configure(config):
    gc.set_threshold(50_000)  # Tracing makes many objects, and little garbage.
    if not config.option.compile:
        compiling.compile_everything_quickly()
    compiling.lower_kernels_quickly()
    if config.option.devices:
        jax.config.update("jax_num_cpu_devices", config.option.devices)
    if config.option.interpret:
        # The interpreter's threads block inside XLA's pool, and deadlock if that is small.
        os.environ.setdefault("PJRT_NPROC", "32")
    config.addinivalue_line("markers", "not_interpreted: too much work for Pallas's interpreter")
    config.addinivalue_line("markers", "not_emulated: too much work for the emulator")
    config.addinivalue_line("markers", "float32: the portable kernels, in their other dtype")
    config.addinivalue_line("markers", "kernels_only: nothing new to the jnp backends")
    config.addinivalue_line("markers", "tiled_only: nothing new to a dense backend")
    config.addinivalue_line("markers", "slow_without_kernels: slow, for the jnp backends alone")


def pytest_sessionfinish():
    gc.freeze()  # Else the exit spends seconds on searching JAX's caches for garbage.


def pytest_generate_tests(metafunc):
    if "implementation" in metafunc.fixturenames:
        names = [x for name in backends.names() for x in _parameters(name, metafunc.config.option)]
        metafunc.parametrize("implementation", names, indirect=True)


def _parameters(name, option):
    if not backends.needs_cuda(name):
        return [name]
    if not backends.is_portable(name):
        where = pytest.mark.interpreter if option.interpret else pytest.mark.gpu
        return [pytest.param(name, marks=where)]
    if not option.emulate and jax.default_backend() != "gpu":  # They would only be skipped.
        return []
    where = pytest.mark.emulator if option.emulate else pytest.mark.gpu
    in_float32 = pytest.param(name, marks=[where, pytest.mark.float32], id=f"{name}_float32")
    return [pytest.param(name, marks=where), in_float32]


@pytest.fixture
def always_tiled():
    with backends.always_tiled():
        yield


@pytest.fixture
def implementation(request, always_tiled):
    """Each backend's name in turn."""
    is_without_gpu = any(map(request.node.get_closest_marker, ("interpreter", "emulator")))
    with backends.without_gpu(request.param) if is_without_gpu else contextlib.nullcontext():
        yield request.param


@pytest.fixture
def dtype(implementation, request):
    """The dtype that the backend is made for."""
    is_float32 = request.node.get_closest_marker("float32")
    return jnp.float32 if is_float32 else backends.dtype_of(implementation)


@pytest.fixture
def backend(implementation, dtype, record_property):
    """Each backend in turn, with the means to run it and to judge its results."""
    from tests.support.checks import Backend

    return Backend(implementation, dtype, record_property)


@pytest.fixture(autouse=True)
def fresh_start(request):
    if request.path.parent.name in ("backends", "sharding"):
        request.getfixturevalue("always_tiled")
    chex.clear_trace_counter()  # It counts by a function's source, which a test's cases share.
    compiling.forget_programs_if_crowded()


@pytest.fixture
def on_cpu(request):
    """For tests that run thousands of tiny operations, which a GPU is slow to compile."""
    is_available = "cpu" in (jax.config.jax_platforms or "cpu")
    is_wanted = is_available and not request.node.get_closest_marker("gpu")
    with jax.default_device("cpu" if is_wanted else None):
        yield


@pytest.fixture
def full_precision(on_cpu):
    with jax.default_matmul_precision("highest"):
        yield


@pytest.hookimpl(tryfirst=True)  # `-m` must see the marks.
def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not _is_redundant(item)]
    for item in items:
        is_marked = item.get_closest_marker("slow_without_kernels")
        if is_marked and not backends.needs_cuda(_backend_of(item)):
            item.add_marker(pytest.mark.slow)
        if reason := _reason_to_skip(item):
            item.add_marker(pytest.mark.skip(reason=reason))


def _is_redundant(item):
    if item.get_closest_marker("kernels_only"):
        return not backends.needs_cuda(_backend_of(item))
    return item.get_closest_marker("tiled_only") and backends.is_dense(_backend_of(item))


def _backend_of(item):
    return item.callspec.params.get("implementation") if hasattr(item, "callspec") else None


def _reason_to_skip(item):
    option, is_marked = item.config.option, item.get_closest_marker
    flags = {
        "slow": "slow",
        "compile": "compile",
        "interpreter": "interpret",
        "emulator": "emulate",
    }
    for marker, flag in flags.items():
        if is_marked(marker) and not getattr(option, flag):
            return f"needs --{flag}"
    if (is_marked("compile") or is_marked("emulator")) and not _can_compile_for_cuda():
        return "needs jax 0.11.2 with jax-cuda13-plugin"
    if is_marked("emulator") and is_marked("not_emulated"):
        return "too much work for the emulator"
    if is_marked("interpreter"):
        if jax.__version_info__ < (0, 12, 1):
            return f"the interpreter needs jax 0.12.1, found {jax.__version__}"
        if is_marked("not_interpreted"):
            return "too much work for the interpreter"
    if (name := _backend_of(item)) in backends.names():
        return backends.why_not(name, has_gpu=bool(is_marked("gpu")))
    if is_marked("gpu"):
        return backends.why_not("pallas_mma", has_gpu=True)
    return None


def _can_compile_for_cuda():
    return importlib.util.find_spec("jax_cuda13_plugin") and jax.__version_info__ >= (0, 11, 2)


def pytest_terminal_summary(terminalreporter):
    """Prints the worst of what tests recorded as `<measure>[<backend>]`."""
    worst = {}
    for report in (*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")):
        for name, ratio in report.user_properties:
            if "error" in name:
                worst[name] = max(worst.get(name, (0, "")), (ratio, report.nodeid))
    if worst:
        terminalreporter.section("worst errors: relative, and as a ratio to dense attention's")
        for name, (ratio, test) in sorted(worst.items()):
            terminalreporter.line(f"{name} = {ratio:.3g} in {test}")

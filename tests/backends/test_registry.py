"""Which backend runs when none is named, on devices real and pretended."""

import re
import subprocess
import sys
import warnings
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from jaxmask._src.backends import registry
from jaxmask._src.planning.block_list import TileShape
from tests.backends.toy import Toy
from tests.support.checks import Backend
from tests.support.rules import causal
from tests.support.score_mods import NOT_FUSED, every_option


@pytest.fixture
def pretend(monkeypatch, request):
    """Fakes the device and the version of jax. Each test's device has a name of its own."""

    def pretend(platform, compute_capability=None, jax_version=(0, 11, 2)):
        device = SimpleNamespace(
            platform=platform, compute_capability=compute_capability, device_kind=request.node.name
        )
        monkeypatch.setattr("jaxmask._src.core.device.default_device", lambda: device)
        monkeypatch.setattr("jaxmask._src.backends.gpu.sm80.backend.default_device", lambda: device)
        monkeypatch.setattr(jax, "__version_info__", jax_version)

    return pretend


def operands(dtype="bfloat16", dim=64, value_dim=64):
    return [jax.ShapeDtypeStruct((1, 8, 2, n), dtype) for n in (dim, dim, value_dim)]


def trace_attention(*operands, **options):
    return jax.eval_shape(lambda *qkv: jm.attention(*qkv, **options), *operands)


def explain(*operands, **options):
    """Without counting tiles, which a traced mask prevents."""
    reports = []
    jax.eval_shape(lambda n: reports.append(jm.explain(*operands, jm.prefix(n), **options)), 1)
    return reports[0]


HOPPER = "gpu", "9.0"
PORTABLE = {"implementation": "pallas_mma"}
# Why no kernels run by default, and why Hopper's cannot.
OBSTACLES = {
    "float32": (HOPPER, {"dtype": "float32"}, "pallas_mma", "got float32"),
    "wide_heads": (HOPPER, {"dim": 257}, *["at most 256, got 257"] * 2),
    "wide_values": (HOPPER, {"value_dim": 512}, *["at most 256, got 512"] * 2),
    "old_jax": ((*HOPPER, (0, 10, 2)), {}, "pip install -U 'jax>=0.11.2'", "jax 0.11.2"),
    "turing": (("gpu", "7.5"), {}, "from Ampere on", "Hopper"),
    "amd": (("gpu", "gfx942"), {}, "NVIDIA", "Hopper"),
    "ampere": (("gpu", "8.0"), {}, "pallas_mma", "Hopper"),
    "blackwell": (("gpu", "10.0"), {}, "pallas_mma", "Hopper"),
}


@pytest.mark.parametrize("sizes", [{}, {"dtype": "float16"}, {"dim": 19}, {"dim": 256}], ids=str)
@pytest.mark.parametrize("x64", [False, True])
def test_hopper_gets_the_kernels(pretend, sizes, x64):
    pretend(*HOPPER)
    with jax.enable_x64(x64):
        assert explain(*operands(**sizes)).implementation == "pallas"


@pytest.mark.parametrize("name", OBSTACLES)
def test_what_the_kernels_cannot_serve_runs_blockwise(pretend, name):
    device, sizes, reason, _ = OBSTACLES[name]
    pretend(*device)
    report = explain(*operands(**sizes))
    assert report.implementation == "blockwise"
    assert reason in report.reason


@pytest.mark.parametrize("name", OBSTACLES)
def test_kernels_asked_for_by_name_say_why_they_cannot_serve(pretend, name):
    device, sizes, _, reason = OBSTACLES[name]
    pretend(*device)
    with pytest.raises(ValueError, match=f"pallas.*{reason}"):
        trace_attention(*operands(**sizes), implementation="pallas")


@pytest.mark.parametrize("capability", ["8.0", "8.6", "8.9", "9.0", "10.0", "12.0", "13.1"])
def test_the_portable_kernels_serve_every_card_from_ampere_on(pretend, capability):
    pretend("gpu", capability)
    for sizes in {"dim": 256, "value_dim": 256}, {"dtype": "float32", "dim": 128, "value_dim": 128}:
        assert explain(*operands(**sizes), **PORTABLE).implementation == "pallas_mma"


@pytest.mark.parametrize(
    ("capability", "sizes", "options", "reason"),
    [
        ("7.5", {}, {}, "from Ampere on"),
        ("8.6", {"dtype": "float32", "dim": 256}, {}, "shared memory"),
        ("8.0", {"dtype": "float32"}, {"precision": "highest"}, "16 bits.*asks for 24"),
    ],
)
def test_the_portable_kernels_say_why_they_cannot_serve(
    pretend, capability, sizes, options, reason
):
    pretend("gpu", capability)
    with pytest.raises(ValueError, match=f"pallas_mma.*{reason}"):
        trace_attention(*operands(**sizes), **options, **PORTABLE)


lowers_kernels = pytest.mark.skipif(
    jax.__version_info__ < (0, 11, 2), reason="trying a score_fn in a kernel needs jax 0.11.2"
)


@lowers_kernels
def test_values_for_each_head_and_token_stay_in_the_kernels(pretend):
    pretend(*HOPPER)
    options = every_option(1, 2, 8, 8)
    for score_fn in (options.pop("score_fn").score_fn(), jm.alibi(2)):
        report = explain(*operands(), score_fn=score_fn, reproducible=True, **options)
        assert report.implementation == "pallas"


@lowers_kernels
@pytest.mark.parametrize(("name", "reason"), [("relative_table", ""), ("sine", r".*\bsin\b")])
def test_a_score_fn_that_the_kernels_cannot_lower(pretend, name, reason):
    pretend(*HOPPER)
    score_fn = NOT_FUSED[name].score_fn()
    report = explain(*operands(), score_fn=score_fn)
    assert report.implementation == "blockwise"
    assert re.search(f"score_fn{reason}", report.reason)
    with pytest.raises(ValueError, match=f"pallas.*score_fn{reason}"):
        trace_attention(*operands(), score_fn=score_fn, implementation="pallas")


def test_a_gpu_without_the_kernels_warns_once_at_the_callers_line(pretend):
    pretend("gpu", "8.0")
    with pytest.warns(UserWarning, match="without its Pallas kernels.*pallas_mma") as caught:
        trace_attention(*operands())
        trace_attention(*operands(dim=32))
    assert [warning.filename for warning in caught] == [__file__]


def test_the_warning_points_past_the_packages_own_wrappers(pretend):
    pretend("gpu", "8.0")
    with pytest.warns(UserWarning, match="without its Pallas kernels") as caught:
        jax.eval_shape(lambda *qkv: jm.dot_product_attention(*qkv), *operands())
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(("platform", "asked"), [("cpu", None), ("gpu", "blockwise")])
def test_no_warning_on_a_cpu_or_for_a_named_backend(pretend, platform, asked):
    pretend(platform)
    with warnings.catch_warnings(action="error", category=UserWarning):
        trace_attention(*operands(), implementation=asked)
    assert explain(*operands(), implementation=asked).implementation == "blockwise"


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setattr(registry, "BACKENDS", [Toy(), *registry.BACKENDS])


def test_a_new_backend_is_chosen_explained_and_refused_through_the_registry(toy):
    report = jm.explain(*operands("float32"))
    assert (report.implementation, report.tile_shape) == ("toy", (8, 8))
    assert jm.explain(*operands(dim=257)).implementation == "blockwise"
    with pytest.raises(ValueError, match=r"toy.*at most 256 dims, got 257"):
        trace_attention(*operands(dim=257), implementation="toy")


def test_a_plan_has_the_tiles_that_a_new_backend_asks_for(toy, monkeypatch):
    monkeypatch.setattr(Toy, "tiles_to_plan", lambda *_: {TileShape(3, 32)})
    assert TileShape(3, 32) in [x.shape for x in jm.causal().plan(7, 41)._visibility.block_lists]


@pytest.mark.parametrize("name", ["forward", "backward"])
@pytest.mark.parametrize("spoil", [lambda x: x[:, 1:], jnp.bfloat16], ids=["shape", "dtype"])
def test_a_pass_that_breaks_the_contract_is_caught(toy, monkeypatch, name, spoil):
    run = getattr(Toy().passes("cpu", False), name)
    monkeypatch.setattr(f"tests.backends.toy.{name}", lambda *x: jax.tree.map(spoil, run(*x)))
    with pytest.raises(AssertionError, match="Chex"):
        jax.eval_shape(jax.grad(lambda *x: jm.attention(*x).sum()), *operands("float32"))


@pytest.mark.slow
def test_the_shared_suite_runs_on_a_backend_from_one_file(pytestconfig):
    files = (f"tests/backends/test_{name}.py" for name in ("known_values", "masks", "together"))
    command = [sys.executable, "-m", "pytest", "-p", "tests.backends.toy", "-k", "toy", *files]
    run = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    assert int(re.search(r"(\d+) passed", run.stdout)[1]) >= 20


def test_the_automatic_choice_is_accurate(record_property):
    automatic = Backend(None, jnp.bfloat16, record_property)
    automatic.check(causal(), automatic.inputs(270))


@pytest.mark.gpu
@pytest.mark.parametrize("x64", [False, True])
def test_a_real_hopper_runs_the_kernels_for_traced_masks(x64):
    def attend(q, k, v, size):
        return jm.attention(q, k, v, jm.sliding_window(size))

    with jax.enable_x64(x64):
        assert "mosaic_gpu" in jax.jit(attend).lower(*operands(), np.array(3)).as_text()

"""Which backend runs when none is named, on devices real and pretended."""

import re
import subprocess
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from jaxmask._src.backends import registry
from jaxmask._src.backends.gpu.sm90 import tiles as hoppers_tiles
from jaxmask._src.planning.block_list import TileShape
from tests.backends.toy import Toy
from tests.support import backends
from tests.support.checks import Backend
from tests.support.rules import causal
from tests.support.score_mods import NOT_FUSED, every_option, relative_table


@pytest.fixture
def pretend(monkeypatch, request):
    """Fakes the device and the version of jax. Each test's device has a name of its own."""

    def pretend(platform, compute_capability=None, jax_version=(0, 11, 2)):
        device = SimpleNamespace(
            platform=platform, compute_capability=compute_capability, device_kind=request.node.name
        )
        for module in (
            "core.device",
            "api.plan",
            *(f"backends.gpu.sm{n}.backend" for n in (80, 90)),
        ):
            monkeypatch.setattr(f"jaxmask._src.{module}.default_device", lambda: device)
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


WHY_SLOWER = hoppers_tiles.why_slower  # As it is outside the tests.
HOPPER = "gpu", "9.0"
OBSTACLES = {
    "wide_heads": (HOPPER, {"dim": 513}, "at most 256, or 512 .*got 513"),
    "wide_values": (HOPPER, {"value_dim": 520}, "at most 256, or 512 .*got 520"),
    "wide_float32": (HOPPER, {"dim": 257, "dtype": "float32"}, "at most 256, or .*got 257"),
    "wide_elsewhere": (("gpu", "8.0"), {"dim": 257}, "at most 256, or .*got 257"),
    "old_jax": ((*HOPPER, (0, 10, 2)), {}, "pip install -U 'jax>=0.11.2'"),
    "turing": (("gpu", "7.5"), {}, "from Ampere on"),
    "amd": (("gpu", "gfx942"), {}, "NVIDIA"),
    "small_card": (("gpu", "8.6"), {"dtype": "float32", "dim": 256}, "shared memory"),
}


@pytest.mark.parametrize(
    "sizes", [{}, {"dtype": "float16"}, {"dim": 19}, {"dim": 256}, {"dim": 512}], ids=str
)
@pytest.mark.parametrize("x64", [False, True])
def test_hopper_gets_the_kernels(pretend, sizes, x64):
    pretend(*HOPPER)
    with jax.enable_x64(x64):
        assert explain(*operands(**sizes)).implementation == "pallas"


@pytest.mark.parametrize("name", OBSTACLES)
def test_what_the_kernels_cannot_serve_runs_blockwise(pretend, name):
    device, sizes, reason = OBSTACLES[name]
    pretend(*device)
    report = explain(*operands(**sizes))
    assert report.implementation == "blockwise"
    assert re.search(reason, report.reason)


@pytest.mark.parametrize("asked", ["pallas", "pallas_mma"])
@pytest.mark.parametrize("name", OBSTACLES)
def test_kernels_asked_for_by_name_say_why_they_cannot_serve(pretend, name, asked):
    device, sizes, reason = OBSTACLES[name]
    pretend(*device)
    with pytest.raises(ValueError, match=f'"{asked}".*{reason}'):
        trace_attention(*operands(**sizes), implementation=asked)


@pytest.mark.parametrize("asked", [None, "pallas", "pallas_mma"])
@pytest.mark.parametrize("capability", ["8.0", "8.6", "8.9", "9.0", "10.0", "12.0", "13.1"])
def test_the_portable_kernels_serve_every_card_from_ampere_on(pretend, capability, asked):
    pretend("gpu", capability)
    half = explain(*operands(dim=256, value_dim=256), implementation=asked)
    single = explain(*operands("float32", 128, 128), implementation=asked)
    has_better = capability == "9.0" and asked != "pallas_mma"
    assert half.implementation == ("pallas" if has_better else "pallas_mma")
    assert single.implementation == "pallas_mma"


@pytest.mark.parametrize(
    ("T", "S", "dim", "block", "expected"),
    [
        (197, 197, 64, None, "pallas"),
        (512, 77, 64, None, "pallas_mma"),
        (4096, 77, 64, None, "pallas"),
        (49, 49, 128, None, "pallas_mma"),
        (16, 16, 128, None, "pallas_mma"),
        (32, 512, 128, None, "pallas_mma"),
        (32, 513, 128, None, "pallas"),
        (128, 128, 32, None, "pallas_mma"),
        (384, 384, 32, None, "pallas"),
        (1024, 1024, 32, None, "pallas"),
        (4096, 4096, 32, None, "pallas"),
        (1024, 1024, 128, 64, "pallas_mma"),
        (1024, 1024, 128, 128, "pallas"),
        (1, 256, 64, (1, 128), "pallas"),
        (1024, 1024, 64, None, "pallas"),
        (1024, 1024, 288, None, "pallas"),
        (1, 4096, 320, None, "pallas"),
        (1, 4096, 288, None, "blockwise"),
    ],
)
def test_hopper_leaves_small_shapes_to_the_portable_kernels(pretend, T, S, dim, block, expected):
    pretend(*HOPPER)
    q, kv = (jax.ShapeDtypeStruct((1, n, 2, dim), "bfloat16") for n in (T, S))
    mask = block and jm.blocks(np.arange(-(-T // np.ravel(block)[0]))[None, None, :, None], block)
    with mock.patch.object(hoppers_tiles, "why_slower", WHY_SLOWER):
        report = jm.explain(q, kv, kv, mask)
    assert report.implementation == expected
    if block and T > 1:
        assert (report.full_tiles * np.prod(report.tile_shape), report.partial_tiles) == (
            T * block,
            0,
        )


@pytest.mark.parametrize("name", ["pallas", "pallas_mma"])
def test_the_suite_does_not_skip_a_family_that_can_run(pretend, name):
    pretend(*HOPPER)
    with mock.patch.object(hoppers_tiles, "why_slower", WHY_SLOWER):
        assert backends.why_not(name, has_gpu=False) is None


def test_a_wide_head_does_not_hide_another_obstacle(pretend):
    pretend(*HOPPER, (0, 10, 2))
    assert "jax 0.11.2 or later" in explain(*operands(dim=512)).reason


def test_the_highest_precision_keeps_float32_out_of_the_kernels(pretend):
    pretend("gpu", "8.0")
    assert explain(*operands("float32"), precision="highest").implementation == "blockwise"
    with jax.default_matmul_precision("highest"):
        assert explain(*operands("float32")).implementation == "blockwise"
    with pytest.raises(ValueError, match=r"16 bits.*asks for 24"):
        trace_attention(*operands("float32"), precision="highest", implementation="pallas")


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
@pytest.mark.parametrize(
    ("score_fn", "options", "reason"),
    [
        (NOT_FUSED.score_fn, {}, "score_fn.*puts that in an array"),
        (lambda: lambda s, *_: jax.lax.lgamma(s), {}, "score_fn.*lgamma"),
        (relative_table(2, 5).score_fn, {"reproducible": True}, "table in no fixed order"),
    ],
    ids=["vector", "lgamma", "reproducible"],
)
def test_a_score_fn_that_the_kernels_cannot_run(pretend, score_fn, options, reason):
    pretend(*HOPPER)
    report = explain(*operands(), score_fn=score_fn(), **options)
    assert report.implementation == "blockwise"
    assert re.search(reason, report.reason)
    with pytest.raises(ValueError, match=f"pallas.*{reason}"):
        trace_attention(*operands(), score_fn=score_fn(), implementation="pallas", **options)


@lowers_kernels
@pytest.mark.parametrize(
    ("capability", "dtype", "dim", "T", "softcap"),
    [
        ("8.0", "bfloat16", 128, 1024, None),
        ("8.6", "bfloat16", 256, 1024, None),
        ("9.0", "float32", 64, 1024, None),
        ("9.0", "bfloat16", 32, 12, 3.0),
    ],
)
def test_a_plan_leaves_the_portable_kernels_nothing_to_plan(
    pretend, capability, dtype, dim, T, softcap
):
    pretend("gpu", capability)
    jax.clear_caches()  # A plan's tiles are cached by the platform, and this one is pretended.
    plan = jax.eval_shape(lambda n: (jm.causal() | jm.prefix(n)).plan(T, T), 3)
    x = jax.ShapeDtypeStruct((1, T, 2, dim), dtype)
    options = {"implementation": "pallas_mma" if softcap else "pallas", "softcap": softcap}
    loss = jax.grad(lambda x, plan: jm.attention(x, x, x, plan, **options).sum())
    with mock.patch("jaxmask._src.planning.visibility.make_block_list", side_effect=AssertionError):
        assert "jaxmask_mma_backward_dkv" in str(jax.make_jaxpr(loss)(x, plan))
    jax.clear_caches()


@lowers_kernels
@pytest.mark.parametrize("name", ["pallas", "pallas_mma"])
def test_named_kernels_say_that_they_cannot_run_on_a_cpu(name):
    def total(x):
        return jm.attention(x, x, x, implementation=name).sum()

    with jax.default_device("cpu"):
        for function in (total, jax.grad(total)):
            with pytest.raises(ValueError, match=r"implementation.*without an NVIDIA GPU"):
                function(np.ones((1, 8, 2, 16), jax.numpy.bfloat16))


def test_a_gpu_without_the_kernels_warns_once_at_the_callers_line(pretend):
    pretend("gpu", "7.5")
    with pytest.warns(UserWarning, match="without its Pallas kernels.*from Ampere on") as caught:
        trace_attention(*operands())
        trace_attention(*operands(dim=32))
    assert [warning.filename for warning in caught] == [__file__]


def test_the_warning_points_past_the_packages_own_wrappers(pretend):
    pretend("gpu", "7.5")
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


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_the_automatic_choice_is_accurate(record_property, dtype):
    automatic = Backend(None, dtype, record_property)
    automatic.check(causal(), automatic.inputs(270))


@pytest.mark.gpu
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_real_gpu_runs_the_kernels_for_traced_masks(dtype, x64):
    def attend(q, k, v, size):
        return jm.attention(q, k, v, jm.sliding_window(size))

    with jax.enable_x64(x64):
        assert "mosaic_gpu" in jax.jit(attend).lower(*operands(dtype), np.array(3)).as_text()

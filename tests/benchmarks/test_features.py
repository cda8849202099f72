"""The benchmark of arbitrary masks and score options. No test asserts a time."""

import json
import sys

import numpy as np
import pytest

from benchmarks import variants
from benchmarks.cases import Case
from benchmarks.features import __main__ as features
from benchmarks.features import flex, plan, reproducible, scores
from tests.benchmarks.cases import operands, visible
from tests.support.compiling import quick_jit


@pytest.mark.slow
@pytest.mark.parametrize("make", variants.VARIANTS)
def test_a_recipe_is_timed_on_the_mask_that_its_peer_gets(make):
    case = make(Case("", batch=1, tokens=256, heads=1, kv_heads=1, dim=8))
    got = quick_jit(lambda: case.mask().to_array(256, 256)[0])()
    np.testing.assert_array_equal(got, visible(case))


def test_the_checker_of_scores_rejects_a_wrong_scale_and_a_wrong_mask():
    case = Case("", batch=1, tokens=8, heads=3, kv_heads=3, dim=4, dtype="float32")
    query, key = operands(case)[:2]
    error = quick_jit(lambda got: scores.error(case, got, query, key))
    got = np.where(np.tri(8), np.einsum("bthd,bshd->bhts", query, key) / 2, -np.inf)
    assert error(got) < 1e-6 < 0.1 < error(2 * got)
    got[0, 1, 0, 1] = 0  # A head that is not in the sample.
    assert error(got) == np.inf


def test_runs_are_compared_by_their_bits():
    results = iter([0.0, -0.0, *[0.0] * 28])
    assert reproducible.equal_runs(lambda: (np.float32([next(results)]),)) == 29


def window_alone(case):
    return variants.causal_and_window(case)[1:]


@pytest.fixture
def run_features(tmp_path, monkeypatch, quick_backend, no_processes):
    """Runs a section on one of its masks, with the backend that is quickest to compile."""
    monkeypatch.setattr(plan, "_FORMS", {"from_fn": plan._FORMS["from_fn"]})
    monkeypatch.setattr(flex, "VARIANTS", [variants.alibi])
    for section in (reproducible, scores):
        monkeypatch.setattr(section, "causal_and_window", window_alone)
    monkeypatch.setitem(sys.modules, "torch", None)

    def run(section):
        path = tmp_path / "out.json"
        flags = "--tokens", "64", "--heads", "2", "--json", str(path)
        return features.main([section, *flags]), json.loads(path.read_text())["sections"][section]

    return run


@pytest.mark.slow
@pytest.mark.parametrize(("section", "count"), [("plan", 3), ("scores", 1), ("reproducible", 1)])
def test_a_section_checks_and_times_every_contender(run_features, section, count):
    status, rows = run_features(section)
    assert (status, len(rows)) == (0, count)
    assert all(result["ratio"] for row in rows for result in row["results"].values())


@pytest.mark.slow
def test_without_torch_flex_gets_a_dash(run_features, capsys):
    status, (row,) = run_features("flex")
    assert (status, row["results"]["jaxmask"]["status"]) == (0, "ok")
    assert "torch is not installed" in capsys.readouterr().out


@pytest.mark.slow
def test_a_fault_of_jaxmask_fails_a_section(run_features, monkeypatch):
    monkeypatch.setattr(scores, "_ours", scores._write)
    monkeypatch.setattr(scores, "_write", lambda *_: 1 / 0)
    status, (row,) = run_features("scores")
    assert status == 1
    assert [result["status"] for result in row["results"].values()] == ["wrong", "ok", "failed"]

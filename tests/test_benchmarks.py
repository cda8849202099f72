"""The benchmark's cases, checker, peers and command. No test asserts a time."""

import dataclasses
import functools
import json
import os
import re
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxmask as jm
from benchmarks import jobs, memory, oracle, ours, peers, timing
from benchmarks.__main__ import main
from benchmarks.cases import Case, Suite
from benchmarks.contender import CannotRun, Contender
from benchmarks.features import __main__ as features
from benchmarks.features import flex, plan, positional, reproducible, scores, variants
from configs.reader import ConfigError, read

CONFIGS = Path(__file__).parent.parent / "configs"
SIZES = {"batch": 2, "tokens": 24, "heads": 4, "kv_heads": 2, "dim": 8, "dtype": "float32"}
CASES = {
    name: Case(name, **SIZES, **options)
    for name, options in {
        "full": {"causal": False},
        "softcap": {"window": 5, "softcap": 2.0},
        "first": {"window": 5, "first": 2},
        "prefix": {"prefix": 7},
        "docs": {"docs": (7, 3), "window": 5},
        "padded": {"lengths": (24, 9)},
    }.items()
}
SUITE = """
[[cases]]
name = "small"
batch = 1
tokens = 16
heads = 2
kv_heads = 1
dim = 8
dtype = "float32"
"""

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@pytest.fixture(autouse=True)
def exact_float32():
    with jax.default_matmul_precision("highest"):  # A GPU would use tf32.
        yield


def visible(case):
    indices = np.ogrid[: case.batch, : case.tokens, : case.tokens]
    return np.broadcast_to(jax.jit(case.visible)(*indices), (case.batch, case.tokens, case.tokens))


def operands(case):
    rng = np.random.default_rng(0)
    return tuple(rng.standard_normal(x.shape, np.float32) for x in case.operands())


def errors_of(case, contender):
    @jax.jit
    def errors(operands):
        got = contender.forward_backward(operands, contender.mask_inputs())
        return oracle.errors(case, got, oracle.expected(case, operands), True)

    return np.asarray(errors(operands(case)))


def run(tmp_path, *flags):
    (tmp_path / "suite.toml").write_text(SUITE)
    status = main([str(tmp_path / "suite.toml"), "--json", str(tmp_path / "out.json"), *flags])
    (row,) = json.loads((tmp_path / "out.json").read_text())["cases"]
    return status, row


def test_documents_repeat_to_fill_a_row():
    np.testing.assert_array_equal(CASES["docs"].document_edges(), [0, 7, 10, 17, 20, 24])


@every_case
def test_our_mask_and_the_count_of_pairs_follow_the_case(case):
    want = visible(case)
    assert case.visible_pairs() == want.sum()
    mask = ours._mask(case, ours._mask_inputs(case))
    got = True if mask is None else jax.jit(lambda mask: mask.to_array(24, 24)[:, 0])(mask)
    np.testing.assert_array_equal(np.broadcast_to(got, want.shape), want)


@pytest.mark.parametrize("name", ["first", "prefix", "docs", "padded"])
def test_jax_nn_is_given_the_case_and_agrees_with_the_oracle(name):
    assert errors_of(CASES[name], peers.xla(CASES[name])).max() < oracle.TOLERANCES["float32"]


def test_the_checker_rejects_a_window_that_is_off_by_one():
    wider = dataclasses.replace(CASES["docs"], window=6)
    assert errors_of(CASES["docs"], peers.xla(wider)).min() > max(oracle.TOLERANCES.values())


def test_the_checker_finds_nan_anywhere_except_in_undefined_padding():
    case = CASES["padded"]
    got = operands(case)[:1]
    got[0][1, 9:] = 0
    want = (oracle._sample(case, got[0]),)
    errors = jax.jit(lambda got, with_padding: oracle.errors(case, got, want, with_padding)[0])
    got[0][1, 9:] = np.nan
    assert errors(got, False) == 0
    assert errors(got, True) == np.inf
    got[0][0, 0, 0] = np.nan  # A head that is not in the sample.
    assert errors(got, False) == np.inf


def test_dense_scores_that_would_not_fit_are_not_tried():
    with pytest.raises(CannotRun, match="dense scores need about"):
        peers.xla(dataclasses.replace(CASES["full"], tokens=1_000_000))


def test_cudnn_gets_each_document_once():
    from jax._src.cudnn.fused_attention_stablehlo import _fix_seqlen_offsets

    case = CASES["docs"]
    lengths, offsets = peers._cudnn_packed(case).mask_inputs()
    arguments = lengths, lengths, offsets, offsets, *operands(case)[:2]
    lengths, _, offsets, _ = jax.jit(_fix_seqlen_offsets)(*arguments)
    starts = np.ravel(offsets) // (case.heads * case.dim)
    np.testing.assert_array_equal(starts[:11], [0, 7, 10, 17, 20, 24, 31, 34, 41, 44, 48])
    np.testing.assert_array_equal(np.ravel(lengths), np.diff(starts[:11]))


def test_a_peer_that_is_absent_throws_or_is_wrong_gets_a_dash(tmp_path, monkeypatch, capsys):
    def absent(case):
        raise ModuleNotFoundError(name="rival")

    def forward_is_wrong(case):
        right = peers.xla(case)
        attend = jax.custom_vjp(lambda query, key, value, _: query)
        attend.defvjp(lambda *args: jax.vjp(right.attend, *args), lambda pull, d_out: pull(d_out))
        return right._replace(attend=attend)

    monkeypatch.setitem(peers.PEERS, "absent", absent)
    monkeypatch.setitem(peers.PEERS, "throws", lambda case: Contender(lambda *_: 1 / 0, dict))
    monkeypatch.setitem(peers.PEERS, "wrong", forward_is_wrong)
    status, row = run(tmp_path)

    assert status == 0
    assert {name: result["status"] for name, result in row["results"].items()} == {
        "jaxmask": "ok",
        "cudnn": "cannot run",
        "xla": "ok",
        "absent": "cannot run",
        "throws": "failed",
        "wrong": "wrong",
    }
    for result in row["results"].values():
        assert len(result["milliseconds"]) == (2 if result["status"] == "ok" else 0)
    assert row["implementation"] == "blockwise"
    table = capsys.readouterr().out
    for reason in ("rival is not installed", "ZeroDivisionError", "output of the forward alone"):
        assert reason in table


@pytest.mark.parametrize(
    ("attend", "expected"), [(lambda query, *_: query, "wrong"), (lambda *_: 1 / 0, "failed")]
)
def test_a_fault_of_jaxmask_fails_the_command(tmp_path, monkeypatch, attend, expected):
    monkeypatch.setattr(ours, "contender", lambda case: Contender(attend, dict))
    status, row = run(tmp_path, "--peers")
    assert (status, row["results"]["jaxmask"]["status"]) == (1, expected)


def test_a_call_that_throws_while_timed_leaves_the_others_their_times():
    outcomes = timing.median_milliseconds({"throws": lambda: 1 / 0, "runs": lambda: None})
    assert isinstance(outcomes["throws"], ZeroDivisionError)
    assert isinstance(outcomes["runs"], float)


def test_an_unknown_case_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, "--cases", "smal")
    assert "no case smal. The suite has small" in capsys.readouterr().err


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_the_shipped_suites_count_their_work(platform):
    for case in read(Suite, CONFIGS / f"benchmark-{platform}.toml").cases:
        assert case.tokens < case.visible_pairs() <= case.batch * case.tokens**2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("windw = 4", r"unknown key cases\[0\]\.windw"),
        ("docs = [3, 2.5]", r"cases\[0\]\.docs\[1\] must be an integer"),
        ("docs = 3", r"cases\[0\]\.docs must be a list"),
        ("lengths = [17]", r"cases\[0\]\.lengths must be"),
        ("first = 2", "first needs a window"),
        (SUITE, "different names"),
    ],
)
def test_a_bad_suite_names_its_key(tmp_path, line, message):
    (tmp_path / "bad.toml").write_text(SUITE + line)
    with pytest.raises(ConfigError, match=message):
        read(Suite, tmp_path / "bad.toml")


def test_temporaries_grow_in_line_with_the_tokens(capsys):
    memory.main([])
    ratio = re.search(r"10 times the tokens take (\S+) times", capsys.readouterr().out)[1]
    assert 1 < float(ratio) <= 11


def job(*measurements):
    return functools.partial(list, measurements)


def test_a_job_that_raises_or_crashes_leaves_the_others_their_results():
    work = {
        "cannot prepare": functools.partial(int, "x"),
        "crashes": job(functools.partial(os._exit, 3), int),
        "runs": job(int, os.getpid),
    }
    raised, crashed, first, pid = (outcome for _, outcome in jobs.run_in_processes(work))
    assert "ValueError" in str(raised)
    assert "ended with code 3" in str(crashed)
    assert first == 0
    assert pid != os.getpid()


def test_a_job_that_hangs_is_given_up():
    work = {"hangs": job(functools.partial(time.sleep, 600))}
    ((_, outcome),) = jobs.run_in_processes(work, patience=0.5)
    assert "too long" in str(outcome)


@pytest.mark.parametrize("make", variants.VARIANTS)
def test_a_recipe_is_timed_on_the_mask_that_its_peer_gets(make):
    case = make(Case("", batch=1, tokens=256, heads=1, kv_heads=1, dim=8))
    got = jax.jit(lambda: case.mask().to_array(256, 256)[0])()
    np.testing.assert_array_equal(got, visible(case))


def test_the_checker_of_scores_rejects_a_wrong_scale_and_a_wrong_mask():
    case = Case("", batch=1, tokens=8, heads=3, kv_heads=3, dim=4, dtype="float32")
    query, key = operands(case)[:2]
    error = jax.jit(lambda got: scores.error(case, got, query, key))
    got = np.where(np.tri(8), np.einsum("bthd,bshd->bhts", query, key) / 2, -np.inf)
    assert error(got) < 1e-6 < 0.1 < error(2 * got)
    got[0, 1, 0, 1] = 0  # A head that is not in the sample.
    assert error(got) == np.inf


def test_runs_are_compared_by_their_bits():
    results = iter([0.0, -0.0, *[0.0] * 28])
    assert reproducible.equal_runs(lambda: (np.float32([next(results)]),)) == 29


@pytest.fixture
def run_features(tmp_path, monkeypatch):
    """Runs a section on one of its masks, with the backend that is quickest to compile."""
    monkeypatch.setattr(
        jm, "attention", functools.partial(jm.attention, implementation="reference")
    )
    monkeypatch.setattr(plan, "_FORMS", {"from_fn": plan._FORMS["from_fn"]})
    monkeypatch.setattr(flex, "VARIANTS", [variants.alibi])
    both = positional.causal_and_window
    monkeypatch.setattr(positional, "causal_and_window", lambda case: both(case)[1:])
    monkeypatch.setattr(timing, "_BURST_SECONDS", 0)
    monkeypatch.setitem(sys.modules, "torch", None)

    def run(section):
        path = tmp_path / "out.json"
        flags = "--tokens", "64", "--heads", "2", "--one-process", "--json", str(path)
        return features.main([section, *flags]), json.loads(path.read_text())["sections"][section]

    return run


@pytest.mark.parametrize(("section", "count"), [("plan", 3), ("scores", 1), ("reproducible", 1)])
def test_a_section_checks_and_times_every_contender(run_features, section, count):
    status, rows = run_features(section)
    assert (status, len(rows)) == (0, count)
    assert all(result["ratio"] for row in rows for result in row["results"].values())


def test_without_torch_flex_gets_a_dash(run_features, capsys):
    status, (row,) = run_features("flex")
    assert (status, row["results"]["jaxmask"]["status"]) == (0, "ok")
    assert "torch is not installed" in capsys.readouterr().out


def test_a_fault_of_jaxmask_fails_a_section(run_features, monkeypatch):
    monkeypatch.setattr(scores, "_ours", scores._write)
    monkeypatch.setattr(scores, "_write", lambda *_: 1 / 0)
    status, (row,) = run_features("scores")
    assert status == 1
    assert [result["status"] for result in row["results"].values()] == ["wrong", "ok", "failed"]

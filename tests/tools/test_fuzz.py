"""A brief run of the fuzzer, and that it notices what it is meant to."""

import collections
import dataclasses
import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import checks, data, oracle, rules, trained
from tests.tools.fuzz import cases, command, trial, workers


@pytest.mark.slow
def test_a_few_cases(capsys):
    status = command.main(["--seed", "1", "--first", "3", "--cases", "10", "--trained"])
    printed = capsys.readouterr().out
    assert status == 0 and "10 cases" in printed, printed


def test_a_failure_is_printed_and_sets_the_exit_status(monkeypatch, capsys):
    outcomes = [
        workers.Outcome(4, ("a path", [trial.Error(0.5, "out", "")])),
        workers.Outcome(5, ("a path", [trial.Error(1.5, "dk", "at the edge")])),
        workers.Outcome(6, mishap="took too long"),
    ]
    monkeypatch.setattr(workers, "run_all", lambda *_, **__: outcomes)
    assert command.main([]) == 1
    printed = capsys.readouterr().out
    for part in (str(cases.draw(0, 5)), "at the edge", "took too long", "2 failed [5, 6]"):
        assert part in printed


def test_a_case_depends_on_its_seed_and_number_alone():
    first, *others, again = (cases.draw(*key) for key in [(3, 8), (3, 9), (4, 8), (3, 8)])
    assert str(first) == str(again) and str(first) not in map(str, others)
    np.testing.assert_array_equal(first.x.q, again.x.q)
    np.testing.assert_array_equal(first.visible, again.visible)


def test_most_cases_have_both_visible_and_hidden_pairs():
    shares = np.array([cases.draw(0, number).visible.mean() for number in range(50)])
    assert ((shares > 0.03) & (shares < 0.9)).mean() > 0.8


def test_a_fair_share_of_the_kernels_cases_are_banded():
    drawn = (cases.draw(0, number, "pallas") for number in range(50))
    banded = [case for case in drawn if case.is_banded]
    assert len(banded) >= 4
    for case in banded:
        queries, keys = np.nonzero(case.visible)[-2:]
        assert len(np.unique(keys - queries)) <= 3 * max(64, case.sizes.dim, case.sizes.value_dim)


def dense_results(case, visible):
    """What ordinary attention in the case's dtype gives, if it sees these pairs."""
    x, dtype = case.x, case.x.q.dtype
    got = oracle.attention(*x[:3], visible, d_out=x.d_out, round_to=dtype)
    cast = jax.tree.map(lambda result: result.astype(dtype), got._replace(dscale=None))
    return cast._replace(lse=got.lse.astype(np.float32))


def wrong_results(case, got):
    return {error.name for error in trial.judge(case, got, None) if error.ratio > 1}


@pytest.fixture(params=[jnp.bfloat16, jnp.float16, jnp.float32])
def case(request):
    sizes, x = cases.Sizes((1,), 300, 300, 1, 1, 64, 64), data.inputs(request.param, 300)
    rule = rules.sliding_window(128) & rules.padding(kv_lengths=290)
    return cases.Case("attention", "pallas", sizes, x, rule, None, {})


def test_the_judge_accepts_rounding(case):
    assert wrong_results(case, dense_results(case, case.visible)) == set()


def test_the_judge_sees_one_wrong_pair_among_128(case):
    """The lse always shows it. In 16 bits, a pair of little weight can hide from the others."""
    noticed = collections.Counter()
    for query in range(200, 210):
        visible = case.visible.copy()
        visible[..., query, query + query % 2] ^= True
        noticed.update(wrong_results(case, dense_results(case, visible)))
    assert noticed["lse"] == 10
    assert min(noticed[name] for name in ("out", "dq", "dk", "dv")) >= 4


@pytest.mark.parametrize(("key", "value"), [(295, 1e-7), (0, np.nan)], ids=["not_zero", "nan"])
def test_the_judge_sees_one_wrong_element(case, key, value):
    got = dense_results(case, case.visible)
    got.dk[0, key, 0, 0] = value
    assert wrong_results(case, got) == {"dk"}


def test_the_judge_sees_an_offset_of_the_keys_in_dq(case):
    """A delta from the rounded output leaves a sum in each row of dS, which that multiplies."""
    case = dataclasses.replace(case, x=data.with_offsets(case.x, k=32))
    got, exact = dense_results(case, case.visible), oracle.attention(*case.x[:3], case.visible)
    drift = (case.x.d_out * (exact.out.astype(got.out.dtype) - exact.out)).sum(-1, keepdims=True)
    drifted = got._replace(dq=(got.dq - drift * 32 / 8).astype(got.dq.dtype))
    assert wrong_results(case, drifted) == ({"dq"} if got.dq.itemsize == 2 else set())


def test_cases_have_offsets_and_trained_tokens(monkeypatch):
    layer = data.with_offsets(data.inputs(jnp.bfloat16, 50, heads=3), k=100)
    monkeypatch.setattr(trained, "inputs", lambda *_: layer)
    drawn = [cases.draw(0, number, with_trained=True) for number in range(20)]
    means = {case.tokens.split()[0]: 0 for case in drawn}
    for case in drawn:
        kind = case.tokens.split()[0]
        means[kind] = max(means[kind], np.float32(case.x.k).mean())
    assert means["normal"] < 1 < 3 < means["offsets"] < 33 < means["layer"]


def test_the_judge_sees_a_tangent_that_lacks_one_keys_move(case):
    case, (dq, dk, dv) = dataclasses.replace(case, function="tangents"), checks.directions(case.x)

    def wrong_along(dk):
        d_out, d_lse = oracle.tangents(case.x[:3], (dq, dk, dv), case.visible)
        return wrong_results(case, oracle.Result(d_out.astype(dq.dtype), np.float32(d_lse)))

    assert wrong_along(dk) == set()
    assert wrong_along(dk * (np.arange(300) != 150)[:, None, None]) == {"out", "lse"}


def test_cases_have_tangents_and_short_calls():
    drawn = [cases.draw(0, number, "pallas_mma", longest=100) for number in range(40)]
    assert {case.function for case in drawn} == {"attention", "masked_scores", "tangents"}
    assert {case.is_tiled for case in drawn} == {True, False}


def test_the_judge_sees_a_wrong_dtype(case):
    got = dense_results(case, case.visible)
    assert wrong_results(case, got._replace(dv=got.dv.astype(np.float64))) == {"dv"}


def test_the_judge_sees_an_option_that_was_ignored(case):
    capped = dataclasses.replace(case, options={"softcap": 5.0})
    assert "out" in wrong_results(capped, dense_results(case, case.visible))


def _misbehave(job):
    if job == "hang":
        time.sleep(600)
    if job == "crash":
        os._exit(3)
    return int(job)


@pytest.mark.slow
def test_the_run_goes_on_after_a_hang_a_crash_and_an_error():
    outcomes = workers.run_all(_misbehave, ["hang", "1", "crash", "x", "2"], workers=2, timeout=20)
    ends = {job: mishap or result for job, result, mishap in outcomes}
    assert "ValueError" in ends.pop("x")
    assert ends == {"hang": "took 20 s", "1": 1, "crash": "crashed with exit code 3", "2": 2}


def test_no_job_starts_once_the_time_is_up():
    assert not list(workers.run_all(_misbehave, ["1"], workers=1, timeout=20, seconds=0))

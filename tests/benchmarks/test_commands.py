"""The benchmark's commands, its processes and its report. No test asserts a time."""

import argparse
import dataclasses
import functools
import json
import os
import re
import time

import jax
import pytest

import jaxmask as jm
from benchmarks import (
    cache,
    compiling,
    jobs,
    measure,
    memory,
    model,
    ours,
    peers,
    report,
    tangents,
    timing,
)
from benchmarks.__main__ import main
from benchmarks.checker import Result
from benchmarks.contender import Contender
from benchmarks.measure import Outcome, best_of
from benchmarks.peers import jax_nn
from benchmarks.programs import DECODE_STEPS, Cost, compile_ours
from tests.benchmarks.cases import CASES, CONFIGS, SUITE

DECODE = "decode = true\ncausal = false\nlengths = [11]\n"


def run(tmp_path, *flags, suite=SUITE):
    (tmp_path / "suite.toml").write_text(suite)
    status = main([str(tmp_path / "suite.toml"), "--json", str(tmp_path / "out.json"), *flags])
    return status, json.loads((tmp_path / "out.json").read_text())["cases"][0]


def timed(forward, forward_backward=None):
    times = {"forward": forward, "forward_backward": forward_backward}
    return Result("ok", milliseconds={which: ms for which, ms in times.items() if ms})


def wrong(result, which):
    return dataclasses.replace(result, status="wrong", reason="why", wrong_passes=(which,))


def outcome(name, **results):
    return Outcome(CASES[name], results, (), "blockwise", Cost(1.5, 8 * 2 * 24 * 4 * 8))


OUTCOMES = [
    outcome(
        "full", jaxmask=timed(1, 4), cudnn=timed(2, 20), flex=wrong(timed(3, 4), "forward_backward")
    ),
    outcome("docs", jaxmask=timed(1, 4), cudnn=Result("failed"), flex=timed(8, 16)),
    outcome("first", jaxmask=timed(1, 4), cudnn=Result("failed"), flex=Result("failed")),
    outcome("decode", jaxmask=timed(2), cudnn=timed(1), flex=timed(3)),
]


def test_the_means_are_against_each_fastest_peer_and_keep_decoding_apart():
    results = json.loads(report.to_json(OUTCOMES))
    full, _, alone, decode = results["cases"]
    assert full["fastest_peer"] == {"forward": "cudnn", "forward_backward": "flex"}
    assert full["temporaries_in_float32_queries"] == 2
    assert alone["ratio_to_fastest"] == {"forward": None, "forward_backward": None}
    assert decode["ratio_to_fastest"] == {"forward": 0.5}
    means = {group: mean["fastest"] for group, mean in results["geometric_means"].items()}
    assert means == pytest.approx({"forward": 4, "forward_backward": 2, "decode": 0.5})
    footer = report.Table(list(CASES.values()), ["cudnn", "flex"]).footer(OUTCOMES)
    assert re.search(r"backward +5.00x +2.00x +2.00x", footer)
    assert "* flex is wrong on full" in footer


def test_each_pass_counts_the_fastest_way_and_marks_it_if_wrong():
    ways = {"both": timed(3, 9), "forward": timed(2), "throws": Result("failed", "why")}
    best = best_of(ways, CASES["full"])
    assert best.milliseconds == {"forward": 2, "forward_backward": 9}
    assert best.status == "ok"
    best = best_of(ways | {"hasty": wrong(timed(1, 8), "forward_backward")}, CASES["full"])
    row = outcome("full", jaxmask=timed(1, 4), flex=best)
    lines = report.Table([row.case], ["flex"]).lines(row)
    for text in (" 1.000   1.00x", "*8.000   2.00x", "both: 3.000 / 9.000 ms, right", "failed"):
        assert text in lines
    del ways["both"]
    assert best_of(ways, CASES["full"]).status == "failed"


@pytest.mark.slow
def test_the_chart_shows_the_training_cases_and_the_peers_that_ran(tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks import chart

    (tmp_path / "out.json").write_text(report.to_json(OUTCOMES))
    chart.main([str(tmp_path / "out.json"), str(tmp_path / "out.svg")])
    words = set(re.findall(r">([^<>]+)</text>", (tmp_path / "out.svg").read_text()))
    assert words >= {"full", "docs", "first", "jaxmask", "cuDNN", "FlexAttention"}
    assert not words & {"decode", "tokamax"}
    forward, both = chart.draw(json.loads(report.to_json(OUTCOMES))).axes
    assert len(forward.lines) == 2
    _, flex, ring = both.lines
    assert ring.get_xydata().tolist() == flex.get_xydata()[:1].tolist()
    assert forward.lines[0].get_xdata()[0] == pytest.approx(forward.patches[0].get_width() / 2)


@pytest.mark.slow
def test_the_chart_joins_runs_of_one_card():
    pytest.importorskip("matplotlib")
    from benchmarks import chart

    results = json.loads(report.to_json(OUTCOMES))
    once, twice = (len(chart.draw(*[results] * n).axes[0].patches) for n in (1, 2))
    assert twice == 2 * once
    with pytest.raises(ValueError, match="one kind of card"):
        chart.draw(results, results | {"device": "another"})


def test_a_decoding_case_is_checked_and_timed_in_each_way(tmp_path, monkeypatch, quick_backend):
    def two_ways(case):
        unmasked = Contender(lambda *args: jax.nn.dot_product_attention(*args[:3]), dict)
        return {"masked": jax_nn.xla(case), "unmasked": unmasked}

    monkeypatch.setitem(peers.PEERS, "rival", two_ways)
    monkeypatch.setattr(measure, "median_milliseconds", lambda calls: dict.fromkeys(calls, 24.0))
    status, row = run(tmp_path, "--peers", "rival", suite=SUITE + DECODE)
    rival = row["results"]["rival"]
    assert (status, rival["milliseconds"]) == (0, {"forward": 24 / DECODE_STEPS})
    assert [way["status"] for way in rival["ways"].values()] == ["ok", "wrong"]
    assert list(row["terabytes_per_second"]) == ["forward"]


def test_every_decoding_step_does_all_of_its_work(monkeypatch):
    def attend(query, key, value, lengths):
        return jax.lax.sin(query) * jax.lax.cos(lengths.astype(query.dtype))[:, None, None, None]

    monkeypatch.setattr(ours, "contender", lambda case: Contender(attend, case.row_lengths))
    program = compile_ours(CASES["decode"])[0].as_text()
    assert program.count(" sine(") == program.count(" cosine(") == DECODE_STEPS


@pytest.mark.slow
def test_a_peer_gets_a_dash_if_it_cannot_run_and_a_star_if_wrong(
    tmp_path, monkeypatch, capsys, quick_backend
):
    def absent(case):
        raise ModuleNotFoundError(name="rival")

    def forward_is_wrong(case):
        right = jax_nn.xla(case)
        attend = jax.custom_vjp(lambda query, key, value, _: query)
        attend.defvjp(lambda *args: jax.vjp(right.attend, *args), lambda pull, d_out: pull(d_out))
        return right._replace(attend=attend)

    monkeypatch.setitem(peers.PEERS, "absent", absent)
    monkeypatch.setitem(peers.PEERS, "throws", lambda case: Contender(lambda *_: 1 / 0, dict))
    monkeypatch.setitem(peers.PEERS, "wrong", forward_is_wrong)
    status, row = run(tmp_path, "--peers", "xla", "absent", "throws", "wrong")

    assert status == 0
    assert {name: result["status"] for name, result in row["results"].items()} == {
        "jaxmask": "ok",
        "xla": "ok",
        "absent": "cannot run",
        "throws": "failed",
        "wrong": "wrong",
    }
    for result in row["results"].values():
        assert len(result["milliseconds"]) == (2 if result["status"] in ("ok", "wrong") else 0)
    assert row["results"]["wrong"]["wrong_passes"] == ["forward"]
    assert row["implementation"] == "blockwise"
    table = capsys.readouterr().out
    for reason in ("rival is not installed", "ZeroDivisionError", "* wrong is wrong on small"):
        assert reason in table


@pytest.mark.slow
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


def crashes(case):
    os._exit(3)


@pytest.mark.slow
def test_a_peer_that_ends_its_process_loses_only_its_own_cell(tmp_path, monkeypatch):
    monkeypatch.setitem(peers.PEERS, "crashes", crashes)
    monkeypatch.setattr(jobs, "run", lambda work, flags: jobs.run_in_processes(work))
    status, row = run(tmp_path, "--peers", "crashes", "xla", suite=SUITE + DECODE)
    statuses = {name: result["status"] for name, result in row["results"].items()}
    assert (status, statuses) == (0, {"jaxmask": "ok", "xla": "ok", "crashes": "failed"})


@pytest.mark.slow
def test_temporaries_grow_in_line_with_the_tokens(capsys):
    memory.main(["--no-time"])
    ratio = re.search(r"10 times the tokens take (\S+) times", capsys.readouterr().out)[1]
    assert 1 < float(ratio) <= 11


@pytest.mark.slow
@pytest.mark.parametrize(("window", "status"), [(4, 0), (5, 1)])
def test_growth_is_timed_only_if_right(monkeypatch, capsys, quick_backend, window, status):
    case = dataclasses.replace(CASES["docs"], batch=1, window=4, docs=(7,))
    monkeypatch.setattr(memory, "packed_case", lambda n, _: dataclasses.replace(case, tokens=n))
    monkeypatch.setattr(jm, "sliding_window", lambda _, make=jm.sliding_window: make(window))
    assert memory.main(["--time", "--tokens", "24", "48"]) == status
    assert ("times the time" in capsys.readouterr().out) == (status == 0)


@pytest.mark.slow
@pytest.mark.parametrize(("window", "status"), [(8, 0), (7, 1)])
def test_a_decoding_step_is_timed_only_if_right(monkeypatch, capsys, window, status):
    ring = cache.Setting(8, 40, window=8, ring=True)
    sizes = cache.SIZES["cpu"]._replace(steps=2, settings=(ring,))
    monkeypatch.setattr(cache, "SIZES", {"cpu": sizes, "gpu": sizes})
    monkeypatch.setattr(jm, "sliding_window", lambda _, make=jm.sliding_window: make(window))
    assert cache.main([]) == status
    assert ("wrong: relative error" in capsys.readouterr().out) == bool(status)


@pytest.mark.slow
@pytest.mark.parametrize(("window", "status"), [(4, 0), (5, 1)])
def test_a_jvp_is_timed_only_if_right(monkeypatch, capsys, quick_backend, window, status):
    case = dataclasses.replace(CASES["docs"], window=4)
    monkeypatch.setattr("benchmarks.command.chosen_cases", lambda _: [case])
    monkeypatch.setattr(jm, "sliding_window", lambda _, make=jm.sliding_window: make(window))
    assert tangents.main([]) == status
    assert ("wrong: relative error" in capsys.readouterr().out) == bool(status)


@pytest.mark.parametrize("sizes", cache.SIZES.values(), ids=cache.SIZES)
def test_every_cache_holds_its_steps(sizes):
    half = (cache._CALLS + 1) * sizes.steps // 2
    for setting in sizes.settings:
        assert setting.filled > half
        assert setting.ring or setting.filled + half <= setting.capacity


@pytest.mark.slow
def test_the_two_models_agree_on_the_first_loss(tmp_path, capsys, no_processes):
    config = (CONFIGS / "train-tiny.toml").read_text()
    for key, value in {"layers": 1, "row_length": 128, "steps": 2}.items():
        config = re.sub(rf"{key} = \d+", f"{key} = {value}", config)
    (tmp_path / "model.toml").write_text(config)
    assert model.main([str(tmp_path / "model.toml")]) == 0
    assert "Dense attention takes" in capsys.readouterr().out


@pytest.mark.slow
def test_compiling_gives_the_ratio_of_a_stack_to_one_layer(
    monkeypatch, capsys, quick_backend, no_processes
):
    monkeypatch.setattr(compiling, "CASES", [CASES["full"]])
    assert compiling.main(["--layers", "2"]) == 0
    one, two = (line.split() for line in capsys.readouterr().out.splitlines()[-2:])
    assert (one[1], two[1]) == ("1", "2")
    assert float(two[6][:-1]) == pytest.approx(float(two[5]) / float(one[5]), rel=0.1)


def job(*measurements):
    return functools.partial(list, measurements)


@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("count", "one_process", "where"),
    [(2, False, "processes"), (2, True, "here"), (1, False, "here"), (3, False, "here")],
)
def test_jobs_get_processes_if_each_can_have_a_core(monkeypatch, count, one_process, where):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(jobs, "run_here", lambda *_: "here")
    monkeypatch.setattr(jobs, "run_in_processes", lambda *_: "processes")
    flags = argparse.Namespace(one_process=one_process, patience=1)
    assert jobs.run(dict.fromkeys(range(count)), flags) == where


def test_a_job_that_hangs_is_given_up():
    work = {"hangs": job(functools.partial(time.sleep, 600))}
    ((_, outcome),) = jobs.run_in_processes(work, patience=0.1)
    assert "too long" in str(outcome)

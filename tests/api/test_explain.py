"""`explain` counts the tiles that the dense mask has."""

from xml.etree import ElementTree

import jax
import numpy as np
import pytest

import jaxmask as jm
from tests.support.data import documents
from tests.support.rules import EVERYTHING, causal, segments, sliding_window

BATCH, TOKENS = 2, 4096
X = jax.ShapeDtypeStruct((BATCH, TOKENS, 4, 64), "bfloat16")
IDS = np.stack([documents(3000, 1096), documents(1024, 2048, 1024)])


def counts(report):
    return report.full_tiles, report.partial_tiles, report.skipped_tiles


@pytest.mark.parametrize(
    "rule",
    [EVERYTHING, sliding_window(1500), causal() & segments(IDS)],
    ids=["none", "window", "documents"],
)
def test_tile_counts(on_cpu, rule):
    report = jm.explain(X, X, X, rule.mask())
    rows, columns = report.tile_shape
    visible = np.broadcast_to(rule.visible(TOKENS, TOKENS), (BATCH, 1, TOKENS, TOKENS))
    tiles = visible.reshape(BATCH, TOKENS // rows, rows, TOKENS // columns, columns)
    some, every = tiles.any((2, 4)), tiles.all((2, 4))
    assert counts(report) == (every.sum(), (some & ~every).sum(), (~some).sum())
    assert report.work_saved == pytest.approx((~some).mean())


def test_the_text_gives_the_backend_the_reason_and_the_saving():
    report = jm.explain(X, X, X, jm.sliding_window(1500), implementation="blockwise")
    assert "blockwise, because it was asked for" in str(report)
    assert f"{report.skipped_tiles} skipped ({report.work_saved:.0%}" in str(report)


def test_jupyter_gets_a_table_of_the_same():
    report = jm.Explanation("blockwise", "1 < 2", (64, 128), 1000, 0, 3000)
    table = ElementTree.fromstring(report._repr_html_().replace("&times;", "x"))
    assert {row[0].text: row[1].text for row in table} == {
        "Backend": "blockwise, because 1 < 2",
        "Tile": "64 queries x 128 keys",
        "Tiles": "1,000 full, 0 partial, 3,000 skipped",
        "Work saved": "75%",
    }
    assert "traced" in jm.Explanation("pallas", "", (64, 128), None, None, None)._repr_html_()


def test_some_work_is_not_rounded_to_none():
    assert "99.80% of the work" in str(jm.Explanation("pallas", "", (64, 64), 0, 2, 998))
    assert "99.99% of the work" in str(jm.Explanation("pallas", "", (64, 64), 0, 1, 10**6))


def test_the_reference_saves_nothing():
    report = jm.explain(X, X, X, jm.causal(), implementation="reference")
    assert (report.implementation, report.work_saved) == ("reference", 0)


def test_a_plan_is_counted_as_its_mask():
    mask = jm.sliding_window(1500)
    assert jm.explain(X, X, X, mask.plan(TOKENS, TOKENS)) == jm.explain(X, X, X, mask)


def test_under_jit_only_concrete_masks_are_counted():
    reports, concrete = [], jm.causal() & jm.segments(IDS)

    def explain_both(x, traced):
        reports.extend(jm.explain(x, x, x, mask) for mask in (concrete, traced))

    jax.eval_shape(explain_both, X, concrete)
    assert reports[0] == jm.explain(X, X, X, concrete)
    assert counts(reports[1]) == (None, None, None)
    assert "traced" in str(reports[1])


def test_empty_arrays_have_no_tiles():
    empty = jax.ShapeDtypeStruct((BATCH, 0, 4, 64), "bfloat16")
    assert counts(jm.explain(empty, X, X, jm.causal())) == (0, 0, 0)

"""`show` and `plot` draw the dense mask's pairs on the planner's tiles."""

import io
import subprocess
import sys

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure

import jaxmask as jm
from jaxmask._src.api.plan import bind
from jaxmask._src.core.sizes import Sizes
from jaxmask._src.drawing import bands, request
from jaxmask._src.drawing.cells import COLOURS, Cell, survey
from jaxmask._src.planning.block_list import TileShape
from tests.support import census, rules, strategies
from tests.support.compiling import quick_jit
from tests.support.data import holes, integers
from tests.support.strategies import BATCH, HEADS

LONG = 131_072


def picture(mask, *lengths, **options):
    """The rows inside the frame, at one character a cell."""
    lines = str(mask.show(*lengths, **options)).splitlines()
    return [line[1:-1:2] for line in lines if line.startswith("│")]


def seen(mask, *lengths, **options):
    return np.array(
        [[glyph in "█▒" for glyph in row] for row in picture(mask, *lengths, **options)]
    )


def test_the_four_kinds_of_pair():
    assert picture(jm.sliding_window(4), 6, 6, tile=2) == [
        "▒·    ",
        "▒▒    ",
        "██▒·  ",
        "██▒▒  ",
        "·▒██▒·",
        "··██▒▒",
    ]


def test_the_counts_are_those_of_explain():
    mask, x = jm.sliding_window(600), jax.ShapeDtypeStruct((1000, 1, 8), "float32")
    report = jm.explain(x, x, x, mask)
    counts = f"{report.full_tiles} full, {report.partial_tiles} partial, {report.skipped_tiles} sk"
    assert counts in str(mask.show(1000, 1000, tile=report.tile_shape))


@pytest.mark.slow
def test_a_sequence_and_a_head_can_be_picked():
    rule = rules.from_fn(lambda b, h, p, r: p - r <= b + 2 * h) & rules.prefix(np.array([3, 5]))
    expected = rule.visible(6, 7, (2,), 3)[1, 2]
    np.testing.assert_array_equal(seen(rule.mask(), 6, 7, sequence=1, head=2), expected)
    assert "sequence 1, head 2" in str(rule.mask().show(6, 7, sequence=1, head=2))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["pack", "plan"])
def test_packed_masks_and_plans(form):
    rule = rules.causal() & rules.padding(holes(2, 3, 9))
    mask = getattr(rule.mask(), form)(5, 9)
    np.testing.assert_array_equal(seen(mask, 5, 9, sequence=4), rule.visible(5, 9)[1, 1, 0])
    with pytest.raises(ValueError, match=r"(packed|planned)"):
        mask.show(5, 10)


def check_cells(rule, T, S, sequence, head, tile, most):
    mask = rule.mask()
    grid = survey(mask, request.check(mask, T, S, sequence, head, tile), *most)

    sizes = Sizes((BATCH,), HEADS, T, S)
    block_list = quick_jit(lambda mask: bind(mask, sizes).block_list(TileShape(*tile)))(mask)
    kinds = census.tile_kinds(block_list, -(-S // tile[1]))
    kinds = np.broadcast_to(kinds, (BATCH, HEADS, *kinds.shape[2:]))[sequence, head]
    assert grid[2:] == tuple((kinds == k).sum() for k in (census.FULL, census.PARTIAL, 0))

    kinds = kinds.repeat(tile[0], 0).repeat(tile[1], 1)[:T, :S]
    visible = np.broadcast_to(rule.visible(T, S, (BATCH,), HEADS), sizes.shape)[sequence, head]
    pairs = np.select(
        [kinds == census.FULL, visible, kinds == census.PARTIAL],
        [Cell.FULL, Cell.VISIBLE, Cell.HIDDEN],
    )
    rows, columns = (
        np.arange(n) * scale.parts // (scale.tile * scale.group)
        for n, scale in zip((T, S), grid.scales, strict=True)
    )
    expected = np.zeros((rows[-1] + 1, columns[-1] + 1), int)
    np.maximum.at(expected, np.ix_(rows, columns), pairs)
    np.testing.assert_array_equal(grid.cells, expected)
    assert expected.shape[0] <= most[0] + 1 and expected.shape[1] <= most[1] + 1


@pytest.mark.slow
@settings(max_examples=12)
@given(
    strategies.expressions(150, 203, max_leaves=3),
    st.integers(0, BATCH - 1),
    st.integers(0, HEADS - 1),
    st.sampled_from([(8, 32), (37, 64), (128, 96)]),
    st.tuples(*[st.sampled_from([3, 20, 300])] * 2),
)
def test_each_cell_is_the_greatest_of_its_pairs(rule, sequence, head, tile, most):
    check_cells(rule, 150, 203, sequence, head, tile, most)


@pytest.mark.slow
@pytest.mark.parametrize("most", [(4, 4), (300, 50)])
@pytest.mark.parametrize(
    "rule",
    [
        rules.window(90, 20) & rules.from_fn(lambda b, h, p, r: (p // 40 + r // 64 + h) % 3 > 0),
        rules.chunked(100) & rules.from_array(integers(200, BATCH, 1, 150, 203) == 0),
        rules.prefix(3) | ~rules.from_fn(lambda b, h, p, r: p - r != 60 + b),
    ],
    ids=["function", "array", "union"],
)
def test_bands_of_bits_give_the_tiles_of_the_whole(rule, most, monkeypatch):
    monkeypatch.setattr(bands, "_PAIRS_IN_A_BAND", 203 * 20)
    monkeypatch.setattr(bands, "_KEYS_IN_A_BLOCK", 64)
    check_cells(rule, 150, 203, 2, 1, (8, 32), most)


def rendered(ax):
    """The `Cell` that each pixel inside the axes shows, or -1."""
    canvas = FigureCanvasAgg(ax.figure)
    canvas.draw()
    left, bottom, right, top = ax.get_window_extent().extents.round().astype(int)
    pixels = np.asarray(canvas.buffer_rgba())[::-1][bottom:top, left:right][::-1]
    colours = (255 * to_rgba_array([COLOURS[cell] for cell in Cell])).round()
    matches = (pixels[:, :, None] == colours).all(-1)
    return np.where(matches.any(-1), matches.argmax(-1), -1)


@pytest.mark.slow
@pytest.mark.parametrize("inches", [1.5, 5])
def test_thin_lines_survive_rendering(inches):
    ax = Figure(figsize=(inches, inches)).subplots()
    (jm.sliding_window(128) | jm.prefix(4)).plot(LONG, LONG, ax=ax)
    lit = rendered(ax)[2:-2] == Cell.VISIBLE
    assert lit[:, :3].any(1).all(), "the global keys"
    assert all(row[n : n + 6].any() for n, row in enumerate(lit)), "the window"
    assert lit.mean() < 0.1


@pytest.mark.slow
def test_one_visible_pair_among_billions_is_drawn():
    q_ids, kv_ids = 2 * integers(50, LONG), 2 * integers(50, LONG, seed=1) + 1
    q_ids[70_000] = kv_ids[9_000] = 1000
    assert np.argwhere(seen(jm.segments(q_ids, kv_ids), LONG, LONG)).tolist() == [[17, 2]]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_long_function_is_drawn_without_all_its_bits():
    code = (
        "import jaxmask as jm; mask = jm.sliding_window(999) & jm.from_fn(lambda b, h, p, r: p > r)"
        f"\nmask.show({LONG}, {LONG}); print(open('/proc/self/status').read().split('VmHWM:')[1])"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    kibibytes = int(printed.split("skipped\n")[-1].split()[0])
    assert 1024 * kibibytes < LONG**2 / 8 / 2


def test_plot_makes_a_figure_with_a_legend_or_uses_the_axes_given():
    mask = jm.sliding_window(4)
    ax = mask.plot(6, 6, tile=2)
    assert ax.get_title() == "sliding_window(4)"
    assert len(ax.figure.legends[0].get_texts()) == len(Cell)
    pixels = rendered(ax)
    centres = ((np.arange(6) + 0.5) / 6 * len(pixels)).astype(int)
    glyphs = ["".join(" ·█▒"[cell] for cell in row) for row in pixels[np.ix_(centres, centres)]]
    assert glyphs == picture(mask, 6, 6, tile=2)
    pyplot.close("all")

    given = Figure().subplots()
    assert mask.plot(6, 6, tile=2, ax=given) is given
    assert not pyplot.get_fignums()


def test_a_plot_that_fails_leaves_no_figure():
    with pytest.raises(ValueError, match="there are 6 queries"):
        jm.segments([0, 0]).plot(6, 6)
    assert not pyplot.get_fignums()


def test_plot_names_the_extra_if_matplotlib_is_missing(monkeypatch):
    monkeypatch.delitem(sys.modules, "jaxmask._src.drawing.figure", raising=False)
    monkeypatch.delattr("jaxmask._src.drawing.figure", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    with pytest.raises(ImportError, match="`plot` extra"):
        jm.causal().plot(4, 4)


@pytest.mark.parametrize(
    ("code", "mode", "times"),
    [
        ("show()", "exec", 1),
        ("show()", "single", 1),  # As at a prompt.
        ("print(show())", "exec", 1),
        ("print(show())", "single", 1),
        ("print(f'{show()}')", "exec", 1),
        ("text = str(show())", "exec", 0),
    ],
)
def test_the_text_appears_once(code, mode, times, capsys, monkeypatch):
    monkeypatch.setattr("builtins._", None, raising=False)
    names = {"show": lambda: jm.sliding_window(4).show(6, 6, tile=2)}
    exec(compile(code, "<test>", mode), names)
    monkeypatch.undo()  # Drops the prompt's last result.
    assert capsys.readouterr().out.count("sliding_window(4)") == times


def test_a_terminal_without_unicode_gets_ascii(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    text = str(jm.sliding_window(4).show(6, 6, tile=2))
    assert text.isascii() and "|. ++####++. |" in text


@pytest.mark.parametrize("lengths", [(0, 5), (5, 0)])
def test_no_pairs_make_an_empty_picture(lengths):
    assert "0 full, 0 partial, 0 skipped" in str(jm.causal().show(*lengths))
    assert not jm.causal().plot(*lengths, ax=Figure().subplots()).images


def test_under_jit_only_concrete_masks_can_be_drawn():
    mask, texts = jm.sliding_window(4), []
    jax.eval_shape(lambda: texts.append(str(mask.show(6, 6, tile=2))))
    assert texts == [str(mask.show(6, 6, tile=2))]
    with pytest.raises(TypeError, match=r"sliding_window.* is traced\. Draw it outside jit"):
        jax.eval_shape(lambda size: jm.sliding_window(size).show(6, 6), 4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sequence": 2}, IndexError, "below the mask's 2 sequences, got 2"),
        ({"head": -1}, IndexError, "head must be at least 0, got -1"),
        ({"head": 0.5}, TypeError, "head must hold integers"),
        ({"tile": 0}, ValueError, "tile must have sides from 1"),
        ({"tile": (1, 2, 3)}, TypeError, r"an int or \(queries, keys\)"),
        ({"tile": 48}, ValueError, "a multiple of 32 keys"),
        ({"tile": 1, "T": LONG, "S": LONG}, ValueError, "Pass a larger tile"),
        ({"ax": [None]}, TypeError, "one matplotlib Axes, got list"),
    ],
)
def test_wrong_arguments(options, error, message):
    mask = jm.from_array(np.ones((2, 1, 4, 4), bool))
    with pytest.raises(error, match=message):
        mask.plot(**{"T": 4, "S": 4} | options)

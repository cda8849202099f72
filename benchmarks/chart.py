"""Draws the training cases of `python -m benchmarks --json` as an SVG for light and dark pages."""

import argparse
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks import ours
from benchmarks.cases import PASSES

_INK = "#777f88"  # As far from white as from a dark page.
_OUR_COLOUR = "#3b8eea"
_PEERS = {  # The label, the colour and the marker.
    "cudnn": ("cuDNN", "#35a852", "s"),
    "fa3": ("FlashAttention 3", "#e8890c", "D"),
    "tokamax": ("tokamax", "#b06ae0", "^"),
    "fa2": ("FlashAttention 2", "#1aa5a5", "<"),
    "sdpa": ("SDPA", "#b07d4f", ">"),
    "flex": ("FlexAttention", "#e5534b", "o"),
    "xla": ("dense XLA", _INK, "v"),
}
_TITLES = {"forward": "Forward", "forward_backward": "Forward plus backward"}
_STYLE = {
    "svg.fonttype": "none",  # Text stays text, which keeps the file small.
    "svg.hashsalt": "jaxmask",  # The same results give the same file.
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "font.size": 10,
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], _INK),
}

Row = dict[str, Any]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="JSON files, from one kind of card")
    parser.add_argument("chart", type=Path, help="the SVG to write")
    args = parser.parse_args(argv)
    try:
        with matplotlib.rc_context(_STYLE):
            figure = draw(*(json.loads(path.read_text()) for path in args.results))
            figure.savefig(args.chart, format="svg", transparent=True, metadata={"Date": None})
    except (OSError, ValueError) as error:
        parser.error(str(error))
    except (KeyError, TypeError):
        parser.error(
            f"{' or '.join(map(str, args.results))} is not from `python -m benchmarks --json`."
        )


def draw(*runs: dict[str, Any]) -> Figure:
    """A line parts each run's cases from the next's."""
    if len(devices := {run["device"] for run in runs}) > 1:
        raise ValueError(f"the results must be from one kind of card, got {sorted(devices)}.")
    groups = [
        [row for row in run["cases"] if all(row.get("teraflops", {None: None}).values())]
        for run in runs
    ]
    rows = [row for group in groups for row in group]
    if not rows:
        raise ValueError("the results hold no training case that jaxmask ran.")
    peers = [name for name in _PEERS if any(_rate(row, name, "forward") for row in rows)]
    figure = Figure(figsize=(9, 1.4 + 0.28 * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(PASSES), sharex=True, sharey=True)
    for panel, which in zip(panels, PASSES, strict=True):
        _draw_pass(panel, rows, peers, which)
        for end in itertools.accumulate(map(len, groups[:-1])):
            panel.axhline(end - 0.5, color=_INK, linewidth=0.8)
    panels[0].set_yticks(range(len(rows)), [row["case"]["name"] for row in rows])
    panels[0].set_ylim(len(rows) - 0.5, -0.5)
    handles = [panels[0].containers[0], *panels[0].lines[: len(peers)]]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
    caption = f"TFLOP/s over visible pairs, on an {devices.pop()}"
    if any(_is_wrong(row, name, which) for row in rows for name in peers for which in PASSES):
        caption += ". A ring marks a wrong result."
    figure.supxlabel(caption, fontsize="medium")
    return figure


def _draw_pass(panel: Axes, rows: Sequence[Row], peers: Sequence[str], which: str) -> None:
    places, own = range(len(rows)), [row["teraflops"][which] for row in rows]
    panel.barh(places, own, height=0.66, color=_OUR_COLOUR, alpha=0.5, label=ours.NAME)
    rings = []
    for order, name in enumerate(peers):
        label, colour, marker = _PEERS[name]
        shift = 0.11 * (order - (len(peers) - 1) / 2)  # So that equal rates hide no marker.
        rates = [_rate(row, name, which) or float("nan") for row in rows]
        style = {"color": colour, "marker": marker, "markersize": 5, "linestyle": ""}
        panel.add_line(Line2D(rates, [place + shift for place in places], label=label, **style))
        rings += [(rates[n], n + shift) for n in places if _is_wrong(rows[n], name, which)]
    for ring in rings:
        panel.plot(*ring, "o", markersize=11, color=_INK, fillstyle="none")
    panel.autoscale(axis="x")
    panel.set_title(_TITLES[which], fontsize="medium", fontweight="bold")
    panel.grid(axis="x", color=_INK, alpha=0.25)
    panel.set_axisbelow(True)
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)


def _is_wrong(row: Row, name: str, which: str) -> bool:
    return which in row["results"].get(name, {}).get("wrong_passes", ())


def _rate(row: Row, name: str, which: str) -> float | None:
    """A peer's rate, for the same count of operations as jaxmask's."""
    theirs = row["results"].get(name, {}).get("milliseconds", {}).get(which)
    own = row["results"][ours.NAME]["milliseconds"][which]
    return theirs and row["teraflops"][which] * own / theirs


if __name__ == "__main__":
    main()

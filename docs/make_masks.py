"""`python -m docs.make_masks`: draws docs/masks.png."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import jaxmask as jm

_TOKENS = 2048


def main() -> None:
    ids = np.repeat([0, 1, 2], [900, 400, 748])
    image = np.repeat([0, 1, 0, 2, 0], [200, 600, 300, 700, 248])
    masks = {
        "causal()": jm.causal(),
        "sliding_window(512)": jm.sliding_window(512),
        "causal() & segments(ids)": jm.causal() & jm.segments(ids),
        "causal() | prefix(700)": jm.causal() | jm.prefix(700),
        "causal() & chunked(768)": jm.causal() & jm.chunked(768),
        "window(300, 300) | prefix(64)": jm.window(300, 300) | jm.prefix(64),
        "causal() |\nsegments(images, pad_id=0)": jm.causal() | jm.segments(image, pad_id=0),
        "from_fn(lambda b, h, p, r:\nabs(p - r) % 1024 < 300)": jm.from_fn(
            lambda b, h, p, r: abs(p - r) % 1024 < 300
        ),
    }
    figure = Figure(figsize=(9.6, 5.5), dpi=150, layout="constrained")
    for ax, (code, mask) in zip(figure.subplots(2, 4).flat, masks.items(), strict=True):
        mask.plot(_TOKENS, _TOKENS, ax=ax).set_axis_off()
        ax.set_title(code, fontsize=9, family="monospace")
    swatches, labels = figure.axes[0].get_legend_handles_labels()
    title = f"{_TOKENS:,} queries down, {_TOKENS:,} keys across, in tiles of 128 x 128"
    figure.legend(swatches, labels, loc="outside lower center", ncols=4, frameon=False, title=title)
    figure.savefig(Path(__file__).with_name("masks.png"), metadata={"Software": None})


if __name__ == "__main__":
    main()

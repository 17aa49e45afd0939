"""Tokamak episodes: the curves that a plan tracks, and q95 against its limit."""

import numpy as np
from matplotlib.figure import Figure

from pdeguard.problems import tokamak
from pdeguard.report.page import AFTER, BEFORE, LIMIT

CHANNELS = {0: "βp, tracked", 2: "li, tracked", tokamak.Q95: "q95, limited"}
STEP = 0.1  # seconds


def episodes(logged: np.ndarray, planned: np.ndarray) -> Figure:
    """A row for each episode. Both arrays are (episodes, frames, 3), and the logged run is the target."""
    figure = Figure(figsize=(11, 0.7 + 2.1 * len(logged)), layout="constrained")
    rows = figure.subplots(len(logged), len(CHANNELS), sharex=True, squeeze=False)
    times = STEP * np.arange(logged.shape[1])
    for row, theirs, ours in zip(rows, logged, planned, strict=True):
        for axes, channel in zip(row, CHANNELS, strict=True):
            axes.plot(times, theirs[:, channel], color=BEFORE, lw=2.5, label="logged run")
            axes.plot(times, ours[:, channel], color=AFTER, lw=1.2, label="our plan, replayed")
            axes.spines[["top", "right"]].set_visible(False)
        bottom = min(row[-1].get_ylim()[0], tokamak.LIMIT - 0.1)
        row[-1].axhspan(bottom, tokamak.LIMIT, color=LIMIT, alpha=0.12, lw=0)
        row[-1].axhline(tokamak.LIMIT, color=LIMIT, lw=1, label="limit")
        row[-1].set_ylim(bottom=bottom)
    for top, low, title in zip(rows[0], rows[-1], CHANNELS.values(), strict=True):
        top.set_title(title)
        low.set_xlabel("t, s")
    figure.legend(
        *rows[0, -1].get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=3
    )
    return figure

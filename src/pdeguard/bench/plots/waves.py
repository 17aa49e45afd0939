"""A logged run of a one-dimensional field beside a planned one, against a two-sided limit."""

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from pdeguard.report.page import AFTER, BEFORE, LIMIT, TRUTH


def comparison(
    x: np.ndarray, interval: float, logged: np.ndarray, planned: np.ndarray, limit: float
) -> Figure:
    """Both runs are (frames, x), with frames `interval` apart. The logged run's last frame is the target."""
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    left, right, peaks = figure.subplots(1, 3)
    right.sharey(left)
    times = interval * np.arange(len(logged))
    top = 1.1 * max(np.abs(logged).max(), np.abs(planned).max(), limit)
    runs = (
        (left, logged, "Logged run", "Oranges", BEFORE),
        (right, planned, "Our plan, replayed", "Blues", AFTER),
    )
    for panel, run, title, shades, colour in runs:
        for frame, shade in zip(run, colormaps[shades](np.linspace(0.3, 1, len(run))), strict=True):
            panel.plot(x, frame, color=shade, lw=1.3)
        panel.plot(x, logged[-1], color=TRUTH, ls="--", lw=1.3, label="target")
        for sign in (1, -1):
            panel.axhspan(sign * limit, sign * top, color=LIMIT, alpha=0.12, lw=0)
            panel.axhline(sign * limit, color=LIMIT, lw=1, label="limit" if sign > 0 else None)
        panel.set(title=f"{title} (darker is later)", xlabel="x", ylabel="u", ylim=(-top, top))
        peaks.plot(times, np.abs(run).max(1), "o-", color=colour, ms=4, label=title.lower())
    left.legend(frameon=False, loc="best")
    peaks.axhspan(limit, top, color=LIMIT, alpha=0.12, lw=0)
    peaks.axhline(limit, color=LIMIT, lw=1, label="limit")
    peaks.set(title="Largest |u|", xlabel="t", ylim=(0, top))
    peaks.legend(frameon=False, loc="lower right", fontsize="small")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure
